"""Concat(Gather(Shape(x), 0), [-1])   ->   Sizes, whose elements are the expressions [batch, -1].

A Reshape or Slice takes its sizes from facts and never reads the node, which costs a step only where a kernel uses the
elements as data.
"""

import onnx_ir as ir

from inferloom.graph.facts import fact
from inferloom.ops.base import INTERNAL
from inferloom.passes.base import Context, graph_pass, replace


@graph_pass
def fold_sizes(graph: ir.Graph, context: Context) -> None:
    for node in list(graph):
        for value in node.outputs:
            if fact(value).sizes is not None and not fact(value).is_read:
                replace(value, "Sizes", [], {}, [], INTERNAL)


def holds_sizes(node: ir.Node | None) -> bool:
    return node is not None and (node.domain, node.op_type) == (INTERNAL, "Sizes")
