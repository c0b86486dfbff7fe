"""The facts of the results of If, Loop and Scan. They are compared with the real tensors on every run."""

import contextlib
import dataclasses

import onnx_ir as ir

from inferloom.errors import InvalidModelError
from inferloom.graph import sizes
from inferloom.graph.facts import Fact, fact
from inferloom.ops.base import Call
from inferloom.passes.base import Context, apply_passes
from inferloom.passes.branches import CARRIED, body_graph, branch_graph, first_carried, iteration
from inferloom.passes.compile_bodies import compile_bodies

# Each level of loops multiplies the work of settling the shapes that it carries, so deeper ones carry no shapes.
_DEEPEST_SETTLED = 3
_MOST_ROUNDS = 6


def control_flow_results(node: ir.Node, context: Context) -> list[Fact]:
    if (results := compile_bodies(node, context)) is not None:
        return results
    return _branch_results(node, context) if node.op_type == "If" else _loop_results(node, context)


def _outputs(graph: ir.Graph, context: Context, loops: int = 0) -> list[Fact]:
    inner = dataclasses.replace(context, guards=[], optimise=True, loop_depth=context.loop_depth + loops)
    inner.compiles_into_stage, inner.example = (lambda node: False), None
    apply_passes(graph, ("close_subgraphs", "prune", "infer_shapes"), inner)
    return [fact(value) for value in graph.outputs]


def _branch_results(node: ir.Node, context: Context) -> list[Fact]:
    """What both branches agree on. A branch that cannot work for these shapes is an error only if it is taken."""
    sides = []
    for taken in (True, False):
        graph, _ = branch_graph(node, taken)
        with contextlib.suppress(InvalidModelError):
            sides.append(_outputs(graph, context))
    if not sides:
        return [Fact() for _ in node.outputs]
    return [a.merged(b) for a, b in zip(sides[0], sides[-1], strict=True)]


def _loop_results(node: ir.Node, context: Context) -> list[Fact]:
    """Forgets about the carried values until what is left holds after an iteration too."""
    form = iteration(node)
    carried = [known.merged(known) for known in first_carried(node)]
    rounds = _MOST_ROUNDS if context.loop_depth < _DEEPEST_SETTLED else 0
    while True:
        carried = carried if rounds else [Fact(known.dtype) for known in carried]
        results = _outputs(body_graph(node, carried)[0], context, 1)[node.op_type == "Loop" :]
        before, carried = carried, [a.merged(b) for a, b in zip(carried, results, strict=False)]
        if not rounds or [each.outline for each in before] == [each.outline for each in carried]:
            break
        rounds -= 1
    node.meta[CARRIED] = carried
    pairs = zip(results[len(carried) :], form.stacking, strict=True)
    results = [*(each.merged(each) for each in carried), *(_stacked(node, each, axis) for each, (axis, _) in pairs)]
    return [_stacked(node, each, 0) for each in results] if form.has_rows else results


def _stacked(node: ir.Node, part: Fact, axis: int) -> Fact:
    if part.shape is None:
        return Fact(part.dtype)
    axis = Call(node).axis(axis, len(part.shape) + 1)
    shape = (*part.shape[:axis], sizes.symbol(), *part.shape[axis:])
    return Fact(part.dtype, shape).merged(Fact(part.dtype, shape))
