"""Passes tensors through a region: a file in /dev/shm that a client and a server on one host both open.

A region is read and written with system calls and never mapped. So one that shrinks, vanishes or fills its file
system gives an OSError, where a mapping would kill the process.
"""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from inferloom_client.codec import Payload
from inferloom_client.v1 import tensor_pb2

FOLDER = Path("/dev/shm")
KEY_BYTES = 16
REGION_PATTERN = "inferloom-" + "[0-9a-f]" * 2 * KEY_BYTES
SMALLEST_SHARED_BYTES = 128 << 10
# One core cannot use all of the memory's speed, so two share a large read. Writes to one file would take turns.
_SMALLEST_SPLIT_BYTES = 4 << 20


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
    too_short = f"it ends before byte {offset + size}"
    if offset + size > os.fstat(descriptor).st_size:
        raise OSError(errno.EINVAL, too_short)
    data = np.empty(size, np.uint8).data

    def fill(start: int, stop: int) -> None:
        while start < stop:
            if not (count := os.preadv(descriptor, [data[start:stop]], offset + start)):
                raise OSError(errno.EINVAL, too_short)
            start += count

    if size < _SMALLEST_SPLIT_BYTES:
        fill(0, size)
        return data
    with ThreadPoolExecutor(1) as other:
        second_half = other.submit(fill, size // 2, size)
        fill(0, size // 2)
        second_half.result()
    return data


def write_range(descriptor: int, offset: int, data: Payload) -> None:
    done = 0
    while done < len(data):
        done += os.pwrite(descriptor, data[done:], offset + done)


@contextlib.contextmanager
def _opened(key: bytes) -> Iterator[int]:
    descriptor = open_region(region_path(key))
    try:
        yield descriptor
    finally:
        os.close(descriptor)
