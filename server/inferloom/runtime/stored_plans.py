"""A network's main plan on disk, with its code and packed weights, so that the next load of that file builds nothing.

An entry is named by a digest of the model, its weights, the options, the machine and this very source code. It holds a
checksum, the arrays, and a pickle that refers to them. Arrays that are the model's own weights are not stored again.
Like the kernel cache beside it, the folder holds code, and must be writable only by those who may run some.
"""

import bisect
import contextlib
import hashlib
import io
import pickle
import struct
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from inferloom.backends.base import Backend
from inferloom.backends.cache import CacheFolder, count_hit, release_digest
from inferloom.graph.identity import Identity

MOST_BYTES = 4 * 2**30
_ALIGNMENT = 64
# A CRC-32 of the name and of all that follows, and the sizes of the arrays and of the pickle.
_HEADER = struct.Struct("<IQQ")


class StoredPlan:
    """`weights` are the arrays of the model's snapshot, in the order of their addresses."""

    def __init__(
        self, cache_dir: Path, recipe: str, weights: Sequence[np.ndarray], backends: Sequence[Backend]
    ) -> None:
        self._folder = CacheFolder(cache_dir / "plans", MOST_BYTES, is_private=True)
        self._name = hashlib.sha256(f"{release_digest()}\n{recipe}".encode()).hexdigest()
        self._weights, self._backends = [array for array in weights if array.size], list(backends)
        self._starts = [byte_bounds(array)[0] for array in self._weights]

    def read(self) -> Any:
        """What was written, or None if there is no whole entry."""
        with contextlib.suppress(OSError, struct.error), self._folder.open(self._name) as file:
            checksum, array_bytes, pickle_bytes = _HEADER.unpack(file.read(_HEADER.size))
            if file.seek(0, io.SEEK_END) != _HEADER.size + array_bytes + pickle_bytes:
                return None
            block = np.empty(array_bytes + pickle_bytes + _ALIGNMENT, np.uint8)
            block = block[-byte_bounds(block)[0] % _ALIGNMENT :][: array_bytes + pickle_bytes]
            file.seek(_HEADER.size)
            file.readinto(block.data)  # type: ignore[attr-defined]
            if zlib.crc32(block.data, zlib.crc32(self._name.encode())) != checksum:
                return None
            count_hit()
            return _Reader(block[array_bytes:].tobytes(), [*self._weights, block], self._backends).load()
        return None

    def write(self, contents: object) -> None:
        """Does nothing if a part of `contents`, such as a step that runs Python, cannot be stored."""
        writer = _Writer(pickled := io.BytesIO(), self._starts, self._weights, self._backends)
        try:
            writer.dump(contents)
        except (pickle.PicklingError, RecursionError):
            return
        parts: list[Any] = [*writer.parts, pickled.getbuffer()]
        checksum = zlib.crc32(self._name.encode())
        for part in parts:
            checksum = zlib.crc32(part, checksum)
        if writer.size <= MOST_BYTES // 2:
            self._folder.write(self._name, [_HEADER.pack(checksum, writer.size, pickled.tell()), *parts])
            self._folder.trim()


class _Writer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, starts: list[int], weights: list[np.ndarray], backends: list[Backend]) -> None:
        super().__init__(file)
        self._starts, self._weights, self._backends = starts, weights, backends
        self._placed: dict[int, tuple[np.ndarray, int]] = {}
        self.parts: list[Any] = []
        self.size = 0

    def persistent_id(self, thing: Any) -> Any:
        if isinstance(thing, Backend):
            return self._backends.index(thing)
        if isinstance(thing, Identity):
            # What it identifies is gone by the next load, unless that is one of the model's own weights.
            address, *layout = thing.layout
            place = self._in_weights(address) if thing.is_alive else None
            return "identity", place and (*place, *layout)
        if not isinstance(thing, np.ndarray) or thing.dtype.hasobject or not thing.size:
            return None
        # Kernels have the strides built in, so an array keeps its layout.
        address = thing.__array_interface__["data"][0]
        return "array", (
            *(self._in_weights(address) or self._added(thing, address)),
            thing.shape,
            thing.strides,
            thing.dtype,
        )

    def _in_weights(self, address: int) -> tuple[int, int] | None:
        number = bisect.bisect_right(self._starts, address) - 1
        is_inside = number >= 0 and address < self._starts[number] + self._weights[number].nbytes
        return (number, address - self._starts[number]) if is_inside else None

    def _added(self, array: np.ndarray, address: int) -> tuple[int, int]:
        if id(array) not in self._placed:
            low, high = byte_bounds(array)
            lowest = array[(*(slice(-1, None) if stride < 0 else slice(1) for stride in array.strides), None)]
            span = np.lib.stride_tricks.as_strided(lowest.reshape(1).view(np.uint8), (high - low,), (1,))
            self._placed[id(array)] = array, self.size + address - low
            self.parts += [span.data, bytes(-span.size % _ALIGNMENT)]
            self.size += span.size + -span.size % _ALIGNMENT
        return -1, self._placed[id(array)][1]


class _Reader(pickle.Unpickler):
    def __init__(self, pickled: bytes, owners: list[np.ndarray], backends: list[Backend]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._owners, self._backends = owners, backends
        self._arrays: dict[Any, np.ndarray] = {}

    def persistent_load(self, reference: Any) -> Any:
        if isinstance(reference, int):
            return self._backends[reference]
        kind, place = reference
        if place is None:
            return object()
        if place not in self._arrays:
            owner, offset, shape, strides, dtype = place
            self._arrays[place] = np.ndarray(
                shape, dtype, self._owners[owner].reshape(-1).view(np.uint8), offset, strides
            )
        return Identity(self._arrays[place]) if kind == "identity" else self._arrays[place]
