"""y = NonZero(x)   ->   notes, count = CountNonZero(x)  and  y = ListNonZero(x, notes, count).

So for NonMaxSuppression too. The size that `y` used to define is read from `count`, so a stage ends between the halves
and each of them has results whose shapes are known before it runs.
"""

import uuid

import numpy as np
import onnx_ir as ir

from inferloom.graph.facts import fact, input_facts, set_fact, shape_of
from inferloom.graph.layers import is_fixed, layers_of, set_layers
from inferloom.graph.sizes import Size
from inferloom.ops.base import INTERNAL, qualified_name
from inferloom.ops.counting import HALVES, integers
from inferloom.passes.base import DEFINES_SIZES, UNDECIDED, Context, graph_pass, substitute


@graph_pass
def count_first(graph: ir.Graph, context: Context) -> None:
    # The result of each node that has been split, by its count and its first input.
    listed: dict[tuple[Size, ir.Value | None], ir.Value] = {}
    for node in list(graph):
        if (halves := HALVES.get(qualified_name(node))) is None or UNDECIDED in node.meta or is_fixed(node):
            continue
        result = node.outputs[0]
        size = shape_of(result)[halves.axis]
        if DEFINES_SIZES in result.meta:
            parts = _split(node, size)
        elif (size, node.inputs[0]) in listed:
            parts = [ir.node("Identity", [listed[size, node.inputs[0]]], version=node.version)]
        else:
            continue
        set_fact(parts[-1].outputs[0], fact(result))
        for part in parts:
            set_layers(part, layers_of(node))
            for value in part.outputs:
                value.name = f"{layers_of(node)[-1]} ({uuid.uuid4().hex})"
        graph.insert_after(node, parts)
        if context.compiles_parts(node, parts):
            substitute(result, parts[-1].outputs[0])
            listed.setdefault((size, node.inputs[0]), parts[-1].outputs[0])
            graph.remove(node, safe=True)
        else:
            graph.remove(parts, safe=True)


def _split(node: ir.Node, size: Size) -> list[ir.Node]:
    halves = HALVES[qualified_name(node)]
    shapes = [*halves.notes(*input_facts(node)), ()]
    first = ir.Node(
        INTERNAL, halves.counting, node.inputs, node.attributes.values(), num_outputs=len(shapes), version=1
    )
    for value, shape in zip(first.outputs, shapes, strict=True):
        set_fact(value, integers(shape))
    count = first.outputs[-1]
    fact(count).sizes = np.array(size, object)
    fact(count).is_read = count.meta[DEFINES_SIZES] = True
    return [first, ir.Node(INTERNAL, halves.listing, [*node.inputs[: halves.rereads], *first.outputs], version=1)]
