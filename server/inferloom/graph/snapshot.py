"""A copy of a model's weights, since the model's own files may be overwritten or deleted while it is served.

The copy is a mapped file, so weights that have been packed for a kernel cost no resident memory afterwards. That of a
model file stays in the cache. A later load maps it only if every byte of it equals the model's, which finds a changed
model and a damaged copy alike, whatever the files' times say.

A large weight that a loaded network has already is that network's very array, and so is whatever was packed from it.
"""

import contextlib
import ctypes
import hashlib
import mmap
import os
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from inferloom.cache_folder import CacheFolder

_ALIGNMENT = 64
# Hashing can take twice as long as reading and writing, so pieces are hashed beside them, only so many behind.
_PIECE_BYTES, _MOST_UNHASHED, _HASHERS = 2 * 2**20, 32, 4
# Less is copied as fast as it is found.
_LEAST_KEPT_BYTES, _LEAST_SHARED_BYTES = 2**20, 2**16
# Copies that are compared with one model: those of its other versions have the same graph.
_MOST_CANDIDATES = 8
_SAMPLE_BYTES = 4096

_memcmp = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ("memcmp", ctypes.CDLL(None))
)
# The large weights of the snapshots that are in the cache, by their form and a sample of their bytes.
_loaded: weakref.WeakValueDictionary[Hashable, np.ndarray] = weakref.WeakValueDictionary()


class _Copy(NamedTuple):
    map: mmap.mmap
    # The shape, type and offset of each array.
    places: list[tuple[tuple[int, ...], np.dtype, int]]
    digest: str | None
    is_kept: bool


class Snapshot:
    """Read-only `arrays` with the contents of those that `read` gives one at a time. It may be called more than once.

    `graph_digest` stands for all of a model file but those arrays. With it, `digest` stands for the whole.
    """

    def __init__(self, read: Callable[[], Iterable[np.ndarray]], cache_dir: Path, graph_digest: str | None) -> None:
        folder = CacheFolder(cache_dir / "weights", is_private=True)
        copy = _find(read(), folder, graph_digest) if graph_digest else None
        copy = copy or _make(read, folder, graph_digest)
        self.digest = copy.digest
        self.arrays = [np.ndarray(shape, dtype, copy.map, offset) for shape, dtype, offset in copy.places]
        if copy.is_kept:
            self.arrays = [_shared(each) if each.nbytes >= _LEAST_SHARED_BYTES else each for each in self.arrays]
        self._maps: set[Any] = {copy.map, *(array.base for array in self.arrays)}

    def release_pages(self) -> None:
        """Stop counting the weights as resident. Those that are read again come back by themselves."""
        for each in self._maps:
            each.madvise(mmap.MADV_DONTNEED)


def _laid_out(arrays: Iterable[np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
    """Each with its bytes and its offset."""
    offset = 0
    for array in arrays:
        yield array, array.reshape(-1).view(np.uint8), offset
        offset += array.nbytes + -array.nbytes % _ALIGNMENT


def _find(arrays: Iterable[np.ndarray], folder: CacheFolder, graph_digest: str) -> _Copy | None:
    names = folder.names(graph_digest)[:_MOST_CANDIDATES]
    if not (candidates := {name: found for name in names if (found := folder.map(name))}):
        return None
    places, end = [], 0
    for array, data, offset in _laid_out(arrays):
        places.append((array.shape, array.dtype, offset))
        end = offset + data.size
        candidates = {
            name: each
            for name, each in candidates.items()
            if end + _ALIGNMENT <= len(each) and _is_same(data, np.frombuffer(each, np.uint8)[offset:end])
        }
        if not candidates:
            return None
    return next(
        (_Copy(each, places, name, True) for name, each in candidates.items() if len(each) == end + _ALIGNMENT), None
    )


def _make(read: Callable[[], Iterable[np.ndarray]], folder: CacheFolder, graph_digest: str | None) -> _Copy:
    """In memory, if the cache is read-only or full."""
    with contextlib.suppress(OSError), folder.draft() as file:
        copy = _write(read(), file, graph_digest)
        if copy.digest is None or len(copy.map) < _LEAST_KEPT_BYTES:
            return copy
        folder.publish(file, copy.digest)
        folder.trim()
        return copy._replace(is_kept=True)
    with open(os.memfd_create("inferloom-weights"), "w+b") as file:
        return _write(read(), file, graph_digest)


def _write(arrays: Iterable[np.ndarray], file: BinaryIO, graph_digest: str | None) -> _Copy:
    places, end, digest, small = [], 0, hashlib.sha256(), hashlib.sha256()
    hashing: deque[Future[Any]] = deque()
    with ThreadPoolExecutor(_HASHERS, "inferloom-digest") as hashers:
        for array, data, offset in _laid_out(arrays):
            places.append((array.shape, array.dtype, offset))
            if data.size < _LEAST_SHARED_BYTES:
                small.update(data.data)
            elif graph_digest:
                pieces = (data[start : start + _PIECE_BYTES].data for start in range(0, data.size, _PIECE_BYTES))
                hashing.extend(hashers.submit(hashlib.sha256, piece) for piece in pieces)
            file.writelines([bytes(offset - end), data.data])
            end = offset + data.size
            while len(hashing) > _MOST_UNHASHED:
                digest.update(hashing.popleft().result().digest())
        for piece in hashing:
            digest.update(piece.result().digest())
    digest.update(small.digest())
    file.write(bytes(_ALIGNMENT))
    file.flush()
    whole = graph_digest and f"{graph_digest}-{digest.hexdigest()}"
    return _Copy(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), places, whole, False)


def _shared(array: np.ndarray) -> np.ndarray:
    data = array.reshape(-1).view(np.uint8)
    key = (array.shape, array.dtype, zlib.crc32(data[:_SAMPLE_BYTES].data), zlib.crc32(data[-_SAMPLE_BYTES:].data))
    if (other := _loaded.get(key)) is not None and _is_same(array, other):
        return other
    _loaded[key] = array
    return array


def _is_same(a: np.ndarray, b: np.ndarray) -> bool:
    """Bit for bit. Both are contiguous, and of one size."""
    return not _memcmp(a.ctypes.data, b.ctypes.data, a.nbytes)
