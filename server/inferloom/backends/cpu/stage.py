"""A compiled stage: binds each request, and hands the batch to the pool in one native call."""

import itertools
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from inferloom.backends.base import Frame, Step, Timing
from inferloom.backends.cpu.abi import SCRATCH_BYTES, Kernel
from inferloom.backends.cpu.memory import Memory, address_of
from inferloom.backends.cpu.pool import Pool
from inferloom.backends.lowering import Program
from inferloom.backends.lowering.stage import Bound, CompiledStage, Header
from inferloom.backends.lowering.views import Buffer
from inferloom.graph import sizes


class Resources(NamedTuple):
    pool: Pool
    memory: Memory
    threads: int
    max_request_bytes: int


class CpuStage(CompiledStage):
    def __init__(
        self,
        program: Program,
        steps: list[Step],
        kernels: Sequence[Kernel],
        entries: Sequence[int],
        code: object,
        resources: Resources,
    ) -> None:
        self._resources = resources
        # Kernels hold only addresses, so the code and the weights are kept alive from here.
        self._code = code
        self._weights: dict[int, np.ndarray] = {}
        super().__init__(program, steps, [kernel.row for kernel in kernels], resources.max_request_bytes)
        self._steps = np.array(list(zip(entries, self._rows, strict=True)), np.int64)
        self._costs = [kernel.cost for kernel in kernels]
        self._steps_address = address_of(self._steps)

    @property
    def weights(self) -> list[np.ndarray]:
        return list(self._weights.values())

    def run_timed(self, frame: Frame) -> None:
        self.run([frame])

    def _address_of_weights(self, buffer: Buffer) -> int:
        assert buffer.constant is not None
        self._weights[id(buffer.constant)] = buffer.constant
        return address_of(buffer.constant)

    def _run(self, bound: Bound) -> None:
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
            if (timings := bound[0][0].timings) is None:
                pool.run(self._steps_address, len(self._steps), tables, threads, scratch)
            for number, (step, cost) in enumerate(
                zip(self.steps, self._costs, strict=True) if timings is not None else ()
            ):
                start = time.perf_counter()
                pool.run(self._steps_address + number * self._steps.strides[0], 1, tables, threads, scratch)
                seconds = time.perf_counter() - start
                assert timings is not None
                timings.append(Timing(step, seconds, *(sizes.evaluate(each, bound[0][0].sizes) for each in cost)))
        for frame, table, _, outputs in requests:
            self._finish(frame, table, outputs)
