"""Operators that slide a window over the spatial axes: convolution and pooling."""

import itertools
import math
import operator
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


def _settings(call: Call, x: Tensor, kernel: Sequence[Size]) -> Iterator[tuple[Size, int, int, int, Any, Any]]:
    """For each spatial axis: its size, and the window's taps, stride, dilation and explicit pads."""
    spatial, rank = x.shape[2:], len(kernel)
    strides, dilations = call["strides"] or [1] * rank, call["dilations"] or [1] * rank
    pads, mode = call["pads"] or [0] * 2 * rank, call["auto_pad"] or "NOTSET"
    fits = 0 < rank == len(spatial) == len(strides) == len(dilations) and len(pads) == 2 * rank
    call.require(
        int(fits), "a window of {} with these strides, pads and dilations does not fit shape {}", kernel, x.shape
    )
    call.require(int(mode in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")), "its auto_pad is not one of ONNX's")
    for axis, (size, taps, stride, dilation) in enumerate(zip(spatial, kernel, strides, dilations, strict=True)):
        if not isinstance(taps, int):
            raise DependsOnDataError("the size of its window depends on the request")
        before, after = (pads[axis], pads[axis + rank]) if mode == "NOTSET" else (0, 0)
        usable = min(taps, stride, dilation) > 0 and min(before, after) >= 0
        call.require(int(usable and max(taps, stride, dilation, before, after) < 2**24), "its window is out of range")
        yield size, taps, stride, dilation, before, after


def slides(call: Call, x: Tensor, kernel: Sequence[Size]) -> list[Slide]:
    result, mode = [], call["auto_pad"] or "NOTSET"
    for size, taps, stride, dilation, before, after in _settings(call, x, kernel):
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


def spreads(call: Call, x: Tensor, kernel: Sequence[Size]) -> list[Slide]:
    """A window in reverse: tap t of element i lands at i * stride + t * dilation - before, among `length` results."""
    rank, mode = len(kernel), call["auto_pad"] or "NOTSET"
    extra, asked = call["output_padding"] or [0] * rank, (call["output_shape"] or [])[-rank:]
    fits = len(extra) == rank and len(asked) in (0, rank) and all(0 <= each < 2**24 for each in extra)
    call.require(int(fits), "its output padding or shape does not fit shape {}", x.shape)
    result = []
    for axis, (size, taps, stride, dilation, before, after) in enumerate(_settings(call, x, kernel)):
        whole = (size - 1) * stride + (taps - 1) * dilation + 1 + extra[axis]
        length = whole - before - after
        if asked or mode.startswith("SAME"):
            length = asked[axis] if asked else size * stride
            before = sizes.floor_divide(sizes.maximum(whole - length, 0) + (mode != "SAME_UPPER"), 2)
        call.require(sizes.both(sizes.less(0, size), sizes.less(0, length)), "shape {} gives an empty result", x.shape)
        result.append(Slide(taps, stride, dilation, before, whole - length - before, length, False))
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


def _transposed_shape(call: Call, x: Tensor, weights: Tensor, bias: Tensor = None) -> Shape:
    window, groups = spreads(call, x, weights.shape[2:]), call["group"]
    channels, filters = weights.shape[0], weights.shape[1] * groups
    problem = ("weights of shape {} in {} groups do not fit shape {}", weights.shape, groups, x.shape)
    call.require(int(groups > 0), *problem)
    call.same((x.shape[1], channels), (channels, sizes.floor_divide(channels, groups) * groups), *problem)
    call.same(call["kernel_shape"] or weights.shape[2:], weights.shape[2:], "kernel_shape is not that of the weights")
    if bias is not None:
        call.same(bias.shape, (filters,), "a bias of shape {} does not fit {} filters", bias.shape, filters)
    return (x.shape[0], filters, *(each.length for each in window))


def _transposed_convolution(call: Call, x: np.ndarray, weights: Tensor, bias: Any = None) -> np.ndarray:
    shape: Any = _transposed_shape(call, x, weights, bias)
    window: list[Any] = spreads(call, x, weights.shape[2:])
    groups, depth = call["group"], x.shape[1] // call["group"]
    y: Tensor = np.zeros(
        (*shape[:2], *(each.before + each.length + max(each.after, 0) for each in window)), widened(x).dtype
    )
    rows = widened(x).reshape(len(x), groups, depth, math.prod(x.shape[2:]))
    for place in np.ndindex(weights.shape[2:]):
        matrices = widened(weights[..., *place]).reshape(groups, depth, weights.shape[1]).swapaxes(1, 2)
        cuts = [
            slice(tap * each.dilation, tap * each.dilation + (size - 1) * each.stride + 1, each.stride)
            for tap, each, size in zip(place, window, x.shape[2:], strict=True)
        ]
        y[..., *cuts] += (matrices @ rows).reshape(*shape[:2], *x.shape[2:])
    y = y[..., *(slice(each.before, each.before + each.length) for each in window)]
    return (y if bias is None else y + widened(bias).reshape(-1, *[1] * (x.ndim - 2))).astype(x.dtype, copy=False)


def _pool_shape(call: Call, x: Tensor) -> Shape:
    return (*x.shape[:2], *(each.length for each in slides(call, x, call["kernel_shape"])))


def index_strides(call: Call, x: Tensor) -> list[Size]:
    """What a step along each axis adds to the indices that MaxPool gives."""
    spatial = x.shape[2:]
    inner = [spatial[:axis] if call["storage_order"] else spatial[axis + 1 :] for axis in range(len(spatial))]
    return [sizes.product(each) for each in (x.shape[1:], spatial, *inner)]


def _max_pool(call: Call, x: np.ndarray) -> list[np.ndarray]:
    wide = widened(x)
    shape: Any = _pool_shape(call, x)
    y = np.full(shape, lowest(wide.dtype), wide.dtype)
    for _, tap in _taps(wide, slides(call, x, call["kernel_shape"]), lowest(wide.dtype)):
        y = np.maximum(y, tap)
    if call.output_count == 1:
        return [y.astype(x.dtype, copy=False)]
    window, found = slides(call, x, call["kernel_shape"]), np.full(shape, -1)
    numbers: Any = sum(map(operator.mul, np.indices(x.shape, sparse=True), index_strides(call, x)))
    for (_, tap), (_, number) in zip(_taps(wide, window, 0), _taps(numbers, window, -1), strict=True):
        found = np.where((found < 0) & ((tap == y) | (tap != tap)), number, found)
    return [y.astype(x.dtype, copy=False), found]


def _lp_pool(call: Call, x: np.ndarray) -> np.ndarray:
    powers = np.abs(x.astype(np.float64)) ** call["p"]
    total = sum(tap for _, tap in _taps(powers, slides(call, x, call["kernel_shape"]), 0))
    return np.asarray(total ** (1 / call["p"])).astype(x.dtype)


def _average_pool(call: Call, x: np.ndarray) -> np.ndarray:
    window: list[Any] = slides(call, x, call["kernel_shape"])
    total = sum(tap for _, tap in _taps(x.astype(np.float64), window, 0))
    counted = np.ones((1, 1, *x.shape[2:]))
    if call["count_include_pad"]:
        counted = np.pad(counted, [(0, 0), (0, 0), *((each.before, each.after) for each in window)], constant_values=1)
        window = [each._replace(before=0) for each in window]
    return np.asarray(total / sum(tap for _, tap in _taps(counted, window, 0))).astype(x.dtype)


define("Conv", _convolution, _convolution_shape)
define("ConvTranspose", _transposed_convolution, _transposed_shape)
define("MaxPool", _max_pool, lambda call, x: [_pool_shape(call, x)] * call.output_count)
define("LpPool", _lp_pool, _pool_shape, covers=lambda call: call["p"] > 0)
define("AveragePool", _average_pool, _pool_shape)
