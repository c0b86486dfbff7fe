"""Conv(Dequantize(x), Dequantize(w), bias)   ->   Cast(ConvInteger(x, w)) * scales + bias; MatMul and Gemm too.

This is how a file in the QuantizeLinear spelling reaches the integer kernels. It runs before constants are folded,
which would turn the weights into floating point.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from inferloom.graph.facts import Fact, fact, shape_of
from inferloom.graph.layers import layers_of
from inferloom.ops.base import Call
from inferloom.ops.quantisation import scale_axis
from inferloom.passes.base import Context, Draft, graph_pass, substitute
from inferloom.passes.matching import is_plain, made_by

# Up to this depth no sum leaves the range of int32.
_DEEPEST = 2**15


@graph_pass
def keep_integers(graph: ir.Graph, context: Context) -> None:
    for node in list(graph) if context.optimise else ():
        if is_plain(node, "Conv", "MatMul", "Gemm") and context.apart.isdisjoint(layers_of(node)):
            left, right = (made_by(value, "DequantizeLinear") for value in node.inputs[:2])
            if left and right and _is_8_bit(left) and _is_8_bit(right):
                _rewrite(node, left, right)


def _is_8_bit(node: ir.Node) -> bool:
    x, scale, *zero = (fact(value) for value in node.inputs if value is not None)
    is_fixed = all(each.constant is not None for each in (scale, *zero)) and not Call(node)["block_size"]
    return is_fixed and x.dtype in (np.int8, np.uint8) and scale.dtype == fact(node.outputs[0]).dtype == np.float32


def _rewrite(node: ir.Node, left: ir.Node, right: ir.Node) -> None:
    inputs: Any = [*left.inputs, None][:3] + [*right.inputs, None][:3]
    (x, x_scale, x_zero, w, w_scale, w_zero), call = inputs, Call(node)
    weights, is_convolution = fact(w).constant, node.op_type == "Conv"
    if (
        weights is None
        or not weights.size
        or not (is_convolution or weights.ndim == 2)
        or scale_axis(Call(left), fact(x), fact(x_scale)) is not None
    ):
        return
    column = 0 if is_convolution or call["transB"] else 1
    if (
        scale_axis(Call(right), fact(w), fact(w_scale)) not in (None, column)
        or weights.size > _DEEPEST * weights.shape[column]
    ):
        return
    if node.op_type == "Gemm" and (call["alpha"], call["beta"], call["transA"]) != (1, 1, 0):
        return

    draft, shape = Draft(node, [left, right]), shape_of(node.outputs[0])
    by_column = (-1, *[1] * (weights.ndim - 2))
    attributes = {name: call[name] for name in node.attributes if is_convolution}
    operands = [x, draft.constant(weights.T) if call["transB"] else w, x_zero, w_zero]
    sums = draft.add(
        "ConvInteger" if is_convolution else "MatMulInteger", operands, Fact(np.dtype(np.int32), shape), attributes
    )
    known = fact(node.outputs[0])
    scales: Any = [fact(each).constant for each in (x_scale, w_scale)]
    y = draft.add("Cast", [sums], known, {"to": ir.DataType.FLOAT})
    y = draft.add("Mul", [y, draft.constant((scales[0].ravel() * scales[1].ravel()).reshape(by_column))], known)
    if len(node.inputs) > 2 and (bias := node.inputs[2]) is not None:
        if is_convolution:
            spread = Fact(known.dtype, (weights.shape[0], *by_column[1:]))
            bias = draft.add("Reshape", [bias, draft.constant(np.array(by_column))], spread)
        y = draft.add("Add", [y, bias], known)
    substitute(node.outputs[0], y)
