"""What a network keeps on its devices: weights, resident tensors, and the contexts that runs take turns at."""

import collections
import contextlib
import hashlib
import itertools
import math
import threading
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided

from inferloom.backends.cuda.device import ALIGNMENT, Device, Memory, Stream, offsets_of
from inferloom.backends.cuda.staging import Transfer
from inferloom.backends.resident import Shape, Storage

# While one context computes, the other copies.
CONTEXTS_PER_DEVICE = 2
_UPLOAD_BYTES = 16 * 2**20
# A context keeps its arena for the next run if that is at most this share of the device.
_KEPT_SHARE = 1 / 8
# The most that is kept for resident tensors to come.
_POOLED_SHARE = 1 / 32


@dataclass(eq=False)
class Weight:
    """An array on a device. `address` is that of its first element, and is a multiple of 16."""

    memory: Memory
    address: int
    # As many bytes as it has, for counting. They take no memory on the host.
    outline: np.ndarray


class Weights:
    """One device's copy of a network's constants. Plans share what has the same bytes."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._placed: weakref.WeakValueDictionary[tuple[int, bytes], Weight] = weakref.WeakValueDictionary()

    def place(self, arrays: Sequence[np.ndarray]) -> list[Weight]:
        spans = [_span(array) for array in arrays]
        keys = [(first, hashlib.sha256(span.data).digest()) for first, span in spans]
        found = {key: weight for key in keys if (weight := self._placed.get(key))}
        if missing := {key: pair for key, pair in zip(keys, spans, strict=True) if key not in found}:
            sizes = [-first % 16 + span.size for first, span in missing.values()]
            *offsets, total = offsets_of(sizes)
            memory, stream = self._device.allocate(total), self._device.stream()
            memory.divide(offsets, sizes, len(sizes))
            staging = self._device.pinned(min(memory.size, _UPLOAD_BYTES))
            for (key, (first, span)), offset in zip(missing.items(), offsets, strict=True):
                start = memory.address + offset + -first % 16
                for done in range(0, span.size, staging.size):
                    piece = staging[: span.size - done]
                    piece[:] = span[done : done + piece.size]
                    stream.upload(start + done, piece)
                    stream.wait()
                found[key] = self._placed[key] = Weight(memory, start + first, np.broadcast_to(np.uint8(0), span.shape))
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

    _staging: np.ndarray
    # The layout whose tables the mirror still holds, and the arena's address in them.
    tables: tuple[object, int]

    def __init__(self, device: Device, replica: int) -> None:
        self.device, self.replica = device, replica
        self.stream: Stream = device.stream()
        self.release()

    def release(self) -> None:
        self._arena: Memory | None = None
        self._unpin()

    def reserve(self, size: int, mirrored: int) -> tuple[Memory, np.ndarray]:
        """With room to spare where there is some, since a new arena needs its graphs captured again."""
        if self._arena is None or self._arena.size < size:
            self._arena = None
            with contextlib.suppress(MemoryError):
                self._arena = self.device.allocate(2 * size) if self._is_kept(2 * size) else None
            self._arena = self._arena or self.device.allocate(size)
        return self._arena, self._at_least(mirrored)

    def pinned(self, size: int) -> np.ndarray:
        """The mirror, for another use."""
        self.tables = None, 0
        return self._at_least(size)

    def _at_least(self, size: int) -> np.ndarray:
        if self._staging.size < size:
            self._unpin()
            self._staging = self.device.pinned(size + size // 2)
        return self._staging

    def trim(self) -> None:
        if not self._is_kept(max(self._staging.size // 2, self._arena.size if self._arena else 0)):
            self.release()

    def _unpin(self) -> None:
        self._staging = np.empty(0, np.uint8)
        # The form of the last batch, and its transfers in and out, which the next one often has too.
        self.transfers: tuple[object, Transfer, Transfer] | None = None
        self.tables = None, 0

    def _is_kept(self, size: int) -> bool:
        return size <= self.device.total_bytes * _KEPT_SHARE


class Replicas:
    """A network's share of its devices. A run takes a context on a device that is idle, if one is."""

    def __init__(self, devices: Sequence[Device]) -> None:
        self.devices = devices
        self.weights = [Weights(device) for device in devices]
        self._idle = {
            rank: Context(devices[rank % len(devices)], rank % len(devices))
            for rank in range(CONTEXTS_PER_DEVICE * len(devices))
        }
        self._returned = threading.Condition()
        self._pools = [_Pool(device) for device in devices]
        self._turns = itertools.count()

    @contextlib.contextmanager
    def context(self, replica: int | None = None) -> Iterator[Context]:
        with self._returned:
            while not (ranks := [rank for rank, each in self._idle.items() if replica in (None, each.replica)]):
                self._returned.wait()
            context = self._idle.pop(rank := min(ranks))
        try:
            yield context
        finally:
            context.trim()
            with self._returned:
                self._idle[rank] = context
                self._returned.notify_all()

    def allocate(self, replica: int | None, dtype: np.dtype, shape: Shape) -> "DeviceStorage":
        """With no replica named, the devices take turns."""
        replica = next(self._turns) % len(self.devices) if replica is None else replica
        memory = self._pools[replica].take(math.prod(shape) * dtype.itemsize)
        storage = DeviceStorage(dtype, shape, memory.address, self, replica)
        weakref.finalize(storage, self._pools[replica].give_back, memory).atexit = False
        return storage


class DeviceStorage(Storage):
    def __init__(self, dtype: np.dtype, shape: Shape, address: int, replicas: Replicas, replica: int) -> None:
        super().__init__(dtype, shape, address)
        self.replicas, self.replica = replicas, replica

    def read(self) -> np.ndarray:
        if not self.nbytes:
            return np.empty(self.shape, self.dtype)
        with self.replicas.context(self.replica) as context:
            context.stream.download(pinned := context.pinned(self.nbytes)[: self.nbytes], self.address)
            context.stream.wait()
            return pinned.view(self.dtype).reshape(self.shape).copy()


class _Pool:
    """Memory for resident tensors, since the driver takes longer to allocate than a small stage does to run.

    A finalizer may give memory back at any point of any thread, so there is no lock, and the bound is loose.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._idle: dict[int, list[Memory]] = collections.defaultdict(list)

    def take(self, size: int) -> Memory:
        step = max(ALIGNMENT, 1 << max(size.bit_length() - 3, 0))
        rounded = size - size % step + step
        try:
            memory = self._idle[rounded].pop()
        except IndexError:
            try:
                memory = self._device.allocate(rounded)
            except MemoryError:
                self._idle.clear()
                memory = self._device.allocate(rounded)
        memory.divide([0], [size], 0)
        return memory

    def give_back(self, memory: Memory) -> None:
        kept = sum(size * len(blocks) for size, blocks in list(self._idle.items()))
        if kept + memory.size <= self._device.total_bytes * _POOLED_SHARE:
            self._idle[memory.size].append(memory)
