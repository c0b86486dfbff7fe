"""3x3 convolutions by Winograd's method: m x m results from (m + 2)^2 multiplications a channel, instead of 9 m^2.

    for each block of patches                   blocks by panels are shared out between tasks
        transform each patch of the input       B' d B
        for each panel of filters
            for each of the (m + 2)^2 points    a matrix product over the channels, with the filters' G g G'
            transform each patch's sums back    A' s A, then the launch's term, and the store

Everything between the input and the store stays in a worker's own cache. A NaN spreads to its whole patch.

Quantised convolutions take m = 2, for which B', A' and 2 G are whole numbers. Their sums are exact, and four times too
large.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.polynomial import polynomial

from inferloom.backends.cpu.abi import Kernel
from inferloom.backends.cpu.blocks import Blocked, Multiplication
from inferloom.backends.cpu.builder import F32, POINTER, Integer, Value, divide_up
from inferloom.backends.cpu.elements import Place
from inferloom.backends.cpu.functions import type_of
from inferloom.backends.cpu.microkernels import Operands, prefetching_tiles
from inferloom.backends.cpu.packing import is_weights
from inferloom.backends.lowering.binding import Address
from inferloom.backends.lowering.launches import Product
from inferloom.backends.lowering.terms import FLOAT32, INDEX, load
from inferloom.graph import sizes

# Where the polynomials are evaluated, besides at infinity. These give a third of the error of 0, 1, -1, 2, -2.
_POINTS = {2: (0, 1, -1), 4: (0, 5 / 8, -5 / 8, 3 / 2, -3 / 2)}
# The filters grow by (m + 2)^2 / 9, so the number of them, channels by filters, is bounded.
_MOST_FILTERS = {2: 2**19, 4: 2**17}
_FEWEST_CHANNELS, _MOST_CHANNELS = 24, 1024
# Beyond this, much of a patch may lie outside an image whose size is not known.
_MOST_DILATED = 4
# Whole tiles, tall or not.
_BLOCK = 24
# Reading a weight from memory takes as long as this many multiply-adds, and so does transforming one value.
_WEIGHT_COST, _TRANSFORM_COST = 16, 12
# Networks halve an image as they double its channels. This is about the product of the two.
_SIDE_BY_CHANNELS = 3584


def patch_size(product: Product) -> int | None:
    """The m that is fastest for this product, or None if it is better done directly."""
    if product.image is None or not is_weights(product.b) or not product.b.dtype == product.a.buffer.dtype == FLOAT32:
        return None
    best = _fastest(product, (2, 4))
    return best if best is None or np.isfinite(product.b.array().sum(dtype=np.float32)) else None


def suits_integers(product: Product, filters: np.ndarray) -> bool:
    """Whether it is faster with m = 2, and its sums fit. The zero points have been taken from `filters`."""
    if product.image is None or filters.shape[-2] % 2 or not _fastest(product, (2,)):
        return False
    return bool(np.abs(filters).reshape(-1, filters.shape[-1]).sum(0, np.int64).max() * 255 * 4 < 2**31)


def _fastest(product: Product, sizes_of_patch: Sequence[int]) -> int | None:
    assert product.image is not None
    window, shape = product.image[1], product.b.shape
    groups, *_, channels, filters = map(int, shape)  # type: ignore[arg-type]
    if groups > 1 or [(each.taps, each.stride) for each in window] != [(3, 1)] * 2:
        return None
    if any(each.dilation > _MOST_DILATED and not isinstance(each.length, int) for each in window):
        return None
    if min(channels, filters) < _FEWEST_CHANNELS or channels > _MOST_CHANNELS:
        return None
    # A network dilates in place of halving its image.
    sides = [
        each.length if isinstance(each.length, int) else _SIDE_BY_CHANNELS * each.dilation // channels
        for each in window
    ]
    costs: dict[int | None, float] = {None: 9 * max(math.prod(sides), _WEIGHT_COST)}
    for m in sizes_of_patch:
        patches = math.prod(_patches(side, m, each.dilation) for side, each in zip(sides, window, strict=True))
        transforms = patches * _TRANSFORM_COST * (1 / channels + 1 / filters)
        if channels * filters <= _MOST_FILTERS[m]:
            costs[m] = (m + 2) ** 2 * (max(patches, _WEIGHT_COST) + transforms)
    return min(costs, key=costs.__getitem__)


def transformed_filters(filters: np.ndarray, m: int) -> np.ndarray:
    """As [1, points, channels, filters]."""
    matrix = _matrices(m)[1]
    by_channel = np.ascontiguousarray(
        filters.reshape(9, *filters.shape[-2:]).swapaxes(0, 1), np.result_type(filters, "f")
    )
    # A product for each channel is too small for BLAS to wake its threads, which would spin on the compilers' cores.
    points: np.ndarray = np.kron(matrix, matrix).astype(np.float32) @ by_channel
    return points.swapaxes(0, 1)[None]


def integer_filters(filters: np.ndarray) -> np.ndarray:
    return (4 * transformed_filters(filters, 2)).astype(np.int16)


def winograd_kernel(given: Multiplication, table: Address, m: int) -> Kernel:
    return _Winograd(given, table, m).write()


def _patches(side: Any, m: int, dilation: int) -> Any:
    """How many cover one side. Those of a dilated window interleave."""
    return sizes.ceiling_divide(side, m * dilation) * dilation


def _matrices(m: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """B', G and A', by the Toom-Cook construction."""
    points = np.array(_POINTS[m], float)
    others = [np.delete(points, number) for number in range(len(points))]
    inputs = np.array([[*polynomial.polyfromroots(each), 0] for each in others] + [polynomial.polyfromroots(points)])
    scales = np.array([np.prod(point - each) for point, each in zip(points, others, strict=True)])
    filters = np.vstack([np.vander(points, 3, increasing=True) / scales[:, None], [0, 0, 1]])
    return inputs, filters, np.vstack([np.vander(points, m, increasing=True), np.eye(m)[-1]]).T


class _Winograd(Blocked):
    def __init__(self, given: Multiplication, table: Address, m: int) -> None:
        count, _, *self._sides = given.launch.target.shape
        product: Any = given.launch.core
        self._dilations = {axis: slide.dilation for axis, slide in enumerate(product.image[1], 2)}
        rows = {0: count} | {axis: _patches(self._sides[axis - 2], m, by) for axis, by in self._dilations.items()}
        super().__init__(given, table, rows, _BLOCK)
        self._m, self._span, lanes = m, m + 2, given.tiles.lanes
        self._into, _, self._back = _matrices(m)
        self._channels: Any = self._product.depth
        # Memory is counted in words of 32 bits, which hold two of the inputs if they are integers.
        self._input, self._sum = type_of(self._product.a.buffer.dtype), type_of(given.tiles.dtype)
        self._vector = self._sum.by(lanes)
        self._words: Any = given.depth
        self._depth = divide_up(self._words, lanes) * lanes
        # The extra vector keeps the patches out of each other's sets in the cache.
        self._input_step, self._sum_step = (self._span**2 * each + lanes for each in (self._depth, self._width))
        self._inputs, self._sums = (self.scratch(_BLOCK * each, FLOAT32) for each in (self._input_step, self._sum_step))
        self._results = self.scratch(m * m * self._width, FLOAT32)
        self._pointers, self._pixels = self.scratch(_BLOCK, INDEX), self.scratch(self._span**2, INDEX)

    def write(self) -> Kernel:
        code, tiles, width, anyone, points = self.code, self._tiles, self._width, self.any_request(), self._span**2
        filters = anyone.pointer(Address(self._given.panels.buffer))
        for count, first, last in self._batch_blocks(anyone.size(self._given.panels.shape[1])):
            for panel in code.range(first, last):
                used = code.minimum(anyone.size(self._columns) - panel * width, width)
                vectors = divide_up(used, tiles.lanes)
                for point in code.range(0, points):
                    slab = filters.at((panel * points + point) * (self._words * width), F32)
                    for row, height, ahead, pace in prefetching_tiles(
                        tiles, count, vectors, 1, self._words, slab, width
                    ):
                        a = (self._pointers.at(row), 1, 1, point * self._depth, self._words)
                        sums = self._sums.at(row * self._sum_step + point * width, F32)
                        operands = Operands(*a, slab, width, sums, self._sum_step, 0, ahead, pace)
                        tiles.call(anyone.pointer(self._table), height, vectors, operands)
                for slot in code.range(0, count):
                    self._finish(slot, panel * width, used)
        patches = sizes.product(self._rows.values())
        return self.finish(
            f"{self._launch.name} (Winograd)", patches, patches * (points * self._channels) * self._columns
        )

    def _corner(self, patch: Place, axis: int) -> Integer:
        """Of a patch's results."""
        index, dilation = patch.position[axis], self._dilations[axis]
        return index // dilation * (self._m * dilation) + index % dilation

    def _begin_row(self, place: Place, slot: Value) -> None:
        assert self._product.image is not None
        code, request, span = self.code, place.request, self._span
        x, window = self._product.image
        for down in code.range(0, span):
            for right in range(span):
                steps: tuple[Integer, Integer] = (down, right)
                at = {
                    axis: self._corner(place, axis) + step * slide.dilation - request.size(slide.before)
                    for axis, step, slide in zip((2, 3), steps, window, strict=True)
                }
                inside = [
                    (code.value(at[axis]) >= 0) & (code.value(at[axis]) < request.size(x.shape[axis])) for axis in at
                ]
                pixel = place.at(at).address(load(x, [0, None, 2, 3]))
                self._pixels.at(down * span + right).store(
                    code.select(inside[0] & inside[1], pixel, request.pointer(self._given.padding))
                )
        patch = self._inputs.at(slot * self._input_step, F32)
        self._pointers.at(slot).store(patch)
        for piece in place.vectors(-1, 0, self._words, self._words):
            word = piece.position[-1]
            pixels = [
                self._pixels.at(number).load(POINTER).at(word, F32).load(self._vector, piece.mask)
                for number in range(span**2)
            ]
            for point, value in enumerate(_both_ways(self._into, [each.viewed(self._input) for each in pixels])):
                patch.at(word + point * self._depth, F32).store(value)

    def _finish(self, slot: Value, first_column: Value, used: Value) -> None:
        code, m, width, place = self.code, self._m, self._width, self._recall(slot)
        for column in code.range(0, used, self._tiles.lanes):
            start = self._sums.at(slot * self._sum_step + column, F32)
            sums = [start.at(point * width, F32).load(self._vector) for point in range(self._span**2)]
            for number, value in enumerate(_both_ways(self._back, sums)):
                self._results.at(column + number * width, F32).store(value if self._sum == F32 else value >> 2)
        (top, left), (tall, wide) = (self._corner(place, axis) for axis in (2, 3)), self._dilations.values()
        bottom, end = (place.request.size(side) for side in self._sides)
        for down in code.range(0, m):
            for right in code.range(0, m):
                row, column = top + down * tall, left + right * wide
                with code.when((row < bottom) & (column < end)):
                    results = self._results.at((down * m + right) * width, F32)
                    self._store_row(place.at({2: row, 3: column}), results, first_column, used)


def _both_ways(matrix: np.ndarray, square: Sequence[Value]) -> list[Value]:
    """matrix . square . matrix', with squares listed row by row."""
    side = matrix.shape[1]
    columns = [[_combination(row, square[column::side]) for row in matrix] for column in range(side)]
    return [
        _combination(second, [column[number] for column in columns])
        for number, second in itertools.product(range(len(matrix)), matrix)
    ]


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
