"""Transpose(weights), Shape(x) of a static x, Constant   ->   an initializer."""

import onnx_ir as ir

from inferloom.graph.facts import fact
from inferloom.graph.layers import is_fixed
from inferloom.graph.weights import from_numpy
from inferloom.passes.base import Context, graph_pass, substitute


@graph_pass
def fold_constants(graph: ir.Graph, context: Context) -> None:
    for node in graph:
        for value in node.outputs:
            if value.name and (array := fact(value).constant) is not None and not is_fixed(node):
                folded = ir.Value(const_value=from_numpy(array))
                substitute(value, folded)
                graph.register_initializer(folded)
