"""A compiled stage on a GPU. For a whole batch: one copy in, one launch for each step or one graph, one copy out.

arena    | tables | inputs | outputs | intermediates |
pinned   | tables | inputs | outputs |

A resident input or output has memory of its own, and takes no room in either.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from inferloom.backends.base import Frame, Step, Timing
from inferloom.backends.cache import KernelCache
from inferloom.backends.cuda.device import offsets_of
from inferloom.backends.cuda.kernels import Kernel, Row
from inferloom.backends.cuda.launching import Launcher, Work
from inferloom.backends.cuda.memory import Context, DeviceStorage, Replicas
from inferloom.backends.cuda.staging import Transfer
from inferloom.backends.lowering import Program
from inferloom.backends.lowering.binding import Address, Binder, Binding
from inferloom.backends.lowering.stage import Bound, CompiledStage, Header
from inferloom.backends.lowering.views import Buffer
from inferloom.backends.resident import Resident, Shape, Storage, on_host
from inferloom.errors import CancelledError, Error
from inferloom.graph.sizes import evaluate

# The grid's axis for requests is rounded up to a power of two, and ends at 65,535.
_MOST_REQUESTS = 2**15
# So many layouts of single requests are remembered, and so many of batches whose tables have up to so many words.
_REMEMBERED_SINGLES, _REMEMBERED_BATCHES, _REMEMBERED_WORDS = 256, 32, 2**16
_NOTHING = np.empty(0, np.uint8)


class _Layout(NamedTuple):
    """A batch in an arena that starts at address 0."""

    sizes: list[int]
    # One more than the buffers: the last is the room that they take.
    offsets: list[int]
    tables: np.ndarray
    # 1 for the words that move with the arena.
    moves: np.ndarray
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
        self._numbered_outputs = list(zip(itertools.count(), self.outputs, self._types))
        self._launchers = [Launcher(each, kernels, self._rows, self._words, cache) for each in replicas.devices]
        self._lay_out = _Planner(self._binder, kernels, self._rows, self._words)
        self._lay_out_one = functools.lru_cache(_REMEMBERED_SINGLES)(self._lay_out)
        self._lay_out_some = functools.lru_cache(_REMEMBERED_BATCHES)(self._lay_out)
        constants = {
            start + place: argument.buffer.constant
            for start, kernel in zip(self._rows, kernels, strict=True)
            for place, argument in enumerate(kernel.row)
            if isinstance(argument, Address) and argument.buffer.constant is not None
        }
        # Tables hold only addresses, so the weights are kept alive from here.
        self._weights = [weights.place(list(constants.values())) for weights in replicas.weights]
        self._weight_addresses = np.zeros((len(replicas.devices), self._words), np.int64)
        for addresses, weights in zip(self._weight_addresses, self._weights, strict=True):
            addresses[list(constants)] = [weight.address for weight in weights]

    @property
    def weights(self) -> list[np.ndarray]:
        return [weight.outline for weight in self._weights[0]]

    def run_timed(self, frame: Frame) -> None:
        self.run([frame])

    def _address_of_weights(self, buffer: Buffer) -> int:
        """Each device has its own copy, whose address is added when a run has chosen one."""
        return 0

    def _replica_of(self, frame: Frame) -> int | None:
        """The device that has its first resident tensor. A request stays on that one."""
        for tensor in frame.tensors.values():
            if isinstance(tensor, Resident) and self._is_own(storage := tensor.storage):
                return storage.replica
        return None

    def _is_own(self, storage: Storage | None) -> TypeGuard[DeviceStorage]:
        return isinstance(storage, DeviceStorage) and storage.replicas is self._replicas

    def _can_read(self, storage: Storage, frame: Frame) -> bool:
        return self._is_own(storage) and storage.replica == self._replica_of(frame)

    def _allocate(self, frame: Frame, dtype: np.dtype, shape: Shape) -> Storage:
        return self._replicas.allocate(self._replica_of(frame), dtype, shape)

    def _run_what_fits(self, bound: Bound) -> None:
        if len(self._launchers) == 1:
            return super()._run_what_fits(bound)
        groups: dict[int | None, Bound] = {}
        for pair in bound:
            groups.setdefault(self._replica_of(pair[0]), []).append(pair)
        for group in groups.values():
            super()._run_what_fits(group)

    def _run(self, bound: Bound) -> None:
        if len(bound) > _MOST_REQUESTS:
            raise MemoryError("the batch has too many requests for one grid")
        try:
            inputs = [frame.tensors[name] for frame, _ in bound for name in self.inputs]
            if Resident in map(type, inputs):
                # Fetching one from another device takes a context too.
                inputs = [self._input(frame, name) for frame, _ in bound for name in self.inputs]
            with self._replicas.context(self._replica_of(bound[0][0])) as context:
                # Once launched, a batch runs to its end.
                if not any(frame.cancellation.is_cancelled for frame, _ in bound):
                    return self._run_in(context, bound, inputs)
            self._run_what_fits([pair for pair in bound if not _is_withdrawn(pair[0])])
        except Error as error:
            for frame, _ in bound:
                frame.error = frame.error or type(error)(str(error))

    def _input(self, frame: Frame, name: str) -> np.ndarray | Resident:
        """A resident tensor that is on the frame's device or is to be left there, or else an array."""
        tensor: np.ndarray | Resident = frame.tensors[name]
        is_elsewhere = isinstance(tensor, Resident) and tensor.storage is not None and not self._storage_of(frame, name)
        return on_host(tensor) if is_elsewhere else tensor

    def _resident_output(self, frame: Frame, name: str, dtype: np.dtype, shape: Shape, replica: int) -> Resident:
        """One that has room to grow is in the frame already."""
        return frame.tensors.get(name) or Resident(dtype, shape, self._replicas.allocate(replica, dtype, shape))

    def _run_in(self, context: Context, bound: Bound, inputs: list[Any]) -> None:
        count, stream, launcher = len(bound), context.stream, self._launchers[context.replica]
        frames, bindings = zip(*bound, strict=True)
        outputs: list[Any] = [
            self._resident_output(frame, name, dtype, binding.shapes[number], context.replica)
            if name in self.resident or name in frame.carried
            else np.empty(binding.shapes[number], dtype)
            for frame, binding in bound
            for number, name, dtype in self._numbered_outputs
        ]
        copied = tensors = inputs + outputs
        addresses: tuple[int | None, ...] = (None,) * len(tensors)
        if has_resident := Resident in map(type, tensors):
            addresses = tuple([self._address(each, context) if type(each) is Resident else None for each in tensors])
            copied = [_NOTHING if type(each) is Resident else each for each in tensors]
        remembered = self._lay_out_one if count == 1 else self._lay_out_some
        lay_out = self._lay_out if has_resident or count * self._words > _REMEMBERED_WORDS else remembered
        layout = lay_out(bindings, tuple([each.nbytes for each in copied]), addresses)
        sizes, offsets, relative, moves, work = layout
        first_output, first_slot = 1 + len(inputs), 1 + len(tensors)
        arena, mirror = context.reserve(offsets[-1], offsets[first_slot])
        arena.divide(offsets[:-1], sizes, 1)
        batch = mirror[: sizes[0]].view(np.int64)
        tables, (last_layout, last_address) = batch[1:].reshape(count, self._words), context.tables
        context.tables = None, 0
        if layout is not last_layout or arena.address != last_address:
            batch[0] = count
            np.add(relative, moves * arena.address + self._weight_addresses[context.replica], tables)
        given, taken = copied[: len(inputs)], copied[len(inputs) :]
        form = self._lay_out, offsets, [each.shape for each in copied]
        if context.transfers is None or context.transfers[0] != form:
            middle = offsets[first_output]
            context.transfers = (
                form,
                Transfer(mirror[:middle], 0, given, offsets[1:first_output]),
                Transfer(mirror[: offsets[first_slot]], middle, taken, offsets[first_output:first_slot]),
            )
        _, inward, outward = context.transfers
        try:
            inward.upload(stream, arena.address, given)
            if (timings := (first := frames[0]).timings) is None:
                launcher.launch(stream, arena.address, work)
            else:
                measured = zip(self.steps, launcher.profile(stream, arena.address, work), self._costs, strict=True)
                for step, seconds, cost in measured:
                    timings.append(Timing(step, seconds, *(evaluate(each, first.sizes) for each in cost)))
            if self._checks:
                stream.download(mirror[: sizes[0]], arena.address)
            if wanted := [number for number in range(first_output, first_slot) if sizes[number]]:
                start, end = offsets[wanted[0]], offsets[wanted[-1]] + sizes[wanted[-1]]
                stream.download(mirror[start:end], arena.address + start)
        finally:
            stream.wait()
        outward.collect(taken)
        failures = tables[:, Header.STATUS].nonzero()[0].tolist() if self._checks else []
        for failed in failures:
            self._fail(frames[failed], tables[failed])
        if not failures:
            context.tables = layout, arena.address
        for number, name, _ in self._numbered_outputs:
            for frame, output in zip(frames, outputs[number :: len(self.outputs)], strict=True):
                if frame.error is None:
                    frame.tensors[name] = output

    def _address(self, tensor: Resident, context: Context) -> int:
        """A tensor that is only on the host is uploaded first."""
        if tensor.storage is None:
            storage = self._replicas.allocate(context.replica, tensor.dtype, tensor.shape)
            if tensor.nbytes:
                try:
                    pinned, arrays = context.pinned(tensor.nbytes)[: tensor.nbytes], [tensor.array()]
                    Transfer(pinned, 0, arrays, [0]).upload(context.stream, storage.address, arrays)
                finally:
                    context.stream.wait()
            tensor.storage = storage
        return tensor.storage.address


