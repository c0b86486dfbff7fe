"""A compiled stage: binds each request, and hands the batch to the pool in one native call."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from inferloom.backends.base import Frame, Stage, Step
from inferloom.backends.cpu.abi import CANCELLED, SCRATCH_BYTES, Header, Kernel
from inferloom.backends.cpu.memory import Memory, address_of
from inferloom.backends.cpu.pool import Pool
from inferloom.backends.lowering import Program
from inferloom.backends.lowering.binding import Address, Argument, Binder, Binding
from inferloom.backends.lowering.terms import Check
from inferloom.errors import CancelledError, InvalidArgumentError, ResourceExhaustedError


class Resources(NamedTuple):
    pool: Pool
    memory: Memory
    threads: int
    max_request_bytes: int


class CpuStage(Stage):
    is_exact = True

    def __init__(
        self,
        program: Program,
        steps: list[Step],
        kernels: Sequence[Kernel],
        entries: Sequence[int],
        code: object,
        resources: Resources,
    ) -> None:
        self.inputs, self.outputs, self.steps = list(program.inputs), list(program.outputs), steps
        self._types = [buffer.dtype for buffer, _ in program.outputs.values()]
        self._resources = resources
        self._checks: list[tuple[str, str]] = []
        # Kernels hold only addresses, so the code and the weights are kept alive from here.
        self._code = code
        self._weights: dict[int, np.ndarray] = {}
        rows: list[list[Argument]] = [
            [0] * len(Header),
            *([self._resolved(argument) for argument in kernel.row] for kernel in kernels),
        ]
        self._binder = Binder(program, rows)
        places = itertools.accumulate(map(len, rows))
        self._steps = np.array(list(zip(entries, places, strict=False)), np.int64)
        self._steps_address = address_of(self._steps)

    @property
    def weights(self) -> list[np.ndarray]:
        return list(self._weights.values())

    def run(self, frames: Sequence[Frame]) -> None:
        bound = []
        for frame in frames:
            try:
                binding = self._binder.bind(frame.sizes)
                if binding.total_bytes > (most := self._resources.max_request_bytes):
                    raise ResourceExhaustedError(
                        f"it needs {binding.total_bytes:,} bytes, and one request may use {most:,}"
                    )
                bound.append((frame, binding))
            except ResourceExhaustedError as error:
                frame.error = error
        self._run_what_fits(bound)

    def _run_what_fits(self, bound: list[tuple[Frame, Binding]]) -> None:
        if (
            len(bound) == 1
            or 0 < sum(binding.total_bytes + 1 for _, binding in bound) <= self._resources.max_request_bytes
        ):
            try:
                return self._run(bound)
            except (MemoryError, ValueError) as error:  # NumPy raises the second for a size that it cannot count.
                if len(bound) == 1:
                    bound[0][0].error = ResourceExhaustedError(f"out of memory: {error}")
        if len(bound) > 1:
            self._run_what_fits(bound[: len(bound) // 2])
            self._run_what_fits(bound[len(bound) // 2 :])

    def _run(self, bound: list[tuple[Frame, Binding]]) -> None:
        pool, memory, threads, _ = self._resources
        with memory.arena([SCRATCH_BYTES, *(size for _, binding in bound for size in binding.slots)]) as blocks:
            scratch, slots = blocks[0], iter(blocks[1:])
            requests = []
            for frame, binding in bound:
                inputs = [memory.readable(frame.tensors[name]) for name in self.inputs]
                outputs = [memory.result(*pair) for pair in zip(binding.shapes, self._types, strict=True)]
                addresses = [*map(address_of, inputs + outputs), *itertools.islice(slots, len(binding.slots))]
                table = self._binder.table(binding, addresses)
                table[Header.CANCELLATION] = frame.cancellation.address
                requests.append((frame, table, inputs, outputs))
            tables = [address_of(request[1]) for request in requests]
            pool.run(self._steps_address, len(self._steps), tables, threads, scratch)
        for frame, table, _, outputs in requests:
            if not (status := table[Header.STATUS]):
                frame.tensors.update(zip(self.outputs, outputs, strict=True))
            elif status == CANCELLED:
                frame.error = CancelledError("the request was cancelled")
            else:
                layer, message = self._checks[status - 1]
                frame.error = InvalidArgumentError(f"{layer}: {message.format(*table[Header.FIRST_DETAIL :][:2])}")

    def _resolved(self, argument: Any) -> Argument:
        if isinstance(argument, Check):
            self._checks.append((argument.layer, argument.message))
            return len(self._checks)
        if isinstance(argument, Address) and (array := argument.buffer.constant) is not None:
            self._weights[id(array)] = array
            return address_of(array) + argument.offset * array.itemsize
        resolved: Argument = argument
        return resolved
