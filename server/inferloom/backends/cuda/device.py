"""All that the back end asks of a GPU. CuPy provides it for users, and an emulator for tests.

Any thread may make any call. A call raises MemoryError when memory runs out, DeviceError when the device is lost to
this process, and Error for any other failure. Whatever a device hands out is freed with the last reference to it.
"""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from inferloom.backends.cache import KernelCache
from inferloom.backends.cuda.kernels import Code

ALIGNMENT = 256


def offsets_of(sizes: Sequence[int]) -> list[int]:
    """Where buffers of these many bytes start, and last the room that they take. No two share an address or touch."""
    return [0, *itertools.accumulate(size - size % ALIGNMENT + ALIGNMENT for size in sizes)]


class Memory:
    def __init__(self, address: int, size: int, owner: object) -> None:
        self.address, self.size, self._owner = address, size, owner

    def divide(self, offsets: Sequence[int], sizes: Sequence[int], constant: int) -> None:
        """Says which buffers it holds from now on, to a device that checks accesses. Their contents are undefined.

        Kernels only read the first `constant` of them, but for the statuses in tables.
        """


class KernelLaunch(NamedTuple):
    function: Any
    code: Code
    grid: tuple[int, int, int]
    # CUDA checks nothing here, so each has the exact type of the kernel's parameter.
    arguments: tuple[np.generic, ...]


class Usage(NamedTuple):
    """Of the whole device, by every process."""

    used_bytes: int
    total_bytes: int
    # The share of the time in which some kernel ran lately, where the driver tells it.
    utilisation: float | None


class Stream(ABC):
    """Work that is done in order, at some time before `wait` returns. Until then its pinned arrays are in use."""

    @abstractmethod
    def upload(self, address: int, source: np.ndarray) -> None: ...

    @abstractmethod
    def download(self, target: np.ndarray, address: int) -> None: ...

    @abstractmethod
    def launch(self, calls: Sequence[KernelLaunch]) -> None:
        """A kernel may start before the one before it in `calls` has ended. See `await_previous_kernel`."""

    @abstractmethod
    def capture(self, calls: Sequence[KernelLaunch]) -> object | None:
        """A graph of the calls, none of which is made. None if other work in the process disturbed the capture."""

    @abstractmethod
    def replay(self, graph: object) -> None: ...

    @abstractmethod
    def time(self, calls: Sequence[KernelLaunch]) -> float:
        """Makes the calls, waits, and gives the seconds that the device spent on them."""

    @abstractmethod
    def wait(self) -> None: ...


class Device(ABC):
    def __init__(self, number: int, name: str, architecture: int, multiprocessors: int, total_bytes: int) -> None:
        # The architecture is 90 for sm_90.
        self.number, self.name, self.architecture = number, name, architecture
        self.multiprocessors, self.total_bytes = multiprocessors, total_bytes
        # A larger grid than this gains nothing, since each block takes every so-manieth piece of the work.
        self.most_blocks = 32 * multiprocessors

    @abstractmethod
    def allocate(self, size: int) -> Memory: ...

    @abstractmethod
    def pinned(self, size: int) -> np.ndarray:
        """Bytes of host memory that the device can copy by itself."""

    @abstractmethod
    def load(self, codes: Sequence[Code], cache: KernelCache) -> list[object]:
        """The function of each."""

    @abstractmethod
    def stream(self) -> Stream: ...

    @abstractmethod
    def usage(self) -> Usage: ...


class Driver(ABC):
    """The devices of this machine."""

    def __init__(self) -> None:
        self.opened: dict[int, Device] = {}

    @abstractmethod
    def survey(self) -> tuple[bool, str]:
        """Whether there are any that can be used, and which or why not."""

    @abstractmethod
    def count(self) -> int: ...

    @abstractmethod
    def _open(self, number: int) -> Device: ...

    def open(self, number: int) -> Device:
        return self.opened.get(number) or self.opened.setdefault(number, self._open(number))
