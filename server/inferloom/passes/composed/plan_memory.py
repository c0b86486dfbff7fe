"""PlanMemory: which results share storage when the nodes run in their order. Compiled stages share it the same way."""

import math
from typing import Any

import onnx_ir as ir

from inferloom.errors import InvalidArgumentError
from inferloom.graph.attribute_text import parse_dtype, to_dimensions
from inferloom.graph.liveness import share_slots
from inferloom.graph.ordering import Ordered
from inferloom.passes.composed.base import ComposedContext, analysis, listed

# A variable is stored by its owner. A result whose size is not known gets storage when it is computed.
EXTERNAL, DYNAMIC = -1, -2


@analysis(
    "PlanMemory",
    needs=("shape", "dtype"),
    provides=("storage_id", "storage_bytes", "storage_allocated_bytes", "storage_num_not_allocated"),
)
def plan_memory(graph: ir.Graph, context: ComposedContext) -> None:
    ordered = Ordered(graph)
    shapes, types = (listed(context, key, len(ordered.entries), "entries") for key in ("shape", "dtype"))
    needed: dict[ir.Value, int] = {}
    for value, shape, dtype in zip(ordered.entries, shapes, types, strict=True):
        if value.producer() is None or shape is None or dtype in (None, "string"):
            continue
        try:
            if all(isinstance(size, int) for size in to_dimensions(shape)):
                needed[value] = math.prod(shape) * parse_dtype(dtype).itemsize
        except ValueError as reason:
            raise InvalidArgumentError(f"the shape or dtype of {value.name!r}: {reason}") from None

    steps: list[list[Any]] = [*([*node.inputs, *node.outputs] for node in ordered.nodes), list(graph.outputs)]
    slots = share_slots([[value for value in step if value in needed] for step in steps], needed.__getitem__)
    homes = {value: number for number, slot in enumerate(slots) for value in slot}
    ids = [EXTERNAL if value.producer() is None else homes.get(value, DYNAMIC) for value in ordered.entries]
    context.attributes["storage_id"] = ids
    context.attributes["storage_bytes"] = [needed[slot[0]] for slot in slots]
    context.attributes["storage_allocated_bytes"] = sum(context.attributes["storage_bytes"])
    context.attributes["storage_num_not_allocated"] = ids.count(DYNAMIC)
