"""If(c) whose branches read x and w from outside   ->   If(c, x, w) whose branches read tensors of their own.

Afterwards a node's inputs are all that it reads, and no other pass needs to look inside a subgraph.
"""

import onnx_ir as ir

from inferloom.graph.bodies import CAPTURES
from inferloom.graph.layers import all_graphs, name_of, subgraphs
from inferloom.passes.base import Context, graph_pass


@graph_pass
def close_subgraphs(graph: ir.Graph, context: Context) -> None:
    for node in graph:
        close(node)


def close(node: ir.Node) -> None:
    if CAPTURES in node.meta or not (bodies := list(subgraphs(node))):
        return
    captured: dict[ir.Value, None] = {}
    for body in bodies:
        stand_ins = _close_body(body)
        captured |= dict.fromkeys(stand_ins)
        body.meta[CAPTURES] = {name_of(outer): inner for outer, inner in stand_ins.items()}
    node.meta[CAPTURES] = [name_of(value) for value in captured]
    own = len(node.inputs)
    node.resize_inputs(own + len(captured))
    for slot, value in enumerate(captured, own):
        node.replace_input_with(slot, value)


def _close_body(body: ir.Graph) -> dict[ir.Value, ir.Value]:
    """Give `body` a stand-in of the same name for each outer value that it reads."""
    inside = list(all_graphs(body))
    own = {value for each in inside for value in (*each.inputs, *each.initializers.values())}
    own |= {value for each in inside for node in each for value in node.outputs}
    stand_ins: dict[ir.Value, ir.Value] = {}
    for node in (node for each in inside for node in each):
        for slot, value in enumerate(node.inputs):
            if value is not None and value not in own:
                node.replace_input_with(slot, stand_ins.setdefault(value, ir.Value(name=value.name)))
    return stand_ins
