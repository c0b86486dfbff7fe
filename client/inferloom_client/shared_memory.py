"""Passes tensors through a region: a file in /dev/shm that a client and a server on one host both open.

Only system calls touch a region's bytes. So one that shrinks, vanishes or fills its file system gives an OSError, where
touching a mapping would kill the process.
"""

import contextlib
import ctypes
import errno
import functools
import mmap
import os
import stat
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple

import numpy as np

from inferloom_client.codec import Payload
from inferloom_client.v1 import tensor_pb2

FOLDER = Path("/dev/shm")
KEY_BYTES = 16
REGION_PATTERN = "inferloom-" + "[0-9a-f]" * 2 * KEY_BYTES
SMALLEST_SHARED_BYTES = 128 << 10
# One core cannot use all of the memory's speed, so two share a large copy.
_SMALLEST_SPLIT_BYTES = 2 << 20
_MOST_MAPPINGS, _KEPT_SECONDS = 32, 1


class _Direction(NamedTuple):
    """The system calls that copy through a mapping, and without one."""

    mapped: str
    plain: str


_READING, _WRITING = _Direction("process_vm_writev", "preadv"), _Direction("process_vm_readv", "pwritev")


def region_path(key: bytes) -> Path:
    return FOLDER / f"inferloom-{key.hex()}"


def shared_bytes(tensors: Sequence[tensor_pb2.Tensor]) -> int:
    return sum(tensor.shared.size_in_bytes for tensor in tensors)


def read_shared(key: bytes, tensors: Sequence[tensor_pb2.Tensor], payloads: Sequence[Payload]) -> list[Payload]:
    """`payloads`, with a private, writable copy for each tensor that lies in the region. Raises OSError."""
    with _opened(key) as descriptor:
        return [
            read_range(descriptor, tensor.shared.offset, tensor.shared.size_in_bytes)
            if tensor.HasField("shared")
            else payload
            for tensor, payload in zip(tensors, payloads, strict=True)
        ]


class Writer:
    """A `codec.Divert` that lays large tensors one after another in a region. What it cannot write stays behind."""

    def __init__(self, key: bytes) -> None:
        self._key = key
        self.written = 0

    def __call__(self, data: memoryview) -> tensor_pb2.SharedRange | None:
        if len(data) < SMALLEST_SHARED_BYTES:
            return None
        place = tensor_pb2.SharedRange(offset=self.written, size_in_bytes=len(data))
        try:
            with _opened(self._key) as descriptor:
                write_range(descriptor, place.offset, data)
        except OSError:
            return None
        self.written += len(data)
        return place


def open_region(path: Path) -> int:
    """Anyone may put a link or a pipe in /dev/shm, and neither may lead the server to another file."""
    descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
    status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode) or status.st_nlink > 1:
        os.close(descriptor)
        raise OSError(errno.EINVAL, "it is not a plain file")
    return descriptor


def read_range(descriptor: int, offset: int, size: int) -> memoryview:
    too_short = OSError(errno.EINVAL, f"it ends before byte {offset + size}")
    if offset + size > os.fstat(descriptor).st_size:
        raise too_short
    # It starts on a page. A Zen 3 copies three times slower to a few bytes past one, where large arrays tend to start.
    room = np.empty(size + mmap.PAGESIZE, np.uint8).data
    data = room[-_address(room) % mmap.PAGESIZE :][:size]
    # A mapping gives zeros for the part of its last page that has been cut off.
    if not _copy(descriptor, offset, data, _READING) or offset + size > os.fstat(descriptor).st_size:
        raise too_short
    return data


def write_range(descriptor: int, offset: int, data: Payload) -> None:
    if not _copy(descriptor, offset, memoryview(data), _WRITING):
        raise OSError(errno.EIO, "it takes no more bytes")


def _copy(descriptor: int, offset: int, data: memoryview, direction: _Direction) -> bool:
    """Whether all of it was copied. Going through a mapping is twice as fast, and lets two threads write at once."""
    size = len(data)

    def part(start: int, stop: int) -> bool:
        if size >= _SMALLEST_SPLIT_BYTES:
            start += _copy_mapped(descriptor, offset + start, data[start:stop], direction.mapped)
        while start < stop and (count := getattr(os, direction.plain)(descriptor, [data[start:stop]], offset + start)):
            start += count
        return start == stop

    if size < _SMALLEST_SPLIT_BYTES:
        return part(0, size)
    return all(_side_by_side(lambda: part(0, size // 2), lambda: part(size // 2, size)))


def _copy_mapped(descriptor: int, offset: int, data: memoryview, call: str) -> int:
    """The bytes that it could copy."""
    lead = offset % mmap.ALLOCATIONGRANULARITY
    try:
        mapping = _mappings(os.getpid()).get(descriptor, offset - lead, lead + len(data))
    except (OSError, ValueError):  # The file does not reach that far.
        return 0
    mapped, array = ((ctypes.c_size_t * 2)(start, len(data)) for start in (_address(mapping) + lead, _address(data)))
    one, no_flags = ctypes.c_ulong(1), ctypes.c_ulong(0)
    # The side that counts as another process's is pinned page by page, which costs less for the array.
    return max(0, int(_system_call(call)(os.getpid(), mapped, one, array, one, no_flags)))


@functools.cache
def _system_call(name: str) -> Callable[..., int]:
    return ctypes.CFUNCTYPE(ctypes.c_ssize_t)((name, ctypes.pythonapi))


class _Mappings:
    """Mapping takes as long as copying, so a few are kept. That is brief, since each holds its file's memory."""

    def __init__(self) -> None:
        self._kept: dict[tuple[int, ...], mmap.mmap] = {}
        self._lock = threading.Lock()

    def get(self, descriptor: int, offset: int, size: int) -> mmap.mmap:
        status = os.fstat(descriptor)
        mapping = self._kept.get(key := (status.st_dev, status.st_ino, offset, size))
        if mapping and offset + size <= status.st_size:
            return mapping
        mapping = mmap.mmap(descriptor, size, mmap.MAP_SHARED | mmap.MAP_POPULATE, offset=offset)
        with self._lock, contextlib.suppress(RuntimeError):  # The system allows no more threads.
            if not self._kept:
                timer = threading.Timer(_KEPT_SECONDS, self._forget)
                timer.daemon = True
                timer.start()
            if len(self._kept) < _MOST_MAPPINGS:
                self._kept[key] = mapping
        return mapping

    def _forget(self) -> None:
        with self._lock:
            self._kept = {}


@functools.cache
def _mappings(process: int) -> _Mappings:
    return _Mappings()


def _address(buffer: memoryview | mmap.mmap) -> int:
    return np.frombuffer(buffer, np.uint8).ctypes.data


def _side_by_side(here: Callable[[], bool], there: Callable[[], bool]) -> tuple[bool, bool]:
    """Both have ended when it returns or raises, since the caller then closes the file."""
    try:
        other = _helpers(os.getpid()).submit(there)
    except RuntimeError:  # The main thread has returned, and pools take no more work.
        return here(), there()
    try:
        return here(), other.result()
    finally:
        wait([other])


@functools.cache
def _helpers(process: int) -> ThreadPoolExecutor:
    """A forked child has none of its parent's threads."""
    return ThreadPoolExecutor(thread_name_prefix="inferloom-copy")


@contextlib.contextmanager
def _opened(key: bytes) -> Iterator[int]:
    descriptor = open_region(region_path(key))
    try:
        yield descriptor
    finally:
        os.close(descriptor)
