"""Convolutions by Winograd's method, in the patches that patches.py chooses.

    for each block of patches                   blocks by panels are shared out between tasks
        transform each patch of the input       B' d B
        for each panel of filters
            for each point of a patch           a matrix product over the channels, with the filters' G g G'
            transform each patch's sums back    A' s A, then the launch's term, and the store

Everything between the input and the store stays in a worker's own cache. A NaN spreads to its whole patch.

The sums of a quantised convolution are exact, and four times too large.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from inferloom.backends.cpu.abi import Kernel
from inferloom.backends.cpu.blocks import Blocked, Multiplication
from inferloom.backends.cpu.builder import F32, POINTER, Integer, Value, divide_up
from inferloom.backends.cpu.elements import Place
from inferloom.backends.cpu.functions import packed, stored_type, type_of, unpacked
from inferloom.backends.cpu.microkernels import WORD, Operands
from inferloom.backends.cpu.patches import Patch
from inferloom.backends.cpu.tiles import prefetching_tiles
from inferloom.backends.lowering.binding import Address
from inferloom.backends.lowering.terms import FLOAT32, INDEX, load, working_type
from inferloom.graph import sizes

# A block is whole tiles, tall or not. It has more of them, up to a point, if its transformed inputs stay this few.
_BLOCK, _LARGEST_BLOCK, _CACHED_INPUTS = 24, 96, 2**15


def winograd_kernel(given: Multiplication, table: Address, patch: Patch) -> Kernel:
    return _Winograd(given, table, patch).write()


class _Winograd(Blocked):
    def __init__(self, given: Multiplication, table: Address, patch: Patch) -> None:
        product: Any = given.launch.core
        self._image, self._sides, lanes = product.image[0], given.launch.target.shape, given.tiles.lanes
        self._cuts, self._window = dict(enumerate(patch, 2)), dict(enumerate(product.image[1], 2))
        self._points, self._pieces = math.prod(cut.span for cut in patch), math.prod(cut.pieces for cut in patch)
        # Memory is counted in words of 32 bits, which hold two transformed inputs unless those are float32.
        self._words = sizes.typical(given.depth)
        self._depth = divide_up(self._pieces * self._words, lanes) * lanes + lanes * (self._words % lanes > 0)
        rows = {axis: cut.patches(self._sides[axis], self._window[axis].dilation) for axis, cut in self._cuts.items()}
        block = min(max(_CACHED_INPUTS // (_BLOCK * self._points * self._depth), 1) * _BLOCK, _LARGEST_BLOCK)
        super().__init__(given, table, {0: self._sides[0]} | rows, block)
        self._sum = type_of(given.tiles.dtype)
        self._vector = self._sum.by(lanes)
        # The extra vector keeps the patches out of each other's sets in the cache.
        self._input_step, self._sum_step = (self._points * each + lanes for each in (self._depth, self._width))
        self._inputs, self._sums = (self.scratch(block * each, FLOAT32) for each in (self._input_step, self._sum_step))
        self._results = self.scratch(math.prod(cut.m for cut in patch) * self._width, FLOAT32)
        self._pointers, self._pixels = self.scratch(block, INDEX), self.scratch(self._points, INDEX)

    def write(self) -> Kernel:
        code, tiles, width, anyone, points = self.code, self._tiles, self._width, self.any_request(), self._points
        filters, depth = anyone.pointer(Address(self._given.panels.buffer)), self._pieces * self._words
        for count, first, last in self._batch_blocks(anyone.size(self._given.panels.shape[1])):
            for panel in code.range(first, last):
                used = code.minimum(anyone.size(self._columns) - panel * width, width)
                vectors = divide_up(used, tiles.lanes)
                for point in code.range(0, points):
                    slab = filters.at((panel * points + point) * (depth * width), F32)
                    later = slab.at(depth * width, F32)
                    for row, height, ahead, pace in prefetching_tiles(tiles, count, vectors, 1, depth, later, width):
                        a = (self._pointers.at(row), 1, 1, point * self._depth, depth)
                        sums = self._sums.at(row * self._sum_step + point * width, F32)
                        operands = Operands(*a, slab, width, sums, self._sum_step, 0, ahead, pace)
                        tiles.call(anyone.pointer(self._table), height, vectors, operands)
                for slot in code.range(0, count):
                    self._finish(slot, panel * width, used)
        patches = sizes.product(self._rows.values())
        work = patches * (points * self._pieces) * self._product.depth * self._columns
        return self.finish(f"{self._launch.name} (Winograd)", patches, work)

    def _corner(self, patch: Place, axis: int) -> Integer:
        """Of a patch's results."""
        index, dilation, m = patch.position[axis], self._window[axis].dilation, self._cuts[axis].m
        return index if m == 1 else index // dilation * (m * dilation) + index % dilation

    def _begin_row(self, place: Place, slot: Value) -> None:
        code, matrices = self.code, [cut.matrices()[0] for cut in self._cuts.values()]
        dtype, channels = self._product.a.buffer.dtype, sizes.typical(self._product.depth)
        kept = dtype if self._tiles.storage == WORD else FLOAT32
        stored = stored_type(dtype).by(self.target.lanes(8 * working_type(dtype).itemsize))
        self._pointers.at(slot).store(patch := self._inputs.at(slot * self._input_step, F32))
        for piece in code.range(0, self._pieces):
            self._find_pixels(place, piece)
            for part in Place(code, place.request, stored.lanes).vectors(-1, 0, channels, channels):
                channel = part.position[-1]
                pixels = (self._pixels.at(number).load(POINTER).at(channel, stored) for number in range(self._points))
                values = _transformed(matrices, [unpacked(each.load(stored, part.mask), dtype) for each in pixels])
                first = patch.at(piece * channels + channel, stored_type(kept))
                for point, value in enumerate(values):
                    first.at(point * self._depth, F32).store(packed(value, kept))

    def _find_pixels(self, place: Place, piece: Value) -> None:
        code, request, x = self.code, place.request, self._image
        starts = {
            axis: self._corner(place, axis)
            - request.size(slide.before)
            + piece * (cut.r * slide.dilation * (cut.pieces > 1))
            for (axis, slide), cut in zip(self._window.items(), self._cuts.values(), strict=True)
        }
        pointer = code.variable(self._pixels)
        for steps in place.nest({axis: cut.span for axis, cut in self._cuts.items()}):
            at = {axis: start + steps.position[axis] * self._window[axis].dilation for axis, start in starts.items()}
            is_inside = functools.reduce(
                operator.and_, [(at[axis] >= 0) & (at[axis] < request.size(x.shape[axis])) for axis in at]
            )
            pixel = place.at(at).address(load(x, [0, None, *at]))
            pointer.value.store(code.select(is_inside, pixel, request.pointer(self._given.padding)))
            pointer.value = pointer.value.at(1)

    def _finish(self, slot: Value, first_column: Value, used: Value) -> None:
        code, width, place = self.code, self._width, self._recall(slot)
        for column in code.range(0, used, self._tiles.lanes):
            start = self._sums.at(slot * self._sum_step + column, F32)
            sums = [start.at(point * width, F32).load(self._vector) for point in range(self._points)]
            for number, value in enumerate(_transformed([cut.matrices()[2] for cut in self._cuts.values()], sums)):
                self._results.at(column + number * width, F32).store(value if self._sum == F32 else value >> 2)
        corner, results = {axis: self._corner(place, axis) for axis in self._cuts}, code.variable(self._results)
        for steps in place.nest({axis: cut.m for axis, cut in self._cuts.items()}, unrolls=False):
            at = {axis: start + steps.position[axis] * self._window[axis].dilation for axis, start in corner.items()}
            with code.when(
                functools.reduce(operator.and_, [at[axis] < place.request.size(self._sides[axis]) for axis in at])
            ):
                self._store_row(place.at(at), results.value, first_column, used, width)
            results.value = results.value.at(width, F32)


