"""Softmax and the normalisations."""

from typing import Any

import numpy as np

from inferloom.graph.sizes import Shape
from inferloom.ops.base import Call, Tensor, define


def softmax_axes(call: Call, x: Tensor) -> tuple[int, ...]:
    axis = call.axis(call["axis"], len(x.shape))
    # Before operator set 13 the input is flattened to a matrix at `axis`.
    return (axis,) if call.version >= 13 else tuple(range(axis, len(x.shape)))


def log_softmax(x: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    shifted = x.astype(np.float64)
    shifted -= shifted.max(axes, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(axes, keepdims=True))


def _softmax_shape(call: Call, x: Tensor) -> Shape:
    softmax_axes(call, x)
    return x.shape


def layer_axes(call: Call, x: Tensor) -> tuple[int, ...]:
    return tuple(range(call.axis(call["axis"], len(x.shape)), len(x.shape)))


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


define("Softmax", lambda call, x: np.exp(log_softmax(x, softmax_axes(call, x))).astype(x.dtype), _softmax_shape)
define("LogSoftmax", lambda call, x: log_softmax(x, softmax_axes(call, x)).astype(x.dtype), _softmax_shape)
define("LayerNormalization", _layer_normalisation, _layer_shapes, covers=lambda call: call["stash_type"] == 1)
define(
    "BatchNormalization",
    _batch_normalisation,
    _batch_shape,
    covers=lambda call: call.output_count == 1 and not call["training_mode"] and call.get("spatial", 1) == 1,
)
