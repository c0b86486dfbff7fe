"""What every compiled stage does round its kernels: bind each request, split a batch that is too large, read statuses.

A request's table is a header and then one row of arguments for each kernel. Everything in it is a 64-bit word.
"""

import enum
import itertools
import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from inferloom.backends.base import Cancellation, Frame, Stage, Step
from inferloom.backends.lowering.binding import Address, Argument, Binder, Binding
from inferloom.backends.lowering.program import Program
from inferloom.backends.lowering.terms import Check
from inferloom.backends.lowering.views import Buffer
from inferloom.backends.resident import Resident, Shape, Storage
from inferloom.errors import CancelledError, Error, ResourceExhaustedError
from inferloom.graph import sizes
from inferloom.graph.sizes import Size

# A status that is positive is the number of the check that failed.
CANCELLED = -1
_LEAST_SPARE = 4

Bound = list[tuple[Frame, Binding]]


class Header(enum.IntEnum):
    STATUS = 0
    FIRST_DETAIL = 1
    SECOND_DETAIL = 2
    CANCELLATION = 3
    # Where requests can branch: the step that this one takes next.
    NEXT_STEP = 4


@dataclass
class Arguments:
    """Gives each argument its place in a row, from `first` on, as a generator first asks for it."""

    first: int
    places: dict[Size | Address | Check, int] = field(default_factory=dict)

    def place(self, argument: Size | Address | Check) -> int:
        return self.first + self.places.setdefault(argument, len(self.places))


