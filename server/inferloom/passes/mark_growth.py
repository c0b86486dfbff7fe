"""Marks next = Concat(cache, new), where `cache` is an input and `next` an output, as in a KV cache.

Kernels take both with spare room along the axis, so that a state can be appended to where it is.
"""

import onnx_ir as ir

from inferloom.graph.facts import fact
from inferloom.ops.base import Call
from inferloom.passes.base import UNDECIDED, Context, graph_pass

# On a value: the axis along which its memory may have room to spare.
GROWS = "grows"
# On a Concat that appends to its first input: its result, and the copies of that up to the output.
APPENDS = "appends"


@graph_pass
def mark_growth(graph: ir.Graph, context: Context) -> None:
    for node in graph:
        if (node.domain, node.op_type) != ("", "Concat") or UNDECIDED in node.meta or len(node.inputs) < 2:
            continue
        first, aliases = node.inputs[0], [node.outputs[0]]
        while not aliases[-1].is_graph_output() and (copy := _identity_of(aliases[-1])):
            aliases.append(copy)
        if first is None or not first.is_graph_input() or not aliases[-1].is_graph_output():
            continue
        shape = fact(first).shape or ()
        axis = Call(node)["axis"] % len(shape)
        if not isinstance(shape[axis], int) and first.meta.setdefault(GROWS, axis) == axis:
            node.meta[APPENDS] = aliases
            for value in aliases:
                value.meta[GROWS] = axis


def _identity_of(value: ir.Value) -> ir.Value | None:
    return next(
        (node.outputs[0] for node in value.consumers() if (node.domain, node.op_type) == ("", "Identity")), None
    )
