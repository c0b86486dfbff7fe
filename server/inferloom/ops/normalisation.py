"""Softmax and the normalisations."""

from typing import Any

import numpy as np

from inferloom.graph import sizes
from inferloom.graph.sizes import Shape, Size
from inferloom.ops.base import INTERNAL, Call, Tensor, define
from inferloom.ops.composing import Wire, Writer, composes


def softmax_axes(call: Call, x: Tensor) -> tuple[int, ...]:
    axis = call.axis(call["axis"], len(x.shape))
    # Before operator set 13 the input is flattened to a matrix at `axis`.
    return (axis,) if call.version >= 13 else tuple(range(axis, len(x.shape)))


def log_softmax(x: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    shifted = x.astype(np.float64)
    shifted -= shifted.max(axes, keepdims=True, initial=-np.inf)
    # The largest element's term is 1. Leaving it out of the sum keeps the logarithm of a probability near 1.
    ties = (shifted == 0).sum(axes, keepdims=True) - 1
    return shifted - np.log1p(np.where(shifted == 0, 0, np.exp(shifted)).sum(axes, keepdims=True) + ties)


def _softmax_shape(call: Call, x: Tensor) -> Shape:
    softmax_axes(call, x)
    return x.shape


def layer_axes(call: Call, x: Tensor) -> tuple[int, ...]:
    """A norm that was recognised may list any axes."""
    return tuple(call["axes"] or range(call.axis(call["axis"], len(x.shape)), len(x.shape)))


def _layer_shapes(call: Call, x: Tensor, scale: Tensor = None, bias: Tensor = None) -> list[Shape]:
    for each in (scale, bias):
        if each is not None:
            call.broadcast_to(each.shape, x.shape)
    axes = layer_axes(call, x)
    statistic = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    return [x.shape, statistic, statistic][: call.output_count]


def _layer_normalisation(call: Call, x: np.ndarray, scale: Any = None, bias: Any = None) -> list[np.ndarray]:
    _layer_shapes(call, x, scale, bias)
    axes = layer_axes(call, x)
    count = np.prod([x.shape[axis] for axis in axes], dtype=np.float64)
    mean = x.astype(np.float64).sum(axes, keepdims=True) / count
    centred = x.astype(np.float64) - mean
    inverse = 1 / np.sqrt(np.square(centred).sum(axes, keepdims=True) / count + call["epsilon"])
    y = centred * inverse
    y = y if scale is None else y * scale.astype(np.float64)
    y = y if bias is None else y + bias.astype(np.float64)
    return [y.astype(x.dtype), mean.astype(np.float32), inverse.astype(np.float32)][: call.output_count]


def _batch_shape(call: Call, x: Tensor, *statistics: Tensor) -> Shape:
    for each in statistics:
        call.same(each.shape, x.shape[1:2] or (1,), "statistics of shape {} do not fit shape {}", each.shape, x.shape)
    return x.shape


def _batch_normalisation(call: Call, x: np.ndarray, *statistics: np.ndarray) -> np.ndarray:
    _batch_shape(call, x, *statistics)
    scale, bias, mean, variance = (each.astype(np.float64).reshape(-1, *[1] * (x.ndim - 2)) for each in statistics)
    return ((x.astype(np.float64) - mean) / np.sqrt(variance + call["epsilon"]) * scale + bias).astype(x.dtype)


def channel_groups(call: Call, x: Tensor, *parameters: Tensor) -> Size:
    """Into how many groups an instance or group normalisation divides the channels."""
    call.require(int(len(x.shape) >= 2), "shape {} has no channels", x.shape)
    channels, groups = x.shape[1], call.get("num_groups", x.shape[1])
    if call.name == "GroupNormalization":
        divides = groups > 0 and sizes.equal(sizes.floor_divide(channels, groups) * groups, channels)
        call.require(divides, "the channels of shape {} do not divide into {} groups", x.shape, groups)
    # Before operator set 21 there is one scale for each group.
    count = channels if call.version >= 21 else groups
    for each in parameters:
        call.same(each.shape, (count,), "a scale or bias of shape {} does not fit shape {}", each.shape, x.shape)
    return groups


def _group_shape(call: Call, x: Tensor, *parameters: Tensor) -> Shape:
    channel_groups(call, x, *parameters)
    return x.shape


def _group_normalisation(call: Call, x: np.ndarray, scale: np.ndarray, bias: np.ndarray) -> np.ndarray:
    groups: Any = channel_groups(call, x, scale, bias)
    if not x.size:
        return x
    rows = x.astype(np.float64).reshape(len(x), groups, -1)
    y = (rows - rows.mean(2, keepdims=True)) / np.sqrt(rows.var(2, keepdims=True) + call["epsilon"])
    y = y.reshape(len(x), len(scale), -1) * scale.astype(np.float64)[:, None] + bias.astype(np.float64)[:, None]
    return y.reshape(x.shape).astype(x.dtype)


def _root_mean_square(call: Call, x: np.ndarray, scale: Any = None) -> np.ndarray:
    _layer_shapes(call, x, scale)
    axes, wide = layer_axes(call, x), x.astype(np.float64)
    mean = np.square(wide).sum(axes, keepdims=True) / np.prod([x.shape[axis] for axis in axes], dtype=np.float64)
    y = wide / np.sqrt(mean + call["epsilon"])
    return y.astype(x.dtype) if scale is None else (y * scale.astype(np.float64)).astype(scale.dtype)


def _unit_shape(call: Call, x: Tensor) -> Shape:
    call.axis(call["axis"], len(x.shape))
    return x.shape


def _unit_length(call: Call, x: np.ndarray) -> np.ndarray:
    _unit_shape(call, x)
    wide = x.astype(np.float64)
    norm = np.linalg.norm(wide, call["p"], call["axis"], keepdims=True)
    return np.where(norm == 0, 0, wide / norm).astype(x.dtype)


def _response_shape(call: Call, x: Tensor) -> Shape:
    call.require(int(len(x.shape) >= 2 and 0 < call["size"] < 2**24), "its size does not fit shape {}", x.shape)
    return x.shape


def _local_response(call: Call, x: np.ndarray) -> np.ndarray:
    _response_shape(call, x)
    size, wide = call["size"], x.astype(np.float64)
    total = np.zeros_like(wide)
    for channel in range(x.shape[1]):
        total[:, channel] = np.square(wide[:, max(channel - (size - 1) // 2, 0) : channel + size // 2 + 1]).sum(1)
    return (wide / (call["bias"] + call["alpha"] / size * total) ** call["beta"]).astype(x.dtype)


define("InstanceNormalization", _group_normalisation, _group_shape)
define("GroupNormalization", _group_normalisation, _group_shape)
define("RMSNormalization", _root_mean_square, _layer_shapes)
define(f"{INTERNAL}.RMSNormalization", _root_mean_square, _layer_shapes)
define(f"{INTERNAL}.LayerNormalization", _layer_normalisation, _layer_shapes)
define("LpNormalization", _unit_length, _unit_shape, covers=lambda call: call["p"] in (1, 2))
define("LRN", _local_response, _response_shape)
define("Softmax", lambda call, x: np.exp(log_softmax(x, softmax_axes(call, x))).astype(x.dtype), _softmax_shape)
define("LogSoftmax", lambda call, x: log_softmax(x, softmax_axes(call, x)).astype(x.dtype), _softmax_shape)
define(
    "LayerNormalization",
    _layer_normalisation,
    _layer_shapes,
    covers=lambda call: call["stash_type"] == 1 or call.output_count == 1,
)
define(
    "BatchNormalization",
    _batch_normalisation,
    _batch_shape,
    covers=lambda call: call.output_count == 1 and not call["training_mode"] and call.get("spatial", 1) == 1,
)


@composes("BatchNormalization")
def _batch_by_element(
    g: Writer, call: Call, x: Wire, scale: Wire, bias: Wire, mean: Wire, variance: Wire
) -> Wire | None:
    """Before operator set 9, the statistics may be those of each element of a sample instead of each channel."""
    if call.get("spatial", 1) or call.output_count > 1 or call.version < 7:
        return None
    return (x - mean) * (scale / g.Sqrt(variance + call["epsilon"])) + bias


@composes("Hardmax")
def _hardmax(g: Writer, call: Call, x: Wire) -> Wire:
    axis = call.axis(call["axis"], x.rank)
    lines, axis, rank = (x, axis, x.rank) if call.version >= 13 else (g.Flatten(x, axis=axis), 1, 2)
    places = g.positions(lines.size(axis)).reshaped(lines.size(axis), *[1] * (rank - 1 - axis))
    return g.Equal(g.ArgMax(lines, axis=axis), places).to(x.dtype).reshaped(g.Shape(x))
