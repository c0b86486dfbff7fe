"""d = x - mean(x);  d / sqrt(mean(d * d) + epsilon), over any axes   ->   LayerNormalization(x).
x / sqrt(mean(x * x) + epsilon)                                      ->   RMSNormalization(x).

The scale and bias that follow stay as they are: pointwise layers join the kernel anyway. The match needs only ranks, so
it can also be made in a plan that assumes nothing about sizes.
"""

from collections.abc import Iterator

import onnx_ir as ir

from inferloom.graph.facts import dtype_of, fact, input_facts, shape_of
from inferloom.ops.base import INTERNAL, Call, DependsOnDataError, operator_for
from inferloom.ops.reductions import reduced_axes
from inferloom.passes.base import UNDECIDED, Context, fusing_rule, graph_pass, replace
from inferloom.passes.matching import is_floating, is_free, number, operands, other_operand


@fusing_rule("Sqrt")
def recognise_layer_norm(root: ir.Node, context: Context) -> str | None:
    if not (add := _made_by(root.inputs[0], "Add")):
        return None
    variance = _made_by(add.inputs[0], "ReduceMean") or _made_by(add.inputs[1], "ReduceMean")
    if not variance or not (square := _made_by(variance.inputs[0], "Pow", "Mul")):
        return None
    epsilon = number(other_operand(add, variance.outputs[0]), variance.outputs[0])
    base, power = operands(square)
    is_square = number(power, base) == 2 if square.op_type == "Pow" else power is base
    if epsilon is None or not is_square:
        return "what is under the root is not a mean square plus a number"
    if not (axes := _kept_axes(variance)) or not is_floating(base):
        return "the mean is not of floating-point numbers, over fixed axes that it keeps"

    centring = _centring(base, axes)
    for last, numerator, between in list(_quotients(root.outputs[0])):
        covered, again = [square, variance, add, root, *between], _centring(numerator, axes)
        if centring and again and (x := operands(again[0])[0]) is centring[0].inputs[0]:
            name, covered = "LayerNormalization", [*centring, *again, *covered]
        elif numerator is base:
            name, x = "RMSNormalization", base
        else:
            continue
        if name == "LayerNormalization" and axes == list(range(axes[0], len(shape_of(x)))):
            norm = replace(last.outputs[0], name, [x], {"axis": axes[0], "epsilon": epsilon}, covered, version=17)
        else:
            norm = replace(last.outputs[0], name, [x], {"axes": axes, "epsilon": epsilon}, covered, INTERNAL)
        if UNDECIDED in last.meta:
            norm.meta[UNDECIDED] = last.meta[UNDECIDED]
    return None


@graph_pass
def recognise_half_norms(graph: ir.Graph, context: Context) -> None:
    """Even a plan that is not optimised cannot run these layer by layer: their squares would overflow."""
    if not context.optimise and recognise_layer_norm.__name__ not in context.disabled_rules:
        for node in [node for node in graph if _is(node, "Sqrt") and dtype_of(operands(node)[0]).itemsize == 2]:
            recognise_layer_norm(node, context)


def _is(node: ir.Node | None, *op_types: str) -> bool:
    if node is None or node.domain or node.op_type not in op_types or not is_free(node):
        return False
    tensors = map(fact, (*operands(node), *node.outputs))
    return all(each.dtype is not None and each.shape is not None for each in tensors) and bool(operator_for(Call(node)))


def _made_by(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    return value.producer() if value is not None and _is(value.producer(), *op_types) else None


def _quotients(deviation: ir.Value) -> Iterator[tuple[ir.Node, ir.Value, list[ir.Node]]]:
    """Each node that divides something by `deviation`, what it divides, and any that takes the reciprocal first."""
    for node in deviation.consumers():
        is_divisor = _is(node, "Div") and node.inputs[1] is deviation
        if _is(node, "Reciprocal") or (is_divisor and number(operands(node)[0], deviation) == 1):
            products = (each for each in node.outputs[0].consumers() if _is(each, "Mul"))
            yield from ((each, other_operand(each, node.outputs[0]), [node]) for each in products)
        elif is_divisor:
            yield node, operands(node)[0], []


def _centring(value: ir.Value, axes: list[int]) -> tuple[ir.Node, ir.Node] | None:
    """The two nodes of `x - mean(x)`."""
    difference = _made_by(value, "Sub")
    mean = difference and _made_by(difference.inputs[1], "ReduceMean")
    if difference and mean and mean.inputs[0] is difference.inputs[0] and _kept_axes(mean) == axes:
        return mean, difference
    return None


def _kept_axes(mean: ir.Node) -> list[int] | None:
    try:
        return reduced_axes(call, *input_facts(mean)) if (call := Call(mean))["keepdims"] else None
    except (DependsOnDataError, ValueError):  # An axis that is out of range fails when the layer runs.
        return None
