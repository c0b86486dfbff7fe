"""Tries each fusing rule at each node, in the graph's order.

A rule adds a node that computes a pattern's result from the pattern's inputs and removes nothing, so an inner tensor
that something else reads is still computed.
"""

from collections.abc import Callable

import onnx_ir as ir

from inferloom.graph.layers import layers_of
from inferloom.ops.base import qualified_name
from inferloom.passes.base import APART, RULES, UNDECIDED, Context, Rule, graph_pass
from inferloom.passes.matching import is_free
from inferloom.passes.patterns import PatternRule
from inferloom_client.steps import Fusion


@graph_pass
def fuse(graph: ir.Graph, context: Context) -> None:
    try_rules(graph, context, lambda rule: not isinstance(rule, PatternRule))


def try_rules(graph: ir.Graph, context: Context, is_wanted: Callable[[Rule], bool]) -> None:
    rules: dict[str, list[tuple[str, Rule]]] = {}
    for name, (op_type, rule) in RULES.items():
        if name not in context.disabled_rules and is_wanted(rule):
            rules.setdefault(op_type, []).append((name, rule))
    for node in graph if context.apart else ():
        if not context.apart.isdisjoint(layers_of(node)):
            node.meta[APART] = True
    for node in list(graph):
        for name, rule in rules.get(qualified_name(node), ()):
            if not is_free(node) or (UNDECIDED in node.meta and not node.domain):
                break
            before = len(graph)
            reason = rule(node, context)
            if reason or len(graph) != before:
                context.fusions.append(Fusion(name, layers_of(node)[-1], not reason, reason or ""))
