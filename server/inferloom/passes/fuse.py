"""Tries each fusing rule at each node, in the graph's order.

A rule adds a node that computes a pattern's result from the pattern's inputs and removes nothing, so an inner tensor
that something else reads is still computed.
"""

import onnx_ir as ir

from inferloom.passes.base import RULES, Context, graph_pass
from inferloom.passes.matching import is_plain


@graph_pass
def fuse(graph: ir.Graph, context: Context) -> None:
    for node in list(graph):
        for op_type, rule in RULES.values():
            if is_plain(node, op_type):
                rule(node, context)
