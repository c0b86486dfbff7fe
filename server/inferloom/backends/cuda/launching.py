"""Launches a stage's kernels on one device: sizes their grids, times their tiles, and captures graphs."""

import functools
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from inferloom.backends.cache import KernelCache
from inferloom.backends.cuda.device import Device, KernelLaunch, Stream
from inferloom.backends.cuda.kernels import Kernel, Variant, codes_of, kernel_arguments

_MOST_GRAPHS = 256
# A tile is timed this many times, each over this many launches, which overlap as they would in a run.
_TRIALS, _REPEATS = 2, 6


class Work(NamedTuple):
    """How much each kernel has to do for a batch, rounded up so that few graphs serve all batches."""

    # The units of each kernel, as int64: those of the whole batch if it is tall, and else of the largest request.
    units: bytes
    requests: int

    @staticmethod
    def of(units: np.ndarray, is_tall: np.ndarray) -> "Work":
        """From the units of each request and kernel. Counts keep three significant bits."""
        exact = np.where(is_tall, units.sum(0), units.max(0))
        step = 1 << np.maximum(np.frexp(exact)[1].astype(np.int64) - 3, np.where(is_tall, 4, 0))
        return Work((-(-exact // step) * step).tobytes(), 1 << (len(units) - 1).bit_length())


class _Step(NamedTuple):
    """All of a kernel but its row, which would keep the weights in the host's memory."""

    variants: list[Variant]
    is_tall: bool
    joined: int
    row: int
    length: int


class Launcher:
    """Thread-safe. `rows` are where the kernels' rows start in a table of `words` words."""

    def __init__(
        self, device: Device, kernels: Sequence[Kernel], rows: Sequence[int], words: int, cache: KernelCache
    ) -> None:
        self._device, self._words, self._cache = device, words, cache
        self._steps = [
            _Step(kernel.variants, kernel.is_tall, kernel.joined, row, len(kernel.row) // kernel.joined)
            for kernel, row in zip(kernels, rows, strict=True)
        ]
        codes = codes_of(kernels)
        self._functions = dict(zip(codes, device.load(codes, cache), strict=True))
        # A plan has few forms of product, and each has a few dozen rounded sizes at most.
        self._fastest: dict[tuple[str, int, int], int] = {}
        self._graphs: OrderedDict[tuple[int, Work], object] = OrderedDict()
        self._lock = threading.Lock()

    def launch(self, stream: Stream, batch: int, work: Work) -> None:
        """Work that comes a second time is captured, and replayed from then on."""
        key = batch, work
        with self._lock:
            is_known, graph = key in self._graphs, self._graphs.pop(key, None)
        if graph is None and self._steps:
            calls = self._calls(stream, batch, work)
            graph = stream.capture(calls) if is_known else None
            if graph is None:
                stream.launch(calls)
        if graph is not None:
            stream.replay(graph)
        with self._lock:
            self._graphs[key] = graph
            if len(self._graphs) > _MOST_GRAPHS:
                self._graphs.popitem(last=False)

    def profile(self, stream: Stream, batch: int, work: Work) -> Iterator[float]:
        """Launch the kernels one by one, and give the seconds of each."""
        for call in self._calls(stream, batch, work):
            yield stream.time([call])

    def _calls(self, stream: Stream, batch: int, work: Work) -> list[KernelLaunch]:
        """Tiles are timed on real inputs, so this may run some of the steps. No step changes the batch's inputs."""
        calls: list[KernelLaunch] = []
        launched = 0

        def race(entrants: list[KernelLaunch]) -> bytes:
            nonlocal launched
            stream.launch(calls[launched:])
            launched = len(calls)
            seconds = [min(stream.time([each] * _REPEATS) for _ in range(_TRIALS)) for each in entrants]
            return bytes([seconds.index(min(seconds))])

        for step, units in zip(self._steps, np.frombuffer(work.units, np.int64).tolist(), strict=True):
            call = functools.partial(self._call, step, batch, units, work.requests)
            choice = 0
            if len(step.variants) > 1 and units:
                key = (step.variants[0].code.entry, step.joined, units)
                if key not in self._fastest:
                    recipe = ascii((self._device.name, key, [each.code.entry for each in step.variants]))
                    (self._fastest[key],) = self._cache.get(
                        recipe, functools.partial(race, [*map(call, step.variants)])
                    )
                choice = self._fastest[key]
            calls.append(call(step.variants[choice]))
        return calls

    def _call(self, step: _Step, batch: int, units: int, requests: int, variant: Variant) -> KernelLaunch:
        device, height = self._device, 1 if step.is_tall else requests
        # One request may have nearly all of a batch's work, and should then still fill the device.
        most = max(device.most_blocks // height, min(4 * device.multiprocessors, device.most_blocks))
        grid = (min(max(-(-units // variant.units) * variant.blocks, 1), most), height, step.joined)
        arguments = kernel_arguments(batch, self._words, step.row, step.length)
        return KernelLaunch(self._functions[variant.code], variant.code, grid, arguments)
