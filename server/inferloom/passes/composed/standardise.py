"""Writes what only the runtime understands with ONNX's own operators again, so that an optimised graph can be saved."""

import onnx_ir as ir

from inferloom.graph.facts import fact
from inferloom.ops.base import INTERNAL, Call
from inferloom.ops.emit import BOOL, Emitter, Expression
from inferloom.passes.base import substitute


def standardise(graph: ir.Graph) -> None:
    out = Emitter(graph)
    for node in list(graph):
        out.prefix = str(node.name)
        if (result := _standard(node, out)) is not None:
            substitute(node.outputs[0], result.value)


def _standard(node: ir.Node, out: Emitter) -> Expression | None:
    inputs = [out.old(value) for value in node.inputs if value is not None]
    y = out.old(node.outputs[0])
    if (node.domain, node.op_type) == (INTERNAL, "Sizes"):
        elements = fact(y.value).sizes
        assert elements is not None
        return out.sizes(list(elements.flat)).reshape(y.shape).to(y.dtype)
    if (node.domain, node.op_type) == (INTERNAL, "Attention"):
        call, (q, k, v, *mask) = Call(node), inputs
        weights = out.Softmax(sum(mask, out.MatMul(q, k) * call["scale"]))
        return out.MatMul(out.Where(out.IsNaN(weights, dtype=BOOL), 0, weights) if call["zero_nan"] else weights, v)
    if node.domain == INTERNAL and node.op_type in ("LayerNormalization", "RMSNormalization"):
        call, (x,) = Call(node), inputs
        x = x - x.mean(call["axes"]) if node.op_type == "LayerNormalization" else x
        return x / out.Sqrt((x * x).mean(call["axes"]) + call["epsilon"])
    if node.op_type == "LayerNormalization" and len(inputs) == 1:
        call = Call(node)
        ones = out.constant(1, y.dtype).expand(y.shape[call["axis"] :])
        return out.LayerNormalization(inputs[0], ones, axis=call["axis"], epsilon=call["epsilon"])
    return None
