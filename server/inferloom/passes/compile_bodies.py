"""Prepares the subgraphs of an If, Loop or Scan to be compiled into the stage round it, so that no Python runs them.

That needs every size inside to follow from sizes outside: both branches give the same shapes, and a loop carries the
shapes that it began with. The subgraphs keep the outer graph's symbols, and what they need of them is assumed, since a
request that does not take a branch owes it nothing.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from inferloom.errors import InvalidModelError
from inferloom.graph import sizes
from inferloom.graph.facts import Fact, fact, input_facts, set_fact
from inferloom.graph.layers import layers_of
from inferloom.graph.sizes import Size
from inferloom.ops.base import Call, DependsOnDataError
from inferloom.passes.base import DEFINES_SIZES, ESSENTIAL, OPTIMISING, Context, apply_passes
from inferloom.passes.branches import (
    CARRIED,
    body_graph,
    branch_graph,
    first_carried,
    is_control_flow,
    iteration,
    scanned_parts,
)
from inferloom.passes.fold_sizes import holds_sizes

# On a node: its `Bodies`.
BODIES = "bodies"
_TRIED_SIZES = (1, 2, 61, 4096, 1_000_003)


class Body(NamedTuple):
    graph: ir.Graph
    # The slots of the node that feed the graph's last inputs.
    captured: list[int]


class Bodies(NamedTuple):
    # Both branches, the first for a true condition, or a loop's body.
    graphs: list[Body]
    # The iterations that a loop makes, if it stacks results or scans inputs.
    trips: Size | None = None
    most_iterations: int = 0


def compile_bodies(node: ir.Node, context: Context) -> list[Fact] | None:
    """The facts of the node's results, or None if it has to run from Python."""
    if not context.compiles_into_stage(node) or not context.selected.isdisjoint(layers_of(node)):
        return None
    if any(each is not None and (each.dtype is None or each.shape is None) for each in input_facts(node)):
        return None
    inner = dataclasses.replace(context, guards=[], fusions=[], decisions=[])
    try:
        bodies, results = (_branches if node.op_type == "If" else _loop)(node, inner)
    except (DependsOnDataError, InvalidModelError, ValueError):
        return None
    node.meta[BODIES] = bodies
    context.guards += [dataclasses.replace(guard, message="", details=()) for guard in inner.guards]
    context.fusions += inner.fusions
    context.decisions += inner.decisions
    return results


def _branches(node: ir.Node, context: Context) -> tuple[Bodies, list[Fact]]:
    bodies = [_prepared(node, *branch_graph(node, taken), [], context) for taken in (True, False)]
    first, second = ([_outline(fact(value)) for value in body.graph.outputs] for body in bodies)
    _need(_is_single(input_facts(node)[0], "b"))
    _need_same(Call(node, context.guards), first, second)
    return Bodies(bodies), first


def _loop(node: ir.Node, context: Context) -> tuple[Bodies, list[Fact]]:
    form, inputs, call = iteration(node), input_facts(node), Call(node, context.guards)
    _need(not form.has_rows)
    carried = [_outline(each) for each in first_carried(node)]
    graph, captured = body_graph(node, carried)
    if is_loop := node.op_type == "Loop":
        count, condition = [*inputs[: form.carried.start], None, None][:2]
        _need((count is None or _is_single(count, "i")) and (condition is None or _is_single(condition, "b")))
        counter, going = map(fact, graph.inputs[:2])
        own = [counter, Fact.of(np.full([1] * len(going.shape or ()), True)), *carried]
    else:
        own = [*carried, *scanned_parts(node)]
    body = _prepared(node, graph, captured, own, context)
    results = [_outline(fact(value)) for value in graph.outputs[is_loop:]]
    _need_same(call, results[: len(carried)], carried)
    parts: list[Any] = results[len(carried) :]

    trips: Any = None
    if not is_loop:
        pairs = zip(form.scanned, form.reading, strict=True)
        trips, *others = (inputs[slot].shape[axis] for slot, (axis, _) in pairs)
        for other in others:
            call.assume(sizes.equal(trips, other))
    else:
        _need(_is_single(fact(graph.outputs[0]), "b"))
        if parts:
            _need(count is not None and all(map(_is_true, filter(None, (condition, fact(graph.outputs[0]))))))
            trips = sizes.maximum(call.sizes(count)[0], 0)
    stacks = []
    for part, (axis, _) in zip(parts, form.stacking, strict=True):
        axis = call.axis(axis, len(part.shape) + 1)
        stacks.append(Fact(part.dtype, (*part.shape[:axis], trips, *part.shape[axis:])))
    if trips is not None:
        # Python's loop tells of a broken limit, and settles what a dynamic shape is after no iteration.
        needed = sum(sizes.product(each.shape or ()) * np.dtype(each.dtype).itemsize for each in stacks)
        call.assume(sizes.both(sizes.at_most(trips, context.max_iterations), sizes.at_most(needed, context.max_bytes)))
        if sizes.symbols_of(size for part in parts for size in part.shape):
            call.assume(sizes.less(0, trips))
    node.meta[CARRIED] = [each.merged(each) for each in carried]
    return Bodies([body], trips, context.max_iterations), [*map(_outline, carried), *stacks]


def _prepared(node: ir.Node, graph: ir.Graph, captured: list[int], own: list[Fact], context: Context) -> Body:
    for value, known in zip(graph.inputs, [*own, *(input_facts(node)[slot] for slot in captured)], strict=True):
        set_fact(value, dataclasses.replace(known, is_read=False))
    apply_passes(graph, ESSENTIAL + OPTIMISING, context)
    values = [*graph.inputs, *(value for each in graph for value in each.outputs)]
    _need(not any(DEFINES_SIZES in value.meta or fact(value).is_read for value in values))
    _need(all(holds_sizes(each) or (context.compiles_into_stage(each) and _is_ready(each)) for each in graph))
    return Body(graph, captured)


def _is_ready(node: ir.Node) -> bool:
    return BODIES in node.meta or not is_control_flow(node)


def _need(condition: bool) -> None:
    if not condition:
        raise DependsOnDataError("")


def _outline(known: Fact) -> Fact:
    _need(known.dtype is not None and known.shape is not None)
    return Fact(known.dtype, known.shape)


def _need_same(call: Call, some: list[Any], others: list[Any]) -> None:
    """Sizes that are written differently are assumed equal if they are so at unrelated values, small and large."""
    for one, other in zip(some, others, strict=True):
        _need(one.dtype == other.dtype and len(one.shape) == len(other.shape))
        for pair in zip(one.shape, other.shape, strict=True):
            symbols = sorted(sizes.symbols_of(pair), key=lambda symbol: symbol.serial)
            for least in _TRIED_SIZES:
                known = {symbol: least + 7 * number for number, symbol in enumerate(symbols)}
                _need(sizes.evaluate(pair[0], known) == sizes.evaluate(pair[1], known))
            call.assume(sizes.equal(*pair))


def _is_single(known: Fact, kind: str) -> bool:
    return known.dtype is not None and known.dtype.kind == kind and known.shape is not None and set(known.shape) <= {1}


def _is_true(known: Fact) -> bool:
    return known.constant is not None and bool(known.constant.all())