class CompiledStage(Stage):
    is_exact = takes_resident = True

    def __init__(
        self, program: Program, steps: list[Step], rows: Sequence[Sequence[Argument | Check]], max_request_bytes: int
    ) -> None:
        self.inputs, self.outputs, self.steps = list(program.inputs), list(program.outputs), steps
        self._types = [buffer.dtype for buffer, _ in program.outputs.values()]
        self._most_bytes = max_request_bytes
        self._rooms, self._appends = program.rooms, program.appends
        self._checks: list[tuple[str, str, type[Error]]] = []
        table: list[list[Argument]] = [[0] * len(Header), *([self._resolved(each) for each in row] for row in rows)]
        self._binder = Binder(program, table)
        # Where each kernel's row starts, and how long the table is.
        *self._rows, self._words = itertools.accumulate(map(len, table))

    def run(self, frames: Sequence[Frame]) -> None:
        bound: Bound = []
        for frame in frames:
            try:
                if self._rooms:
                    self._make_room(frame)
                if not bound or frame.sizes != bound[-1][0].sizes:
                    binding = self._bind(frame)
                bound.append((frame, binding))
            except (Error, MemoryError) as error:
                frame.fail(error)
        self._run_what_fits(bound)

    def allocate(self, dtype: np.dtype, shape: Shape, beside: Resident | None) -> Storage:
        return self._allocate(Frame({"beside": beside}, Cancellation()), dtype, shape)

    @abstractmethod
    def _address_of_weights(self, buffer: Buffer) -> int:
        """Where kernels find the first element of a constant, for as long as this stage lives."""

    @abstractmethod
    def _run(self, bound: Bound) -> None:
        """Give each frame of a batch its outputs or an error, or raise MemoryError having finished none."""

    @abstractmethod
    def _can_read(self, storage: Storage, frame: Frame) -> bool:
        """Whether it is in memory that the frame's kernels will reach."""

    @abstractmethod
    def _allocate(self, frame: Frame, dtype: np.dtype, shape: Shape) -> Storage: ...

    def _bind(self, frame: Frame) -> Binding:
        binding = self._binder.bind(frame.sizes)
        if binding.total_bytes > self._most_bytes:
            raise self._too_large(binding.total_bytes)
        return binding

    def _storage_of(self, frame: Frame, name: str) -> Storage | None:
        """Where kernels find a tensor of the frame, if they can use it as it lies."""
        tensor = frame.tensors.get(name)
        if not isinstance(tensor, Resident) or tensor.storage is None or not self._can_read(tensor.storage, frame):
            return None
        has_room = name in self._rooms and self._rooms[name].axis == tensor.storage.axis
        return tensor.storage if has_room or tensor.shape == tensor.storage.shape else None

    def _make_room(self, frame: Frame) -> None:
        """Set the sizes that say how tensors with room lie. A carried one is put in the frame before it is computed."""
        known: Any = frame.sizes
        for name, (axis, capacity) in self._rooms.items():
            if name not in self._appends:
                known[sizes.as_symbol(capacity)] = (self._storage_of(frame, name) or frame.tensors[name]).shape[axis]
        for name, (source, copied, symbolic, dtype) in self._appends.items():
            (axis, capacity), present = self._rooms[name], frame.tensors[source].shape
            room = shape = tuple(sizes.evaluate(size, known) for size in symbolic)
            known[sizes.as_symbol(copied)] = present[axis]
            if name in frame.carried:
                if (storage := self._storage_of(frame, source)) and storage.claim(present, shape):
                    known[sizes.as_symbol(copied)] = 0
                else:
                    storage = self._allocate(frame, dtype, self._roomy(shape, axis, dtype))
                    storage.axis = axis
                    storage.claim(None, shape)
                frame.tensors[name], room = Resident(dtype, shape, storage), storage.shape
            known[sizes.as_symbol(capacity)] = room[axis]

    def _roomy(self, shape: Shape, axis: int, dtype: np.dtype) -> Shape:
        """Half as long again, so that a state is copied ever more rarely. Less, near the limit of a request."""
        line = math.prod(shape[:axis] + shape[axis + 1 :]) * dtype.itemsize
        if line * shape[axis] > self._most_bytes:
            raise self._too_large(line * shape[axis])
        spare = (self._most_bytes - line * shape[axis]) // (4 * len(self._appends) * max(line, 1))
        return (*shape[:axis], shape[axis] + min(shape[axis] // 2 + _LEAST_SPARE, spare), *shape[axis + 1 :])

    def _too_large(self, needed: int) -> ResourceExhaustedError:
        return ResourceExhaustedError(f"it needs {needed:,} bytes, and one request may use {self._most_bytes:,}")

    def _finish(self, frame: Frame, table: np.ndarray, outputs: Sequence[np.ndarray | Resident]) -> None:
        if table[Header.STATUS]:
            self._fail(frame, table)
        else:
            frame.tensors.update(zip(self.outputs, outputs, strict=True))

    def _fail(self, frame: Frame, table: np.ndarray) -> None:
        if (status := table[Header.STATUS]) == CANCELLED:
            frame.error = CancelledError("the request was cancelled")
        else:
            layer, message, kind = self._checks[status - 1]
            frame.error = kind(f"{layer}: {message.format(*table[Header.FIRST_DETAIL :][:2])}")

    def _run_what_fits(self, bound: Bound) -> None:
        if len(bound) == 1 or 0 < sum([binding.total_bytes + 1 for _, binding in bound]) <= self._most_bytes:
            try:
                return self._run(bound)
            except (MemoryError, ValueError) as error:  # NumPy raises the second for a size that it cannot count.
                if len(bound) == 1:
                    bound[0][0].error = ResourceExhaustedError(f"out of memory: {error}")
        if len(bound) > 1:
            self._run_what_fits(bound[: len(bound) // 2])
            self._run_what_fits(bound[len(bound) // 2 :])

    def _resolved(self, argument: Argument | Check) -> Argument:
        if isinstance(argument, Check):
            self._checks.append((argument.layer, argument.message, argument.kind))
            return len(self._checks)
        if isinstance(argument, Address) and argument.buffer.constant is not None:
            return self._address_of_weights(argument.buffer) + argument.offset * argument.buffer.dtype.itemsize
        return argument
