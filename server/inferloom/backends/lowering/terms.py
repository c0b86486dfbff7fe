"""The loop description: a term says how to compute one element from its position.

Axes are numbered. The first ones are those of the result, and a reduction brings further ones of its own. Terms form
a graph in which a shared term is computed once. Half-precision numbers are widened to float32 as they are loaded.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from inferloom.backends.lowering.views import Buffer, View
from inferloom.errors import Error, InvalidArgumentError
from inferloom.graph.sizes import Size

BOOL, INT32, INDEX, FLOAT32, FLOAT64 = (np.dtype(name) for name in ("bool", "int32", "int64", "float32", "float64"))


def working_type(dtype: np.dtype) -> np.dtype:
    return FLOAT32 if dtype.name in ("float16", "bfloat16") else dtype


class Term:
    """Immutable. A plain number beside a term takes the term's type."""

    def __init__(self, dtype: np.dtype, parts: Sequence[Term] = (), axes: Iterable[int] = ()) -> None:
        self.dtype, self.parts = dtype, tuple(parts)
        # The axes along which its value may change.
        self.axes: frozenset[int] = frozenset(axes).union(*(part.axes for part in parts))

    def __add__(self, other: Any) -> Term:
        return apply("add", self, other)

    def __sub__(self, other: Any) -> Term:
        return apply("subtract", self, other)

    def __rsub__(self, other: Any) -> Term:
        return apply("subtract", other, self)

    def __mul__(self, other: Any) -> Term:
        return apply("multiply", self, other)

    def __truediv__(self, other: Any) -> Term:
        """Integers round towards zero, and give an arbitrary result for a divisor of zero."""
        return apply("divide", self, other)

    def __rtruediv__(self, other: Any) -> Term:
        return apply("divide", other, self)

    def __neg__(self) -> Term:
        return apply("negate", self)

    def __abs__(self) -> Term:
        return apply("absolute", self)

    def __lt__(self, other: Any) -> Term:
        return apply("less", self, other)

    def __le__(self, other: Any) -> Term:
        return apply("at_most", self, other)

    def __gt__(self, other: Any) -> Term:
        return apply("less", other, self)

    def __ge__(self, other: Any) -> Term:
        return apply("at_most", other, self)

    def __and__(self, other: Any) -> Term:
        return apply("both", self, other)

    def __or__(self, other: Any) -> Term:
        return apply("either", self, other)

    def __invert__(self) -> Term:
        return self.equals(False)

    __radd__ = __add__
    __rmul__ = __mul__

    def equals(self, other: Any) -> Term:
        return apply("equal", self, other)

    def to(self, dtype: np.dtype) -> Term:
        """Converted as by NumPy's `astype`."""
        return self if dtype == self.dtype else Convert(self, dtype)


class Constant(Term):
    def __init__(self, value: Any, dtype: np.dtype) -> None:
        super().__init__(working_type(dtype))
        with np.errstate(all="ignore"):
            self.value = np.asarray(value).astype(self.dtype).item()


class SizeOf(Term):
    def __init__(self, size: Size) -> None:
        super().__init__(INDEX)
        self.size = size


class Position(Term):
    def __init__(self, axis: int) -> None:
        super().__init__(INDEX, axes=[axis])
        self.axis = axis


class Accumulator(Term):
    """The element that a matrix product or attention has just computed."""


class Load(Term):
    """`buffer[offset + sum(position * stride) + shift]`. Where `guard` is false nothing is read, and it gives 0."""

    def __init__(
        self,
        buffer: Buffer,
        offset: Size,
        strides: Mapping[int, Size],
        shift: Term | None = None,
        guard: Term | None = None,
    ) -> None:
        self.strides = {axis: stride for axis, stride in strides.items() if stride != 0}
        self.buffer, self.offset, self.shift, self.guard = buffer, offset, shift, guard
        super().__init__(working_type(buffer.dtype), [each for each in (shift, guard) if each], self.strides)


class Lookup(Load):
    """`table[index - first]`. The int32 is inside the table for any operands, even those of a lane that is left out."""

    def __init__(self, table: np.ndarray, first: int, index: Term) -> None:
        super().__init__(View.of(table, None).buffer, -first, {}, index.to(INDEX))
        self.index = index


class Apply(Term):
    """One of the functions that every back end renders. `minimum` and `maximum` pass NaN on."""

    def __init__(self, function: str, parts: Sequence[Term], dtype: np.dtype) -> None:
        super().__init__(dtype, parts)
        self.function = function


class Convert(Term):
    def __init__(self, term: Term, target: np.dtype) -> None:
        super().__init__(working_type(target), [term])
        self.target = target


