"""Lets a file in the QuantizeLinear (Q) and DequantizeLinear (DQ) spelling work on its integers.

    Conv(DQ(x), DQ(w), bias)          ->   Cast(ConvInteger(x, w)) * scales + bias; MatMul and Gemm too
    Q(MaxPool(DQ(x))), of one scale   ->   MaxPool(x), and likewise for whatever only moves elements
    Q(Concat(DQ(a), DQ(b)))           ->   Concat(Q(DQ(a)), Q(DQ(b)))

It runs before constants are folded, which would turn the weights into floating point.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from inferloom.graph.facts import Fact, dtype_of, fact, input_facts, set_fact, shape_of
from inferloom.graph.layers import layers_of, set_layers
from inferloom.ops.base import Call
from inferloom.ops.quantisation import fixed_parameters, scale_axis
from inferloom.passes.base import Context, Draft, graph_pass, substitute
from inferloom.passes.matching import is_plain, made_by, operands

# Up to this depth no sum leaves the range of int32.
_DEEPEST = 2**15
_MOVERS = (
    *("DepthToSpace", "Expand", "Flatten", "Gather", "GatherElements", "MaxPool", "Reshape", "Resize", "Slice"),
    *("SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
)


@graph_pass
def keep_integers(graph: ir.Graph, context: Context) -> None:
    for node in list(graph) if context.optimise else ():
        if is_plain(node, "Conv", "MatMul", "Gemm"):
            left, right = (made_by(value, "DequantizeLinear") for value in node.inputs[:2])
            if left and right and _is_narrow(left, "int8") and _is_narrow(right, "int8", "int4"):
                _multiply(node, left, right)
        elif is_plain(node, "Concat"):
            _concatenate(node)
        elif is_plain(node, *_MOVERS) and (before := made_by(node.inputs[0], "DequantizeLinear")):
            _move(node, before)


def _is_narrow(node: ir.Node, *widths: str) -> bool:
    x, scale, *zero = map(fact, operands(node))
    is_fixed = all(each.constant is not None for each in (scale, *zero)) and not Call(node)["block_size"]
    is_single = scale.dtype == fact(node.outputs[0]).dtype == np.float32
    return is_fixed and is_single and str(x.dtype).removeprefix("u") in widths


def _grid(node: ir.Node) -> tuple[float, int, np.dtype] | None:
    """Of a Q or DQ with one ordinary scale, for which Q gives back what DQ was given."""
    if (parameters := is_plain(node, "QuantizeLinear", "DequantizeLinear") and fixed_parameters(node)) and (
        not parameters[0].ndim and 1e-30 < parameters[0] < 1e30
    ):
        return float(parameters[0]), int(parameters[1]), parameters[1].dtype
    return None


def _quantisers(node: ir.Node) -> list[ir.Node]:
    """The readers of its results, if they are all Q."""
    uses = [use for value in node.outputs for use in value.uses()]
    are_quantised = all(reader.op_type == "QuantizeLinear" and not slot and _grid(reader) for reader, slot in uses)
    is_private = not any(value.is_graph_output() for value in node.outputs)
    return [use.node for use in uses] if are_quantised and is_private else []


def _move(node: ir.Node, before: ir.Node) -> None:
    call, after = Call(node), _quantisers(node)
    is_blended = call["mode"] != "nearest" or call["coordinate_transformation_mode"] == "tf_crop_and_resize"
    if (node.op_type == "Resize" and is_blended) or (node.op_type == "MaxPool" and len(node.outputs) > 1):
        return
    if not after or any(_grid(each) != _grid(before) for each in after):
        return
    node.replace_input_with(0, x := operands(before)[0])
    set_layers(node, (*layers_of(before), *layers_of(node)))
    for value in node.outputs:
        set_fact(value, Fact(dtype_of(x), shape_of(value)))
    for each in after:
        substitute(each.outputs[0], Draft(each).add("Identity", each.inputs[:1], fact(each.outputs[0])))


def _concatenate(node: ir.Node) -> None:
    parts, after = operands(node), _quantisers(node)
    if len(after) != 1 or not all(made_by(part, "DequantizeLinear") for part in parts):
        return
    draft, y = Draft(after[0], [node]), after[0].outputs[0]

    def converted(part: ir.Value) -> ir.Value:
        before: Any = part.producer()
        if _grid(before) == _grid(after[0]):
            return operands(before)[0]
        parameters = map(draft.constant, fixed_parameters(after[0]) or ())
        return draft.add("QuantizeLinear", [part, *parameters], Fact(dtype_of(y), shape_of(part)))

    substitute(y, draft.add("Concat", [*map(converted, parts)], fact(y), {"axis": Call(node)["axis"]}))


def _multiply(node: ir.Node, left: ir.Node, right: ir.Node) -> None:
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
    if weights.dtype.kind not in "iu":
        weights = weights.astype(np.int8)
        w, w_zero = draft.constant(weights), w_zero and draft.constant(input_facts(right)[2].constant.astype(np.int8))
    factors = [x, draft.constant(weights.T) if call["transB"] else w, x_zero, w_zero]
    sums = draft.add(
        "ConvInteger" if is_convolution else "MatMulInteger", factors, Fact(np.dtype(np.int32), shape), attributes
    )
    known = fact(node.outputs[0])
    scales: Any = [fact(each).constant for each in (x_scale, w_scale)]
    factor, bias = scales[0].ravel() * scales[1].ravel(), [*node.inputs, None][2]
    after = _quantisers(node)
    if len(after) == 1 and (grid := _grid(after[0])) and (bias is None or fact(bias).constant is not None):
        # Counting in steps of the result's scale saves a division for each element.
        with np.errstate(all="ignore"):
            factor, bias = factor / grid[0], bias and draft.constant(input_facts(node)[2].constant / grid[0])
        after[0].replace_input_with(1, draft.constant(np.ones_like(input_facts(after[0])[1].constant)))
    y = draft.add("Cast", [sums], known, {"to": ir.DataType.FLOAT})
    y = draft.add("Mul", [y, draft.constant(factor.reshape(by_column))], known)
    if bias is not None:
        if is_convolution:
            spread = Fact(known.dtype, (weights.shape[0], *by_column[1:]))
            bias = draft.add("Reshape", [bias, draft.constant(np.array(by_column))], spread)
        y = draft.add("Add", [y, bias], known)
    substitute(node.outputs[0], y)
