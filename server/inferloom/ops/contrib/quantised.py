"""Layers on quantised numbers, as ONNX Runtime's static and dynamic quantisers write them.

Most are a float operator between DequantizeLinear and QuantizeLinear, so both of the quantiser's formats end in the
same steps.
"""

from typing import Any

import numpy as np

from inferloom.ops.base import INTERNAL, Call
from inferloom.ops.composing import Wire, Writer
from inferloom.ops.contrib.attention import self_attention
from inferloom.ops.contrib.base import contrib, refuse_unless
from inferloom.ops.contrib.normalisation import embed_layer_norm
from inferloom.ops.integer_products import is_single

# Integers, their scale and their zero point.
_Operand = tuple[Wire, Wire, Wire | None]


def _quantised(g: Writer, y: Wire, scale: Wire, zero: Wire | None, like: Wire) -> Wire:
    return g.QuantizeLinear(y, scale, zero or np.zeros((), like.dtype))


def _channels_first(x: Wire, is_last: int, rank: int) -> Wire:
    return x.transposed(0, rank - 1, *range(1, rank - 1)) if is_last else x


def _channels_back(y: Wire, is_last: int, rank: int) -> Wire:
    return y.transposed(0, *range(2, rank), 1) if is_last else y


@contrib("QuantizeLinear", "DequantizeLinear")
def _convert(g: Writer, call: Call, x: Wire, scale: Wire, zero: Wire | None = None, *, axis: int = 1) -> Wire:
    return g.write(call.name.rpartition(".")[2], x, scale, zero, axis=axis)


@contrib("QLinearAdd", "QLinearMul")
def _binary(
    g: Writer,
    call: Call,
    a: Wire,
    a_scale: Wire,
    a_zero: Wire | None,
    b: Wire,
    b_scale: Wire,
    b_zero: Wire | None,
    scale: Wire,
    zero: Wire | None = None,
) -> Wire:
    left, right = g.DequantizeLinear(a, a_scale, a_zero), g.DequantizeLinear(b, b_scale, b_zero)
    return _quantised(g, left + right if call.name.endswith("Add") else left * right, scale, zero, a)


@contrib("QLinearSigmoid")
def _sigmoid(
    g: Writer, call: Call, x: Wire, x_scale: Wire, x_zero: Wire | None, scale: Wire, zero: Wire | None = None
) -> Wire:
    return _quantised(g, g.Sigmoid(g.DequantizeLinear(x, x_scale, x_zero)), scale, zero, x)


@contrib("QLinearLeakyRelu")
def _leaky_relu(
    g: Writer,
    call: Call,
    x: Wire,
    x_scale: Wire,
    x_zero: Wire | None,
    scale: Wire,
    zero: Wire | None = None,
    *,
    alpha: float = 0.01,
) -> Wire:
    return _quantised(g, g.LeakyRelu(g.DequantizeLinear(x, x_scale, x_zero), alpha=alpha), scale, zero, x)


@contrib("QLinearSoftmax")
def _softmax(
    g: Writer,
    call: Call,
    x: Wire,
    x_scale: Wire,
    x_zero: Wire | None,
    scale: Wire,
    zero: Wire | None = None,
    *,
    opset: int,
    axis: int = -1,
) -> Wire:
    y = g.Softmax(g.DequantizeLinear(x, x_scale, x_zero), axis=axis, version=11 if opset < 13 else 13)
    return _quantised(g, y, scale, zero, x)


@contrib("QLinearWhere")
def _where(
    g: Writer,
    call: Call,
    condition: Wire,
    a: Wire,
    a_scale: Wire,
    a_zero: Wire | None,
    b: Wire,
    b_scale: Wire,
    b_zero: Wire | None,
    scale: Wire,
    zero: Wire | None = None,
) -> Wire:
    y = g.Where(condition, g.DequantizeLinear(a, a_scale, a_zero), g.DequantizeLinear(b, b_scale, b_zero))
    return _quantised(g, y, scale, zero, a)


@contrib("QLinearConcat")
def _concat(g: Writer, call: Call, scale: Wire, zero: Wire, *parts: Wire, axis: int) -> Wire:
    call.require(int(bool(parts) and len(parts) % 3 == 0), "each of its tensors needs a scale and a zero point")
    reals = (g.DequantizeLinear(*parts[first : first + 3]) for first in range(0, len(parts), 3))
    return g.QuantizeLinear(g.Concat(*reals, axis=axis), scale, zero)


