"""The kernel for paired products. It first balances a block's rows into the worker's own memory.

Balancing scales a row to a root mean square of 1, and sums the products of its pairs. Where tiles read a few rows as
one stream, the whole block is one, whatever requests its rows come from:

    r0 r1 r2 r3 r4 | r0 r1 r2 r3 r4 | ... | r5 r6 r7 r8 r9 | ...        a vector of each row, then the next of each
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from inferloom.backends.cpu.blocks import Multiplication
from inferloom.backends.cpu.builder import F32, F64, POINTER, Type, Value
from inferloom.backends.cpu.elements import Place
from inferloom.backends.cpu.functions import across
from inferloom.backends.cpu.products import Blocking, ProductGenerator
from inferloom.backends.cpu.tiles import Tiles
from inferloom.backends.lowering.binding import Address
from inferloom.backends.lowering.terms import FLOAT32, Term

_ROWS_AT_ONCE = 5
# Of a block's balanced rows.
_MOST_ELEMENTS = 3 * 2**18
# A sum of squares beyond this, or below its inverse, is taken again in float64.
_WILDEST = 1e30


def pair_starts(tiles: Tiles) -> range:
    """The steps of a period at which some vector's pair begins."""
    return range(0, tiles.period - 1, 2)


def padded_depth(tiles: Tiles, depth: int) -> int:
    return depth + -depth % (_parts(tiles) * tiles.lanes)


class Balancing(NamedTuple):
    """`by_depth` holds a factor for each step of A's `depth`, which comes before the row's own."""

    depth: int
    by_depth: Address
    # What stands in the epilogue for a row's scale, and for each of its sums of pairs.
    notes: Sequence[Term]


