"""Drops what no output needs, and orders the rest so that data edges and control edges both point forwards.

A layer with a side effect stays, and so does one that a remaining layer must run after.
"""

from collections import defaultdict
from collections.abc import Iterator

import onnx_ir as ir

from inferloom.errors import InvalidModelError
from inferloom.graph.layers import fix, is_fixed, label, nodes_by_layer, runs_after
from inferloom.passes.base import DEFINES_SIZES, Context, graph_pass


@graph_pass
def prune(graph: ir.Graph, context: Context) -> None:
    nodes = list(graph)
    before = _control_edges(nodes)
    needed = {value.producer() for value in graph.outputs}
    needed |= {node for node in nodes if is_fixed(node) or any(DEFINES_SIZES in each.meta for each in node.outputs)}
    order = _ordered(nodes, before)
    for node in reversed(order):
        if node in needed:
            needed.update(node.predecessors(), before[node])
            for each in [node, *before[node]] if before[node] else []:
                fix(each)

    graph.remove([node for node in nodes if node not in needed], safe=True)
    if order != nodes:
        graph.extend(node for node in order if node in needed)
    for name, value in list(graph.initializers.items()):
        if not value.uses() and not value.is_graph_output():
            del graph.initializers[name]


def _control_edges(nodes: list[ir.Node]) -> dict[ir.Node, list[ir.Node]]:
    before: dict[ir.Node, list[ir.Node]] = defaultdict(list)
    doing = nodes_by_layer(nodes) if any(map(runs_after, nodes)) else {}
    for node in nodes:
        for name in runs_after(node):
            before[node] += doing.get(name, [])
    return before


def _ordered(nodes: list[ir.Node], before: dict[ir.Node, list[ir.Node]]) -> list[ir.Node]:
    """The same order wherever it is already valid."""
    done: dict[ir.Node, None] = {}
    for root in nodes:
        path: dict[ir.Node, Iterator[ir.Node]] = {root: iter([*root.predecessors(), *before[root]])}
        while path:
            node = next(reversed(path))
            first = next((each for each in path[node] if each not in done), None)
            if first is None:
                del path[node]
                done[node] = None
            elif first in path:
                raise InvalidModelError(f"control edges make a cycle through {label(first)}")
            else:
                path[first] = iter([*first.predecessors(), *before[first]])
    return list(done)
