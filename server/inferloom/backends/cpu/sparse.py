"""Products that skip the zeros of A, which are half or more of what a ReLU gives.

    row 0    .4   0   0  .9   0  .1             Neighbouring pixels have their zeros in much the same channels. So each
    row 1    .5   0   0   0   0  .2             tile of rows gets a list of the steps at which any of them is not zero,
    row 2     0   0  .1  .7   0  .2             and its microkernel takes only those.
    list      0       2   3       5

Adding a product of zero changes no sum, so a row has the same bits whatever rows share its tile.
"""

import functools
import math
import operator
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from inferloom.backends.cpu.abi import Request
from inferloom.backends.cpu.blocks import Multiplication
from inferloom.backends.cpu.builder import BYTE, I32, I64, POINTER, Integer, Value, divide_up
from inferloom.backends.cpu.elements import Place
from inferloom.backends.cpu.microkernels import STEP, Operands
from inferloom.backends.cpu.packing import is_finite, is_weights
from inferloom.backends.cpu.products import Blocking, ProductGenerator, Tile, evenly
from inferloom.backends.cpu.target import Target
from inferloom.backends.cpu.tiles import row_tiles
from inferloom.backends.lowering.binding import Address
from inferloom.backends.lowering.launches import Launch, Product
from inferloom.backends.lowering.terms import FLOAT32, INDEX, Apply, Constant, Load, Term
from inferloom.backends.lowering.views import Buffer, View
from inferloom.graph import sizes

# Below these, making the lists and ending them at unforeseen places costs more than skipping saves.
_LEAST_CHANNELS, _FEWEST_COLUMNS = 48, 64
# The lists of a block lie in a worker's own memory.
_MOST_DEPTH = 2**13
# Its tiles read B too fast for the second-level cache, so a slab fits the first.
_SLAB_DEPTH, _BLOCK = 128, 240
# Steps are listed eight at a time. For each mask of them, those that are set come first.
_EIGHT = 8
# A list with more of every eight steps than this is no faster than taking them all.
_MOST_EIGHTHS = 7
_LISTS = np.array([np.argsort([not mask >> k & 1 for k in range(_EIGHT)], stable=True) for mask in range(256)], "u2")


def rectified(launches: Iterable[object]) -> set[Buffer]:
    """Those that hold the result of a ReLU, capped or not, or a copy of one."""
    found: set[Buffer] = set()

    def is_rectified(term: Term) -> bool:
        if isinstance(term, Load):
            return term.buffer in found
        if not isinstance(term, Apply) or term.function not in ("maximum", "minimum"):
            return False
        x, bound = term.parts
        return is_rectified(x) if term.function == "minimum" else isinstance(bound, Constant) and bound.value == 0

    for launch in launches:
        if isinstance(launch, Launch) and is_rectified(launch.term):
            found.add(launch.target.buffer)
    return found


def suits_skipping(product: Product, target: Target) -> bool:
    b: Any = product.b
    return (
        target.skips_zeros
        and b.dtype == product.a.buffer.dtype == FLOAT32
        and is_weights(b)
        and (product.batch_rank, b.shape[0]) == (0, 1)
        and sizes.typical(product.depth) >= _LEAST_CHANNELS
        and b.shape[-1] >= _FEWEST_COLUMNS
        and math.prod(b.shape[1:-1]) <= _MOST_DEPTH
        # Zero times an infinite weight is NaN.
        and is_finite(b.array())
    )


class SparseGenerator(ProductGenerator):
    largest_literal = 1

    def __init__(self, given: Multiplication, table: Address) -> None:
        self._channels, tiles = sizes.typical(given.depth), given.tiles
        depth = evenly(divide_up(self._channels, _EIGHT), _SLAB_DEPTH // _EIGHT) * _EIGHT
        launch = replace(given.launch, name=f"{given.launch.name} (sparse)")
        super().__init__(given._replace(launch=launch), table, Blocking(_BLOCK, 1, depth))
        self._lists = self.scratch(_MOST_DEPTH * self._block // tiles.rows + _EIGHT, _LISTS.dtype)
        # Where a list starts and ends, by its slab and its tile's first row.
        self._bounds = self.scratch(self._taps * divide_up(self._channels, depth) * self._block * 2, INDEX)

    def _begin_block(self, count: Value) -> None:
        code, anyone, depth = self.code, self.any_request(), self._blocking.depth
        lists, end = anyone.pointer(Address(View.of(_LISTS, "lists of masks").buffer)), code.variable(0)
        for tap in code.range(0, self._taps):
            for top, height in row_tiles(self._tiles, count):
                slots = (top + code.minimum(row, height - 1) for row in range(self._tiles.rows))
                rows = [self._pointers.at(tap * self._block + slot).load(POINTER) for slot in slots]
                for k in code.range(0, channels := anyone.size(self._channels), depth):
                    (bounds := self._bounds_of(top, tap, k)).store(end.value)
                    length = code.minimum(channels - k, depth)
                    for piece in Place(code, anyone, _EIGHT).vectors(-1, 0, length, self._channels):
                        step = piece.position[-1]
                        bits = (row.at(k + step, I32).load(I32.by(_EIGHT), piece.mask) for row in rows)
                        mask = (~functools.reduce(operator.or_, bits).equals(0)).viewed(BYTE).to(I64)
                        self._lists.at(end.value, STEP).store(
                            lists.at(mask * _EIGHT, STEP).load(STEP.by(_EIGHT)) + code.value(step).to(STEP)
                        )
                        end.value += code.intrinsic("ctpop", mask)
                    bounds.at(1).store(end.value)

    def _bounds_of(self, top: Value, tap: Integer, k: Integer) -> Value:
        return self._bounds.at((top + (k // self._blocking.depth * self._taps + tap) * self._block) * 2)

    def _call(self, request: Request, tile: Tile, vectors: Value, operands: Operands) -> None:
        code, bounds = self.code, self._bounds_of(tile.top, tile.tap, tile.k)
        first, end = (bounds.at(word).load() for word in (0, 1))
        is_short = (end - first) * _EIGHT < operands.depth * _MOST_EIGHTHS
        steps = code.select(is_short, self._lists.at(first, STEP), 0)
        super()._call(
            request,
            tile,
            vectors,
            operands._replace(steps=steps, depth=code.select(is_short, end - first, operands.depth)),
        )
