"""A compiled stage on a GPU. For a whole batch: one copy in, one launch for each step or one graph, one copy out.

arena    | tables | inputs | outputs | intermediates |
pinned   | tables | inputs | outputs |
"""

import functools
import itertools
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence

import numpy as np

from inferloom.backends.base import Frame, Step, Timing
from inferloom.backends.cache import KernelCache
from inferloom.backends.cuda.device import Call, Device, Stream, offsets_of
from inferloom.backends.cuda.kernels import Code, Kernel, Row, kernel_arguments
from inferloom.backends.cuda.memory import Context, Replicas
from inferloom.backends.lowering import Program
from inferloom.backends.lowering.binding import Address
from inferloom.backends.lowering.stage import Bound, CompiledStage
from inferloom.backends.lowering.views import Buffer
from inferloom.errors import CancelledError, Error
from inferloom.graph.sizes import Known, evaluate

_MOST_GRAPHS = 128
# The grid's axis for requests is rounded up to a power of two, and ends at 65,535.
_MOST_REQUESTS = 2**15


def codes_of(kernels: Sequence[Kernel]) -> list[Code]:
    return list(dict.fromkeys(variant.code for kernel in kernels for variant in kernel.variants))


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
        self._replicas, self._grids = replicas, _Grids(kernels)
        self._codes = [[variant.code for variant in kernel.variants] for kernel in kernels]
        self._costs = [kernel.cost for kernel in kernels]
        self._unit_places = np.array(self._rows, int) + Row.UNITS
        self._graphs: OrderedDict[Hashable, object] = OrderedDict()
        self._graphs_lock = threading.Lock()

        codes = codes_of(kernels)
        self._functions = [dict(zip(codes, each.load(codes, cache), strict=True)) for each in replicas.devices]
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
                results = self._run_in(context, bound) if bound else []
            except Error as error:
                for frame, _ in bound:
                    frame.error = type(error)(str(error))
                return
        for (frame, _), (table, outputs) in zip(bound, results, strict=True):
            self._finish(frame, table, outputs)

    def _run_in(self, context: Context, bound: Bound) -> list[tuple[np.ndarray, list[np.ndarray]]]:
        count, stream = len(bound), context.stream
        inputs = [frame.tensors[name] for frame, _ in bound for name in self.inputs]
        outputs = [np.empty(*pair) for _, binding in bound for pair in zip(binding.shapes, self._types, strict=True)]
        sizes = [8 * (1 + count * self._words), *(array.nbytes for array in inputs + outputs)]
        first_output, first_slot = 1 + len(inputs), len(sizes)
        sizes += [size for _, binding in bound for size in binding.slots]
        offsets = offsets_of(sizes)
        arena, staging = context.reserve(offsets[-1], offsets[first_slot])
        addresses = arena.divide(sizes)

        def mirror(array: np.ndarray, offset: int) -> np.ndarray:
            return np.ndarray(array.shape, array.dtype, staging, offset)

        for array, offset in zip(inputs, offsets[1:], strict=False):
            mirror(array, offset)[...] = array
        batch = staging[: sizes[0]].view(np.int64)
        batch[0], tables = count, batch[1:].reshape(count, self._words)
        parts = (addresses[1:first_output], addresses[first_output:first_slot], addresses[first_slot:])
        for number, (_, binding) in enumerate(bound):
            own = [part[number * len(part) // count : (number + 1) * len(part) // count] for part in parts]
            tables[number] = self._binder.table(binding, list(itertools.chain(*own)))
        tables += self._weight_addresses[context.replica]
        units = tables[:, self._unit_places]
        tables[1:, self._unit_places + Row.START] = units[:-1].cumsum(0)

        try:
            stream.upload(arena.address, staging[: offsets[first_output]])
            grids = self._grids.choose(units, context.device)
            calls = functools.partial(self._calls, context.replica, arena.address, grids)
            if (timings := bound[0][0].timings) is None:
                self._launch(stream, (context.replica, arena.address, grids.tobytes()), calls)
            else:
                timings += self._timed(stream, calls(), bound[0][0].sizes)
            if self._checks:
                stream.download(staging[: sizes[0]], arena.address)
            if outputs:
                stream.download(staging[offsets[first_output] : offsets[first_slot]], addresses[first_output])
        finally:
            stream.wait()
        for array, offset in zip(outputs, offsets[first_output:], strict=False):
            array[...] = mirror(array, offset)
        each = len(self.outputs)
        return [(table.copy(), outputs[number * each : (number + 1) * each]) for number, table in enumerate(tables)]

    def _calls(self, replica: int, batch: int, grids: np.ndarray) -> list[Call]:
        functions = self._functions[replica]
        return [
            Call(functions[codes[variant]], codes[variant], (x, y), kernel_arguments(batch, self._words, row))
            for codes, row, (variant, x, y) in zip(self._codes, self._rows, grids.T.tolist(), strict=True)
        ]

    def _timed(self, stream: Stream, calls: list[Call], known: Known) -> Iterator[Timing]:
        """Each time includes a launch and a wait, which a graph does not pay for."""
        stream.wait()
        for step, call, cost in zip(self.steps, calls, self._costs, strict=True):
            start = time.perf_counter()
            stream.launch([call])
            stream.wait()
            yield Timing(step, time.perf_counter() - start, *(evaluate(each, known) for each in cost))

    def _launch(self, stream: Stream, key: Hashable, calls: Callable[[], list[Call]]) -> None:
        """Grids that come a second time are captured, and replayed from then on."""
        with self._graphs_lock:
            is_known, graph = key in self._graphs, self._graphs.pop(key, None)
        if is_known and graph is None and self._codes:
            graph = stream.capture(calls())
        if graph is None:
            stream.launch(calls())
        else:
            stream.replay(graph)
        with self._graphs_lock:
            self._graphs[key] = graph
            if len(self._graphs) > _MOST_GRAPHS:
                self._graphs.popitem(last=False)


class _Grids:
    """Sizes are rounded up to powers of two, so that few graphs serve all batches."""

    def __init__(self, kernels: Sequence[Kernel]) -> None:
        self._is_tall = np.array([kernel.is_tall for kernel in kernels], bool)
        ends = [[kernel.variants[end] for kernel in kernels] for end in (0, -1)]
        self._units = np.array([[variant.units for variant in end] for end in ends], float)
        self._blocks = np.array([[variant.blocks for variant in end] for end in ends], float)

    def choose(self, units: np.ndarray, device: Device) -> np.ndarray:
        """Given the units of each request and kernel: the variant, the width and the height of each kernel's grid."""
        first, last = np.ceil(np.where(self._is_tall, units.sum(0), units.max(0)) / self._units) * self._blocks
        is_large = 2 * last >= device.multiprocessors
        height = np.where(self._is_tall, 1, 1 << (len(units) - 1).bit_length())
        wanted = np.exp2(np.ceil(np.log2(np.maximum(np.where(is_large, last, first), 1))))
        # One request may have nearly all of a batch's work, and should then still fill the device.
        most = np.maximum(device.most_blocks // height, min(4 * device.multiprocessors, device.most_blocks))
        return np.array([-1 * is_large, np.minimum(wanted, most), height], np.int32)


def _is_withdrawn(frame: Frame) -> bool:
    if frame.cancellation.is_cancelled:
        frame.error = CancelledError("the request was cancelled")
    return frame.error is not None
