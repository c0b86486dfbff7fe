"""Operators that slide a window over the spatial axes: convolution and pooling."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from inferloom.graph import sizes
from inferloom.graph.sizes import Shape, Size
from inferloom.ops.base import Call, DependsOnDataError, Tensor, define, lowest, widened


class Slide(NamedTuple):
    """How a window moves along one axis. Tap t of result i reads position i * stride + t * dilation - before."""

    taps: int
    stride: int
    dilation: int
    before: Size
    after: Size
    length: Size
    # Whether the last window may reach past the padding.
    overhangs: bool

    @property
    def is_inside(self) -> bool:
        """Whether every tap is known to fall on the tensor itself."""
        return (self.before, self.after) == (0, 0) and not self.overhangs

    @property
    def reach(self) -> Size:
        """How many positions the windows span, padding included."""
        return (self.length - 1) * self.stride + (self.taps - 1) * self.dilation + 1


def slides(call: Call, x: Tensor, kernel: Sequence[Size]) -> list[Slide]:
    spatial, rank = x.shape[2:], len(kernel)
    strides, dilations = call["strides"] or [1] * rank, call["dilations"] or [1] * rank
    pads, mode = call["pads"] or [0] * 2 * rank, call["auto_pad"] or "NOTSET"
    fits = 0 < rank == len(spatial) == len(strides) == len(dilations) and len(pads) == 2 * rank
    call.require(
        int(fits), "a window of {} with these strides, pads and dilations does not fit shape {}", kernel, x.shape
    )
    call.require(int(mode in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")), "its auto_pad is not one of ONNX's")
    result = []
    for axis, (size, taps, stride, dilation) in enumerate(zip(spatial, kernel, strides, dilations, strict=True)):
        if not isinstance(taps, int):
            raise DependsOnDataError("the size of its window depends on the request")
        before, after = (pads[axis], pads[axis + rank]) if mode == "NOTSET" else (0, 0)
        usable = min(taps, stride, dilation) > 0 and min(before, after) >= 0
        call.require(int(usable and max(taps, stride, dilation, before, after) < 2**24), "its window is out of range")
        span = (taps - 1) * dilation + 1
        if mode.startswith("SAME"):
            length = sizes.ceiling_divide(size, stride)
            total = sizes.maximum((length - 1) * stride + span - size, 0)
            before = sizes.floor_divide(total + (mode == "SAME_LOWER"), 2)
            after = total - before
        elif call["ceil_mode"] and mode == "NOTSET":
            length = sizes.ceiling_divide(size + before + after - span, stride) + 1
            # A last window that would start in the padding is left out.
            length = length - sizes.at_most(size + before, (length - 1) * stride)
        else:
            length = sizes.floor_divide(size + before + after - span, stride) + 1
        call.require(sizes.less(0, length), "shape {} is smaller than the window {}", x.shape, kernel)
        result.append(Slide(taps, stride, dilation, before, after, length, bool(call["ceil_mode"])))
    return result


def _taps(x: np.ndarray, window: list[Any], fill: Any) -> Iterator[tuple[tuple[int, ...], np.ndarray]]:
    """For each place in the window, the element that every result reads there."""
    margins = [
        (each.before, max(each.reach - each.before - size, 0)) for each, size in zip(window, x.shape[2:], strict=True)
    ]
    padded = np.pad(x, [(0, 0), (0, 0), *margins], constant_values=fill)
    for place in itertools.product(*(range(each.taps) for each in window)):
        starts = [tap * each.dilation for tap, each in zip(place, window, strict=True)]
        cuts = [
            slice(at, at + (each.length - 1) * each.stride + 1, each.stride)
            for at, each in zip(starts, window, strict=True)
        ]
        yield place, padded[slice(None), slice(None), *cuts]


def _convolution_shape(call: Call, x: Tensor, weights: Tensor, bias: Tensor = None) -> Shape:
    window, groups = slides(call, x, weights.shape[2:]), call["group"]
    filters, depth = weights.shape[:2]
    problem = ("weights of shape {} in {} groups do not fit shape {}", weights.shape, groups, x.shape)
    call.require(int(groups > 0), *problem)
    call.same((x.shape[1], filters), (depth * groups, sizes.floor_divide(filters, groups) * groups), *problem)
    call.same(call["kernel_shape"] or weights.shape[2:], weights.shape[2:], "kernel_shape is not that of the weights")
    if bias is not None:
        call.same(bias.shape, (filters,), "a bias of shape {} does not fit {} filters", bias.shape, filters)
    return (x.shape[0], filters, *(each.length for each in window))


def _convolution(call: Call, x: np.ndarray, weights: Tensor, bias: Any = None) -> np.ndarray:
    shape: Any = _convolution_shape(call, x, weights, bias)
    groups, depth, places = call["group"], weights.shape[1], int(np.prod(shape[2:]))
    y = np.zeros((shape[0], groups, shape[1] // groups, places), widened(x).dtype)
    for place, tap in _taps(widened(x), slides(call, x, weights.shape[2:]), 0):
        matrices = np.ascontiguousarray(widened(weights[..., *place])).reshape(groups, shape[1] // groups, depth)
        y += matrices @ tap.reshape(shape[0], groups, depth, places)
    y = y.reshape(shape)
    return (y if bias is None else y + widened(bias).reshape(-1, *[1] * (x.ndim - 2))).astype(x.dtype, copy=False)


def _pool_shape(call: Call, x: Tensor) -> Shape:
    return (*x.shape[:2], *(each.length for each in slides(call, x, call["kernel_shape"])))


def _max_pool(call: Call, x: np.ndarray) -> np.ndarray:
    wide = widened(x)
    shape: Any = _pool_shape(call, x)
    y = np.full(shape, lowest(wide.dtype), wide.dtype)
    for _, tap in _taps(wide, slides(call, x, call["kernel_shape"]), lowest(wide.dtype)):
        y = np.maximum(y, tap)
    return y.astype(x.dtype, copy=False)


def _average_pool(call: Call, x: np.ndarray) -> np.ndarray:
    window: list[Any] = slides(call, x, call["kernel_shape"])
    total = sum(tap for _, tap in _taps(x.astype(np.float64), window, 0))
    counted = np.ones((1, 1, *x.shape[2:]))
    if call["count_include_pad"]:
        counted = np.pad(counted, [(0, 0), (0, 0), *((each.before, each.after) for each in window)], constant_values=1)
        window = [each._replace(before=0) for each in window]
    return np.asarray(total / sum(tap for _, tap in _taps(counted, window, 0))).astype(x.dtype)


define("Conv", _convolution, _convolution_shape)
define("MaxPool", _max_pool, _pool_shape, covers=lambda call: call.output_count == 1)
define("AveragePool", _average_pool, _pool_shape)
