"""What a network takes and gives: checks a request's inputs, and describes tensors without running anything."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from inferloom.errors import InvalidArgumentError, InvalidModelError, UnsupportedError
from inferloom.graph import sizes
from inferloom.graph.facts import Fact, declared, fact, set_fact
from inferloom.graph.layers import name_of
from inferloom.passes.base import INFERRING, Context, apply_passes
from inferloom.passes.specialise import specialise
from inferloom.runtime.growth import Growth
from inferloom.runtime.profiles import Profile, check_covered
from inferloom_client.arrays import to_array
from inferloom_client.descriptors import (
    UNKNOWN,
    Description,
    IOMode,
    TensorDescriptor,
    describe_tensor,
    signature,
    type_name,
)

_REMEMBERED = 1024


@dataclass(frozen=True, eq=False, slots=True)
class Form:
    """Stands for the names, types and shapes of some inputs, which have been checked. It is compared by identity."""

    # The names of dimensions that their plan must untie. Several untie all, so that there are few plans.
    untied: frozenset[str]


class Signature:
    def __init__(self, model: ir.Model, profiles: Mapping[str, Profile] | None = None) -> None:
        self._model, graph = model, model.graph
        for value in (*graph.inputs, *graph.outputs):
            if value.type is not None and not isinstance(value.type, ir.TensorType):
                raise UnsupportedError(f"{value.name!r} is a {value.type}; inputs and outputs must be tensors")
        values = sorted(graph.inputs, key=lambda value: value.is_initializer())
        self.inputs = {name_of(value): known for value, known in zip(values, declared(values), strict=True)}
        self._types: dict[str, Any] = {name: known.dtype for name, known in self.inputs.items()}
        self.optional = frozenset(name_of(value) for value in values if value.is_initializer())
        self.outputs = tuple(dict.fromkeys(name_of(value) for value in graph.outputs))
        inner = [*graph.initializers.values(), *(value for node in graph for value in node.outputs if value.name)]
        self._tensors = {*self.inputs, *map(name_of, inner)}
        self._accepted: dict[object, Form] = {}
        self._dimensions = frozenset(_name(size) for known in self.inputs.values() for size in known.shape or ())
        self.growth = Growth(model)
        self.profiles = dict(profiles or {})
        for name, profile in self.profiles.items():
            try:
                _check_names(profile, self.inputs, "input")
                for corner in zip(*profile.values(), strict=True):
                    self._bind(dict(zip(profile, corner, strict=True)))
            except InvalidArgumentError as error:
                raise InvalidArgumentError(f"profile {name!r}: {error}") from None

    def is_converted(self, feeds: Mapping[str, Any]) -> bool:
        """If so, `convert` would leave every one as it is. This is several times faster than asking it."""
        for name, value in feeds.items():
            if type(value) is not np.ndarray or value.dtype is not self._types.get(name):
                return False
            if not (flags := value.flags).c_contiguous or not flags.aligned:
                return False
            if self._types[name].hasobject and {*map(type, value.flat)} != {str}:
                return False
        return True

    def convert(self, name: str, value: object) -> np.ndarray:
        """`value` as an array of the input's type, if its values survive that."""
        _check_names([name], self.inputs, "input")
        try:
            return to_array(value, self.inputs[name].dtype)
        except ValueError as reason:
            raise self.invalid(name, reason) from None

    def invalid(self, name: str, reason: object) -> InvalidArgumentError:
        return InvalidArgumentError(f"input {name!r}: {reason}")

    def zeros(self, name: str, shapes: Mapping[str, tuple[int, ...]], source: str | None = None) -> np.ndarray:
        """For an input, given the `shapes` of others. A size that they leave open is 1.

        It is 0 on an axis along which `source`, the output that the input is carried from, grows.
        """
        _check_names([name], self.inputs, "input")
        shape, dtype = _with(self.inputs[name].shape, self._bind(shapes)) or (), self.inputs[name].dtype
        assert dtype is not None
        empty = self.growth.axes(name, source) if source else ()
        settled = [size if isinstance(size, int) else int(axis not in empty) for axis, size in enumerate(shape)]
        return np.full(settled, "" if dtype.hasobject else 0, dtype)

    def check_input(self, name: str, array: np.ndarray) -> None:
        if array.dtype != self.inputs[name].dtype:
            raise self._mismatch(name, f"{type_name(array.dtype)} {list(array.shape)}")
        self._bind({name: array.shape})

    def check_shapes(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._bind(shapes)
        if self.profiles:
            check_covered(self.profiles, shapes)

    def check_inputs(self, feeds: Mapping[str, np.ndarray]) -> Form:
        parts: list[object] = []
        for name, array in feeds.items():
            parts += name, array.dtype, array.shape
        if (form := self._accepted.get(key := tuple(parts))) is not None:
            return form
        _check_names(feeds, self.inputs, "input")
        for name, expected in self.inputs.items():
            if name not in feeds:
                if name not in self.optional:
                    raise InvalidArgumentError(f"input {name!r} is missing; expected {self._expected(name)}")
            elif feeds[name].dtype != expected.dtype:
                self.check_input(name, feeds[name])
        self.check_shapes({name: array.shape for name, array in feeds.items()})
        if len(self._accepted) >= _REMEMBERED:
            self._accepted.clear()
        conflicts = frozenset(self.conflicts(feeds))
        form = self._accepted[key] = Form(self._dimensions if len(conflicts) > 1 else conflicts)
        return form

    def conflicts(self, feeds: Mapping[str, np.ndarray]) -> dict[str, str]:
        """For each name under which checked inputs have two sizes, a remark that says so."""
        first: dict[str, tuple[int, str]] = {}
        found: dict[str, str] = {}
        for name, array in feeds.items():
            for dimension, size in zip(map(_name, self.inputs[name].shape or ()), array.shape, strict=False):
                usual, source = first.setdefault(dimension, (size, name))
                if dimension and size != usual:
                    remark = f"dimension {dimension!r} is {usual} in input {source!r} but {size} in input {name!r}"
                    found.setdefault(dimension, remark)
        return found

    def check_outputs(self, names: Sequence[str]) -> None:
        _check_names(names, self._tensors, "output", self.outputs)

    def profile_shapes(self, name: str) -> dict[str, tuple[int, ...]]:
        _check_names([name], self.profiles, "profile")
        return {input: sizes.opt for input, sizes in self.profiles[name].items()}

    def describe(
        self, shapes: Mapping[str, Sequence[int]], formats: Mapping[str, str], results: Sequence[Fact] | None = None
    ) -> Description:
        """`results` are the facts of the outputs, if they are known already."""
        _check_names(shapes, self.inputs, "input")
        _check_names(formats, [*self.inputs, *self.outputs], "input or output")
        for name, shape in shapes.items():
            if not all(isinstance(size, int | np.integer) and 0 <= size < 2**63 for size in shape):
                raise self._mismatch(name, f"given the shape {list(shape)}")
        concrete = {name: tuple(map(int, shape)) for name, shape in shapes.items()}
        known = self._bind(concrete)
        inputs = {
            name: Fact(each.dtype, concrete.get(name, _with(each.shape, known))) for name, each in self.inputs.items()
        }
        if results is None:
            graph = specialise(self._model, self.outputs, self.optional & shapes.keys())
            for value in graph.inputs:
                set_fact(value, inputs[name_of(value)])
            try:
                apply_passes(graph, INFERRING, Context())
            except InvalidModelError as error:
                raise InvalidArgumentError(str(error)) if shapes else error from None
            results = list(map(fact, graph.outputs))
        own = {name_of(value): value for value in self._model.graph.outputs}
        outputs = {name: _with_declared(found, own[name]) for name, found in zip(self.outputs, results, strict=True)}
        return Description(
            [
                describe_fact(name, each, IOMode.INPUT, formats.get(name, "LINEAR"), name in self.optional)
                for name, each in inputs.items()
            ],
            [describe_fact(name, each, IOMode.OUTPUT, formats.get(name, "LINEAR")) for name, each in outputs.items()],
        )

    def _bind(self, shapes: Mapping[str, tuple[int, ...]]) -> sizes.Known:
        """A dimension's name is only a hint. Here it gets the first size that is given under it."""
        known: sizes.Known = {}
        for name, shape in shapes.items():
            expected = self.inputs[name]
            if expected.shape is None:
                continue
            fits = len(shape) == len(expected.shape)
            for size, actual in zip(expected.shape, shape, strict=True) if fits else ():
                if (symbol := sizes.as_symbol(size)) is None:
                    fits &= size == actual
                else:
                    known.setdefault(symbol, actual)
            if not fits:
                assert expected.dtype is not None
                raise self._mismatch(name, f"{type_name(expected.dtype)} {list(shape)}")
        return known

    def _expected(self, name: str) -> str:
        return signature(describe_fact(name, self.inputs[name], IOMode.INPUT))

    def _mismatch(self, name: str, given: str) -> InvalidArgumentError:
        return InvalidArgumentError(f"input {name!r} is {given}; expected {self._expected(name)}")


def infer_facts(model: ir.Model) -> dict[str, Fact]:
    """What is known of every tensor, whether or not an output needs it."""
    names = [name_of(value) for node in model.graph for value in node.outputs if value.name]
    optional = [name_of(value) for value in model.graph.inputs if value.is_initializer()]
    graph = specialise(model, names, ())
    apply_passes(graph, ("extend", "close_subgraphs", "infer_shapes"), Context())
    inputs = dict(zip(map(name_of, model.graph.inputs), declared(list(model.graph.inputs)), strict=True))
    inputs |= {name_of(value): fact(value) for value in graph.inputs if value.name not in optional}
    return inputs | {name: _with_declared(fact(value), value) for name, value in zip(names, graph.outputs, strict=True)}


def _check_names(names: Iterable[str], valid: Iterable[str], kind: str, listed: Iterable[str] | None = None) -> None:
    for name in names:
        if name not in valid:
            listed = list(valid if listed is None else listed)
            near = difflib.get_close_matches(str(name)[:200], listed, 1)
            hint = f"did you mean {near[0]!r}?" if near else f"expected {', '.join(map(repr, listed[:20])) or 'none'}"
            raise InvalidArgumentError(f"there is no {kind} named {name!r}; {hint}")


def _with(shape: sizes.Shape | None, known: sizes.Known) -> sizes.Shape | None:
    if shape is None:
        return None
    return tuple(sizes.evaluate(size, known) if sizes.as_symbol(size) in known else size for size in shape)


def _with_declared(found: Fact, value: ir.Value) -> Fact:
    """An output's fact, with the file's own word where nothing better is known."""
    (claimed,) = declared([value])
    shape = claimed.shape if found.shape is None else found.shape
    if shape is not None and claimed.shape is not None and len(shape) == len(claimed.shape):
        pairs = zip(shape, claimed.shape, strict=True)
        shape = tuple(ours if isinstance(ours, int) or _name(ours) or not _name(its) else its for ours, its in pairs)
    return Fact(claimed.dtype if found.dtype is None else found.dtype, shape)


def _name(size: sizes.Size) -> str:
    symbol = sizes.as_symbol(size)
    return symbol.name if symbol else ""


def describe_fact(
    name: str, known: Fact, mode: IOMode, format: str = "LINEAR", optional: bool = False
) -> TensorDescriptor:
    if known.dtype is None:
        raise InvalidModelError(f"output {name!r} has no type")
    shape, names = None, []
    if known.shape is not None:
        shape = tuple(size if isinstance(size, int) else UNKNOWN for size in known.shape)
        names = [
            "" if isinstance(size, int) else _name(size) or f"{name}_dim_{axis}"
            for axis, size in enumerate(known.shape)
        ]
    try:
        return describe_tensor(name, known.dtype, shape, tuple(names), mode, format=format, optional=optional)
    except ValueError as error:
        raise InvalidArgumentError(f"tensor {name!r}: {error}") from None
