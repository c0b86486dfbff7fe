"""If, Loop and Scan as stages, where they are not compiled into the stage round them (passes/compile_bodies.py).

Each subgraph has a plan of its own, which the requests go through together. Tensors pass in and out where they are.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir

from inferloom.backends.base import Frame, Settings, Stage, Step
from inferloom.backends.resident import Resident, on_host
from inferloom.errors import Error, InvalidArgumentError, InvalidModelError, ResourceExhaustedError
from inferloom.graph.facts import Fact, declared, fact
from inferloom.graph.layers import label, layers_of, name_of
from inferloom.passes.branches import CARRIED, body_graph, branch_graph, iteration, too_many_iterations

# What keeping an array costs beside its elements.
_ARRAY_BYTES = 128


class _Plan(Protocol):
    inputs: list[str]
    outputs: list[str]
    steps: list[Step]
    is_on_gpu: bool

    @property
    def weights(self) -> list[np.ndarray]: ...

    def run(self, frames: Sequence[Frame]) -> None: ...


_Planner = Callable[[ir.Graph], _Plan]


def control_flow_stage(node: ir.Node, plan: _Planner, settings: Settings) -> Stage:
    if node.op_type == "If":
        return _If(node, plan)
    return (_Loop if node.op_type == "Loop" else _Scan)(node, plan, settings)


class _Nesting(Stage):
    takes_resident = True
    # It can be stored if its plans can.
    __reduce__ = object.__reduce__

    def __init__(self, node: ir.Node) -> None:
        self._label, self._layers = label(node), layers_of(node)
        self._arguments = [None if value is None else name_of(value) for value in node.inputs]
        self._results = [name_of(value) for value in node.outputs]
        self.inputs = [name for name in self._arguments if name]
        self.outputs = [name for name in self._results if name]
        self.steps = []
        self._plans: list[_Plan] = []

    @property
    def weights(self) -> list[np.ndarray]:
        return [array for plan in self._plans for array in plan.weights]

    def _nest(self, plan: _Plan) -> _Plan:
        self._plans.append(plan)
        self.is_on_gpu |= plan.is_on_gpu
        for step in plan.steps:
            self.steps.append(dataclasses.replace(step, layers=tuple(dict.fromkeys(self._layers + step.layers))))
        return plan

    def _arguments_of(self, frame: Frame) -> list[Any]:
        return [name and frame.tensors[name] for name in self._arguments]

    def _give(self, frame: Frame, results: Sequence[Any]) -> None:
        frame.tensors.update((name, result) for name, result in zip(self._results, results, strict=True) if name)

    def _invalid(self, problem: object) -> Error:
        return InvalidArgumentError(f"{self._label}: {problem}")

    def _single(self, array: Any, what: str, kinds: str) -> Any:
        if not isinstance(array, np.ndarray | Resident) or array.dtype.kind not in kinds:
            raise self._invalid(f"its {what} has the wrong type")
        if array.size != 1:
            raise self._invalid(f"its {what} has {array.size} elements")
        return on_host(array).item()


def _through(
    plan: _Plan, frames: Sequence[Frame], arguments: Sequence[Sequence[Any]], carried: Callable[[Frame], Iterable[int]]
) -> list[Any]:
    """The results for each list of arguments. Where there are none, its frame has the error.

    `carried` gives the numbers of the outputs that will be fed to the plan again.
    """
    pairs = zip(frames, arguments, strict=True)
    inner = [Frame(dict(zip(plan.inputs, given, strict=True)), frame.cancellation) for frame, given in pairs]
    for frame, each in zip(frames, inner, strict=True):
        each.carried = [plan.outputs[number] for number in carried(frame)]
    plan.run(inner)
    for frame, each in zip(frames, inner, strict=True):
        frame.error = frame.error or each.error
    return [None if each.error else [each.tensors[name] for name in plan.outputs] for each in inner]


class _If(_Nesting):
    """Requests regroup by their condition."""

    def __init__(self, node: ir.Node, plan: _Planner) -> None:
        super().__init__(node)
        self._sides: dict[bool, tuple[_Plan, list[int]] | str] = {}
        for taken in (True, False):
            graph, slots = branch_graph(node, taken)
            try:
                self._sides[taken] = (self._nest(plan(graph)), slots)
            except InvalidModelError as error:
                self._sides[taken] = str(error)

    def run(self, frames: Sequence[Frame]) -> None:
        groups: dict[bool, list[Frame]] = {True: [], False: []}
        for frame in frames:
            try:
                groups[self._single(self._arguments_of(frame)[0], "condition", "b")].append(frame)
            except (Error, MemoryError) as error:
                frame.fail(error)
        for taken, group in groups.items():
            side = self._sides[taken]
            if isinstance(side, str):
                for frame in group:
                    frame.error = InvalidArgumentError(side)
                continue
            plan, slots = side
            arguments = [[given[slot] for slot in slots] for given in map(self._arguments_of, group)]
            for frame, results in zip(group, _through(plan, group, arguments, self._carried), strict=True):
                if results is not None:
                    self._give(frame, results)

    def _carried(self, frame: Frame) -> list[int]:
        return [number for number, name in enumerate(self._results) if name in frame.carried]


@dataclasses.dataclass
class _LoopState:
    """One request, or one row of it, on its way round a loop."""

    frame: Frame
    # The iterations that it may make, if that is known, and those that it has made.
    length: int | None
    carried: list[Any]
    scanned: list[np.ndarray] = dataclasses.field(default_factory=list)
    done: int = 0
    gathered: list[list[np.ndarray]] = dataclasses.field(default_factory=list)

    @property
    def goes_on(self) -> bool:
        return self.frame.error is None and self.done != self.length


class _Repeating(_Nesting):
    """Requests make each iteration together, and leave one by one as they finish."""

    def __init__(self, node: ir.Node, plan: _Planner, settings: Settings) -> None:
        super().__init__(node)
        self._form, self._settings = iteration(node), settings
        graph, self._captured = body_graph(node, node.meta[CARRIED])
        first = len(graph.outputs) - len(self._form.stacking)
        self._fed_back = range(first - len(self._form.carried), first)
        claimed = declared(list(graph.outputs[first:]))
        self._first_shapes: list[Any] = [fact(value).shape for value in graph.inputs[:2]]
        self._body = self._nest(plan(graph))
        # What one iteration would have given, for a loop that makes none.
        self._parts = [
            found if found.dtype is not None and found.shape is not None else claim
            for found, claim in zip(map(fact, graph.outputs[first:]), claimed, strict=True)
        ]

    def run(self, frames: Sequence[Frame]) -> None:
        states: dict[Frame, list[_LoopState]] = {}
        for frame in frames:
            with self._failing(frame):
                states[frame] = self._start(frame, self._arguments_of(frame))
        captured = {frame: [self._arguments_of(frame)[slot] for slot in self._captured] for frame in states}
        held = dict.fromkeys(states, 0)
        going = list(itertools.chain(*states.values()))
        while going := [state for state in going if state.goes_on]:
            arguments = [[*self._feed(state), *captured[state.frame]] for state in going]
            outputs = _through(self._body, [each.frame for each in going], arguments, lambda frame: self._fed_back)
            for state, results in zip(going, outputs, strict=True):
                if results is not None:
                    with self._failing(state.frame):
                        held[state.frame] += self._advance(state, results)
                        self._check_limits(state, held[state.frame])
        for frame, its_states in states.items():
            if frame.error is None:
                with self._failing(frame):
                    self._give(frame, self._finish(frame, its_states))

    def _start(self, frame: Frame, given: list[Any]) -> list[_LoopState]:
        raise NotImplementedError

    def _feed(self, state: _LoopState) -> list[Any]:
        raise NotImplementedError

    def _advance(self, state: _LoopState, results: list[Any]) -> int:
        """Gives the bytes that the state now holds on to."""
        state.done += 1
        state.carried, parts = results[: len(state.carried)], [*map(on_host, results[len(state.carried) :])]
        if not parts:
            return 0
        state.gathered.append(parts)
        for part, first in zip(parts, state.gathered[0], strict=True):
            if not isinstance(part, np.ndarray):
                raise self._invalid("only tensors can be stacked")
            if part.shape != first.shape:
                raise self._invalid(f"its iterations give the shapes {list(first.shape)} and {list(part.shape)}")
        return sum(part.nbytes + _ARRAY_BYTES for part in parts)

    def _check_limits(self, state: _LoopState, held: int) -> None:
        if state.goes_on and state.done >= (most := self._settings.max_loop_iterations):
            raise ResourceExhaustedError(f"{self._label}: {too_many_iterations(most)}")
        needed = held + sum(value.nbytes for value in state.carried if value is not None)
        if needed > (most := self._settings.max_request_bytes):
            raise ResourceExhaustedError(f"{self._label}: it holds {needed:,} bytes, and one request may use {most:,}")

    def _finish(self, frame: Frame, states: list[_LoopState]) -> list[Any]:
        (state,) = states
        stacks = []
        for slot, (axis, backwards) in enumerate(self._form.stacking):
            parts = [each[slot] for each in state.gathered]
            stack = np.stack(parts[::-1] if backwards else parts) if parts else _no_parts(self._parts[slot])
            stacks.append(np.moveaxis(stack, 0, axis))
        return [*state.carried, *stacks]

    @contextlib.contextmanager
    def _failing(self, frame: Frame) -> Iterator[None]:
        try:
            yield
        except Error as error:
            frame.error = error
        except MemoryError as error:
            frame.error = ResourceExhaustedError(f"{self._label}: out of memory: {error}")
        except (ValueError, IndexError) as error:  # NumPy's words for an axis or a shape that does not fit.
            frame.error = self._invalid(error)


def _no_parts(part: Fact) -> np.ndarray:
    return np.empty([0, *(size if isinstance(size, int) else 0 for size in part.shape or ())], part.dtype)


class _Loop(_Repeating):
    def _start(self, frame: Frame, given: list[Any]) -> list[_LoopState]:
        count, condition = [*given[: self._form.carried.start], None, None][:2]
        length = None if count is None else max(self._single(count, "trip count", "i"), 0)
        if condition is not None and not self._single(condition, "condition", "b"):
            length = 0
        return [_LoopState(frame, length, [given[slot] for slot in self._form.carried])]

    def _feed(self, state: _LoopState) -> list[Any]:
        counter, condition = self._first_shapes
        return [np.full(counter, state.done, np.int64), np.full(condition, True), *state.carried]

    def _advance(self, state: _LoopState, results: list[Any]) -> int:
        # As in ONNX Runtime, the body's condition counts even if the loop was given none to start with.
        if not self._single(results[0], "body's condition", "b"):
            state.length = state.done + 1
        return super()._advance(state, results[1:])


class _Scan(_Repeating):
    def _start(self, frame: Frame, given: list[Any]) -> list[_LoopState]:
        carried, scanned = (
            [given[slot] for slot in self._form.carried],
            [on_host(given[slot]) for slot in self._form.scanned],
        )
        if not all(isinstance(each, np.ndarray | Resident) for each in (*carried, *scanned)):
            raise self._invalid("its inputs must be tensors")
        if not self._form.has_rows:
            return [self._state(frame, carried, scanned, None)]
        carried = [*map(on_host, carried)]
        rows = {each.shape[0] for each in (*carried, *scanned)}
        lengths = [None] * max(rows) if given[0] is None else on_host(given[0]).ravel().tolist()
        if rows != {len(lengths)} or not lengths:
            raise self._invalid("its inputs must have one batch size, from 1 up")
        return [
            self._state(frame, [each[row, ...] for each in carried], [each[row, ...] for each in scanned], length)
            for row, length in enumerate(lengths)
        ]

    def _state(self, frame: Frame, carried: list[Any], scanned: list[np.ndarray], length: int | None) -> _LoopState:
        scanned = [np.moveaxis(each, axis, 0) for each, (axis, _) in zip(scanned, self._form.reading, strict=True)]
        lengths = [len(each) for each in scanned]
        length = lengths[0] if length is None else length
        if len(set(lengths)) > 1 or not 0 <= length <= lengths[0]:
            raise self._invalid(f"it is to make {length} iterations over inputs of the lengths {lengths}")
        pairs = zip(scanned, self._form.reading, strict=True)
        return _LoopState(frame, length, carried, [each[:length][:: -1 if back else 1] for each, (_, back) in pairs])

    def _feed(self, state: _LoopState) -> list[Any]:
        return [*state.carried, *(each[state.done, ...] for each in state.scanned)]

    def _finish(self, frame: Frame, states: list[_LoopState]) -> list[Any]:
        if not self._form.has_rows:
            return super()._finish(frame, states)
        rows = [_Repeating._finish(self, frame, [state]) for state in states]
        length, kept = self._arguments_of(frame)[self._form.scanned.start].shape[1], len(self._form.carried)
        results = [np.stack([on_host(row[slot]) for row in rows]) for slot in range(kept)]
        for slot in range(kept, len(self._results)):
            longest = max((row[slot] for row in rows), key=len)
            results.append(np.zeros((len(rows), length, *longest.shape[1:]), longest.dtype))
            for target, row in zip(results[-1], rows, strict=True):
                target[: len(row[slot])] = row[slot].reshape(len(row[slot]), *longest.shape[1:])
        return results
