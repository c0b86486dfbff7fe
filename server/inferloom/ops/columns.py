"""Col2Im, which adds the columns of an unfolded image back into their places."""

import itertools
import math
from typing import Any

import numpy as np

from inferloom.graph import sizes
from inferloom.graph.sizes import Shape
from inferloom.ops.base import Call, Tensor, define, widened


def _axes(call: Call, image: Tensor, block: Tensor) -> list[tuple[Any, ...]]:
    """For each axis of the image: its size, the block's, the dilation, the stride, and the two pads."""
    lengths, widths = call.sizes(image), call.integers(block, "block_shape")
    rank = len(lengths)
    lists = [widths, call["dilations"] or [1] * rank, call["strides"] or [1] * rank]
    pads = call["pads"] or [0] * 2 * rank
    fits = all(len(each) == rank > 0 and min(each) > 0 for each in lists) and len(pads) == 2 * rank and min(pads) >= 0
    call.require(int(fits), "its block, dilations, strides or pads do not fit an image of {}", lengths)
    return list(zip(lengths, *lists, pads[:rank], pads[rank:], strict=True))


def _places(size: Any, width: int, dilation: int, stride: int, before: int, after: int) -> Any:
    return sizes.floor_divide(size + before + after - dilation * (width - 1) - 1, stride) + 1


def _image_shape(call: Call, x: Tensor, image: Tensor, block: Tensor) -> Shape:
    axes = _axes(call, image, block)
    lengths, taps = [axis[0] for axis in axes], math.prod(axis[1] for axis in axes)
    problem = ("columns of shape {} do not fit an image of {}", x.shape, lengths)
    call.require(int(len(x.shape) == 3), *problem)
    channels, places = sizes.floor_divide(x.shape[1], taps), [_places(*axis) for axis in axes]
    call.same(x.shape[1:], (channels * taps, sizes.product(places)), *problem)
    for count in places:
        call.require(sizes.less(0, count), *problem)
    return x.shape[0], channels, *lengths


def _image(call: Call, x: np.ndarray, image: np.ndarray, block: np.ndarray) -> np.ndarray:
    shape: Any = _image_shape(call, x, image, block)
    axes, wide = _axes(call, image, block), widened(x)
    columns: Any = wide.reshape(*shape[:2], *(axis[1] for axis in axes), *(_places(*axis) for axis in axes))
    y: Any = np.zeros(shape, wide.dtype)
    for tap in itertools.product(*(range(axis[1]) for axis in axes)) if y.size else ():
        targets, sources = [], []
        for offset, axis in zip(tap, axes, strict=True):
            size, _, dilation, stride, before, _ = axis
            reached = np.arange(_places(*axis)) * stride + offset * dilation - before
            first, stop = np.searchsorted(reached, [0, size])
            targets.append(slice(reached[first], reached[stop - 1] + 1, stride) if first < stop else slice(0))
            sources.append(slice(first, stop))
        y[:, :, *targets] += columns[:, :, *tap, *sources]
    return y.astype(x.dtype, copy=False)


define("Col2Im", _image, _image_shape)
