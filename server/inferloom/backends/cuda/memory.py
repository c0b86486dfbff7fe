"""What a network keeps on its devices: weights, and the contexts that runs take turns at."""

import contextlib
import hashlib
import queue
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided

from inferloom.backends.cuda.device import Device, Memory, Stream, offsets_of

# While one context computes, the other copies.
CONTEXTS_PER_DEVICE = 2
_UPLOAD_BYTES = 16 * 2**20
# A context keeps its arena for the next run if that is at most this share of the device.
_KEPT_SHARE = 1 / 8


@dataclass(eq=False)
class Resident:
    """An array on a device. `address` is that of its first element, and is a multiple of 16."""

    memory: Memory
    address: int
    # As many bytes as it has, for counting. They take no memory on the host.
    outline: np.ndarray


class Weights:
    """One device's copy of a network's constants. Plans share what has the same bytes."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._residents: weakref.WeakValueDictionary[tuple[int, bytes], Resident] = weakref.WeakValueDictionary()

    def place(self, arrays: Sequence[np.ndarray]) -> list[Resident]:
        spans = [_span(array) for array in arrays]
        keys = [(first, hashlib.sha256(span.data).digest()) for first, span in spans]
        found = {key: resident for key in keys if (resident := self._residents.get(key))}
        if missing := {key: pair for key, pair in zip(keys, spans, strict=True) if key not in found}:
            sizes = [-first % 16 + span.size for first, span in missing.values()]
            *offsets, total = offsets_of(sizes)
            memory, stream = self._device.allocate(total), self._device.stream()
            memory.divide(offsets, sizes)
            staging = self._device.pinned(min(memory.size, _UPLOAD_BYTES))
            for (key, (first, span)), offset in zip(missing.items(), offsets, strict=True):
                start = memory.address + offset + -first % 16
                for done in range(0, span.size, staging.size):
                    piece = staging[: span.size - done]
                    piece[:] = span[done : done + piece.size]
                    stream.upload(start + done, piece)
                    stream.wait()
                found[key] = self._residents[key] = Resident(
                    memory, start + first, np.broadcast_to(np.uint8(0), span.shape)
                )
        return [found[key] for key in keys]


def _span(array: np.ndarray) -> tuple[int, np.ndarray]:
    """The bytes from an array's lowest address to its highest, after the place of its first element in them."""
    if not array.size:
        return 0, np.empty(0, np.uint8)
    bits = np.atleast_1d(array.view(f"u{array.itemsize}"))
    low, high = byte_bounds(bits)
    lowest = bits[tuple(slice(None, None, -1 if stride < 0 else 1) for stride in bits.strides)]
    span = as_strided(lowest, ((high - low) // bits.itemsize,), (bits.itemsize,))
    return bits.__array_interface__["data"][0] - low, span.view(np.uint8)


class Context:
    """A stream, an arena, and a pinned mirror of the arena's first buffers. One run uses it at a time."""

    def __init__(self, device: Device, replica: int) -> None:
        self.device, self.replica = device, replica
        self.stream: Stream = device.stream()
        self.release()

    def release(self) -> None:
        self._arena: Memory | None = None
        self._staging = np.empty(0, np.uint8)

    def reserve(self, size: int, mirrored: int) -> tuple[Memory, np.ndarray]:
        """With room to spare where there is some, since a new arena needs its graphs captured again."""
        if self._arena is None or self._arena.size < size:
            self._arena = None
            with contextlib.suppress(MemoryError):
                self._arena = self.device.allocate(2 * size) if self._is_kept(2 * size) else None
            self._arena = self._arena or self.device.allocate(size)
        if self._staging.size < mirrored:
            self._staging = np.empty(0, np.uint8)
            self._staging = self.device.pinned(mirrored + mirrored // 2)
        return self._arena, self._staging

    def trim(self) -> None:
        if self._arena and not self._is_kept(self._arena.size):
            self.release()

    def _is_kept(self, size: int) -> bool:
        return size <= self.device.total_bytes * _KEPT_SHARE


class Replicas:
    """A network's share of its devices. A run takes a context on a device that is idle, if one is."""

    def __init__(self, devices: Sequence[Device]) -> None:
        self.devices = devices
        self.weights = [Weights(device) for device in devices]
        self._idle: queue.PriorityQueue[tuple[int, Context]] = queue.PriorityQueue()
        for rank in range(CONTEXTS_PER_DEVICE * len(devices)):
            self._idle.put((rank, Context(devices[rank % len(devices)], rank % len(devices))))

    @contextlib.contextmanager
    def context(self) -> Iterator[Context]:
        rank, context = self._idle.get()
        try:
            yield context
        finally:
            context.trim()
            self._idle.put((rank, context))
