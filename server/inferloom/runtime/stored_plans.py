"""A plan on disk, with its code and packed weights, so that the next load of that file builds nothing.

An entry is named by a digest of the model, its weights, the options, the machine and this very source code. It holds
the arrays, a pickle that refers to them, and a checksum. It is mapped, so the servers on a host share its arrays. Those
that are the model's own weights, or part of the plan that this one was derived from, are not stored again.
Like the kernel cache beside it, the folder holds code, and must be writable only by those who may run some.
"""

import bisect
import contextlib
import hashlib
import io
import mmap
import pickle
import struct
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np
import onnx_ir as ir
from numpy.lib.array_utils import byte_bounds

from inferloom.backends.base import Backend
from inferloom.backends.cache import count_hit, release_digest
from inferloom.backends.draft import Draft, drafting
from inferloom.backends.huge_pages import with_huge_pages
from inferloom.cache_folder import CacheFolder
from inferloom.graph.identity import Identity

_ALIGNMENT = 64
# Winograd makes weights four times as large.
_ROOM_FACTOR = 4
_PIECE_BYTES, _CHECKERS = 8 * 2**20, 4
# The size of the arrays, and then a checksum of the name and of all that comes before it.
_SIZE, _CHECKSUM_BYTES = struct.Struct("<Q"), 32
_PLAIN = frozenset((int, str, tuple, list, dict, bool, type(None)))

_Contents = TypeVar("_Contents")


class StoredPlan:
    """`weights` are contiguous arrays that are the same, one for one, whenever `recipe` is."""

    def __init__(
        self, cache_dir: Path, recipe: str, weights: Sequence[np.ndarray], backends: Sequence[Backend]
    ) -> None:
        self._cache_dir, self._folder = cache_dir, CacheFolder(cache_dir / "plans", is_private=True)
        self._name = hashlib.sha256(f"{release_digest()}\n{recipe}".encode()).hexdigest()
        self._weights, self._backends = [array for array in weights if array.size], list(backends)
        self._entry: np.ndarray | None = None

    def get(self, build: Callable[[], _Contents]) -> _Contents:
        """What is built is read back too, so that the first server shares its memory with those to come."""
        if found := self._read():
            count_hit()
            return found[0]
        built = []
        with contextlib.suppress(OSError, pickle.PicklingError, RecursionError), self._folder.draft() as file:
            with drafting(file, _ROOM_FACTOR * sum(array.nbytes for array in self._weights)) as draft:
                built.append(build())
            return self._write(built[0], draft, file)[0]
        # The cache is read-only or full, or a part of the plan, such as a plugin's step, cannot be stored.
        return built[0] if built else build()

    def derived(self, recipe: str) -> "StoredPlan | None":
        """The place for another plan of the same model, if this one is stored."""
        if self._entry is None:
            return None
        recipe = f"{self._entry[-_CHECKSUM_BYTES:].tobytes().hex()}\n{recipe}"
        return StoredPlan(self._cache_dir, recipe, [*self._weights, self._entry], self._backends)

    def _read(self) -> tuple[Any] | None:
        mapped = self._folder.map(self._name)
        if mapped is None or len(mapped) < _SIZE.size + _CHECKSUM_BYTES:
            return None
        is_whole = self._checksum(with_huge_pages(mapped), len(mapped) - _CHECKSUM_BYTES) == mapped[-_CHECKSUM_BYTES:]
        return self._load(mapped) if is_whole else None

    def _load(self, mapped: mmap.mmap) -> tuple[Any]:
        end = len(mapped) - _CHECKSUM_BYTES - _SIZE.size
        (array_bytes,), self._entry = _SIZE.unpack_from(mapped, end), np.ndarray(len(mapped), np.uint8, mapped)
        contents = _Reader(mapped[array_bytes:end], [*self._weights, self._entry], self._backends).load()
        # Arrays that another network has in memory already are never read again.
        mapped.madvise(mmap.MADV_DONTNEED)
        return (contents,)

    def _write(self, contents: object, draft: Draft, file: BinaryIO) -> tuple[Any]:
        writer = _Writer(pickled := io.BytesIO(), self._weights, draft, self._backends)
        writer.dump(contents)
        draft.write(draft.size, [*writer.parts, pickled.getbuffer(), _SIZE.pack(writer.size)])
        end = writer.size + pickled.tell() + _SIZE.size
        file.truncate(end + _CHECKSUM_BYTES)
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        draft.write(end, [self._checksum(mapped, end)])
        self._folder.publish(file, self._name)
        self._folder.trim()
        return self._load(mapped)

    def _checksum(self, mapped: mmap.mmap, size: int) -> bytes:
        data = memoryview(mapped)[:size]
        pieces = [data[start : start + _PIECE_BYTES] for start in range(0, size, _PIECE_BYTES)]
        with ThreadPoolExecutor(_CHECKERS, "inferloom-digest") as checkers:
            return hashlib.sha256(f"{self._name} {size} {list(checkers.map(zlib.crc32, pieces))}".encode()).digest()


class _Writer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, weights: list[np.ndarray], draft: Draft, backends: list[Backend]) -> None:
        super().__init__(file)
        spans = [(*byte_bounds(array), number) for number, array in enumerate(weights)]
        self._spans = sorted([*spans, (draft.address, draft.address + draft.size, -1)])
        self._backends = backends
        self._placed: dict[int, tuple[np.ndarray, int]] = {}
        self.parts: list[Any] = []
        self.size = draft.size

    def persistent_id(self, thing: Any) -> Any:
        if type(thing) in _PLAIN:
            return None
        if isinstance(thing, Backend):
            return self._backends.index(thing)
        if isinstance(thing, ir.Node | ir.Value | ir.Graph):
            raise pickle.PicklingError("a part of a graph cannot be stored")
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
        if not (before := bisect.bisect_left(self._spans, (address + 1,))):
            return None
        start, end, number = self._spans[before - 1]
        return (number, address - start) if address < end else None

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
