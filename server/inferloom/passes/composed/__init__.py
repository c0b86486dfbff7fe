"""The passes that take and give the attributes of a composed graph. Importing this registers them."""

from inferloom.passes.composed import (
    correct_layout,
    gradient,
    infer,
    load_json,
    order_mutation,
    place_device,
    plan_memory,
    print_graph,
    save_json,
)

__all__ = [
    "correct_layout",
    "gradient",
    "infer",
    "load_json",
    "order_mutation",
    "place_device",
    "plan_memory",
    "print_graph",
    "save_json",
]
