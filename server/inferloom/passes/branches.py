"""The branches of a closed If as graphs of their own, each of which gets its own plan."""

import onnx_ir as ir

from inferloom.graph.facts import fact, set_fact
from inferloom.ops.standard import CAPTURES


def is_branching(node: ir.Node) -> bool:
    return node.op_type == "If" and not node.domain


def branch_graph(node: ir.Node, taken: bool) -> tuple[ir.Graph, list[int]]:
    """A new copy of one branch, and for each of its inputs the slot of `node` that feeds it."""
    attribute = node.attributes.get("then_branch" if taken else "else_branch")
    if attribute is None or attribute.type != ir.AttributeType.GRAPH:
        raise ValueError("it lacks a branch")
    body = attribute.as_graph()
    if body.inputs or len(body.outputs) != len(node.outputs) or len(node.inputs) != 1 + len(node.meta[CAPTURES]):
        raise ValueError("its inputs and outputs do not match its branches")

    stand_ins = body.meta[CAPTURES]
    view = ir.GraphView(list(stand_ins.values()), body.outputs, nodes=body, initializers=[*body.initializers.values()])
    graph = view.clone()
    slots = []
    for value in list(graph.inputs):
        slot = 1 + node.meta[CAPTURES].index(value.name)
        outer = node.inputs[slot]
        assert outer is not None
        set_fact(value, fact(outer).detached())
        slots.append(slot)
    return graph, slots
