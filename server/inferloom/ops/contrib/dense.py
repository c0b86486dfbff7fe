"""Activations, and products and convolutions with theirs."""

from collections.abc import Sequence
from typing import Any

from inferloom.ops.base import Call
from inferloom.ops.composing import Wire, Writer
from inferloom.ops.contrib.base import contrib

# With the attributes that their parameters stand for.
_ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign", "HardSwish"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}


@contrib("Gelu", "BiasGelu")
def _gelu(g: Writer, call: Call, x: Wire, bias: Wire | None = None) -> Wire:
    return g.Gelu(x + bias if bias else x)


@contrib("FastGelu")
def _fast_gelu(g: Writer, call: Call, x: Wire, bias: Wire | None = None) -> Wire:
    return g.Gelu(x + bias if bias else x, approximate="tanh")


@contrib("QuickGelu")
def _quick_gelu(g: Writer, call: Call, x: Wire, *, alpha: float = 1.702) -> Wire:
    return x * g.Sigmoid(x if alpha == 1 else x * alpha)


@contrib("FusedMatMul", "TransposeMatMul")
def _fused_matmul(
    g: Writer,
    call: Call,
    a: Wire,
    b: Wire,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Wire:
    def oriented(x: Wire, is_transposed: int, has_rows_first: int) -> Wire:
        if not (is_transposed or has_rows_first) or x.rank < 2:
            return x
        *batch, rows, columns = [*range(1, x.rank - 1), 0, x.rank - 1] if has_rows_first else range(x.rank)
        return x.transposed(*batch, *((columns, rows) if is_transposed else (rows, columns)))

    y: Wire = g.MatMul(oriented(a, transA, transBatchA), oriented(b, transB, transBatchB))
    return y if alpha == 1 else y * alpha


@contrib("FusedGemm")
def _fused_gemm(
    g: Writer,
    call: Call,
    a: Wire,
    b: Wire,
    c: Wire | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
) -> Wire:
    y = g.Gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return _activated(g, y, activation, [call[f"activation_{name}"] for name in _ACTIVATIONS.get(activation, ())])


@contrib("FusedConv")
def _fused_convolution(
    g: Writer,
    call: Call,
    x: Wire,
    weights: Wire,
    bias: Wire | None = None,
    residual: Wire | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    auto_pad: str | None = None,
    dilations: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Wire:
    window = {"dilations": dilations, "kernel_shape": kernel_shape, "pads": pads, "strides": strides}
    y = g.Conv(x, weights, bias, auto_pad=auto_pad, group=group, **window)
    return _activated(g, y + residual if residual else y, activation, activation_params)


def _activated(g: Writer, x: Wire, activation: str, parameters: Sequence[float | None]) -> Wire:
    if not activation:
        return x
    if activation == "Clip":
        return g.Clip(x, *parameters)
    if activation not in _ACTIVATIONS:
        raise NotImplementedError(f"its activation {activation} is not supported")
    attributes: Any = dict(zip(_ACTIVATIONS[activation], parameters, strict=False))
    return g.write(activation, x, **attributes)