@contrib("QLinearGlobalAveragePool")
def _global_average_pool(
    g: Writer,
    call: Call,
    x: Wire,
    x_scale: Wire,
    x_zero: Wire | None,
    scale: Wire,
    zero: Wire | None = None,
    *,
    channels_last: int = 0,
) -> Wire:
    real = g.DequantizeLinear(x, x_scale, x_zero)
    y = g.ReduceMean(real, list(range(1, x.rank - 1))) if channels_last else g.GlobalAveragePool(real)
    return _quantised(g, y, scale, zero, x)


@contrib("QLinearAveragePool")
def _average_pool(
    g: Writer,
    call: Call,
    x: Wire,
    x_scale: Wire,
    x_zero: Wire | None,
    scale: Wire,
    zero: Wire | None = None,
    *,
    kernel_shape: Any,
    auto_pad: Any = None,
    ceil_mode: Any = None,
    count_include_pad: Any = None,
    pads: Any = None,
    strides: Any = None,
    channels_last: int = 0,
) -> Wire:
    layout = channels_last, len(kernel_shape) + 2
    y = g.AveragePool(g.DequantizeLinear(_channels_first(x, *layout), x_scale, x_zero), **_window(call))
    return _channels_back(_quantised(g, y, scale, zero, x), *layout)


