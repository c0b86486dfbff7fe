"""Turns a prototype's or an activation's kernel into a lowering, and into a NumPy function."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from inferloom.backends.lowering.base import Formula, Kind, Lowering, Site
from inferloom.backends.lowering.launches import Supplied
from inferloom.backends.lowering.terms import Constant, Term, load, working_type
from inferloom.backends.lowering.views import View
from inferloom.errors import InvalidModelError
from inferloom.graph.facts import Fact
from inferloom.ops import base
from inferloom.plugins.evaluation import evaluate
from inferloom.plugins.loops import Element, Loop, Operand, term_of
from inferloom.plugins.operators import Call, Definition


class Kernels:
    """`loops` has a function for each output, or none."""

    def __init__(self, definition: Definition, loops: Sequence[Callable[..., Any]], cuda: str | None) -> None:
        self._definition, self._loops, self._cuda = definition, loops, cuda

    def lowering(self) -> Lowering:
        if self._cuda is None:
            return Lowering(Kind.HEAVY, self._lower_loops)
        return Lowering(Kind.WHOLE, self._lower_source, needs_cuda=not self._loops)

    def compute(self, call: Call, *arrays: np.ndarray | None) -> Any:
        results = self._definition.results(call._call, *arrays)
        found = self._terms(call._call, [None if each is None else _dense(each) for each in arrays], results)
        computed = [evaluate(term, each.shape) for term, each in zip(found, results, strict=True)]  # type: ignore[arg-type]
        return computed if len(computed) > 1 else computed[0]

    def _terms(self, call: base.Call, views: Sequence[View | None], results: Sequence[Any]) -> list[Term]:
        found = []
        for function, result in zip(self._loops, results, strict=True):
            loop = Loop(result.shape)
            operands = [view and Operand(view, loop, call.label) for view in views]
            found.append(term_of(function(Call(call), loop, *operands)).to(working_type(result.dtype)))
        return found

    def _read(self, site: Site) -> tuple[list[View | None], list[Any]]:
        views = [site.view(slot) if site.has(slot) else None for slot in range(len(site.inputs))]
        return self._definition.filled(views), self._definition.results(site.call, *site.inputs)

    def _lower_loops(self, site: Site) -> list[Formula]:
        with _blaming(site.call):
            return [Formula(term) for term in self._terms(site.call, *self._read(site))]

    def _lower_source(self, site: Site) -> list[View]:
        assert self._cuda is not None
        views, results = self._read(site)
        pairs = zip(views, self._definition.filled(site.inputs), strict=True)
        inputs = [view and _as_declared(site, view, known) for view, known in pairs]
        typed = tuple(
            view or dtype for view, dtype in zip(inputs, self._definition.input_types(site.inputs), strict=True)
        )
        outputs = tuple(View.dense(each.dtype, each.shape) for each in results)
        with _blaming(site.call):
            found = self._terms(site.call, inputs, results) if self._loops else [Constant(0, x.dtype) for x in results]
        values = (site.call[each.name] for each in self._definition.attributes)
        numbers = tuple(value for value in values if isinstance(value, int | float))
        # No launch is made for an output that is always empty.
        first = next((output for output in outputs if 0 not in output.shape), None)
        for output, term in zip(outputs, found, strict=True):
            core = Supplied(self._cuda, typed, outputs, numbers, output is first)
            site.store(output, term, site.call.name.rpartition(".")[2], core)
        return list(outputs)


class Activation:
    def __init__(self, formula: Callable[..., Any]) -> None:
        self._formula = formula

    def lowering(self) -> Lowering:
        return Lowering(Kind.POINTWISE, self._lower)

    def compute(self, call: Call, x: np.ndarray) -> np.ndarray:
        return evaluate(self._term(call, load(_dense(x))), x.shape)

    def _lower(self, call: base.Call, x: Term) -> Term:
        with _blaming(call):
            return self._term(Call(call), x)

    def _term(self, call: Call, x: Term) -> Term:
        return term_of(self._formula(call, Element(x))).to(x.dtype)


def _dense(array: np.ndarray) -> View:
    return View.of(np.require(array, requirements="C"), None)


def _as_declared(site: Site, view: View, known: Fact) -> View:
    return view if view.is_whole and view.dtype == known.dtype else site.copy(view, dtype=known.dtype)


@contextlib.contextmanager
def _blaming(call: base.Call) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # It is a plugin's code.
        raise InvalidModelError(f"{call.label}: its kernel failed with {type(error).__name__}: {error}") from error
