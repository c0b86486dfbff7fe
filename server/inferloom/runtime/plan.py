"""A plan: the stages that compute some outputs of a graph, for inputs of any shape."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from inferloom.backends.base import Cancellation, Frame, Progress, Shortcut, Stage, Step
from inferloom.backends.resident import Resident, shareable
from inferloom.errors import CancelledError, Error, UnsupportedError
from inferloom.graph import sizes
from inferloom.graph.facts import Fact, fact
from inferloom.graph.layers import name_of
from inferloom.passes.base import DEFINES_SIZES, ESSENTIAL, OPTIMISING, Context, apply_passes
from inferloom.passes.fold_sizes import holds_sizes
from inferloom.passes.selectors import Selection, read_selectors
from inferloom.runtime.control_flow import control_flow_stage
from inferloom.runtime.placement import Preferences, Run, place
from inferloom.runtime.shape_guard import ShapeGuard, learn
from inferloom.runtime.text_steps import shortcut_through

_NO_SELECTION = Selection(frozenset(), frozenset())
_STAGING = ("count_first", "share_stages", "mark_growth")


class _Scheduled(NamedTuple):
    stage: Stage
    # Inputs that no stage computes: constants, and tensors whose elements are sizes.
    constants: list[tuple[str, Fact]]
    # Inputs that this stage and a later one both need on a GPU.
    shared: list[str]
    guard: ShapeGuard | None
    finished: list[str]


def context_for(
    graph: ir.Graph, backends: Preferences, optimise: bool, selection: Selection, example: Mapping[str, Any] | None
) -> Context:
    """With an example, the selected Ifs go its way."""
    settings = backends[0].settings
    context = Context(
        optimise=optimise, max_bytes=settings.max_request_bytes, max_iterations=settings.max_loop_iterations
    )
    context.disabled_rules, context.apart = backends.disabled_rules, backends.apart
    context.unfit, context.advisers = backends.unfit, [backend.advise for backend in backends]
    context.may_fuse, context.expands = optimise, backends.expands
    if optimise:
        context.compiles_into_stage, context.compiles_parts = backends.compiles_into_stage, backends.compiles_parts
    if example is None:
        context.selected = selection.layers
    else:
        read_selectors(graph, selection.selectors)
        context.example = {}
        for value in graph.inputs:
            learn(fact(value), example[name_of(value)], context.example)
    return context


class Plan:
    """Immutable once built, and safe to run from many threads. It takes `graph` over.

    The plan of a subgraph leaves its outputs wherever they are. Any other gives arrays, but for those that are carried.
    """

    def __init__(
        self,
        graph: ir.Graph,
        backends: Preferences,
        optimise: bool,
        progress: Progress,
        selection: Selection = _NO_SELECTION,
        example: Mapping[str, Any] | None = None,
        is_nested: bool = False,
    ) -> None:
        context = context_for(graph, backends, optimise, selection, example)
        apply_passes(graph, (*ESSENTIAL, *OPTIMISING, *_STAGING) if optimise else ESSENTIAL, context)
        self.inputs = [name_of(value) for value in graph.inputs]
        self.outputs = [name_of(value) for value in graph.outputs]
        self.output_facts = [Fact(known.dtype, known.shape) for known in map(fact, graph.outputs)]

        def nested(inner: ir.Graph) -> Plan:
            return Plan(inner, backends, optimise, progress, selection, is_nested=True)

        self.fusions = context.fusions
        runs = place(graph, backends)
        results = [_results(run) for run in runs]
        stages = [
            run.backend.compile(run.nodes, outputs, progress)
            if run.backend
            else control_flow_stage(run.nodes[0], nested, backends[0].settings)
            for run, outputs in zip(runs, results, strict=True)
        ]
        self.steps: list[Step] = [
            dataclasses.replace(step, reason=step.reason or run.reason)
            for run, stage in zip(runs, stages, strict=True)
            for step in stage.steps
        ]

        constants = {name: fact(value) for name, value in graph.initializers.items()}
        constants |= {name_of(node.outputs[0]): fact(node.outputs[0]) for node in graph if holds_sizes(node)}
        last_use = {name: stage for stage in stages for name in (*stage.outputs, *stage.inputs)}
        on_gpu = [stage for stage in stages if stage.is_on_gpu]
        last_upload = {name: stage for stage in on_gpu for name in stage.inputs}
        for_host = {name for stage in stages if stage not in on_gpu for name in stage.inputs}
        for_host |= set() if is_nested else set(self.outputs)
        defined: set[sizes.Atom] = set()

        def guard(values: Sequence[ir.Value]) -> ShapeGuard | None:
            tensors = [(name_of(value), fact(value)) for value in values]
            return ShapeGuard(tensors, defined, context.guards) if optimise and tensors else None

        self._entry = guard(graph.inputs)
        self._schedule = []
        for stage, outputs in zip(stages, results, strict=True):
            stage.resident = frozenset(name_of(value) for value in outputs if not fact(value).is_read) - for_host
            # A loop may upload the same input many times.
            shared = [
                name
                for name in stage.inputs
                if stage in on_gpu and (last_upload[name] is not stage or not stage.is_exact)
            ]
            finished = [name for name in {*stage.inputs, *stage.outputs} if last_use[name] is stage]
            self._schedule.append(
                _Scheduled(
                    stage,
                    [(name, constants[name]) for name in stage.inputs if name in constants],
                    shared,
                    guard([value for value in outputs if not stage.is_exact or DEFINES_SIZES in value.meta]),
                    [name for name in finished if name not in self.outputs],
                )
            )
        assert not optimise or not context.guards, "a guard depends on a size that nothing defines"
        self._read = {name_of(value) for value in graph.inputs if fact(value).is_read}
        self._made = {name_of(value): fact(value) for outputs in results for value in outputs}
        self._follows_form = (
            self._entry is not None
            and all(each.guard is None or each.stage.is_on_text for each in self._schedule)
            and self._read <= selection.selectors
            and self._made.keys() >= set(self.outputs)
        )
        self._constant_outputs = [(name, constants[name]) for name in self.outputs if name in constants]
        self.is_on_gpu = bool(on_gpu)
        self.gpu_tensors = {name for stage in on_gpu for name in (*stage.inputs, *stage.outputs)}
        # Outputs that share their memory with nothing else.
        self.fresh_outputs = {name for stage in stages if stage.is_exact for name in stage.outputs}

    @property
    def weights(self) -> list[np.ndarray]:
        given = [known.constant for each in self._schedule for _, known in each.constants if known.constant is not None]
        return [*given, *(array for each in self._schedule for array in each.stage.weights)]

    def allocate(self, input: str, dtype: np.dtype, shape: tuple[int, ...], beside: Resident | None = None) -> Resident:
        """A tensor with no values yet, in the memory of the stages that read this input."""
        readers = [each.stage for each in self._schedule if input in each.stage.inputs]
        if len({type(stage) for stage in readers}) != 1:
            raise UnsupportedError("the layers that would share its memory are not all on one back end")
        return Resident(dtype, shape, readers[0].allocate(dtype, shape, beside))

    def shortcut(self, feeds: Mapping[str, np.ndarray]) -> Shortcut | None:
        """For inputs of these shapes and selectors, if those alone show that they take next to no time to run."""
        if not self._follows_form:
            return None
        frame = Frame(
            {name: array.copy() if name in self._read else array for name, array in feeds.items()}, Cancellation()
        )
        if not self._entering([frame]):
            return None
        for each in self._schedule:
            _provide([frame], each.constants)
        return shortcut_through([each.stage for each in self._schedule], self._made, frame, feeds.keys() - self._read)

    def run(self, frames: Sequence[Frame]) -> None:
        """Take the frames through the stages together. Each ends with its outputs or with an error."""
        frames = self._entering(frames)
        for stage, constants, shared, guard, finished in self._schedule:
            if not frames:
                return
            _provide(frames, constants)
            for frame in frames if shared else ():
                frame.tensors.update({name: shareable(frame.tensors[name]) for name in shared})
            if stage.takes_resident:
                _run(stage, frames)
            else:
                _run_on_arrays(stage, frames)
            frames = _running(frames)
            if guard:
                for frame in frames:
                    guard.apply(frame)
                frames = _running(frames)
            for name in finished:
                for frame in frames:
                    del frame.tensors[name]
        _provide(frames, self._constant_outputs)

    def _entering(self, frames: Sequence[Frame]) -> list[Frame]:
        running = _running(frames)
        if self._entry:
            self._entry.apply_first(running)
        return [frame for frame in running if frame.error is None]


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


def _run(stage: Stage, frames: Sequence[Frame]) -> None:
    if frames[0].timings is None:
        stage.run(frames)
    else:
        stage.run_timed(frames[0])


def _run_on_arrays(stage: Stage, frames: Sequence[Frame]) -> None:
    """Resident inputs are put back afterwards, for the stages that can use them as they are."""
    swapped = [
        (frame, name, each)
        for frame in frames
        for name in stage.inputs
        if isinstance(each := frame.tensors[name], Resident)
    ]
    for frame, name, tensor in swapped:
        try:
            frame.tensors[name] = tensor.array()
        except (Error, MemoryError) as error:
            frame.fail(error)
    if frames := [frame for frame in frames if frame.error is None]:
        _run(stage, frames)
    for frame, name, tensor in swapped:
        frame.tensors[name] = tensor


def _running(frames: Sequence[Frame]) -> list[Frame]:
    running = []
    for frame in frames:
        if frame.error is None:
            if frame.cancellation.is_cancelled:
                frame.error = CancelledError("the request was cancelled")
            else:
                running.append(frame)
    return running


def _provide(frames: Sequence[Frame], constants: list[tuple[str, Fact]]) -> None:
    for name, known in constants:
        for frame in frames:
            if known.constant is not None:
                frame.tensors[name] = known.constant
            else:
                assert known.sizes is not None
                elements = [sizes.evaluate(size, frame.sizes) for size in known.sizes.flat]
                frame.tensors[name] = np.array(elements).astype(known.dtype).reshape(known.sizes.shape)
