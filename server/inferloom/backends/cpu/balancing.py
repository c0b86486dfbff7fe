"""Prepares A for pairing: scales each row to a root mean square of 1, and sums the products of its pairs.

Where tiles read a few rows as one stream, the groups follow the rows of the whole batch, as the tiles do. So a request
may start in the middle of one, and every row's place is noted.

    group 0    .  .  r0 r1 r2 | .  .  r0 r1 r2 | ...        a vector of each row, then the next vector of each
    group 1    r3 r4 r5 r6 r7 | r3 r4 r5 r6 r7 | ...
"""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from inferloom.backends.cpu.abi import Generator, Kernel
from inferloom.backends.cpu.builder import F32, F64, Value
from inferloom.backends.cpu.elements import Place
from inferloom.backends.cpu.functions import across
from inferloom.backends.cpu.tiles import Tiles
from inferloom.backends.lowering.binding import Address
from inferloom.backends.lowering.terms import FLOAT32, INDEX, Load, load, merged
from inferloom.backends.lowering.views import Buffer, View
from inferloom.graph import sizes
from inferloom.graph.sizes import Size

_ROW_WORK, _ROWS_AT_ONCE = 16, 5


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
        # A row is one chain of steps that wait for each other, so each pass takes a few rows before the next begins.
        for top in code.range(low, high, _ROWS_AT_ONCE):
            bottom = code.minimum(top + _ROWS_AT_ONCE, high)
            for row in code.range(top, bottom):
                place, member = start.located(row, extents), (row + lead) % group
                place.address(result.place).store((row + lead - member) * (result.depth + lanes) + member * lanes)
                _weigh(tiles, place, place.address(source), depth, request.pointer(by_depth), result)
            for row in code.range(top, bottom):
                _normalise(tiles, start.located(row, extents), result)
    count = sizes.product(rows.values())
    kernel = generator.finish("balance", count, count * (result.depth * _ROW_WORK))
    kernel.cost = (0, count * (4 * (depth + result.depth)))
    return kernel


def _parts(tiles: Tiles) -> int:
    """So many vectors hold whole periods, and are computed abreast."""
    return 3 if tiles.period == 3 else 2


def _kept(place: Place, result: Balanced) -> Value:
    return place.address(result.a).at(place.address(result.place).load(), F32)


def _weigh(tiles: Tiles, place: Place, given: Value, depth: int, factors: Value, result: Balanced) -> None:
    """Keeps a row times the factors of the depth. Notes its scale, and for now the inverse in place of a sum."""
    code, lanes, vector, kept = place.code, place.lanes, F32.by(place.lanes), _kept(place, result)
    squares = [code.variable(0, F64.by(lanes)) for _ in range(_parts(tiles))]

    def take(k: Value, part: int, mask: Value | None = None) -> None:
        x = given.at(k, F32).load(vector, mask) * factors.at(k, F32).load(vector)
        kept.at(k * tiles.interleaved, F32).store(x)
        squares[part].value = code.multiply_add(x.to(F64), x.to(F64), squares[part].value)

    whole = depth - depth % (len(squares) * lanes)
    for k in code.range(0, whole, len(squares) * lanes):
        for part in range(len(squares)):
            take(k + part * lanes, part)
    for part, start in enumerate(range(whole, result.depth, lanes)):
        take(code.value(start), part, place.first_lanes(depth - start))
    mean = across(functools.reduce(Value.__add__, (each.value for each in squares)), Value.__add__) * (1 / depth)
    scale = code.maximum(code.intrinsic("sqrt", mean).to(F32), 1e-37)
    place.address(result.scale).store(code.select(mean.equals(0), 0.0, scale))
    place.address(result.pair_sums[0]).store(1.0 / scale)


def _normalise(tiles: Tiles, place: Place, result: Balanced) -> None:
    code, lanes, vector, kept = place.code, place.lanes, F32.by(place.lanes), _kept(place, result)
    inverse, parts, starts = place.address(result.pair_sums[0]).load(F32), _parts(tiles), pair_starts(tiles)
    steps = [[(part * lanes + lane) % tiles.period for lane in range(lanes)] for part in range(parts)]
    products = [code.variable(0, vector) for _ in range(parts)]
    for k in code.range(0, result.depth, parts * lanes):
        homes = [kept.at((k + part * lanes) * tiles.interleaved, F32) for part in range(parts)]
        scaled = [home.load(vector) * inverse for home in homes]
        for part, x in enumerate(scaled):
            homes[part].store(x)
            partners = [lane + (step in starts) for lane, step in enumerate(steps[part])]
            following = x.shuffled(partners, scaled[(part + 1) % parts])
            products[part].value = code.multiply_add(x, following, products[part].value)
    for start, note in zip(starts, result.pair_sums, strict=True):
        own = (
            each.value * code.value([float(step == start) for step in steps[part]], F32)
            for part, each in enumerate(products)
        )
        place.address(note).store(across(functools.reduce(Value.__add__, own), Value.__add__))
