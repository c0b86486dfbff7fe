"""The loop description as plugins write it: how one element of a result follows from its position.

Every read is proved to be inside its tensor or is checked as it runs, whatever the plugin's shape rule let through.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from inferloom.backends.lowering import terms
from inferloom.backends.lowering.terms import BOOL, FLOAT32, INDEX, Check, Constant, Position, Reduce, SizeOf, Term
from inferloom.backends.lowering.views import View
from inferloom.graph import sizes
from inferloom.graph.sizes import Expression, Shape, Size
from inferloom.ops.base import highest, lowest
from inferloom.ops.indexing import BAD_INDEX


def _binary(function: Callable[[Term, Term], Term], least: np.dtype = INDEX) -> Callable[[Element, Any], Element]:
    return lambda a, b: Element(function(*_alike(a, b, least)))


def _reflected(method: Callable[[Any, Any], Element]) -> Callable[[Element, Any], Element]:
    return lambda a, b: method(b, a)


def _real(function: str) -> Callable[[Element], Element]:
    return lambda x: Element(terms.apply(function, _alike(x, x, FLOAT32)[0]))


def _logical(function: str) -> Callable[[Element, Any], Element]:
    return lambda a, b: Element(terms.apply(function, term_of(a).to(BOOL), term_of(b).to(BOOL)))


def _floor_divide(a: Term, b: Term) -> Term:
    if a.dtype.kind == "f":
        return terms.apply("floor", a / b)
    rest = a - (quotient := a / b) * b
    return terms.where(~rest.equals(0) & ~(rest < 0).equals(b < 0), quotient - 1, quotient)


class Element:
    """One number in a kernel. It combines with elements, numbers and sizes. Half precision is computed as float32."""

    __array_ufunc__ = None

    def __init__(self, term: Term) -> None:
        self._term = term

    __add__ = __radd__ = _binary(operator.add)
    __mul__ = __rmul__ = _binary(operator.mul)
    __sub__ = _binary(operator.sub)
    __truediv__ = _binary(operator.truediv, FLOAT32)
    __floordiv__ = _binary(_floor_divide)
    __mod__ = _binary(lambda a, b: a - _floor_divide(a, b) * b)
    __pow__ = _binary(functools.partial(terms.apply, "pow"), FLOAT32)
    __rsub__, __rtruediv__, __rpow__ = _reflected(__sub__), _reflected(__truediv__), _reflected(__pow__)
    __rfloordiv__, __rmod__ = _reflected(__floordiv__), _reflected(__mod__)
    __lt__, __le__ = _binary(operator.lt), _binary(operator.le)
    __gt__, __ge__ = _binary(operator.gt), _binary(operator.ge)
    __eq__ = _binary(Term.equals)  # type: ignore[assignment]
    __ne__ = _binary(lambda a, b: ~a.equals(b))  # type: ignore[assignment]
    __and__, __or__ = _logical("both"), _logical("either")
    maximum = _binary(functools.partial(terms.apply, "maximum"))
    minimum = _binary(functools.partial(terms.apply, "minimum"))
    exp, log, sqrt, tanh, erf = _real("exp"), _real("log"), _real("sqrt"), _real("tanh"), _real("erf")
    sin, cos, floor = _real("sin"), _real("cos"), _real("floor")

    def __neg__(self) -> Element:
        return Element(-_alike(self, self, INDEX)[0])

    def __abs__(self) -> Element:
        return Element(abs(_alike(self, self, INDEX)[0]))

    def __invert__(self) -> Element:
        return Element(~self._term.to(BOOL))

    def __bool__(self) -> bool:
        raise TypeError("an element has no value until a request runs; choose with (x > 0).where(a, b)")

    def where(self, a: Any, b: Any) -> Element:
        """`a` where this is true, and else `b`. Both are computed."""
        return Element(terms.where(self._term.to(BOOL), *_alike(a, b, BOOL)))

    def astype(self, dtype: Any) -> Element:
        return Element(self._term.to(np.dtype(dtype)))


class Loop:
    """The loops round one element of a result. `index` is its position, and `shape` the result's."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.index = tuple(Element(Position(axis)) for axis in range(len(shape)))
        self._extents = list(shape)

    def sum(self, count: Size, body: Callable[[Element], Element]) -> Element:
        """Of `body(k)` for each k from 0 to `count - 1`."""
        return self._reduce("add", lambda dtype: 0, count, body)

    def max(self, count: Size, body: Callable[[Element], Element]) -> Element:
        return self._reduce("maximum", lowest, count, body)

    def min(self, count: Size, body: Callable[[Element], Element]) -> Element:
        return self._reduce("minimum", highest, count, body)

    def _reduce(
        self, function: str, start: Callable[[np.dtype], Any], count: Size, body: Callable[..., Any]
    ) -> Element:
        if not isinstance(count, int | Expression):
            raise TypeError(f"a loop's count is a size, not {type(count).__name__}")
        axis = len(self._extents)
        self._extents.append(sizes.maximum(count, 0))
        element = body(Element(Position(axis)))
        term = _alike(element, element, INDEX)[0]
        return Element(Reduce(function, start(term.dtype), {axis: self._extents[axis]}, term))


