"""A plan: the stages that compute some outputs of a graph, for inputs of any shape."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from inferloom.backends.base import Cancellation, Frame, Progress, Shortcut, Stage, Step
from inferloom.errors import CancelledError
from inferloom.graph import sizes
from inferloom.graph.facts import Fact, fact
from inferloom.graph.layers import name_of
from inferloom.passes import ESSENTIAL, OPTIMISING
from inferloom.passes.base import DEFINES_SIZES, Context, apply_passes
from inferloom.passes.fold_sizes import holds_sizes
from inferloom.runtime.checkpoint import Checkpoint
from inferloom.runtime.control_flow import control_flow_stage
from inferloom.runtime.placement import Preferences, Run, place


class _Leg(NamedTuple):
    stage: Stage
    # Inputs that no stage computes: constants, and tensors whose elements are sizes.
    given: list[tuple[str, Fact]]
    checkpoint: Checkpoint | None
    finished: list[str]


class Plan:
    """Immutable once built, and safe to run from many threads. It takes `graph` over."""

    def __init__(self, graph: ir.Graph, backends: Preferences, optimise: bool, progress: Progress) -> None:
        context = Context(optimise=optimise, max_bytes=backends[0].settings.max_request_bytes)
        context.disabled_rules, context.apart = backends.disabled_rules, backends.apart
        context.unfit, context.advisers = backends.unfit, [backend.advise for backend in backends]
        apply_passes(graph, ESSENTIAL + OPTIMISING if optimise else ESSENTIAL, context)
        self.inputs = [name_of(value) for value in graph.inputs]
        self.outputs = [name_of(value) for value in graph.outputs]

        self.fusions = context.fusions
        runs = place(graph, backends)
        results = [_results(run) for run in runs]
        stages = [
            run.backend.compile(run.nodes, outputs, progress)
            if run.backend
            else control_flow_stage(
                run.nodes[0], lambda inner: Plan(inner, backends, optimise, progress), backends[0].settings
            )
            for run, outputs in zip(runs, results, strict=True)
        ]
        self.steps: list[Step] = [
            dataclasses.replace(step, reason=step.reason or run.reason)
            for run, stage in zip(runs, stages, strict=True)
            for step in stage.steps
        ]

        given = {name: fact(value) for name, value in graph.initializers.items()}
        given |= {name_of(node.outputs[0]): fact(node.outputs[0]) for node in graph if holds_sizes(node)}
        last_use = {name: stage for stage in stages for name in (*stage.outputs, *stage.inputs)}
        defined: set[sizes.Atom] = set()

        def checkpoint(values: Sequence[ir.Value]) -> Checkpoint | None:
            tensors = [(name_of(value), fact(value)) for value in values]
            return Checkpoint(tensors, defined, context.guards) if optimise and tensors else None

        self._entry = checkpoint(graph.inputs)
        self._legs = [
            _Leg(
                stage,
                [(name, given[name]) for name in stage.inputs if name in given],
                checkpoint([value for value in outputs if not stage.is_exact or DEFINES_SIZES in value.meta]),
                [
                    name
                    for name in {*stage.inputs, *stage.outputs}
                    if last_use[name] is stage and name not in self.outputs
                ],
            )
            for stage, outputs in zip(stages, results, strict=True)
        ]
        assert not optimise or not context.guards, "a guard depends on a size that nothing defines"
        self._follows_shapes = (
            self._entry is not None
            and [leg.checkpoint for leg in self._legs] == [None]
            and not any(fact(value).is_read for value in graph.inputs)
            and set(stages[0].outputs) == set(self.outputs)
        )
        self._given_outputs = [(name, given[name]) for name in self.outputs if name in given]
        self.gpu_tensors = {name for stage in stages if stage.is_on_gpu for name in (*stage.inputs, *stage.outputs)}
        # Outputs that share their memory with nothing else.
        self.fresh_outputs = {name for stage in stages if stage.is_exact for name in stage.outputs}

    @property
    def weights(self) -> list[np.ndarray]:
        given = [known.constant for leg in self._legs for _, known in leg.given if known.constant is not None]
        return [*given, *(array for leg in self._legs for array in leg.stage.weights)]

    def shortcut(self, feeds: Mapping[str, np.ndarray]) -> Shortcut | None:
        """For inputs of these shapes, if the shapes alone show that they take next to no time to run."""
        frames = _passing([Frame(dict(feeds), Cancellation())], self._entry) if self._follows_shapes else []
        if not frames:
            return None
        _provide(frames, self._legs[0].given)
        return self._legs[0].stage.shortcut(frames[0], feeds)

    def run(self, frames: Sequence[Frame]) -> None:
        """Take the frames through the stages together. Each ends with its outputs or with an error."""
        frames = _passing(frames, self._entry)
        for stage, given, checkpoint, finished in self._legs:
            if not frames:
                return
            _provide(frames, given)
            if frames[0].timings is None:
                stage.run(frames)
            else:
                stage.run_timed(frames[0])
            frames = _passing(frames, checkpoint)
            for frame in frames:
                for name in finished:
                    del frame.tensors[name]
        _provide(frames, self._given_outputs)


def unreported(task: str, done: int, total: int) -> None:
    """Progress that nobody asked to see."""


def _results(run: Run) -> list[ir.Value]:
    """The tensors of a run that are needed outside it."""
    inside = set(run.nodes)
    return [
        value
        for node in run.nodes
        for value in node.outputs
        if value.is_graph_output() or DEFINES_SIZES in value.meta or not inside.issuperset(value.consumers())
        if value.name
    ]


def _passing(frames: Sequence[Frame], checkpoint: Checkpoint | None) -> list[Frame]:
    for frame in frames:
        if frame.error is None and frame.cancellation.is_cancelled:
            frame.error = CancelledError("the request was cancelled")
        if frame.error is None and checkpoint:
            checkpoint.apply(frame)
    return [frame for frame in frames if frame.error is None]


def _provide(frames: Sequence[Frame], given: list[tuple[str, Fact]]) -> None:
    for name, known in given:
        for frame in frames:
            if known.constant is not None:
                frame.tensors[name] = known.constant
            else:
                assert known.sizes is not None
                elements = [sizes.evaluate(size, frame.sizes) for size in known.sizes.flat]
                frame.tensors[name] = np.array(elements).astype(known.dtype).reshape(known.sizes.shape)
