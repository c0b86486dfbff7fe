"""Refuses a graph that is too large or too deep before anything expands it. Nested functions can hide billions."""

import onnx_ir as ir

from inferloom.errors import InvalidModelError, ResourceExhaustedError
from inferloom.graph.layers import subgraphs


def check_size(model: ir.Model, max_layers: int, max_nesting: int) -> None:
    measured: dict[ir.Graph, tuple[int, int]] = {}

    def measure(graph: ir.Graph, path: tuple[ir.Graph, ...]) -> tuple[int, int]:
        """Its layers with every function inlined, and how many levels lie inside it."""
        if graph in path:
            raise InvalidModelError("one of its functions calls itself")
        if graph not in measured and len(path) <= max_nesting:
            layers, depth = len(graph), 0
            for node in graph:
                function = model.functions.get(node.op_identifier())
                for inner in [*subgraphs(node), *([] if function is None else [function.graph])]:
                    inner_layers, inner_depth = measure(inner, (*path, graph))
                    layers, depth = layers + inner_layers, max(depth, inner_depth + 1)
            measured[graph] = layers, depth
        layers, depth = measured.get(graph, (0, 0))
        if len(path) + depth > max_nesting:
            raise ResourceExhaustedError(
                f"its subgraphs and functions are nested more than {max_nesting} deep (--max-nesting)"
            )
        return layers, depth

    if (layers := measure(model.graph, ())[0]) > max_layers:
        raise ResourceExhaustedError(f"it has {layers:,} layers, and the limit is {max_layers:,} (--max-layers)")