class Operand:
    """An input of a kernel. `x[i, j]` is an element, and an index outside the tensor fails the request."""

    def __init__(self, view: View, loop: Loop, layer: str) -> None:
        self.shape, self.dtype = view.shape, view.dtype
        self._view, self._loop, self._layer = view, loop, layer

    def __getitem__(self, index: Any) -> Element:
        return Element(self._load(index, lambda inside, *details: Check(inside, self._layer, BAD_INDEX, *details)))

    def get(self, index: Any, default: Any = 0) -> Element:
        """The element, or `default` outside the tensor."""
        element = self._load(index, lambda inside, *details: inside)
        return Element(element) if element.guard is None else Element(element.guard).where(Element(element), default)

    def _load(self, index: Any, check: Callable[[Term, Term, Term], Term]) -> terms.Load:
        given = index if isinstance(index, Sequence) else [index]
        if len(given) != len(self.shape):
            raise ValueError(f"a tensor of rank {len(self.shape)} is read with {len(given)} indices")
        axes: list[int | None] = []
        shifts, checks = [], []
        for each, size, stride in zip(given, self.shape, self._view.strides, strict=True):
            if isinstance(each, int) and each < 0:
                each = size + each
            if (term := term_of(each)).dtype.kind not in "iu":
                raise ValueError(f"an index is {term.dtype}; expected an integer")
            axes.append(term.axis if isinstance(term, Position) else None)
            if isinstance(term, Position) and sizes.at_most(self._loop._extents[term.axis], size) == 1:
                continue
            term = term.to(INDEX)
            checks.append(check((term >= 0) & (term < SizeOf(size)), term, SizeOf(size)))
            if axes[-1] is None:
                shifts.append(term * SizeOf(stride))
        shift = functools.reduce(operator.add, shifts) if shifts else None
        return terms.load(self._view, axes, shift, terms.all_of(checks))


def term_of(value: Any) -> Term:
    if isinstance(value, Element):
        return value._term
    if isinstance(value, Expression):
        return SizeOf(value)
    if isinstance(value, int | float | np.number | np.bool_):
        return Constant(value, FLOAT32 if isinstance(value, float) else np.asarray(value).dtype)
    raise TypeError(f"expected an element, a number or a size, not {type(value).__name__}")


def _alike(a: Any, b: Any, least: np.dtype) -> tuple[Term, Term]:
    """In one type: of the higher kind, where floats are above integers and those above truths, and then the wider."""

    def rank(dtype: np.dtype) -> int:
        return {"b": 0, "i": 1, "u": 1, "f": 2}[dtype.kind]

    highest_rank = max(rank(each) for each in (least, term_of(a).dtype, term_of(b).dtype))
    typed = [each._term.dtype for each in (a, b) if isinstance(each, Element)]
    fitting = [each for each in typed if rank(each) == highest_rank]
    dtype = max(fitting, key=lambda each: each.itemsize, default=(BOOL, INDEX, FLOAT32)[highest_rank])
    first, second = (Constant(each, dtype) if isinstance(each, int | float) else term_of(each) for each in (a, b))
    return first.to(dtype), second.to(dtype)
