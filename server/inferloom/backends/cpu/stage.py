"""A compiled stage: binds each request, and hands the batch to the pool in one native call."""

import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from inferloom.backends.base import Cancellation, Form, Frame, Shortcut, Stage, Step, Timing
from inferloom.backends.cpu.abi import SCRATCH_BYTES, Row
from inferloom.backends.cpu.block_microkernels import Microkernels
from inferloom.backends.cpu.compiler import Library
from inferloom.backends.cpu.memory import Memory, address_of
from inferloom.backends.cpu.pool import Pool
from inferloom.backends.lowering import Program
from inferloom.backends.lowering.binding import Argument
from inferloom.backends.lowering.stage import Bound, CompiledStage, Header
from inferloom.backends.lowering.terms import Check
from inferloom.backends.lowering.views import Buffer
from inferloom.backends.resident import Resident, Shape, Storage, on_host
from inferloom.errors import ResourceExhaustedError
from inferloom.graph import sizes
from inferloom.graph.sizes import Size

# One thread does this much in less time than an ordinary run spends in Python.
_BRIEF_WORK = 10_000_000


class CompiledStep(NamedTuple):
    kernel: str
    # A set of tiles stands for the address of their table.
    row: list[Argument | Check | Microkernels]
    cost: tuple[Size, Size]


@dataclass
class Compiled:
    """A stage before it is loaded. Nothing in it belongs to one process. The program has lost its launches."""

    program: Program
    steps: list[Step] = field(default_factory=list)
    calls: list[CompiledStep] = field(default_factory=list)
    objects: dict[str, bytes] = field(default_factory=dict)
    # Those that hold packed weights, which their keys decide.
    packed: list[Buffer] = field(default_factory=list)
    has_loops: bool = False


class Resources(NamedTuple):
    pool: Pool
    memory: Memory
    threads: int
    max_request_bytes: int
    # Kernels are called by their addresses, so their code is kept loaded from here.
    libraries: set[Library]


class _HostStorage(Storage):
    def __init__(self, array: np.ndarray) -> None:
        super().__init__(array.dtype, array.shape, address_of(array))
        self._array = array

    def read(self) -> np.ndarray:
        return self._array


class CpuStage(CompiledStage):
    def __init__(
        self,
        compiled: Compiled,
        rows: Sequence[Sequence[Argument | Check]],
        entries: Mapping[str, int],
        resources: Resources,
        load: Callable[[Compiled], Stage],
    ) -> None:
        self._compiled, self._resources, self._load = compiled, resources, load
        self._weights: dict[int, np.ndarray] = {}
        super().__init__(compiled.program, compiled.steps, rows, resources.max_request_bytes)
        places = zip(compiled.calls, self._rows, strict=True)
        self._steps = np.array([(entries[call.kernel], row) for call, row in places], np.int64)
        self._steps_address = address_of(self._steps)

    def __reduce__(self) -> Any:
        return self._load, (self._compiled,)

    @property
    def weights(self) -> list[np.ndarray]:
        return list(self._weights.values())

    def shortcut(self, frame: Frame, fed: Mapping[str, Form]) -> Shortcut | None:
        if self._compiled.has_loops:
            return None
        try:
            self._make_room(frame)
            binding = self._binder.bind(frame.sizes)
        except ResourceExhaustedError:
            return None
        work = [int(binding.values[row + Row.WORK]) for row in self._rows]
        if min(work, default=0) < 0 or sum(work) > _BRIEF_WORK:
            return None
        given = {name: np.require(frame.tensors[name], requirements="C") for name in self.inputs if name not in fed}
        forms = {name: fed[name] for name in self.inputs if name in fed}
        results = list(zip(binding.shapes, self._types, strict=True))
        wanted = [*forms.values(), *results, *(((size,), np.dtype(np.uint8)) for size in binding.slots)]
        if binding.total_bytes > self._most_bytes or (fixed := self._resources.memory.fixed(wanted)) is None:
            return None
        places, scratch, turn = fixed
        inputs, rest = dict(zip(forms, places, strict=False)), places[len(forms) :]
        arrays = [*((given | inputs)[name] for name in self.inputs), *rest]
        table = self._binder.table(binding, list(map(address_of, arrays)))
        table[Header.CANCELLATION] = (never := Cancellation()).address
        launch = self._resources.pool.prepare(self._steps_address, len(self._steps), address_of(table), scratch)
        words, status, next_step = table.data, int(Header.STATUS), int(Header.NEXT_STEP)

        def run() -> bool:
            words[status] = words[next_step] = 0
            launch()
            return not words[status]

        return Shortcut(inputs, dict(zip(self.outputs, rest, strict=False)), run, turn, (self, given, never))

    def run_timed(self, frame: Frame) -> None:
        self.run([frame])

    def _address_of_weights(self, buffer: Buffer) -> int:
        assert buffer.constant is not None
        self._weights[id(buffer.constant)] = buffer.constant
        return address_of(buffer.constant)

    def _can_read(self, storage: Storage, frame: Frame) -> bool:
        return isinstance(storage, _HostStorage)

    def _allocate(self, frame: Frame, dtype: np.dtype, shape: Shape) -> Storage:
        return _HostStorage(self._resources.memory.result(shape, dtype))

    def _readable(self, frame: Frame, name: str) -> np.ndarray:
        tensor = frame.tensors[name]
        if isinstance(tensor, Resident) and (storage := self._storage_of(frame, name)):
            return storage.read()
        return self._resources.memory.readable(on_host(tensor))

    def _run(self, bound: Bound) -> None:
        pool, memory, threads, *_ = self._resources
        with memory.arena([SCRATCH_BYTES, *(size for _, binding in bound for size in binding.slots)]) as blocks:
            scratch, slots = blocks[0], iter(blocks[1:])
            requests = []
            for frame, binding in bound:
                inputs = [self._readable(frame, name) for name in self.inputs]
                results = zip(self.outputs, binding.shapes, self._types, strict=True)
                outputs: Any = [
                    frame.tensors.get(name) or memory.result(shape, dtype) for name, shape, dtype in results
                ]
                places = [
                    address_of(each) if isinstance(each, np.ndarray) else each.storage.address for each in outputs
                ]
                addresses = [*map(address_of, inputs), *places, *itertools.islice(slots, len(binding.slots))]
                table = self._binder.table(binding, addresses)
                table[Header.CANCELLATION] = frame.cancellation.address
                requests.append((frame, table, inputs, outputs))
            tables = [address_of(request[1]) for request in requests]
            if bound[0][0].timings is None:
                pool.run(self._steps_address, len(self._steps), tables, threads, scratch)
            else:
                self._time_steps(bound[0][0], tables, scratch)
        for frame, table, _, outputs in requests:
            self._finish(frame, table, outputs)

    def _time_steps(self, frame: Frame, tables: list[int], scratch: int) -> None:
        """The step that jumps back takes the time of all a loop's iterations but the first."""
        assert frame.timings is not None
        for number, (step, call) in enumerate(zip(self.steps, self._compiled.calls, strict=True)):
            start = time.perf_counter()
            self._resources.pool.run(self._steps_address, number + 1, tables, self._resources.threads, scratch)
            seconds = time.perf_counter() - start
            frame.timings.append(Timing(step, seconds, *(sizes.evaluate(each, frame.sizes) for each in call.cost)))