class Reduce(Term):
    """`start` combined by `function` with `body` at every position of the axes in `extents`, slowest first.

    One over a single axis, in a sweep, may end early at a `limit`, which follows only the sweep's lines and steps.
    """

    def __init__(
        self, function: str, start: Any, extents: Mapping[int, Size], body: Term, limit: Term | None = None
    ) -> None:
        if limit is not None:
            (extent,) = extents.values()
            limit = apply("minimum", apply("maximum", limit, 0), SizeOf(extent))
        super().__init__(body.dtype, [body, limit] if limit else [body])
        self.function, self.start, self.extents, self.body = function, Constant(start, body.dtype), dict(extents), body
        self.limit = limit
        self.axes -= self.extents.keys()


class Check(Term):
    """The value of `condition`. Where that is false the request fails with `message`, filled with `details`."""

    def __init__(
        self, condition: Term, layer: str, message: str, *details: Term, kind: type[Error] = InvalidArgumentError
    ) -> None:
        super().__init__(BOOL, [condition, *details])
        self.layer, self.message, self.kind = layer, message, kind


def apply(function: str, *operands: Any) -> Term:
    dtype = next(each.dtype for each in operands if isinstance(each, Term))
    result = BOOL if function in ("less", "at_most", "equal") else dtype
    return Apply(function, [_term(each, dtype) for each in operands], result)


def where(condition: Term | None, a: Any, b: Any) -> Term:
    """`a` where there is no condition."""
    dtype = (a if isinstance(a, Term) else b).dtype
    return Apply("where", [condition, _term(a, dtype), _term(b, dtype)], dtype) if condition else a


# Stands in for NumPy in the formulas that an operator's definition shares with its lowering.
AS_NUMPY = SimpleNamespace(
    where=where,
    **{
        name: functools.partial(apply, name)
        for name in ("ceil", "exp", "expm1", "floor", "log1p", "maximum", "minimum", "tanh")
    },
)


def all_of(conditions: Iterable[Term]) -> Term | None:
    listed = list(conditions)
    return functools.reduce(Term.__and__, listed) if listed else None


def load(
    view: View, axes: Sequence[int | None] | None = None, shift: Term | None = None, guard: Term | None = None
) -> Load:
    """Each axis of `view` follows the loop axis that `axes` gives for it, or stays at 0 for None."""
    strides: dict[int, Size] = {}
    for axis, size, stride in zip(axes or range(len(view.shape)), view.shape, view.strides, strict=True):
        if axis is not None and size != 1:
            strides[axis] = strides.get(axis, 0) + stride
    return Load(view.buffer, view.offset, strides, shift, guard)


def walk(*roots: Term) -> Iterator[Term]:
    """Every term that `roots` are made of, once."""
    seen, pending = set(roots), list(roots)
    while pending:
        yield (term := pending.pop())
        fresh = [part for part in dict.fromkeys(term.parts) if part not in seen]
        seen.update(fresh)
        pending += fresh


def invariants(root: Term, coming: Iterable[int]) -> Iterator[Term]:
    """The largest parts of `root` that do not change in loops over the `coming` axes."""
    pending, seen = [(root, frozenset(coming))], set()
    while pending:
        term, varying = pending.pop()
        if term in seen or isinstance(term, Accumulator):
            continue
        seen.add(term)
        if not term.axes & varying:
            yield term
        elif isinstance(term, Reduce):
            pending.append((term.body, varying | (term.body.axes - term.axes)))
        else:
            pending += [(part, varying) for part in term.parts]


def substituted(root: Term, old: Term, new: Term) -> Term:
    """`root` with `new` in place of `old`, along whose axes alone `new` may change."""

    @functools.cache
    def rebuilt(term: Term) -> Term:
        parts = tuple(map(rebuilt, term.parts))
        if term is old or parts == term.parts:
            return new if term is old else term
        twin = copy.copy(term)
        vars(twin).update(
            {name: rebuilt(each) for name, each in vars(term).items() if isinstance(each, Term)}, parts=parts
        )
        return twin

    return rebuilt(root)


def merged(extents: Mapping[int, Size], roots: Sequence[Term]) -> dict[int, Size]:
    """Fewer, longer loops that visit the same elements in the same order. An axis that is left out stays at 0."""
    terms = list(walk(*roots))
    loads = [term for term in terms if isinstance(term, Load)]
    counted = {term.axis for term in terms if isinstance(term, Position)}
    result: dict[int, Size] = {}
    for axis, extent in extents.items():
        if extent == 1:
            continue
        outer = next(reversed(result), None)
        joins = outer is not None and not counted & {outer, axis}
        if joins and all(each.strides.get(outer or 0, 0) == each.strides.get(axis, 0) * extent for each in loads):
            extent = extent * result.popitem()[1]
        result[axis] = extent
    return result


def _term(operand: Any, dtype: np.dtype) -> Term:
    if not isinstance(operand, Term):
        return Constant(operand, dtype)
    assert operand.dtype == dtype, f"{operand.dtype} is used as {dtype}"
    return operand
