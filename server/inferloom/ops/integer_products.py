"""Matrix products and convolutions of quantised numbers. Their sums are exact, modulo 2^32."""

from typing import Any

import numpy as np

from inferloom.graph import sizes
from inferloom.graph.sizes import Shape
from inferloom.ops.base import OPERATORS, Call, Tensor, define


def is_single(parameter: Tensor) -> bool:
    return parameter is None or sizes.product(parameter.shape) == 1


def _matmul_shape(call: Call, a: Tensor, b: Tensor, a_zero: Tensor = None, b_zero: Tensor = None) -> Shape:
    """A parameter is one number, a vector with one for each row of A or column of B, or a tensor that broadcasts."""
    for operand, parameter, axis in ((a, a_zero, -2), (b, b_zero, -1)):
        if not is_single(parameter):
            call.broadcast_to(_spread_shape(parameter, axis), operand.shape)
            summed = _spread_shape(parameter, axis)[::-1][axis + 2 : axis + 3] if len(operand.shape) > 1 else (0,)
            call.same(summed or (1,), (1,), "a scale or zero point of shape {} varies along the sum", parameter.shape)
    shape: Any = OPERATORS["MatMul"].shapes(call, a, b)
    return shape


def _spread_shape(parameter: Tensor, axis: int) -> Any:
    return (
        ()
        if is_single(parameter)
        else (*parameter.shape, 1)
        if (len(parameter.shape), axis) == (1, -2)
        else parameter.shape
    )


def _centred(x: np.ndarray, zero: Any, shape: Any) -> np.ndarray:
    """In float64, which holds every sum exactly and has fast products."""
    return x.astype(np.float64) if zero is None else x.astype(np.float64) - zero.astype(np.float64).reshape(shape)


def _wrapped(sums: np.ndarray) -> np.ndarray:
    return np.asarray(sums).astype(np.int64).astype(np.int32)


def _matmul_sums(call: Call, a: np.ndarray, b: np.ndarray, a_zero: Any = None, b_zero: Any = None) -> np.ndarray:
    _matmul_shape(call, a, b, a_zero, b_zero)
    return np.asarray(_centred(a, a_zero, _spread_shape(a_zero, -2)) @ _centred(b, b_zero, _spread_shape(b_zero, -1)))


def _convolution_shape(
    call: Call, x: Tensor, weights: Tensor, x_zero: Tensor = None, w_zero: Tensor = None, bias: Tensor = None
) -> Shape:
    call.require(int(is_single(x_zero)), "its input has more than one scale or zero point")
    if not is_single(w_zero):
        call.same(
            w_zero.shape, weights.shape[:1], "a scale or zero point of shape {} does not fit the filters", w_zero.shape
        )
    shape: Any = OPERATORS["Conv"].shapes(call, x, weights, bias)
    return shape


def _convolution_sums(
    call: Call, x: np.ndarray, weights: np.ndarray, x_zero: Any = None, w_zero: Any = None, bias: Any = None
) -> np.ndarray:
    _convolution_shape(call, x, weights, x_zero, w_zero, bias)
    operands = _centred(x, x_zero, ()), _centred(weights, w_zero, (-1, *[1] * (weights.ndim - 1)))
    return np.asarray(OPERATORS["Conv"].compute(call, *operands, None if bias is None else bias.astype(np.float64)))


def _requantised(sums: np.ndarray, scale: np.ndarray, y_scale: np.ndarray, y_zero: np.ndarray) -> np.ndarray:
    y = sums.astype(np.float32) * (scale / y_scale.astype(np.float32).reshape(()))
    if y_zero.dtype.kind not in "iu":
        return np.asarray(y + y_zero.astype(np.float32).reshape(())).astype(y_zero.dtype)
    limits = np.iinfo(y_zero.dtype)
    return np.asarray(np.fmin(np.fmax(np.rint(y) + y_zero.reshape(()), limits.min), limits.max)).astype(y_zero.dtype)


def _check_result(call: Call, y_scale: Tensor, y_zero: Tensor) -> None:
    call.require(int(is_single(y_scale) and is_single(y_zero)), "its result has more than one scale or zero point")


def _linear_matmul_shape(
    call: Call, a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor, *y: Tensor
) -> Shape:
    _check_result(call, *y)
    _matmul_shape(call, a, b, a_scale, b_scale)
    return _matmul_shape(call, a, b, a_zero, b_zero)


def _linear_matmul(
    call: Call, a: Any, a_scale: Any, a_zero: Any, b: Any, b_scale: Any, b_zero: Any, *y: Any
) -> np.ndarray:
    _linear_matmul_shape(call, a, a_scale, a_zero, b, b_scale, b_zero, *y)
    by_row, by_column = (
        each.astype(np.float32).reshape(_spread_shape(each, axis)) for each, axis in ((a_scale, -2), (b_scale, -1))
    )
    return _requantised(_matmul_sums(call, a, b, a_zero, b_zero), by_row * by_column, *y)


def _linear_convolution_shape(
    call: Call,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    bias: Tensor = None,
) -> Shape:
    _check_result(call, y_scale, y_zero)
    _convolution_shape(call, x, w, x_scale, w_scale)
    return _convolution_shape(call, x, w, x_zero, w_zero, bias)


def _linear_convolution(call: Call, *inputs: Any) -> np.ndarray:
    _linear_convolution_shape(call, *inputs)
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, *bias = inputs
    scale = x_scale.reshape(()) * w_scale.reshape(-1, *[1] * (x.ndim - 2))
    return _requantised(_convolution_sums(call, x, w, x_zero, w_zero, *bias), scale, y_scale, y_zero)


define("MatMulInteger", lambda *inputs: _wrapped(_matmul_sums(*inputs)), _matmul_shape)
define("ConvInteger", lambda *inputs: _wrapped(_convolution_sums(*inputs)), _convolution_shape)
define("QLinearMatMul", _linear_matmul, _linear_matmul_shape)
define("QLinearConv", _linear_convolution, _linear_convolution_shape)
