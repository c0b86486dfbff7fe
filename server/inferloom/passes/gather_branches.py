"""f, t = Switch(x, c); Merge(c, A(t), B(f))   ->   If(c) whose branches hold A and B, so that only one of them runs.

It comes before shapes are inferred, so what a branch needs of its input is asked only of requests that take it.
"""

from collections import defaultdict
from collections.abc import Iterable

import onnx_ir as ir

from inferloom.graph.layers import all_graphs, is_fixed, layers_of, name_of, set_layers, subgraphs
from inferloom.ops.domain import DOMAIN
from inferloom.passes.base import substitute


def gather_branches(graph: ir.Graph) -> None:
    """Merges on one condition share an If, unless one feeds another."""
    while merges := [node for node in graph if _is(node, "Merge", 3) and len(node.outputs) == 1]:
        last = merges[-1]
        alike = [node for node in merges if node.inputs[0] is last.inputs[0]]
        earlier = _upstream(graph, (value for node in alike for value in node.inputs))
        _gather(graph, [node for node in alike if node not in earlier])
    for node in graph:
        for inner in subgraphs(node):
            gather_branches(inner)


def _is(node: ir.Node | None, op_type: str, inputs: int) -> bool:
    fits = node is not None and len(node.inputs) == inputs and None not in node.inputs
    return fits and node is not None and (node.domain, node.op_type) == (DOMAIN, op_type)


def _reads(node: ir.Node) -> list[ir.Value]:
    inner = [each for body in subgraphs(node) for graph in all_graphs(body) for each in graph]
    return [value for each in (node, *inner) for value in each.inputs if value is not None]


def _upstream(graph: ir.Graph, values: Iterable[ir.Value | None]) -> set[ir.Node]:
    found = {value.producer() for value in values if value is not None}
    for node in reversed(graph):
        if node in found:
            found.update(value.producer() for value in _reads(node))
    return {node for node in found if node is not None}


def _gather(graph: ir.Graph, merges: list[ir.Node]) -> None:
    condition = merges[0].inputs[0]
    switched: set[ir.Node | None] = set()
    readers: dict[ir.Value, set[ir.Node]] = defaultdict(set)
    for node in graph:
        for value in _reads(node):
            readers[value].add(node)
            maker = value.producer()
            if maker in switched or (maker and _is(maker, "Switch", 2) and maker.inputs[1] is condition):
                switched.add(node)

    branches = {}
    for name, slot in (("then_branch", 1), ("else_branch", 2)):
        outside = {*graph.outputs, *(node.inputs[other] for node in merges for other in (0, 3 - slot))}
        inside = dict.fromkeys(merges)
        for node in reversed(graph):
            users = set().union(*(readers[value] for value in node.outputs))
            is_private = users and users <= inside.keys() and outside.isdisjoint(node.outputs)
            if node in switched and is_private and not is_fixed(node):
                inside[node] = None
        body = list(inside)[len(merges) :][::-1]
        graph.remove(body)
        ends = [ir.node("Identity", [node.inputs[slot]], version=21) for node in merges]
        for end, merge in zip(ends, merges, strict=True):
            end.outputs[0].name = f"{name_of(merge.outputs[0])} ({name})"
            set_layers(end, layers_of(merge))
        branches[name] = ir.Graph([], [end.outputs[0] for end in ends], nodes=body + ends)

    choice = ir.node("If", [condition], branches, version=21, num_outputs=len(merges))
    set_layers(choice, (name for node in merges for name in layers_of(node)))
    graph.insert_after(merges[-1], choice)
    for merge, result in zip(merges, choice.outputs, strict=True):
        result.type, result.shape = merge.outputs[0].type, merge.outputs[0].shape
        substitute(merge.outputs[0], result)
    graph.remove(merges, safe=True)
    graph.sort()
