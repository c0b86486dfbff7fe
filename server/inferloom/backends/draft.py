"""The file of a plan that is about to be stored. Weights are packed straight into it, and so are never held twice."""

import contextlib
import mmap
import os
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, BinaryIO

import numpy as np

from inferloom.backends.huge_pages import HUGE_PAGE, with_huge_pages

_ALIGNMENT = 64
_MADV_POPULATE_READ = 22
_MOST_PARTS = os.sysconf("SC_IOV_MAX")


class Draft:
    """The first `size` bytes have been given out. The file is sparse, so its `capacity` costs nothing."""

    def __init__(self, file: BinaryIO, capacity: int) -> None:
        os.pwrite(file.fileno(), b"\0", capacity)
        self._file, self._map = file, with_huge_pages(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        self._bytes = np.frombuffer(self._map, np.uint8)
        self.address, self.size = self._bytes.ctypes.data, 0

    def take(self, size: int) -> np.ndarray | None:
        """Read-only bytes that will show what is written in their place. None if there is no room."""
        if (start := self.size) + size > self._bytes.size:
            return None
        self.size += size + -size % _ALIGNMENT
        # A short write would give the file small pages. Reading gives it huge ones, which the write then fills.
        with contextlib.suppress(OSError):
            for page in range(start + -start % HUGE_PAGE, start + size, HUGE_PAGE):
                self._map.madvise(_MADV_POPULATE_READ, page, 1)
                self._map.madvise(mmap.MADV_DONTNEED, page, HUGE_PAGE)
        return self._bytes[start : start + size]

    def write(self, offset: int, parts: Sequence[Any]) -> None:
        """Thread-safe. Unlike a store through the map, it raises OSError on a full disk, and does not crash."""
        left = [memoryview(part) for part in parts if len(part)]
        while left:
            offset += (written := os.pwritev(self._file.fileno(), left[:_MOST_PARTS], offset))
            while left and written >= len(left[0]):
                written -= len(left.pop(0))
            left[:1] = [part[written:] for part in left[:1]]


# Set while a plan that is to be stored is built.
DRAFT: ContextVar[Draft | None] = ContextVar("draft", default=None)


@contextlib.contextmanager
def drafting(file: BinaryIO, capacity: int) -> Iterator[Draft]:
    token = DRAFT.set(draft := Draft(file, capacity))
    try:
        yield draft
    finally:
        DRAFT.reset(token)
