"""count a, use a, count b, use b   ->   count a, count b, use a, use b.

A stage ends where a size has to be read from its results. So each node that defines a size moves, with what it needs,
to the first stage that can hold it: a detector that counts the boxes of 90 classes then stops once. The rest stay.
"""

import onnx_ir as ir

from inferloom.graph.facts import symbols_in
from inferloom.graph.layers import is_fixed
from inferloom.passes.base import DEFINES_SIZES, Context, graph_pass


@graph_pass
def share_stages(graph: ir.Graph, context: Context) -> None:
    nodes = list(graph)
    defining = {node for node in nodes if any(DEFINES_SIZES in value.meta for value in node.outputs)}
    if len(defining) < 2 or any(map(is_fixed, nodes)):
        return
    # How many stops must come before a size is known, or a node can run; and how many do come before the node.
    known = dict.fromkeys(symbols_in(graph.inputs), 0)
    earliest: dict[ir.Node, int] = {}
    stops: dict[ir.Node, int] = {}
    passed = 0
    for node in nodes:
        symbols = symbols_in([*node.inputs, *node.outputs])
        waits = [*(known.get(each, 0) for each in symbols), *(earliest[each] for each in node.predecessors())]
        earliest[node] = max(waits, default=0)
        if node in defining:
            known |= dict.fromkeys(symbols - known.keys(), earliest[node] + 1)
        passed = max(passed, earliest[node])
        stops[node] = earliest[node] if node in defining else passed
    for node in reversed(nodes):
        for before in node.predecessors():
            stops[before] = min(stops[before], stops[node])
    graph.extend(sorted(nodes, key=stops.__getitem__))
