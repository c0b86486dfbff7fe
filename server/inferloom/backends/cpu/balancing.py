"""Prepares A for pairing: scales each row to a root mean square of 1, and sums the products of its pairs.

Where tiles read a few rows as one stream, the groups follow the rows of the whole batch, as the tiles do. So a request
may start in the middle of one, and every row's place is noted.

    group 0    .  .  r0 r1 r2 | .  .  r0 r1 r2 | ...        a vector of each row, then the next vector of each
    group 1    r3 r4 r5 r6 r7 | r3 r4 r5 r6 r7 | ...
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from inferloom.backends.cpu.abi import Generator, Kernel
from inferloom.backends.cpu.builder import F32, F64, Type, Value
from inferloom.backends.cpu.elements import Place
from inferloom.backends.cpu.functions import across
from inferloom.backends.cpu.tiles import Tiles
from inferloom.backends.lowering.binding import Address
from inferloom.backends.lowering.terms import FLOAT32, INDEX, Load, load, merged
from inferloom.backends.lowering.views import Buffer, View
from inferloom.graph import sizes
from inferloom.graph.sizes import Size

_ROW_WORK, _ROWS_AT_ONCE = 16, 5
# A sum of squares beyond this, or below its inverse, is taken again in float64.
_WILDEST = 1e30


def pair_starts(tiles: Tiles) -> range:
    """The steps of a period at which some vector's pair begins."""
    return range(0, tiles.period - 1, 2)


class Balanced(NamedTuple):
    """The prepared rows, padded with zeros to `depth`, and what the epilogue needs of each."""

    depth: int
    a: Load
    place: Load
    scale: Load
    pair_sums: list[Load]

    @staticmethod
    def of(tiles: Tiles, rows: Mapping[int, Size], depth: int) -> "Balanced":
        depth += -depth % (_parts(tiles) * tiles.lanes)
        # Whole vectors between groups keep them from meeting in the same sets of the cache.
        room = (sizes.product(rows.values()) + 2 * (tiles.interleaved - 1)) * (depth + tiles.lanes)
        place = load(View.dense(INDEX, tuple(rows.values())), list(rows))
        notes = View.dense(FLOAT32, (*rows.values(), count := 1 + len(pair_starts(tiles))))
        scale, *pair_sums = (load(replace(notes, offset=number), [*rows, None]) for number in range(count))
        return Balanced(depth, Load(Buffer(FLOAT32, room), 0, {}, shift=place), place, scale, pair_sums)


def balancing_kernel(
    tiles: Tiles, rows: Mapping[int, Size], source: Load, depth: int, by_depth: Address, result: Balanced
) -> Kernel:
    """`by_depth` holds a factor for each step of the depth, which comes before the row's own."""
    generator, lanes, group = Generator(tiles.target), tiles.lanes, tiles.interleaved
    code, extents = generator.code, merged(rows, [source, result.place])
    first, last = generator.share(generator.units)
    in_batch = code.variable(first)
    for request, low, high in generator.spans(first, last):
        start, lead = Place(code, request, lanes), (in_batch.value - low) % group
        in_batch.value += high - low
        for top in code.range(low - (low + lead) % group, high, _ROWS_AT_ONCE):
            places, homes = [], []
            for step in range(_ROWS_AT_ONCE):
                # Beyond the ends, the first and the last row are computed again.
                row = code.minimum(code.maximum(top + step, low), high - 1)
                member, place = (row + lead) % group, start.located(row, extents)
                offset = (row + lead - member) * (result.depth + lanes) + member * lanes
                place.address(result.place).store(offset)
                places.append(place)
                homes.append(place.address(result.a).at(offset, F32))
            some = _Rows(tiles, places, [each.address(source) for each in places], request.pointer(by_depth), depth)
            _normalise(some, _inverse_scales(some, result), homes, result)
    count = sizes.product(rows.values())
    kernel = generator.finish("balance", count, count * (result.depth * _ROW_WORK))
    kernel.cost = (0, count * (4 * (depth + result.depth)))
    return kernel


class _Rows(NamedTuple):
    """A row is one chain of steps that wait for each other, so a few run abreast."""

    tiles: Tiles
    places: list[Place]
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
            masks = [self.places[0].first_lanes(self.depth - whole - part * lanes) for part in range(parts)]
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


def _inverse_scales(rows: _Rows, result: Balanced) -> list[Value]:
    """Notes the scales themselves."""
    code, inverses = rows.factors.function, []
    totals = [code.variable(each) for each in rows.squares(F32)]
    are_tame = [(each.value > 1 / _WILDEST) & (each.value < _WILDEST) for each in totals]
    with code.when(~reduce(Value.__and__, are_tame)):
        for total, is_tame, wide in zip(totals, are_tame, rows.squares(F64), strict=True):
            total.value = code.select(is_tame, total.value, wide)
    for place, total in zip(rows.places, totals, strict=True):
        scale = code.maximum(code.intrinsic("sqrt", total.value * (1 / rows.depth)).to(F32), 1e-37)
        place.address(result.scale).store(code.select(total.value.equals(0), 0.0, scale))
        inverses.append(1.0 / scale)
    return inverses


def _normalise(rows: _Rows, inverses: list[Value], homes: list[Value], result: Balanced) -> None:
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
    for start, note in zip(starts, result.pair_sums, strict=True):
        own = [code.value([float(step == start) for step in each], F32) for each in steps]
        for place, totals in zip(rows.places, products, strict=True):
            pairs = reduce(Value.__add__, (total.value * mask for total, mask in zip(totals, own, strict=True)))
            place.address(note).store(across(pairs, Value.__add__))
