"""Gather(LayerNorm(MatMul(x, w)), 0, axis=1)   ->   Gather(LayerNorm(MatMul(x[:, 0:1], w)), 0, axis=1).

A classifier reads one token of its last block, and a decoder often one position. Layers that work row by row, and whose
results are wanted for that one row alone, then compute no other.
"""

from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from inferloom.graph import sizes
from inferloom.graph.facts import Fact, fact, input_facts, set_fact, shape_of
from inferloom.ops.base import INTERNAL, Call, operator_for
from inferloom.ops.normalisation import layer_axes, softmax_axes
from inferloom.ops.pointwise import broadcast_shapes
from inferloom.ops.views import permutation
from inferloom.passes.base import DEFINES_SIZES, UNDECIDED, Context, Draft, graph_pass
from inferloom.passes.matching import is_free, is_plain

_END = 2**63 - 1
_WORTH_IT = ("MatMul", "BlockMatMul", "Attention")


class Row(NamedTuple):
    axis: int
    # From the end, if it is negative.
    position: int


@graph_pass
def narrow_rows(graph: ir.Graph, context: Context) -> None:
    # The row that a node wants of the input in one slot, and the tensors of which no more is wanted.
    wanted: dict[tuple[ir.Node, int], Row] = {}
    narrowed: dict[ir.Value, Row] = {}
    for node in reversed(graph):
        value = node.outputs[0]
        rows = {wanted.get(use) for use in value.uses()}
        row = rows.pop() if len(rows) == 1 and _may_change(node) else None
        if row and (axes := _input_axes(node, row.axis)) is not None:
            narrowed[value] = row
            wanted |= {(node, slot): row._replace(axis=axis) for slot, axis in axes.items()}
        elif row := _picked(node):
            wanted[node, 0] = row
    if not any(value.producer().op_type in _WORTH_IT for value in narrowed):  # type: ignore[union-attr]
        return

    for value, row in narrowed.items():
        size = shape_of(value)[row.axis]
        Call(value.producer(), context.guards).assume(sizes.less(max(row.position, ~row.position), size))  # type: ignore[arg-type]
        set_fact(value, _one_row(fact(value), row.axis))
    for (node, slot), row in wanted.items():
        source: Any = node.inputs[slot]
        draft, zero = Draft(node, before=True), row._replace(position=0)
        if node.outputs[0] in narrowed and source not in narrowed:
            node.replace_input_with(
                slot, draft.add("Slice", [source, *_bounds(draft, row)], _one_row(fact(source), row.axis))
            )
        elif node.op_type == "Gather" and source in narrowed:
            node.replace_input_with(1, draft.constant(np.zeros_like(input_facts(node)[1].constant)))
        elif node.op_type == "Slice" and source in narrowed:
            for place, bound in enumerate(_bounds(draft, zero)[:2], 1):
                node.replace_input_with(place, bound)
        if node.op_type == "Reshape" and node.outputs[0] in narrowed:
            shape = np.array(shape_of(node.outputs[0]), object)
            node.replace_input_with(
                1, draft.add("Sizes", [], Fact(np.dtype(np.int64), shape.shape, sizes=shape), domain=INTERNAL)
            )
            node.attributes["allowzero"], node.version = ir.AttrInt64("allowzero", 1), max(node.version or 0, 14)


def _may_change(node: ir.Node) -> bool:
    value = node.outputs[0]
    is_private = len(node.outputs) == 1 and not value.is_graph_output() and DEFINES_SIZES not in value.meta
    return is_private and is_free(node) and UNDECIDED not in node.meta and not fact(value).is_read


def _picked(node: ir.Node) -> Row | None:
    """The one row that a Gather or a Slice takes, if that is what it is."""
    if not is_plain(node, "Gather", "Slice"):
        return None
    x, *arguments = input_facts(node)
    if not arguments or any(each is None or each.constant is None or each.constant.size != 1 for each in arguments):
        return None
    position, *rest = (int(each.constant.flat[0]) for each in arguments)
    axis = Call(node)["axis"] if node.op_type == "Gather" else [*rest, 0][1]
    is_one = not rest or (
        rest[2:] in ([], [1]) and (rest[0] >= 2**31 - 1 if position == -1 else rest[0] == position + 1)
    )
    size = x.shape[axis]
    is_inside = abs(position) < 2**30 and (not isinstance(size, int) or (size > 1 and -size <= position < size))
    return Row(axis % len(x.shape), position) if is_one and is_inside else None


def _input_axes(node: ir.Node, axis: int) -> dict[int, int] | None:
    """For each input that varies along an axis of the result, its own axis. None if rows are not independent."""
    call, inputs, shape = Call(node), input_facts(node), shape_of(node.outputs[0])
    if (operator := operator_for(call)) is None:
        return None
    if call.name == "Transpose":
        return {0: permutation(call, inputs[0])[axis]}
    if call.name == "Reshape":
        before, given = sizes.product(shape[:axis]), inputs[0].shape
        same = (
            each for each, size in enumerate(given) if size == shape[axis] and sizes.product(given[:each]) == before
        )
        return next(({0: each} for each in same), None)

    if call.name == f"{INTERNAL}.BlockMatMul":
        return {0: axis} if axis < len(shape) - 1 else None
    if operator.shapes is broadcast_shapes:
        slots: Any = range(len(inputs))
    elif call.name in ("LayerNormalization", "RMSNormalization", "Softmax", "LogSoftmax"):
        mixed = (layer_axes if call.name.endswith("Normalization") else softmax_axes)(call, inputs[0])
        slots = None if axis in mixed else range(len(inputs))
    elif call.name == "MatMul":
        slots = [0] if len(inputs[1].shape) == 2 and axis < len(shape) - 1 else None
    else:
        is_query = call.name in (f"{INTERNAL}.Attention", f"{INTERNAL}.PagedAttention") and axis == len(shape) - 2
        slots = (0, *range(3, min(len(inputs), 6))) if is_query else None
    if slots is None:
        return None
    own = {slot: axis - len(shape) + len(inputs[slot].shape) for slot in slots if inputs[slot] is not None}
    own = {slot: each for slot, each in own.items() if each >= 0 and inputs[slot].shape[each] != 1}
    return own if all(inputs[slot].shape[each] == shape[axis] for slot, each in own.items()) else None


def _one_row(known: Fact, axis: int) -> Fact:
    assert known.shape is not None
    return Fact(known.dtype, (*known.shape[:axis], 1, *known.shape[axis + 1 :]))


def _bounds(draft: Draft, row: Row) -> list[ir.Value]:
    return [draft.constant(np.array([each])) for each in (row.position, row.position + 1 or _END, row.axis)]
