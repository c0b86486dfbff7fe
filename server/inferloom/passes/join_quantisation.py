"""QuantizeLinear and DequantizeLinear with fixed scales   ->   pointwise operators, which join their neighbours' steps.

    Conv -> Q -> DQ -> Sigmoid -> Q -> DQ -> Mul -> Q       one step, which stores bytes
    GlobalAveragePool(DQ(x))                                DQ(the mean of the bytes)

Every rounding that the file asks for is still made.
"""

from typing import Any

import onnx_ir as ir

from inferloom.graph.facts import Fact, dtype_of, fact, input_facts
from inferloom.ops.base import INTERNAL, Call, operator_for
from inferloom.ops.quantisation import fixed_parameters
from inferloom.ops.reductions import reduced_axes
from inferloom.passes.base import Context, Draft, fusing_rule, substitute
from inferloom.passes.matching import is_free, operands, read_by

_UNFIT = "its scale is not a fixed float32 for each tensor or axis, or its integers are not of whole bytes"


@fusing_rule("QuantizeLinear")
def join_quantise(node: ir.Node, context: Context) -> str | None:
    if not context.may_fuse:
        return None
    if not (parameters := fixed_parameters(node)):
        return _UNFIT
    substitute(node.outputs[0], _pointwise(Draft(node), node, operands(node)[0], parameters, fact(node.outputs[0])))
    return None


@fusing_rule("DequantizeLinear")
def join_dequantise(node: ir.Node, context: Context) -> str | None:
    if not context.may_fuse:
        return None
    if not (parameters := fixed_parameters(node)):
        return _UNFIT
    x, y = operands(node)[0], node.outputs[0]
    for mean in read_by(y, "GlobalAveragePool", "ReduceMean") if not parameters[0].ndim else ():
        call, draft, known = Call(mean), Draft(mean, [node]), fact(mean.outputs[0])
        if dtype_of(x).itemsize <= 2 and (axes := reduced_axes(call, *input_facts(mean))):
            attributes = {"axes": axes, "keepdims": call.get("keepdims", 1)}
            integers = draft.add("IntegerMean", [x], Fact(known.dtype, known.shape), attributes, INTERNAL)
            substitute(mean.outputs[0], _pointwise(draft, node, integers, parameters, known))

    # With a copy for each reader, only the bytes need be stored. That gains nothing if some reader needs the floats.
    uses = [use for use in y.uses() if any(each.uses() or each.is_graph_output() for each in use.node.outputs)]
    if not y.is_graph_output() and all(_is_pointwise(reader) and is_free(reader) for reader, _ in uses):
        for reader, slot in uses:
            reader.replace_input_with(slot, _pointwise(Draft(node), node, x, parameters, fact(y)))
    else:
        substitute(y, _pointwise(Draft(node), node, x, parameters, fact(y)))
    return None


def _pointwise(draft: Draft, node: ir.Node, x: ir.Value, parameters: Any, known: Fact) -> ir.Value:
    return draft.add(node.op_type, [x, *map(draft.constant, parameters)], known, domain=INTERNAL)


def _is_pointwise(node: ir.Node) -> bool:
    operator = operator_for(Call(node))
    return node.op_type == "QuantizeLinear" or bool(operator and operator.is_pointwise)