class PairedGenerator(ProductGenerator):
    def __init__(self, given: Multiplication, table: Address, balancing: Balancing) -> None:
        tiles, self._balancing = given.tiles, balancing
        # A vector between rows that are read side by side keeps them from meeting in the same sets of the cache.
        self._row_step = padded_depth(tiles, balancing.depth) + tiles.lanes * (tiles.interleaved == 1)
        blocking = Blocking.of(given)
        blocking = blocking._replace(rows=min(blocking.rows, _MOST_ELEMENTS // self._row_step))
        launch = replace(given.launch, name=f"{given.launch.name} (paired)")
        super().__init__(given._replace(launch=launch), table, blocking)
        self._balanced = self.scratch(self._block * self._row_step, FLOAT32)
        self._notes = self.scratch(self._block * len(balancing.notes), FLOAT32)

    def _begin_block(self, count: Value) -> None:
        code, tiles, anyone, group = self.code, self._tiles, self.any_request(), self._tiles.interleaved
        depth, by_depth, _ = self._balancing
        for top in code.range(0, count, _ROWS_AT_ONCE):
            # Beyond the end, the last row is computed again. A block has room for it, since it holds whole tiles.
            given = [
                self._pointers.at(code.minimum(top + row, count - 1)).load(POINTER) for row in range(_ROWS_AT_ONCE)
            ]
            homes = []
            for row in range(_ROWS_AT_ONCE):
                member = row % group
                homes.append(self._balanced.at((top + (row - member)) * self._row_step + member * tiles.lanes, F32))
                self._pointers.at(top + row).store(homes[-1])
            some = _Rows(tiles, Place(code, anyone, tiles.lanes), given, anyone.pointer(by_depth), depth)
            scales, inverses = _scales(some)
            for row, notes in enumerate(zip(scales, *_normalise(some, inverses, homes), strict=True)):
                for number, note in enumerate(notes):
                    self._note(top + row, number).store(note)

    def _recall(self, slot: Value) -> Place:
        notes = {term: self._note(slot, number).load(F32) for number, term in enumerate(self._balancing.notes)}
        return super()._recall(slot).at({}, notes)

    def _note(self, slot: Value, number: int) -> Value:
        return self._notes.at(slot * len(self._balancing.notes) + number, F32)


class _Rows(NamedTuple):
    """A row is one chain of steps that wait for each other, so a few run abreast."""

    tiles: Tiles
    place: Place
    given: list[Value]
    factors: Value
    depth: int

    def turns(self, parts: int) -> Iterator[tuple[Value, list[list[Value]]]]:
        """Along the depth, so many vectors of each row times their factors. The last are filled with zeros."""
        code, lanes, vector = self.factors.function, self.tiles.lanes, F32.by(self.tiles.lanes)

        def weighed(k: Value, masks: Sequence[Value | None]) -> list[list[Value]]:
            steps = [(k + part * lanes, mask) for part, mask in enumerate(masks)]
            return [
                [row.at(at, F32).load(vector, mask) * self.factors.at(at, F32).load(vector) for at, mask in steps]
                for row in self.given
            ]

        whole = self.depth - self.depth % (parts * lanes)
        for k in code.range(0, whole, parts * lanes):
            yield k, weighed(k, [None] * parts)
        if whole < self.depth:
            masks = [self.place.first_lanes(self.depth - whole - part * lanes) for part in range(parts)]
            yield code.value(whole), weighed(code.value(whole), masks)

    def squares(self, type_: Type) -> list[Value]:
        code = self.factors.function
        totals = [code.variable(0, type_.by(self.tiles.lanes)) for _ in self.given]
        for _, rows in self.turns(1):
            for total, (x,) in zip(totals, rows, strict=True):
                total.value = code.multiply_add(x.to(type_), x.to(type_), total.value)
        return [across(total.value, Value.__add__).to(F64) for total in totals]


def _parts(tiles: Tiles) -> int:
    """So many vectors hold whole periods."""
    return math.lcm(tiles.period, tiles.lanes) // tiles.lanes


def _scales(rows: _Rows) -> tuple[list[Value], list[Value]]:
    """Each row's, and its inverse."""
    code, scales, inverses = rows.factors.function, [], []
    totals = [code.variable(each) for each in rows.squares(F32)]
    are_tame = [(each.value > 1 / _WILDEST) & (each.value < _WILDEST) for each in totals]
    with code.when(~reduce(Value.__and__, are_tame)):
        for total, is_tame, wide in zip(totals, are_tame, rows.squares(F64), strict=True):
            total.value = code.select(is_tame, total.value, wide)
    for total in totals:
        scale = code.maximum(code.intrinsic("sqrt", total.value * (1 / rows.depth)).to(F32), 1e-37)
        scales.append(code.select(total.value.equals(0), 0.0, scale))
        inverses.append(1.0 / scale)
    return scales, inverses


def _normalise(rows: _Rows, inverses: list[Value], homes: list[Value]) -> Iterator[list[Value]]:
    """Stores the rows. For each start of pairs, it gives every row's sum of those."""
    code, tiles, lanes = rows.factors.function, rows.tiles, rows.tiles.lanes
    parts, starts = _parts(tiles), pair_starts(tiles)
    steps = [[(part * lanes + lane) % tiles.period for lane in range(lanes)] for part in range(parts)]
    products = [[code.variable(0, F32.by(lanes)) for _ in steps] for _ in homes]
    for k, weighed in rows.turns(parts):
        for vectors, inverse, home, totals in zip(weighed, inverses, homes, products, strict=True):
            scaled = [x * inverse for x in vectors]
            for part, x in enumerate(scaled):
                home.at((k + part * lanes) * tiles.interleaved, F32).store(x)
                partners = [lane + (step in starts) for lane, step in enumerate(steps[part])]
                following = x.shuffled(partners, scaled[(part + 1) % parts])
                totals[part].value = code.multiply_add(x, following, totals[part].value)
    for start in starts:
        own = [code.value([float(step == start) for step in each], F32) for each in steps]
        pairs = ((total.value * mask for total, mask in zip(totals, own, strict=True)) for totals in products)
        yield [across(reduce(Value.__add__, each), Value.__add__) for each in pairs]
