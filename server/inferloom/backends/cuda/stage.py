"""A compiled stage on a GPU. For a whole batch: one copy in, one launch for each step or one graph, one copy out.

arena    | tables | inputs | outputs | intermediates |
pinned   | tables | inputs | outputs |
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from inferloom.backends.base import Frame, Step, Timing
from inferloom.backends.cache import KernelCache
from inferloom.backends.cuda import staging
from inferloom.backends.cuda.device import offsets_of
from inferloom.backends.cuda.kernels import Kernel, Row
from inferloom.backends.cuda.launching import Launcher, Work
from inferloom.backends.cuda.memory import Context, Replicas
from inferloom.backends.lowering import Program
from inferloom.backends.lowering.binding import Address, Binder, Binding
from inferloom.backends.lowering.stage import Bound, CompiledStage
from inferloom.backends.lowering.views import Buffer
from inferloom.errors import CancelledError, Error
from inferloom.graph.sizes import evaluate

# The grid's axis for requests is rounded up to a power of two, and ends at 65,535.
_MOST_REQUESTS = 2**15
_REMEMBERED_LAYOUTS = 256


class _Layout(NamedTuple):
    """A batch in an arena that starts at address 0."""

    sizes: list[int]
    # One more than the buffers: the last is the room that they take.
    offsets: list[int]
    tables: np.ndarray
    work: Work


class CudaStage(CompiledStage):
    is_on_gpu = True

    def __init__(
        self,
        program: Program,
        steps: list[Step],
        kernels: Sequence[Kernel],
        replicas: Replicas,
        cache: KernelCache,
        max_request_bytes: int,
    ) -> None:
        super().__init__(program, steps, [kernel.row for kernel in kernels], max_request_bytes)
        self._replicas, self._costs = replicas, [kernel.cost for kernel in kernels]
        self._launchers = [Launcher(each, kernels, self._rows, self._words, cache) for each in replicas.devices]
        self._lay_out = _Planner(self._binder, kernels, self._rows, self._words)
        self._lay_out_one = functools.lru_cache(_REMEMBERED_LAYOUTS)(self._lay_out)
        self._is_address = self._binder.is_address.astype(np.int64)
        constants = {
            start + place: argument.buffer.constant
            for start, kernel in zip(self._rows, kernels, strict=True)
            for place, argument in enumerate(kernel.row)
            if isinstance(argument, Address) and argument.buffer.constant is not None
        }
        # Tables hold only addresses, so the weights are kept alive from here.
        self._residents = [weights.place(list(constants.values())) for weights in replicas.weights]
        self._weight_addresses = np.zeros((len(replicas.devices), self._words), np.int64)
        for addresses, residents in zip(self._weight_addresses, self._residents, strict=True):
            addresses[list(constants)] = [resident.address for resident in residents]

    @property
    def weights(self) -> list[np.ndarray]:
        return [resident.outline for resident in self._residents[0]]

    def run_timed(self, frame: Frame) -> None:
        self.run([frame])

    def _address_of_weights(self, buffer: Buffer) -> int:
        """Each device has its own copy, whose address is added when a run has chosen one."""
        return 0

    def _run(self, bound: Bound) -> None:
        if len(bound) > _MOST_REQUESTS:
            raise MemoryError("the batch has too many requests for one grid")
        with self._replicas.context() as context:
            # Once launched, a batch runs to its end.
            bound = [pair for pair in bound if not _is_withdrawn(pair[0])]
            try:
                if bound:
                    self._run_in(context, bound)
            except Error as error:
                for frame, _ in bound:
                    frame.error = type(error)(str(error))

    def _run_in(self, context: Context, bound: Bound) -> None:
        count, stream, launcher = len(bound), context.stream, self._launchers[context.replica]
        bindings = tuple([binding for _, binding in bound])
        inputs = [frame.tensors[name] for frame, _ in bound for name in self.inputs]
        outputs = [np.empty(*pair) for binding in bindings for pair in zip(binding.shapes, self._types, strict=True)]
        lay_out = self._lay_out_one if count == 1 else self._lay_out
        sizes, offsets, relative, work = lay_out(bindings, tuple([array.nbytes for array in inputs]))
        first_output = 1 + len(inputs)
        first_slot = first_output + len(outputs)
        arena, mirror = context.reserve(offsets[-1], offsets[first_slot])
        arena.divide(offsets[:-1], sizes)
        batch = mirror[: sizes[0]].view(np.int64)
        batch[0], tables = count, batch[1:].reshape(count, self._words)
        np.add(relative, self._is_address * arena.address + self._weight_addresses[context.replica], tables)
        try:
            staging.upload(stream, arena.address, mirror[: offsets[first_output]], inputs, offsets[1:first_output])
            if (timings := (first := bound[0][0]).timings) is None:
                launcher.launch(stream, arena.address, work)
            else:
                measured = zip(self.steps, launcher.profile(stream, arena.address, work), self._costs, strict=True)
                for step, seconds, cost in measured:
                    timings.append(Timing(step, seconds, *(evaluate(each, first.sizes) for each in cost)))
            if self._checks:
                stream.download(mirror[: sizes[0]], arena.address)
            if outputs:
                start = offsets[first_output]
                stream.download(mirror[start : offsets[first_slot]], arena.address + start)
        finally:
            stream.wait()
        staging.collect(mirror[: offsets[first_slot]], outputs, offsets[first_output:first_slot])
        each = len(self.outputs)
        for number, (frame, _) in enumerate(bound):
            self._finish(frame, tables[number], outputs[number * each : (number + 1) * each])


class _Planner:
    """Lays a batch out, given each request's binding and the bytes of all their inputs."""

    def __init__(self, binder: Binder, kernels: Sequence[Kernel], rows: Sequence[int], words: int) -> None:
        self._binder, self._words = binder, words
        self._is_tall = np.array([kernel.is_tall for kernel in kernels], bool)
        self._first_rows = np.array(rows, int)
        self._all_rows = np.array(
            [
                row + member * len(kernel.row) // kernel.joined
                for row, kernel in zip(rows, kernels, strict=True)
                for member in range(kernel.joined)
            ],
            int,
        )

    def __call__(self, bindings: Sequence[Binding], inputs: Sequence[int]) -> _Layout:
        count = len(bindings)
        outputs = [size for binding in bindings for size in binding.output_bytes]
        slots = [size for binding in bindings for size in binding.slots]
        sizes = [8 * (1 + count * self._words), *inputs, *outputs, *slots]
        offsets = offsets_of(sizes)
        parts = np.split(np.array(offsets[1:-1], np.int64), [len(inputs), len(inputs) + len(outputs)])
        tables = self._binder.tables(bindings, np.concatenate([part.reshape(count, -1) for part in parts], 1))
        tables[1:, self._all_rows + Row.START] = tables[:-1, self._all_rows + Row.UNITS].cumsum(0)
        return _Layout(sizes, offsets, tables, Work.of(tables[:, self._first_rows + Row.UNITS], self._is_tall))


def _is_withdrawn(frame: Frame) -> bool:
    if frame.cancellation.is_cancelled:
        frame.error = CancelledError("the request was cancelled")
    return frame.error is not None
