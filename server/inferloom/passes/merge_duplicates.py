"""Gather(cos, positions) in every layer   ->   one Gather.

Each layer is composed alone, so layers repeat what they derive from shared inputs: masks, positions and rotary angles.
Only tensors inside compositions are merged. The user's own stay distinct.
"""

from collections.abc import Hashable

import onnx_ir as ir

from inferloom.graph.facts import MOST_SIZES, fact
from inferloom.graph.identity import Identity
from inferloom.graph.layers import layers_of, subgraphs
from inferloom.ops.base import is_random
from inferloom.passes.base import DEFINES_SIZES, IS_INNER, UNDECIDED, Context, graph_pass
from inferloom.passes.matching import is_free


@graph_pass
def merge_duplicates(graph: ir.Graph, context: Context) -> None:
    first: dict[Hashable, ir.Value] = {}
    for node in graph:
        if _may_merge(node) and context.apart.isdisjoint(layers_of(node)):
            attributes = tuple(sorted((name, repr(each.value)) for name, each in node.attributes.items()))
            key = node.domain, node.op_type, node.version, attributes, *map(_meaning, node.inputs)
            if (twin := first.setdefault(key, node.outputs[0])) is not node.outputs[0]:
                node.outputs[0].replace_all_uses_with(twin)


def _may_merge(node: ir.Node) -> bool:
    if IS_INNER not in node.meta or len(node.outputs) > 1 or UNDECIDED in node.meta or not is_free(node):
        return False
    is_opaque = any(each.type == ir.AttributeType.TENSOR for each in node.attributes.values()) or any(subgraphs(node))
    return not (is_opaque or is_random(node) or DEFINES_SIZES in node.outputs[0].meta)


def _meaning(value: ir.Value | None) -> Hashable:
    if value is None:
        return None
    known = fact(value)
    if (array := known.constant) is not None:
        is_small = array.size <= MOST_SIZES and not array.dtype.hasobject
        return (array.dtype, array.shape, array.tobytes()) if is_small else Identity(array)
    return value if known.sizes is None or known.is_read else (known.dtype, known.shape, *known.sizes.flat)
