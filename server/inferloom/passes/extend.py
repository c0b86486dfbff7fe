"""Applies the passes and fusing rules of plugins, to the layers as the file has them.

It comes before shapes are inferred, so that what a plugin writes is checked like any other layer, and so that a
stand-in is replaced before anything needs to know its results.
"""

import onnx_ir as ir

from inferloom.ops.base import qualified_name, schema_for
from inferloom.ops.contrib.base import CONTRIB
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
    calls = {node.op_identifier(): node for node in nodes if node.op_identifier() not in model.functions}
    domains = {node.domain for node in calls.values() if not _is_contrib(node, model)}
    has_rules = any(isinstance(rule, PatternRule) for _, rule in RULES.values())
    return bool(EXTENSIONS) or has_rules or not domains <= {"", "ai.onnx.ml", DOMAIN}


def _is_contrib(node: ir.Node, model: ir.Model) -> bool:
    """A plugin's operator has a schema, and takes the place of a contrib one."""
    version = model.opset_imports.get(node.domain, 1)
    return qualified_name(node) in CONTRIB and schema_for(node.op_type, version, node.domain) is None