class _Planner:
    """Lays a batch out, given its bindings, and the bytes or else the address of all its inputs and then outputs."""

    def __init__(self, binder: Binder, kernels: Sequence[Kernel], rows: Sequence[int], words: int) -> None:
        self._binder, self._words = binder, words
        self._is_address = binder.is_address.astype(np.int64)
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

    def __call__(self, bindings: Sequence[Binding], copied: Sequence[int], resident: Sequence[int | None]) -> _Layout:
        count = len(bindings)
        sizes = [8 * (1 + count * self._words), *copied, *(size for binding in bindings for size in binding.slots)]
        offsets = offsets_of(sizes)

        def by_request(numbers: Sequence[int]) -> np.ndarray:
            parts = np.split(np.array(numbers, np.int64), [len(copied) - count * len(bindings[0].shapes), len(copied)])
            return self._binder.spread(np.concatenate([part.reshape(count, -1) for part in parts], 1))

        places = [*resident, *[None] * (len(sizes) - 1 - len(resident))]
        starts = [offset if place is None else place for offset, place in zip(offsets[1:], places, strict=False)]
        tables = np.array([binding.values for binding in bindings]) + by_request(starts)
        moves = by_request([place is None for place in places]) if any(resident) else self._is_address
        tables[1:, self._all_rows + Row.START] = tables[:-1, self._all_rows + Row.UNITS].cumsum(0)
        return _Layout(sizes, offsets, tables, moves, Work.of(tables[:, self._first_rows + Row.UNITS], self._is_tall))


def _is_withdrawn(frame: Frame) -> bool:
    if frame.cancellation.is_cancelled:
        frame.error = CancelledError("the request was cancelled")
    return frame.error is not None
