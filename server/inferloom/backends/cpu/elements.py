"""Renders terms of the loop description at one position, or at a vector of positions along one axis."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from inferloom.backends.cpu.abi import Request
from inferloom.backends.cpu.builder import I32, I64, POINTER, Function, Integer, Value
from inferloom.backends.cpu.functions import FUNCTIONS, across, packed, stored_type, type_of, unpacked
from inferloom.backends.lowering import terms
from inferloom.backends.lowering.binding import Address
from inferloom.backends.lowering.scope import Scope
from inferloom.backends.lowering.stage import Header
from inferloom.backends.lowering.terms import Load, Lookup, Reduce, Term
from inferloom.graph import sizes
from inferloom.graph.sizes import Size

_MOST_UNROLLED = 9
MOST_LANES = 64
# An axis shorter than this is not worth a vector.
SHORTEST_VECTOR = 5


class Place(Scope[Integer, Value]):
    """Renders terms as LLVM IR, one element or one vector at a time."""

    def __init__(self, code: Function, request: Request, lanes: int) -> None:
        super().__init__()
        self.code, self.request, self.lanes = code, request, lanes
        self.vector_axis: int | None = None
        # The lanes that exist, in the last vector of an axis.
        self.mask: Value | None = None

    def located(self, index: Value, extents: Mapping[int, Size]) -> Place:
        """At the index-th position of some axes."""
        position = {}
        for axis in reversed(list(extents)[1:]):
            extent = self.request.size(extents[axis])
            position[axis], index = index % extent, index // extent
        return self.at(position | dict.fromkeys(list(extents)[:1], index))

    def vector(self, axis: int, start: Integer, mask: Value | None) -> Place:
        inner = self.at({axis: start})
        inner.vector_axis, inner.mask = axis, mask
        return inner

    def first_lanes(self, count: Integer) -> Value:
        return self.code.value(list(range(self.lanes)), I32) < self.code.value(count).to(I32)

    def vectors(self, axis: int, start: Integer, stop: Integer, extent: Size) -> Iterator[Place]:
        """Along an axis of `extent` elements, from a multiple of the lanes to another or to its end."""
        whole = stop - stop % self.lanes
        if not isinstance(extent, int) or extent >= self.lanes:
            for index in self.code.range(start, whole, self.lanes):
                yield self.vector(axis, index, None)
        if sizes.exact_quotient(extent, self.lanes) is None:
            with self.code.when(self.code.value(whole) < stop):
                yield self.vector(axis, whole, self.first_lanes(stop - whole))

    def nest(
        self, extents: Mapping[int, Size], vector_axis: int | None = None, unrolls: bool = True
    ) -> Iterator[Place]:
        """At every position of some axes, slowest first."""
        counts: list[Any] = list(extents.values())
        if (
            vector_axis is None
            and all(isinstance(count, int) for count in counts)
            and (not counts or (unrolls and math.prod(counts) <= _MOST_UNROLLED))
        ):
            for position in itertools.product(*map(range, counts)) if all(counts) else []:
                yield self.at(dict(zip(extents, position, strict=True)))
            return
        (axis, extent), *rest = extents.items()
        stop = self.request.size(extent)
        if axis == vector_axis:
            for place in self.vectors(axis, 0, stop, extent):
                yield from place.nest(dict(rest))
        else:
            for index in self.code.range(0, stop):
                yield from self.at({axis: index}).nest(dict(rest), vector_axis, unrolls)

    def _until(self, axis: int, stop: Value, is_vector: bool) -> Iterator[Place]:
        if is_vector:
            return self.vectors(axis, 0, stop, sizes.symbol())
        return (self.at({axis: index}) for index in self.code.range(0, stop))

    def address(self, access: Load) -> Value:
        """Of the element at this position, or of the first lane's, leaving out any shift."""
        offset: Integer = 0
        for axis, stride in access.strides.items():
            if not (isinstance(index := self.position.get(axis, 0), int) and index == 0):
                offset = offset + index * self.request.size(stride)
        start = self.request.pointer(Address(access.buffer, access.offset))
        return start.at(offset, stored_type(access.buffer.dtype))

    def stored(self, term: Term, dtype: np.dtype) -> Value:
        """Its bits in a buffer of this type. A copy keeps every one, such as those of a half-precision NaN."""
        if isinstance(term, Load) and term.buffer.dtype == dtype:
            return self._read(term)
        return packed(self.value(term), dtype)

    def store_interleaved(self, target: Load, planes: Sequence[Value]) -> None:
        """The first lane of each, then the second of each, and so on."""
        count, lanes = len(planes), self.lanes
        joined = [plane.splat(lanes) for plane in planes]
        while len(joined) > 1:
            pairs = itertools.zip_longest(joined[::2], joined[1::2])
            joined = [a.shuffled(range(2 * a.type.lanes), b) for a, b in pairs]
        mask = None if self.mask is None else self.mask.shuffled([index // count for index in range(count * lanes)])
        picks = [plane * lanes + lane for lane in range(lanes) for plane in range(count)]
        self.address(target).store(joined[0].shuffled(picks), mask)

    def store(self, target: Load, term: Term) -> None:
        bits = self.stored(term, target.buffer.dtype)
        guard, shift = (None if part is None else self.value(part) for part in (target.guard, target.shift))
        if self.vector_axis is None:
            with contextlib.nullcontext() if guard is None else self.code.when(guard):
                self.address(target).at(0 if shift is None else shift, bits.type).store(bits)
        else:
            for pointers in self._pointers(target, shift):
                pointers.store(bits.splat(self.lanes), self._masked(guard))

    def _masked(self, guard: Value | None) -> Value | None:
        return guard if self.mask is None else self.mask if guard is None else self.mask & guard

    def _compute(self, term: Term) -> Value:
        code = self.code
        if isinstance(term, terms.Constant):
            return code.value(term.value, type_of(term.dtype))
        if isinstance(term, terms.SizeOf):
            return code.value(self.request.size(term.size))
        if isinstance(term, terms.Position):
            start = code.value(self.position.get(term.axis, 0))
            return start + code.value(list(range(self.lanes))) if term.axis == self.vector_axis else start
        if isinstance(term, Load):
            return unpacked(self._read(term), term.buffer.dtype)
        if isinstance(term, Reduce):
            return self._reduce(term)
        operands = [self.value(part) for part in term.parts]
        if isinstance(term, terms.Convert):
            return unpacked(packed(operands[0], term.target), term.target)
        if isinstance(term, terms.Check):
            self._check(term, *operands)
            return operands[0]
        assert isinstance(term, terms.Apply)
        return FUNCTIONS[term.function](*operands)

    def _read(self, access: Load) -> Value:
        code, type_ = self.code, stored_type(access.buffer.dtype)
        guard, shift = (None if term is None else self.value(term) for term in (access.guard, access.shift))
        if self.vector_axis not in access.axes:
            pointer = self.address(access).at(0 if shift is None else shift, type_)
            return (pointer if guard is None else code.select(guard, pointer, self._zeros())).load(type_)
        if isinstance(access, Lookup):
            # Faster than a gather, which takes its addresses apart in 64 bits.
            indices, table = self.value(access.index), self.address(access)
            found = code.value(0, type_.by(self.lanes))
            for lane in range(self.lanes):
                found = found.with_lane(lane, table.at(indices.lane(lane).to(I64), type_).load(type_))
            return found
        result = code.variable(0, type_.by(self.lanes))
        for pointers in self._pointers(access, shift):
            if guard is not None and guard.type.lanes == pointers.type.lanes == 1:
                # A masked load takes hundreds of cycles where it points at a page that is not there.
                result.value = code.select(guard, pointers, self._zeros()).load(type_.by(self.lanes), self.mask)
            else:
                result.value = pointers.load(type_.by(self.lanes), self._masked(guard))
        return result.value

    def _zeros(self) -> Value:
        self.code.module.declarations["zeros"] = (
            f"@zeros = private constant [{MOST_LANES} x i64] zeroinitializer, align 64"
        )
        return Value(self.code, POINTER, "@zeros")

    def _pointers(self, access: Load, shift: Value | None) -> Iterator[Value]:
        """One pointer where the lanes are adjacent, else one per lane. For a stride that may be 1, each in a branch."""
        assert self.vector_axis is not None
        code, type_ = self.code, stored_type(access.buffer.dtype)
        stride = self.request.size(access.strides.get(self.vector_axis, 0))
        first = self.address(access).at(0 if shift is None else shift, type_)
        steps = code.value(list(range(self.lanes)))
        if isinstance(stride, int) or first.type.lanes > 1:
            is_adjacent = first.type.lanes == 1 and stride == 1
            yield first if is_adjacent else first.at(steps * stride, type_)
            return
        with code.when(stride.equals(1)):
            yield first
        with code.when(~stride.equals(1)):
            yield first.at(steps * stride, type_)

    def _check(self, check: terms.Check, condition: Value, *details: Value) -> None:
        code, table = self.code, self.request.table
        failed = ~condition if self.mask is None or condition.type.lanes == 1 else ~condition & self.mask
        with code.when(code.any(failed)), code.when(table.at(Header.STATUS).claim(self.request.word(check))):
            for lane in code.range(0, failed.type.lanes):
                backwards = failed.type.lanes - 1 - lane
                with code.when(failed.lane(backwards)):
                    for number, detail in enumerate(details):
                        table.at(Header.FIRST_DETAIL + number).store(detail.lane(backwards).to(I64))

    def _reduce(self, term: Reduce) -> Value:
        code, combine = self.code, FUNCTIONS[term.function]
        extents = terms.merged(term.extents, [term.body])
        follows_lanes = self.vector_axis in term.axes
        own_axis = None if follows_lanes else axis_to_vectorise(term)
        start = self.value(term.start)
        total = code.variable(start.splat(self.lanes if follows_lanes or own_axis is not None else 1))
        # Each step waits for the last, and an extreme is four times as quick if a NaN is passed on by another variable.
        is_extreme = term.function in ("minimum", "maximum") and term.dtype.kind == "f"
        not_a_number = code.variable(total.value) if is_extreme else None
        self.hoist(term.body, list(term.extents))
        outer = self.at({})
        if not follows_lanes:
            outer.vector_axis, outer.mask = None, None
        places = outer.nest(extents, own_axis)
        if term.limit is not None:
            places = outer._until(next(iter(term.extents)), self.value(term.limit), own_axis is not None)
        for place in places:
            body, mask = term.body, None if own_axis is None else place.mask
            if not_a_number:
                # A lane that is left out reads as the total.
                x = place.value(body) if mask is None else code.select(mask, place.value(body), total.value)
                not_a_number.value = code.select(x.equals(x), not_a_number.value, x)
                total.value = getattr(code, term.function)(total.value, x)
                continue
            if term.function == "add" and body.dtype.kind == "f" and getattr(body, "function", "") == "multiply":
                combined = code.multiply_add(place.value(body.parts[0]), place.value(body.parts[1]), total.value)
            else:
                combined = combine(total.value, place.value(body))
            total.value = combined if mask is None else code.select(mask, combined, total.value)
        if not_a_number:
            total.value = code.select(not_a_number.value.equals(not_a_number.value), total.value, not_a_number.value)
        return total.value if own_axis is None else across(total.value, combine)


def axis_to_vectorise(term: Reduce) -> int | None:
    """The reduction's own fastest axis, if it is long and its elements are adjacent."""
    extents = terms.merged(term.extents, [term.body])
    axis = next(reversed(extents), None)
    if axis is None or sizes.typical(extents[axis]) < 2 * SHORTEST_VECTOR:
        return None
    strides = [each.strides.get(axis) for each in terms.walk(term.body) if isinstance(each, Load)]
    return axis if 1 in strides else None
