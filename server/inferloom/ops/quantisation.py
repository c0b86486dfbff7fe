"""Operators between real numbers and their quantised form, (q - zero point) * scale."""

from typing import Any

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir

from inferloom.graph import sizes
from inferloom.graph.facts import dtype_of, input_facts
from inferloom.graph.sizes import Shape
from inferloom.ops.base import INTERNAL, OPERATORS, Call, Tensor, define, widened
from inferloom.ops.pointwise import broadcast_shapes
from inferloom.ops.reductions import reduced_axes


def scale_axis(call: Call, x: Tensor, scale: Tensor) -> int | None:
    """The axis of `x` along which the scale changes, or None if there is one scale for all."""
    if not call["block_size"] and len(scale.shape) <= 1 and sizes.product(scale.shape) == 1:
        return None
    return call.axis(call.get("axis", 1), len(x.shape))


def _shape(call: Call, x: Tensor, scale: Tensor, zero: Tensor = None) -> Shape:
    axis, block = scale_axis(call, x, scale), call["block_size"]
    for each in (scale, zero):
        if each is None:
            continue
        problem = ("a scale or zero point of shape {} does not fit shape {}", each.shape, x.shape)
        if axis is None:
            call.require(sizes.equal(sizes.product(each.shape), 1), *problem)
        elif block:
            call.require(int(block > 0), "its block size is {}", block)
            count = sizes.ceiling_divide(x.shape[axis], block)
            call.same(each.shape, (*x.shape[:axis], count, *x.shape[axis + 1 :]), *problem)
        else:
            call.same(each.shape, (x.shape[axis],), *problem)
    return x.shape


def _spread(call: Call, x: Tensor, parameter: np.ndarray, axis: int | None) -> np.ndarray:
    if axis is None:
        return parameter.reshape(())
    if call["block_size"]:
        return parameter.take(np.arange(x.shape[axis]) // call["block_size"], axis)
    return parameter.reshape(-1, *[1] * (len(x.shape) - 1 - axis))


def fixed_parameters(node: ir.Node) -> tuple[np.ndarray, np.ndarray] | None:
    """The scale and zero point of a QuantizeLinear or DequantizeLinear, shaped to broadcast.

    None unless they are constants without blocks, between float32 and integers of whole bytes.
    """
    inputs: list[Any] = [*input_facts(node), None]
    call, (x, scale, zero) = Call(node), inputs[:3]
    ends = x.dtype, dtype_of(node.outputs[0])
    real, whole = ends if node.op_type == "QuantizeLinear" else ends[::-1]
    if (
        call["block_size"]
        or any(each and each.constant is None for each in (scale, zero))
        or not real == scale.dtype == named_type(call, "precision", real) == np.float32
        or whole.kind not in "iu"
    ):
        return None
    axis, offset = scale_axis(call, x, scale), zero.constant if zero else np.zeros(scale.shape, whole)
    return _spread(call, x, scale.constant, axis), _spread(call, x, offset, axis)


def named_type(call: Call, attribute: str, otherwise: Any) -> np.dtype:
    return ir.DataType(call[attribute]).numpy() if call[attribute] else np.dtype(otherwise)


def _quantise(call: Call, x: np.ndarray, scale: np.ndarray, zero: Any = None) -> np.ndarray:
    _shape(call, x, scale, zero)
    axis, dtype = scale_axis(call, x, scale), named_type(call, "output_dtype", np.uint8 if zero is None else zero.dtype)
    precision = named_type(
        call, "precision", scale.dtype if "float" in scale.dtype.name[:6] and scale.itemsize > 1 else np.float32
    )
    y = widened(x.astype(precision) / _spread(call, x, scale, axis).astype(precision))
    offset = None if zero is None else _spread(call, x, zero, axis).astype(np.float32)
    if "int" in dtype.name:
        return _saturated(np.rint(y) if offset is None else np.rint(y) + offset, dtype)
    y = np.asarray(y if offset is None else y + offset)
    return onnx.numpy_helper.saturate_cast(y, dtype) if call.get("saturate", 1) else y.astype(dtype)


def _saturated(y: np.ndarray, dtype: np.dtype) -> np.ndarray:
    limits = ml_dtypes.iinfo(dtype)
    return np.asarray(np.fmin(np.fmax(y, limits.min), limits.max)).astype(np.int32).astype(dtype)


def _dequantise(call: Call, x: np.ndarray, scale: np.ndarray, zero: Any = None) -> np.ndarray:
    _shape(call, x, scale, zero)
    axis, y = scale_axis(call, x, scale), x.astype(np.float32)
    y = y if zero is None else y - _spread(call, x, zero, axis).astype(np.float32)
    return (y * _spread(call, x, scale, axis).astype(np.float32)).astype(named_type(call, "output_dtype", scale.dtype))


def _quantise_dynamically(call: Call, x: np.ndarray) -> list[np.ndarray]:
    low, high = x.min(initial=0), x.max(initial=0)
    scale = np.float32(1) if low == high else (high - low) / np.float32(255)
    zero = np.rint(np.fmin(np.fmax(-low / scale, 0), 255))
    y = np.fmin(np.fmax(np.rint(x / scale) + zero, 0), 255)
    return [np.asarray(y, np.uint8), np.asarray(scale), np.asarray(zero, np.uint8)]


define("QuantizeLinear", _quantise, _shape)
define("DequantizeLinear", _dequantise, _shape)
define("DynamicQuantizeLinear", _quantise_dynamically, lambda call, x: [x.shape, (), ()])

# What passes/join_quantisation.py and passes/tabulate_bytes.py write.
define(
    f"{INTERNAL}.QuantizeLinear",
    lambda call, x, scale, zero: _saturated(np.rint(x / scale) + zero, zero.dtype),
    broadcast_shapes,
    is_pointwise=True,
)
define(
    f"{INTERNAL}.DequantizeLinear",
    lambda call, x, scale, zero: (x.astype(np.float32) - zero.astype(np.float32)) * scale,
    broadcast_shapes,
    is_pointwise=True,
)
define(
    f"{INTERNAL}.IntegerMean",
    lambda call, x: np.float32(x.mean(tuple(reduced_axes(call, x)), keepdims=bool(call["keepdims"]))),
    OPERATORS["ReduceMean"].shapes,
)
define(
    f"{INTERNAL}.Lookup",
    lambda call, x: call["table"][x.astype(np.int64) - np.iinfo(x.dtype).min],
    broadcast_shapes,
    is_pointwise=True,
)
