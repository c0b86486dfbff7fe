"""What every compiled stage does round its kernels: bind each request, split a batch that is too large, read statuses.

A request's table is a header and then one row of arguments for each kernel. Everything in it is a 64-bit word.
"""

import enum
import itertools
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from inferloom.backends.base import Frame, Stage, Step
from inferloom.backends.lowering.binding import Address, Argument, Binder, Binding
from inferloom.backends.lowering.program import Program
from inferloom.backends.lowering.terms import Check
from inferloom.backends.lowering.views import Buffer
from inferloom.errors import CancelledError, InvalidArgumentError, ResourceExhaustedError
from inferloom.graph.sizes import Size

# A status that is positive is the number of the check that failed.
CANCELLED = -1

Bound = list[tuple[Frame, Binding]]


class Header(enum.IntEnum):
    STATUS = 0
    FIRST_DETAIL = 1
    SECOND_DETAIL = 2
    CANCELLATION = 3


@dataclass
class Arguments:
    """Gives each argument its place in a row, from `first` on, as a generator first asks for it."""

    first: int
    places: dict[Size | Address | Check, int] = field(default_factory=dict)

    def place(self, argument: Size | Address | Check) -> int:
        return self.first + self.places.setdefault(argument, len(self.places))


class CompiledStage(Stage):
    is_exact = True

    def __init__(
        self, program: Program, steps: list[Step], rows: Sequence[Sequence[Argument | Check]], max_request_bytes: int
    ) -> None:
        self.inputs, self.outputs, self.steps = list(program.inputs), list(program.outputs), steps
        self._types = [buffer.dtype for buffer, _ in program.outputs.values()]
        self._most_bytes = max_request_bytes
        self._checks: list[tuple[str, str]] = []
        table: list[list[Argument]] = [[0] * len(Header), *([self._resolved(each) for each in row] for row in rows)]
        self._binder = Binder(program, table)
        # Where each kernel's row starts, and how long the table is.
        *self._rows, self._words = itertools.accumulate(map(len, table))

    def run(self, frames: Sequence[Frame]) -> None:
        bound = []
        for frame in frames:
            try:
                binding = self._binder.bind(frame.sizes)
                if binding.total_bytes > self._most_bytes:
                    raise ResourceExhaustedError(
                        f"it needs {binding.total_bytes:,} bytes, and one request may use {self._most_bytes:,}"
                    )
                bound.append((frame, binding))
            except ResourceExhaustedError as error:
                frame.error = error
        self._run_what_fits(bound)

    @abstractmethod
    def _address_of_weights(self, buffer: Buffer) -> int:
        """Where kernels find the first element of a constant, for as long as this stage lives."""

    @abstractmethod
    def _run(self, bound: Bound) -> None:
        """Run a batch and `_finish` each of its frames, or raise MemoryError having finished none."""

    def _finish(self, frame: Frame, table: np.ndarray, outputs: Sequence[np.ndarray]) -> None:
        if not (status := table[Header.STATUS]):
            frame.tensors.update(zip(self.outputs, outputs, strict=True))
        elif status == CANCELLED:
            frame.error = CancelledError("the request was cancelled")
        else:
            layer, message = self._checks[status - 1]
            frame.error = InvalidArgumentError(f"{layer}: {message.format(*table[Header.FIRST_DETAIL :][:2])}")

    def _run_what_fits(self, bound: Bound) -> None:
        if len(bound) == 1 or 0 < sum(binding.total_bytes + 1 for _, binding in bound) <= self._most_bytes:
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
            self._checks.append((argument.layer, argument.message))
            return len(self._checks)
        if isinstance(argument, Address) and argument.buffer.constant is not None:
            return self._address_of_weights(argument.buffer) + argument.offset * argument.buffer.dtype.itemsize
        return argument