@contrib("NhwcMaxPool")
def _max_pool(
    g: Writer,
    call: Call,
    x: Wire,
    *,
    kernel_shape: Any,
    auto_pad: Any = None,
    ceil_mode: Any = None,
    dilations: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Wire:
    layout = True, len(kernel_shape) + 2
    return _channels_back(g.MaxPool(_channels_first(x, *layout), **_window(call)), *layout)


@contrib("QLinearConv")
def _convolution(
    g: Writer,
    call: Call,
    x: Wire,
    x_scale: Wire,
    x_zero: Wire,
    weights: Wire,
    *rest: Wire | None,
    auto_pad: Any = None,
    dilations: Any = None,
    group: Any = None,
    kernel_shape: Any = None,
    pads: Any = None,
    strides: Any = None,
    channels_last: int = 0,
) -> Wire:
    layout = channels_last, weights.rank
    y = g.QLinearConv(_channels_first(x, *layout), x_scale, x_zero, weights, *rest, **_window(call))
    return _channels_back(y, *layout)


def _window(call: Call) -> dict[str, Any]:
    return {name: value for name, value in call.attributes.items() if name != "channels_last"}


@contrib("QGemm")
def _gemm(
    g: Writer,
    call: Call,
    a: Wire,
    a_scale: Wire,
    a_zero: Wire | None,
    b: Wire,
    b_scale: Wire,
    b_zero: Wire | None,
    c: Wire | None = None,
    scale: Wire | None = None,
    zero: Wire | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Wire:
    """`c` counts in units of the sums. With no scale for the result, that stays a real number."""
    sums = g.MatMulInteger(a.transposed(1, 0) if transA else a, b.transposed(1, 0) if transB else b, a_zero, b_zero)
    y: Wire = (sums + c if c else sums).to(np.float32) * (a_scale * b_scale * alpha)
    return _quantised(g, y, scale, zero, a) if scale else y


@contrib("MatMulIntegerToFloat")
def _scaled_product(
    g: Writer,
    call: Call,
    a: Wire,
    b: Wire,
    a_scale: Wire,
    b_scale: Wire,
    a_zero: Wire | None = None,
    b_zero: Wire | None = None,
    bias: Wire | None = None,
) -> Wire:
    return _real_product(g, (a, a_scale, a_zero), (b, b_scale, b_zero), bias, b_scale.dtype)


def _real_product(g: Writer, a: _Operand, b: _Operand, bias: Wire | None, dtype: np.dtype) -> Wire:
    sums: Wire = g.MatMulInteger(a[0], b[0], a[2], b[2])
    y = sums.to(np.float32) * (a[1].to(np.float32) * b[1].to(np.float32))
    y = y + bias.to(np.float32) if bias else y
    return y if dtype == np.float32 else y.to(dtype)


@contrib("DynamicQuantizeMatMul")
def _dynamic_product(
    g: Writer, call: Call, a: Wire, b: Wire, b_scale: Wire, b_zero: Wire | None = None, bias: Wire | None = None
) -> Wire:
    return _real_product(g, g.DynamicQuantizeLinear(a, outputs=3), (b, b_scale, b_zero), bias, a.dtype)


@contrib("QAttention")
def _attention(
    g: Writer,
    call: Call,
    x: Wire,
    weights: Wire,
    bias: Wire,
    x_scale: Wire,
    weight_scale: Wire,
    mask: Wire | None = None,
    x_zero: Wire | None = None,
    zero: Wire | None = None,
    past: Wire | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: Any = None,
    mask_filter_value: Any = None,
    past_present_share_buffer: int = 0,
    do_rotary: int = 0,
) -> list[Wire]:
    """Only its three products are of integers."""
    refuse_unless(past_present_share_buffer=(past_present_share_buffer, 0), do_rotary=(do_rotary, 0))
    call.require(int(x.rank == 3 and weights.rank == 2), "its input must have rank 3, and its weights rank 2")
    width, rest = divmod(weights.constant.shape[1], 3)
    call.require(int(not rest), "its weights of shape {} are not three matrices", weights.shape)

    def part(columns: Any, number: int) -> Any:
        return columns if is_single(columns) else columns.cut(-1, number * width, (number + 1) * width)

    def projected(number: int) -> Wire:
        b = part(weights, number), part(weight_scale, number), part(zero, number)
        return _real_product(g, (x, x_scale, x_zero), b, part(bias, number), bias.dtype)

    return self_attention(g, call, bias.dtype, [*map(projected, range(3))], [width] * 3, mask, past)


@contrib("DynamicQuantizeLSTM")
def _lstm(
    g: Writer,
    call: Call,
    x: Wire,
    w: Wire,
    r: Wire,
    bias: Wire | None,
    lengths: Wire | None,
    first_hidden: Wire | None,
    first_cell: Wire | None,
    peepholes: Wire | None,
    w_scale: Wire,
    w_zero: Wire,
    r_scale: Wire,
    r_zero: Wire,
    *,
    activation_alpha: Any = None,
    activation_beta: Any = None,
    activations: Any = None,
    clip: Any = None,
    direction: Any = None,
    hidden_size: Any = None,
    input_forget: Any = None,
) -> list[Wire]:
    """Its matrices are [direction, depth, columns]. The input is rounded to bytes, but the state keeps 16 bits."""
    call.require(int(w.rank == r.rank == x.rank == 3), "its input and its matrices must have rank 3")
    call.require(int(r.dtype == r_zero.dtype and r.dtype in (np.int8, np.uint8)), "R and its zero point must be bytes")

    def by_column(parameter: Wire, matrices: Wire) -> Wire:
        columns: Wire = g.Expand(parameter.reshaped(matrices.size(0), -1), g.joined(matrices.size(0), matrices.size(2)))
        return columns

    joined = w.transposed(1, 0, 2).reshaped(w.size(1), -1)
    b = joined, by_column(w_scale, w).reshaped(-1), by_column(w_zero, w).reshaped(-1)
    shares = _real_product(g, g.DynamicQuantizeLinear(x, outputs=3), b, None, x.dtype)
    centred = r.transposed(0, 2, 1).to(np.int16) - g.Unsqueeze(by_column(r_zero, r), [2]).to(np.int16)
    inputs = shares, None, centred, bias, lengths, first_hidden, first_cell, peepholes, by_column(r_scale, r)
    attributes: dict[str, Any] = {"direction": "forward"} | call.attributes
    results: list[Wire] = g.IntegerLSTM(*inputs, outputs=3, domain=INTERNAL, version=1, **attributes)
    return results


@contrib("QEmbedLayerNormalization")
def _embed_layer_norm(
    g: Writer,
    call: Call,
    ids: Wire,
    segment_ids: Wire | None,
    *rest: Wire | None,
    epsilon: float = 1e-12,
    mask_index_type: int = 0,
) -> list[Wire]:
    """Then come five weights, the mask, the five scales and the five zero points."""
    call.require(int(len(rest) == 16), "it has {} inputs; expected 18", len(rest) + 2)
    call.require(int(all(rest[slot] for slot in (0, 1, 3, 4))), "only its embedding of segments may be left out")
    weights: Any = [each[0] and g.DequantizeLinear(*each) for each in zip(rest[:5], rest[6:11], rest[11:], strict=True)]
    words, places, segments, gamma, beta = weights
    return embed_layer_norm(g, call, ids, segment_ids, words, places, segments, gamma, beta, rest[5], epsilon=epsilon)
