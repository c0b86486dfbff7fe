"""OrderMutation: control edges from each write to the reads that follow it, and from those to the next write."""

import onnx_ir as ir

from inferloom.graph.layers import layers_of, run_after
from inferloom.graph.ordering import Ordered
from inferloom.ops.mutation import Writes
from inferloom.passes.base import Context
from inferloom.passes.composed.base import composed_pass


@composed_pass("OrderMutation")
def order_mutation(graph: ir.Graph, context: Context) -> None:
    nodes = Ordered(graph).nodes
    writes = Writes(nodes)
    before: dict[ir.Node, list[str]] = {node: [] for node in nodes}
    for node in nodes:
        for _, last, following in writes.around(node):
            if last is not None:
                before[node] += layers_of(last)
            if following is not None:
                before[following] += layers_of(node)
    for node, names in before.items():
        run_after(node, names)
