"""A private copy of a model's weights.

The model's own files may be overwritten or deleted while it is served. The copy is an unlinked file, so weights that
have been packed for a kernel cost no resident memory afterwards.
"""

import hashlib
import mmap
import os
import tempfile
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

_ALIGNMENT = 64
# Hashing can take twice as long as reading and writing, so pieces are hashed beside them, only so many behind.
_PIECE_BYTES, _MOST_UNHASHED, _HASHERS = 2 * 2**20, 32, 4


class Snapshot:
    """Read-only `arrays` with the same contents as the given ones, which are consumed one at a time.

    A hash object in `digest` is updated with the digests of their pieces.
    """

    def __init__(self, arrays: Iterable[np.ndarray], folder: Path, digest: Any = None) -> None:
        with _open_unlinked(folder) as file, ThreadPoolExecutor(_HASHERS, "inferloom-digest") as hashers:
            places = []
            hashing: deque[Future[Any]] = deque()
            for array in arrays:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                places.append((array.shape, array.dtype, file.tell()))
                data = array.reshape(-1).view(np.uint8).data
                for start in range(0, len(data) if digest else 0, _PIECE_BYTES):
                    hashing.append(hashers.submit(hashlib.sha256, data[start : start + _PIECE_BYTES]))
                file.write(data)
                while len(hashing) > _MOST_UNHASHED:
                    digest.update(hashing.popleft().result().digest())
            for piece in hashing:
                digest.update(piece.result().digest())
            file.write(bytes(_ALIGNMENT))
            file.flush()
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self.arrays = [np.ndarray(shape, dtype, self._map, offset) for shape, dtype, offset in places]

    def release_pages(self) -> None:
        """Stop counting the weights as resident. Those that are read again come back by themselves."""
        self._map.madvise(mmap.MADV_DONTNEED)


def _open_unlinked(folder: Path) -> BinaryIO:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryFile(dir=folder)
    except OSError:
        return open(os.memfd_create("inferloom-weights"), "w+b")
