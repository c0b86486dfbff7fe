"""How Winograd's method cuts a convolution into patches, and the matrices that transform them.

Along one axis, m results of a filter with r taps take m + r - 1 multiplications in place of m r. A long filter is cut
into pieces, which count as further channels.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import polynomial

from inferloom.backends.cpu.packing import is_finite, is_weights, is_whole
from inferloom.backends.lowering.launches import Product
from inferloom.backends.lowering.terms import FLOAT32
from inferloom.graph import sizes
from inferloom.ops.windows import Slide

# Where the polynomials are evaluated, besides at infinity. The five give a third of the error of 0, 1, -1, 2, -2.
# Seven would save more, and give a speech network four times the error.
_POINTS = {4: (0, 1, -1), 6: (0, 5 / 8, -5 / 8, 3 / 2, -3 / 2)}
# Transformed filters are larger, so their elements are bounded: by whether they are over twice as many.
_MOST_ELEMENTS = {False: 16 * 2**19, True: 36 * 2**17}
# A block of transformed patches lies in a worker's own memory.
_FEWEST_CHANNELS, _LARGEST_PATCH = 16, 36 * 1024
# Beyond this, much of a patch may lie outside an image whose size is not known.
_MOST_DILATED = 4
# Reading a weight from memory takes as long as this many multiply-adds, and so does transforming one value.
_WEIGHT_COST, _TRANSFORM_COST = 16, 12
# Networks halve an image as they double its channels. This is about the product of the two, and the same for a signal.
_SIDE_BY_CHANNELS, _LENGTH_BY_CHANNELS = 3584, 2**16


class Cut(NamedTuple):
    """Along one axis: `m` results at a time, from `pieces` filters of `r` taps."""

    m: int = 1
    r: int = 1
    pieces: int = 1

    @property
    def span(self) -> int:
        return self.m + self.r - 1

    def patches(self, side: Any, dilation: int) -> Any:
        """How many cover one side. Those of a dilated window interleave."""
        return side if self.m == 1 else sizes.ceiling_divide(side, self.m * dilation) * dilation

    @functools.cache  # noqa: B019
    def matrices(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """B', G and A', by the Toom-Cook construction."""
        if self.span == 1:
            return np.eye(1), np.eye(1), np.eye(1)
        points = np.array(_POINTS[self.span], float)
        others = [np.delete(points, number) for number in range(len(points))]
        inputs = [[*polynomial.polyfromroots(each), 0] for each in others] + [polynomial.polyfromroots(points)]
        scales = np.array([np.prod(point - each) for point, each in zip(points, others, strict=True)])
        filters = np.vstack([np.vander(points, self.r, increasing=True) / scales[:, None], np.eye(self.r)[-1]])
        return np.array(inputs), filters, np.vstack([np.vander(points, self.m, increasing=True), np.eye(self.m)[-1]]).T


Patch = tuple[Cut, ...]
# For operands of 16 bits. Its B', A' and 2 G are whole numbers, and a larger one's error would be too much in bfloat16.
SMALL_PATCH = (Cut(2, 3),) * 2


def float_patch(product: Product) -> Patch | None:
    """The fastest for this product, or None if it is better done directly."""
    if product.image is None or not is_weights(product.b) or not product.b.dtype == product.a.buffer.dtype == FLOAT32:
        return None
    best = _fastest(product, list(_candidates(product.image[1])))
    return best if best and _may_round(product.b.array()) else None


def suits_bfloat16(product: Product) -> bool:
    return _suits_small_patch(product) and _may_round(product.b.array())


def suits_integers(product: Product, filters: np.ndarray) -> bool:
    """Whether it is faster in patches, and its sums fit. The zero points have been taken from `filters`."""
    if not _suits_small_patch(product):
        return False
    return bool(np.abs(filters).reshape(-1, filters.shape[-1]).sum(0, np.int64).max() * 255 * 4 < 2**31)


def _suits_small_patch(product: Product) -> bool:
    taps = [each.taps for each in product.image[1]] if product.image else []
    return taps == [3, 3] and sizes.typical(product.depth) % 2 == 0 and bool(_fastest(product, [SMALL_PATCH]))


def _may_round(filters: np.ndarray) -> bool:
    return is_finite(filters) and not is_whole(filters)


def _candidates(window: Sequence[Slide]) -> Iterator[Patch]:
    taps = [each.taps for each in window if each.taps > 1]
    if len(taps) == 1:
        cuts = [Cut(7 - r, r, -(-taps[0] // r)) for r in (2, 3, 4, 5) if r <= taps[0]]
    else:
        cuts = [Cut(span + 1 - r, r) for span in (4, 6) for r in (3, 5) if taps == [r, r] and r < span]
    for cut in cuts:
        yield tuple(cut if each.taps > 1 else Cut() for each in window)


def _fastest(product: Product, candidates: Sequence[Patch]) -> Patch | None:
    assert product.image is not None
    window, channels, filters = product.image[1], sizes.typical(product.depth), sizes.typical(product.b.shape[-1])
    if product.b.shape[0] != 1 or min(channels, filters) < _FEWEST_CHANNELS or any(each.stride > 1 for each in window):
        return None
    taps, is_signal = math.prod(each.taps for each in window), sum(each.length != 1 for each in window) == 1
    if not is_signal and any(each.dilation > _MOST_DILATED and not isinstance(each.length, int) for each in window):
        return None
    # A network dilates in place of halving its image.
    usual = _LENGTH_BY_CHANNELS if is_signal else _SIDE_BY_CHANNELS
    sides = [each.length if isinstance(each.length, int) else usual * each.dilation // channels for each in window]
    costs: dict[Patch | None, float] = {None: taps * max(math.prod(sides), _WEIGHT_COST)}
    for patch in candidates:
        count = math.prod(map(Cut.patches, patch, sides, (each.dilation for each in window)))
        points, pieces = math.prod(cut.span for cut in patch), math.prod(cut.pieces for cut in patch)
        transforms = count * _TRANSFORM_COST * (1 / (channels * pieces) + 1 / filters)
        elements = points * pieces * channels
        if elements <= _LARGEST_PATCH and elements * filters <= _MOST_ELEMENTS[points * pieces > 2 * taps]:
            costs[patch] = points * pieces * (max(count, _WEIGHT_COST) + transforms)
    return min(costs, key=costs.__getitem__)


def transformed_filters(filters: np.ndarray, patch: Patch, channels: int) -> np.ndarray:
    """As [1, points, pieces by channels, filters]."""
    by_tap = filters.reshape(-1, channels, filters.shape[-1])
    pieces, taps = math.prod(cut.pieces for cut in patch), math.prod(cut.r for cut in patch)
    by_channel = np.zeros((channels, pieces * taps, filters.shape[-1]), np.result_type(filters, "f"))
    by_channel[:, : len(by_tap)] = by_tap.swapaxes(0, 1)
    matrix = functools.reduce(np.kron, [cut.matrices()[1] for cut in patch]).astype(np.float32)
    # A product for each channel is too small for BLAS to wake its threads, which would spin on the compilers' cores.
    points: np.ndarray = matrix @ by_channel.reshape(channels, pieces, taps, -1)
    return points.transpose(2, 1, 0, 3).reshape(1, len(matrix), pieces * channels, -1)


def narrow_filters(filters: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """For the small patch. Integers are four times too large."""
    points = transformed_filters(filters, SMALL_PATCH, filters.shape[-2])
    return (4 * points if dtype.kind == "i" else points).astype(dtype)