def _transformed(matrices: Sequence[np.ndarray], values: Sequence[Value]) -> list[Value]:
    """A block of values, listed with its last axis fastest, multiplied along each axis by that one's matrix."""
    for matrix in matrices:
        lines = len(values) // matrix.shape[1]
        values = [each for line in range(lines) for each in _multiplied(matrix, values[line::lines])]
    return list(values)


def _multiplied(matrix: np.ndarray, values: Sequence[Value]) -> list[Value]:
    """Points come in opposite pairs, so rows or columns differ only in every other sign, and share their halves."""
    values, matrix, results = list(values), matrix.copy(), []
    for column in _mirrored(matrix.T):
        pair = values[column : column + 2]
        values[column : column + 2] = pair[0] + pair[1], pair[0] - pair[1]
        matrix[1::2, column] = matrix[::2, column + 1] = 0
        matrix[1::2, column + 1] *= -1
    mirrored, is_even = _mirrored(matrix), np.arange(len(values)) % 2 == 0
    for number, row in enumerate(matrix):
        if number in mirrored:
            even, odd = _combination(row * is_even, values), _combination(row * ~is_even, values)
            results += [even + odd, even - odd]
        elif number - 1 not in mirrored:
            results.append(_combination(row, values))
    return results


def _mirrored(matrix: np.ndarray) -> list[int]:
    """The rows that the next one repeats, but for the signs of its odd elements."""
    differences = np.abs(matrix[:-1] * (-1) ** np.arange(matrix.shape[1]) - matrix[1:]).max(1)
    return [row for row in range(1, len(matrix) - 2, 2) if differences[row] < 1e-12]


def _combination(factors: np.ndarray, values: Sequence[Value]) -> Value:
    pairs = sorted(
        ((float(factor), value) for factor, value in zip(factors, values, strict=True) if abs(factor) > 1e-12),
        key=lambda pair: pair[0] != 1,
    )
    total = pairs[0][1] if pairs[0][0] == 1 else pairs[0][1] * pairs[0][0]
    for factor, value in pairs[1:]:
        total = (
            total + value
            if factor == 1
            else total - value
            if factor == -1
            else total.function.multiply_add(value, factor, total)
        )
    return total
