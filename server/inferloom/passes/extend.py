"""Applies the passes and fusing rules of plugins, to the layers as the file has them.

It comes before shapes are inferred, so that what a plugin writes is checked like any other layer, and so that a
stand-in is replaced before anything needs to know its results.
"""

import onnx_ir as ir

from inferloom.passes.base import EXTENSIONS, Context, graph_pass
from inferloom.passes.fuse import try_rules
from inferloom.passes.patterns import SURVEY, PatternRule


@graph_pass
def extend(graph: ir.Graph, context: Context) -> None:
    for extension in EXTENSIONS.values():
        extension(graph, context)
    try_rules(graph, context, lambda rule: isinstance(rule, PatternRule) and (context.optimise or rule.is_needed))
    graph.meta.pop(SURVEY, None)
