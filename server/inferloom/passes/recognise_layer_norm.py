"""d = x - mean(x);  d / sqrt(mean(d * d) + epsilon), over the last axes   ->   LayerNormalization(x).

The scale and bias that follow stay as they are: pointwise layers join the kernel anyway.
"""

import onnx_ir as ir

from inferloom.graph.facts import fact, shape_of
from inferloom.ops.base import Call
from inferloom.ops.reductions import reduced_axes
from inferloom.passes.base import Context, fusing_rule, replace
from inferloom.passes.matching import is_floating, made_by, number, operands, other_operand, read_by


@fusing_rule("Sqrt")
def recognise_layer_norm(root: ir.Node, context: Context) -> str | None:
    if not (add := made_by(root.inputs[0], "Add")):
        return None
    variance = made_by(add.inputs[0], "ReduceMean") or made_by(add.inputs[1], "ReduceMean")
    if not variance or not (square := made_by(variance.inputs[0], "Pow", "Mul")):
        return None
    epsilon = number(other_operand(add, variance.outputs[0]), variance.outputs[0])
    base, power = operands(square)
    is_square = number(power, base) == 2 if square.op_type == "Pow" else power is base
    if epsilon is None or not is_square or not (centring := _centring(base)):
        return "what is under the root is not the mean square of x - mean(x), plus a number"
    x, mean = operands(centring[1])[0], centring[0]
    axis = _first_axis(mean)
    if axis is None or axis != _first_axis(variance) or not is_floating(x):
        return "the two means are not both over the same last axes of floating-point numbers"

    deviation = root.outputs[0]
    endings: list[tuple[ir.Node, ir.Value, list[ir.Node]]]
    endings = [(node, operands(node)[0], []) for node in read_by(deviation, "Div") if node.inputs[1] is deviation]
    for inverse in read_by(deviation, "Reciprocal"):
        endings += [
            (node, other_operand(node, inverse.outputs[0]), [inverse]) for node in read_by(inverse.outputs[0], "Mul")
        ]
    for last, numerator, between in endings:
        again = _centring(numerator)
        if again and again[1].inputs[0] is x and _first_axis(again[0]) == axis:
            covered = [*centring, square, variance, add, root, *again, *between]
            replace(last.outputs[0], "LayerNormalization", [x], {"axis": axis, "epsilon": epsilon}, covered, version=17)
    return None


def _centring(value: ir.Value) -> tuple[ir.Node, ir.Node] | None:
    """The two nodes of `x - mean(x)`."""
    difference = made_by(value, "Sub")
    mean = difference and made_by(difference.inputs[1], "ReduceMean")
    return (mean, difference) if difference and mean and mean.inputs[0] is difference.inputs[0] else None


def _first_axis(mean: ir.Node) -> int | None:
    """Where the reduced axes start, if they are the last ones and are kept."""
    call, rank = Call(mean), len(shape_of(operands(mean)[0]))
    axes = reduced_axes(call, *(value and fact(value) for value in mean.inputs))
    return axes[0] if call["keepdims"] and axes and axes == list(range(axes[0], rank)) else None
