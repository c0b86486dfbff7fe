"""Operators of which only the numbers of inputs and outputs are known."""

import onnx_ir as ir

from inferloom.ops.base import OPERATORS, qualified_name
from inferloom.registry import Table

# The numbers of inputs and of outputs, or None for any.
STAND_INS: Table[tuple[int, int] | None] = Table("stand-in")
STAND_INS.add("inferloom.StandIn", None)


def is_stand_in(name: str) -> bool:
    """An operator of the same name takes a stand-in's place."""
    return name in STAND_INS and name not in OPERATORS


def check_counts(node: ir.Node) -> None:
    """Raises ValueError if `node` is a stand-in with other counts than it was registered with."""
    name, found = qualified_name(node), (len(node.inputs), len(node.outputs))
    if is_stand_in(name) and (counts := STAND_INS[name]) and counts != found:
        raise ValueError("it has {} inputs and {} outputs; expected {} and {}".format(*found, *counts))
