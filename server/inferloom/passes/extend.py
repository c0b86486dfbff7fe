"""Applies the passes and fusing rules of plugins, to the layers as the file has them.

It comes before shapes are inferred, so that what a plugin writes is checked like any other layer, and so that a
stand-in is replaced before anything needs to know its results.
"""

import onnx_ir as ir

from inferloom.ops.domain import DOMAIN
from inferloom.passes.base import EXTENSIONS, RULES, Context, graph_pass
from inferloom.passes.fuse import try_rules
from inferloom.passes.patterns import SURVEY, PatternRule


@graph_pass
def extend(graph: ir.Graph, context: Context) -> None:
    for extension in EXTENSIONS.values():
        extension(graph, context)
    try_rules(graph, context, lambda rule: isinstance(rule, PatternRule) and (context.optimise or rule.is_needed))
    graph.meta.pop(SURVEY, None)


def depends_on_plugins(model: ir.Model) -> bool:
    """Whether a plugin's code may have a say in this model's plans."""
    roots = (model.graph, *(function.graph for function in model.functions.values()))
    nodes = [node for root in roots for node in ir.traversal.RecursiveGraphIterator(root)]
    domains = {node.domain for node in nodes if node.op_identifier() not in model.functions}
    has_rules = any(isinstance(rule, PatternRule) for _, rule in RULES.values())
    return bool(EXTENSIONS) or has_rules or not domains <= {"", "ai.onnx.ml", DOMAIN}
