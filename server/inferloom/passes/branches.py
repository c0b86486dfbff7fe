"""The subgraphs of a closed If, Loop or Scan as graphs of their own, each of which gets its own plan."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from inferloom.graph.bodies import CAPTURES
from inferloom.graph.facts import Fact, fact, input_facts, set_fact
from inferloom.graph.layers import subgraphs
from inferloom.ops.base import Call

# On a Loop or Scan: what holds for its carried values in every iteration.
CARRIED = "carried"


def is_control_flow(node: ir.Node) -> bool:
    return node.op_type in ("If", "Loop", "Scan") and not node.domain


def branch_graph(node: ir.Node, taken: bool) -> tuple[ir.Graph, list[int]]:
    """A new copy of one branch, and for each of its inputs the slot of `node` that feeds it."""
    graph, slots = _copy(node, "then_branch" if taken else "else_branch", [], len(node.outputs))
    if _own_inputs(node) != 1 or node.inputs[0] is None:
        raise ValueError("its one input must be its condition")
    return graph, slots


class Iteration(NamedTuple):
    """How a Loop or Scan feeds its body, by the slots of its inputs, and gathers what the body gives."""

    carried: range
    scanned: range
    # For each scanned input, and then for each stacked output: its axis, and whether it goes backwards.
    reading: list[tuple[int, bool]]
    stacking: list[tuple[int, bool]]
    # A Scan of operator set 8 has a batch axis before everything, and runs once for each row.
    has_rows: bool


def iteration(node: ir.Node) -> Iteration:
    call, own = Call(node), _own_inputs(node)
    has_rows = node.op_type == "Scan" and call.version < 9
    first, count = (min(own, 2), 0) if node.op_type == "Loop" else (int(has_rows), call.get("num_scan_inputs", 0))
    carried, scanned = range(first, own - count), range(own - count, own)
    stacked = len(node.outputs) - len(carried)
    if (node.op_type == "Scan" and not 0 < count <= own - first) or stacked < 0 or None in node.inputs[first:]:
        raise ValueError("its inputs do not match its outputs and attributes")

    def ways(length: int, axes: str, directions: str) -> list[tuple[int, bool]]:
        listed = [call[name] or [0] * length for name in (axes, directions)]
        if any(len(each) != length for each in listed):
            raise ValueError(f"its {axes} and {directions} must have {length} entries")
        return [(int(axis), bool(direction)) for axis, direction in zip(*listed, strict=True)]

    reading = ways(count, "scan_input_axes", "directions" if has_rows else "scan_input_directions")
    return Iteration(carried, scanned, reading, ways(stacked, "scan_output_axes", "scan_output_directions"), has_rows)


def first_carried(node: ir.Node) -> list[Fact]:
    """The carried values as the first iteration gets them."""
    form, inputs = iteration(node), input_facts(node)
    return [_without(node, inputs[slot], [0] * form.has_rows) for slot in form.carried]


def body_graph(node: ir.Node, carried: Sequence[Fact]) -> tuple[ir.Graph, list[int]]:
    """A new copy of the body, and the slots of `node` that feed the inputs which follow the body's own."""
    if node.op_type == "Loop":
        # Some exporters declare the counter and the condition as lists of one element.
        formal = [value for body in subgraphs(node) for value in body.inputs[:2]]
        counters = [
            Fact(np.dtype(dtype), (1,) if value.shape is not None and len(value.shape) == 1 else ())
            for dtype, value in zip((np.int64, np.bool_), formal, strict=False)
        ]
        return _copy(node, "body", [*[*counters, Fact(), Fact()][:2], *carried], 1 + len(node.outputs))
    return _copy(node, "body", [*carried, *scanned_parts(node)], len(node.outputs))


def scanned_parts(node: ir.Node) -> list[Fact]:
    """What one iteration of a Scan gets of each input that it scans."""
    form, inputs = iteration(node), input_facts(node)
    pairs = zip(form.scanned, form.reading, strict=True)
    return [_without(node, inputs[slot], [*[0] * form.has_rows, axis]) for slot, (axis, _) in pairs]


def too_many_iterations(most: int) -> str:
    return f"it has not ended after {most:,} iterations, the limit"


def _without(node: ir.Node, known: Fact, axes: list[int]) -> Fact:
    """What is left of a tensor when one position is picked along each of `axes` in turn."""
    if known.shape is None:
        return known
    shape = list(known.shape)
    for axis in axes:
        del shape[Call(node).axis(axis, len(shape))]
    return Fact(known.dtype, tuple(shape))


def _own_inputs(node: ir.Node) -> int:
    return len(node.inputs) - len(node.meta.get(CAPTURES, []))


def _copy(node: ir.Node, name: str, inputs: Sequence[Fact], outputs: int) -> tuple[ir.Graph, list[int]]:
    attribute = node.attributes.get(name)
    if attribute is None or attribute.type != ir.AttributeType.GRAPH:
        raise ValueError(f"it lacks its {name}")
    body = attribute.as_graph()
    if (found := (len(body.inputs), len(body.outputs))) != (len(inputs), outputs):
        raise ValueError(
            f"its {name} has {found[0]} inputs and {found[1]} outputs; expected {len(inputs)} and {outputs}"
        )

    stand_ins = body.meta[CAPTURES]
    weights = [*body.initializers.values()]
    graph = ir.GraphView([*body.inputs, *stand_ins.values()], body.outputs, nodes=body, initializers=weights).clone()
    slots = [_own_inputs(node) + node.meta[CAPTURES].index(captured) for captured in stand_ins]
    outer = [fact(value) for slot in slots if (value := node.inputs[slot]) is not None]
    for value, known in zip(graph.inputs, [*inputs, *outer], strict=True):
        set_fact(value, known.detached())
    return graph, slots
