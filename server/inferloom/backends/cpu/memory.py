"""Memory for kernels: packed weights, and the arenas that hold a run's intermediates. Large blocks use huge pages."""

import contextlib
import ctypes
import functools
import itertools
import math
import mmap
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from inferloom.backends.cpu.abi import SCRATCH_BYTES
from inferloom.backends.cpu.arenas import ARENAS, LARGEST_KEPT, Arena
from inferloom.backends.draft import DRAFT, Draft
from inferloom.backends.huge_pages import HUGE_PAGE, with_huge_pages

Shape = tuple[int, ...]
_Fill = Callable[[np.ndarray], None]

_LINE = 64
_WEIGHT_BLOCK = 64 * 2**20
_FIXED_BYTES = 2**20
# What waits to be packed may hold a converted copy of its weights, so only so many do.
_PACKERS, _MOST_UNFINISHED, _LEAST_APART = 4, 16, 2**18
_HEADER_BYTES, _word_at = object.__basicsize__, ctypes.c_int64.from_address

_mapped: weakref.WeakValueDictionary[Hashable, np.ndarray] = weakref.WeakValueDictionary()


def address_of(array: np.ndarray) -> int:
    """As NumPy's C macro finds it, in the word after the object's header. Its Python ways take ten times as long."""
    return _word_at(id(array) + _HEADER_BYTES).value


def reserve(size: int, huge: bool = False) -> np.ndarray:
    """Zeroed bytes that cost nothing until they are touched."""
    try:
        block = mmap.mmap(-1, max(size, 1) + huge * HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError):
        raise MemoryError(f"{size:,} bytes could not be reserved") from None
    whole = np.frombuffer(block, np.uint8)
    if not huge:
        return whole[:size]
    with_huge_pages(block)
    return whole[-address_of(whole) % HUGE_PAGE :][:size]


class Weights:
    """Arrays made once for all the plans of a network. They lie in the order of their use, which suits prefetching."""

    def __init__(self) -> None:
        self._arrays: weakref.WeakValueDictionary[Hashable, np.ndarray] = weakref.WeakValueDictionary()
        self._room = np.empty(0, np.uint8)
        self._total = 0
        self._lock = threading.Lock()
        self._packers: ThreadPoolExecutor | None = None
        self._unfinished: dict[Hashable, tuple[np.ndarray, Future[None]]] = {}

    def get(
        self, key: Hashable, shape: Sequence[int], dtype: np.dtype, fill: _Fill, may_wait: bool = False
    ) -> np.ndarray:
        """The array for `key`. If there is none, `fill` is given a new one of zeros.

        One that `may_wait` is not read before `packing` ends, so a large one is filled on another thread.
        """
        if (array := self.find(key)) is None:
            size = int(np.prod(shape)) * dtype.itemsize
            if may_wait and self._packers and size >= _LEAST_APART:
                if (draft := DRAFT.get()) and (place := draft.take(size)) is not None:
                    fill = functools.partial(_fill_in_draft, draft, fill)
                else:
                    place = self._take(size)
                array = place.view(dtype).reshape(shape)
                self._unfinished[key] = array, self._packers.submit(fill, array)
                self._await(_MOST_UNFINISHED)
            else:
                fill(array := self._take(size).view(dtype).reshape(shape))
                self._arrays[key] = array
        return array

    @contextlib.contextmanager
    def packing(self) -> Iterator[None]:
        """If it ends without an error, every array is filled. Others are forgotten."""
        with self._lock, ThreadPoolExecutor(_PACKERS, "inferloom-pack") as self._packers:
            try:
                yield
                self._await(0)
            finally:
                self._packers = None
                self._unfinished.clear()

    def _take(self, size: int) -> np.ndarray:
        self._total += size
        if size > self._room.size:
            is_large = self._total >= HUGE_PAGE
            self._room = reserve(max(size, _WEIGHT_BLOCK if is_large else HUGE_PAGE), huge=is_large)
        taken, self._room = self._room[:size], self._room[size + -size % _LINE :]
        return taken

    def _await(self, left: int) -> None:
        while len(self._unfinished) > left:
            array, filling = self._unfinished.pop(key := next(iter(self._unfinished)))
            filling.result()
            self._arrays[key] = array

    def find(self, key: Hashable) -> np.ndarray | None:
        return self._unfinished[key][0] if key in self._unfinished else _mapped.get(key, self._arrays.get(key))


def _fill_in_draft(draft: Draft, fill: _Fill, array: np.ndarray) -> None:
    data = reserve(array.nbytes, huge=True)
    fill(data.view(array.dtype).reshape(array.shape))
    draft.write(address_of(array) - draft.address, [data.data])


def adopt(key: Hashable, array: np.ndarray) -> np.ndarray:
    """Shares an array of a stored plan with the plans to come, of any network. Gives an equal one that came first."""
    return _mapped.setdefault(key, array)


class Memory:
    """Where the buffers of a network's runs come from. Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._fixed: np.ndarray | None = None
        self._fixed_turn = threading.Lock()

    def readable(self, array: np.ndarray) -> np.ndarray:
        """`array`, or a copy, in C order."""
        return array if array.flags.c_contiguous else array.copy()

    def result(self, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
        return np.empty(shape, dtype)

    def fixed(self, forms: Sequence[tuple[Shape, np.dtype]]) -> tuple[list[np.ndarray], int, threading.Lock] | None:
        """Small arrays of these shapes and types, a scratch address, and a lock. Every caller gets the same bytes."""
        offsets = _offsets([math.prod(shape) * dtype.itemsize for shape, dtype in forms])
        # An empty array may have other sizes that NumPy cannot count.
        if offsets[-1] > _FIXED_BYTES or any(0 in shape and sum(shape) for shape, _ in forms):
            return None
        with self._lock:
            block = self._fixed = reserve(_FIXED_BYTES + SCRATCH_BYTES) if self._fixed is None else self._fixed
        arrays = [np.ndarray(*form, block, offset) for form, offset in zip(forms, offsets, strict=False)]
        return arrays, address_of(block) + _FIXED_BYTES, self._fixed_turn

    @contextlib.contextmanager
    def arena(self, sizes: Sequence[int]) -> Iterator[list[int]]:
        """The addresses of blocks of these many bytes."""
        offsets = _offsets(sizes)
        if (arena := ARENAS.take(offsets[-1])) is None:
            # With room to spare, slowly growing requests do not each pay for new pages.
            size = offsets[-1] * 2 if offsets[-1] * 2 <= LARGEST_KEPT else offsets[-1]
            block = reserve(size, huge=sum(sizes[1:]) > HUGE_PAGE // 2)
            arena = Arena(block, address_of(block))
        arena.used = max(arena.used, offsets[-1])
        try:
            yield [arena.address + offset for offset in offsets[:-1]]
        finally:
            ARENAS.keep(arena)


def _offsets(sizes: Sequence[int]) -> list[int]:
    """The extra lines keep blocks whose sizes are powers of two from meeting in the same sets of the cache."""
    return [0, *itertools.accumulate(size + -size % _LINE + 5 * _LINE for size in sizes)]
