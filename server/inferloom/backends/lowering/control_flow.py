"""If, Loop and Scan as jumps between the launches of their subgraphs, for a back end whose runner can branch.

If                                      Loop and Scan
    jump to `else` unless the condition     copy what is carried, and count from 0
    first branch, copied to the results     jump to `end` unless there is an iteration
    jump to `end`                       top:
else:                                       the body; its parts go into their stacks, and its results are carried
    second branch, likewise                 jump to `top` if there is another iteration
end:                                    end:
"""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir

from inferloom.backends.lowering.base import Builder
from inferloom.backends.lowering.launches import Jump, Store
from inferloom.backends.lowering.movement import scalar
from inferloom.backends.lowering.terms import BOOL, INDEX, Check, Constant, SizeOf, Term, all_of, load
from inferloom.backends.lowering.views import View
from inferloom.errors import ResourceExhaustedError
from inferloom.graph.facts import dtype_of, shape_of
from inferloom.graph.layers import label
from inferloom.passes.branches import iteration, too_many_iterations
from inferloom.passes.compile_bodies import BODIES, Bodies, Body


class Nesting(Builder, Protocol):
    @property
    def position(self) -> int:
        """The number of the next launch."""

    def jump(self, condition: Term, name: str, target: int = -1) -> Jump: ...

    def body(self, node: ir.Node, body: Body, inputs: Sequence[View]) -> list[View]: ...


def lower_control_flow(node: ir.Node, builder: Nesting) -> list[View]:
    results = [View.dense(dtype_of(value), shape_of(value)) for value in node.outputs]
    (_branch if node.op_type == "If" else _loop)(node, node.meta[BODIES], builder, results)
    return results


def _branch(node: Any, bodies: Bodies, builder: Nesting, results: list[View]) -> None:
    skip = builder.jump(~scalar(builder.view(node.inputs[0])), "If")
    _copy(builder, builder.body(node, bodies.graphs[0], []), results)
    leave = builder.jump(Constant(True, BOOL), "If")
    skip.target = builder.position
    _copy(builder, builder.body(node, bodies.graphs[1], []), results)
    leave.target = builder.position


def _loop(node: Any, bodies: Bodies, builder: Nesting, results: list[View]) -> None:
    form, (body,), name = iteration(node), bodies.graphs, node.op_type
    carried, stacks = results[: len(form.carried)], results[len(form.carried) :]
    given = [*node.inputs[: form.carried.start], None, None][:2] if name == "Loop" else [None, None]
    count, condition = (None if value is None else scalar(builder.view(value)) for value in given)
    trips: Term | None = SizeOf(bodies.trips) if bodies.trips is not None else count and count.to(INDEX)

    _copy(builder, [builder.view(node.inputs[slot]) for slot in form.carried], carried)
    counter = builder.store(View.dense(INDEX, ()), Constant(0, INDEX), "count")
    starts = all_of(filter(None, [trips and trips > 0, condition]))
    skip = builder.jump(~starts if starts else Constant(False, BOOL), name)
    skip.holds = [each.buffer for each in stacks]
    top, done = builder.position, scalar(counter)

    def at(whole: View, axis: int, is_backwards: bool) -> Any:
        """The part of `whole` that belongs to this iteration."""
        rank = len(whole.shape)
        axis %= rank
        index = SizeOf(whole.shape[axis] - 1) - done if is_backwards else done
        return load(whole, [*range(axis), None, *range(axis, rank - 1)], index * SizeOf(whole.strides[axis]))

    if name == "Loop":
        formal = [shape_of(value) for value in body.graph.inputs[:2]]
        inputs = [counter.broadcast(formal[0]), View.of(np.ones((), BOOL), None).broadcast(formal[1]), *carried]
    else:
        inputs = list(carried)
        for slot, way in zip(form.scanned, form.reading, strict=True):
            value = body.graph.inputs[len(inputs)]
            part = View.dense(dtype_of(value), shape_of(value))
            inputs.append(builder.store(part, at(builder.view(node.inputs[slot]), *way), "part"))
    outputs = builder.body(node, body, inputs)
    goes_on = [scalar(outputs.pop(0))] if name == "Loop" else []

    for stack, part, way in zip(stacks, outputs[len(carried) :], form.stacking, strict=True):
        if 0 not in part.shape:
            builder.sweep("stack", {}, {}, Store(at(stack, *way), load(part), dict(enumerate(part.shape))))
    again = all_of([*goes_on, *([done + 1 < trips] if trips else [])])
    assert again is not None
    if bodies.trips is None:
        most = bodies.most_iterations
        is_allowed = ~again | (done + 1 < min(most, 2**62))
        again &= Check(is_allowed, label(node), too_many_iterations(most), kind=ResourceExhaustedError)
    # The condition may read what is about to be overwritten.
    decided = builder.store(View.dense(BOOL, ()), again, "condition")
    _carry(builder, outputs[: len(carried)], carried)
    builder.store(counter, done + 1, "count")
    builder.jump(scalar(decided), name, top)
    skip.target = builder.position


def _carry(builder: Nesting, sources: list[View], carried: list[View]) -> None:
    """A result that is a view of something carried, as in a swap, is saved before any of them changes."""
    changing = {each.buffer for each in carried}
    pairs = [(source, target) for source, target in zip(sources, carried, strict=True) if source != target]
    saved = [
        builder.store(View.dense(source.dtype, source.shape), load(source), "copy")
        if source.buffer in changing
        else source
        for source, _ in pairs
    ]
    _copy(builder, saved, [target for _, target in pairs])


def _copy(builder: Nesting, sources: Sequence[View], targets: Sequence[View]) -> None:
    for source, target in zip(sources, targets, strict=True):
        builder.store(target, load(source), "copy")
