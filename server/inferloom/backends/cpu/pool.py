"""The one set of worker threads in the process. Workers start when a run first wants them, and sleep when idle."""

import ctypes
import functools
import os
import threading
from collections.abc import Callable, Sequence

import numpy as np

from inferloom.backends.cache import KernelCache
from inferloom.backends.cpu.abi import SCRATCH_BYTES
from inferloom.backends.cpu.compiler import Library, compile_object, toolchain
from inferloom.backends.cpu.memory import address_of, reserve
from inferloom.backends.cpu.runner import APART, MOST_GROUPS, SHUT, Group, Own, Shared, runner_source
from inferloom.backends.cpu.target import host
from inferloom.cgroup import usable_cores

_libc = ctypes.CDLL(None)
_Run = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 7)
# With no declared arguments, ctypes passes its own values without converting them at every call.
_RunBriefly = ctypes.PYFUNCTYPE(None)


class Pool:
    """Runs share as many of its `size` cores as the widest of them has asked for."""

    def __init__(self, cache: KernelCache, size: int) -> None:
        target = host()
        assert target is not None
        self.size = size
        source = runner_source(target)
        code = cache.get(f"{toolchain(target)}\n{source}", lambda: compile_object(source, target))
        self._library = Library([code], target)
        self._run, self._serve = _Run(self._library.address("run")), self._library.address("serve")
        self._run_briefly = _RunBriefly(self._library.address("run"))
        self._start_afresh()
        # A child process has none of the threads, and may have been copied in the middle of a run.
        os.register_at_fork(after_in_child=self._start_afresh)
        # Workers outlive the interpreter's shutdown, and so must their code and memory.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        self._library.keep_for_ever()

    def run(self, steps: int, step_count: int, tables: Sequence[int], threads: int, scratch: int) -> None:
        """Take a batch through the steps, with the GIL released. The arguments are addresses and counts."""
        if threads > self._started:
            self._start(threads)
        words = (ctypes.c_int64 * (3 * len(tables) + 1))(*tables)
        self._run(self._address, steps, step_count, ctypes.addressof(words), len(tables), threads, scratch)

    def prepare(self, steps: int, step_count: int, table: int, scratch: int) -> Callable[[], None]:
        """`run` for one brief request, on the caller's thread. It keeps the GIL, which is slow to get back."""
        # With one thread it never looks at the pool.
        pool, first, count, one, room = map(ctypes.c_int64, (0, steps, step_count, 1, scratch))
        return functools.partial(self._run_briefly, pool, first, count, (ctypes.c_int64 * 4)(table), one, one, room)

    def _start_afresh(self) -> None:
        self._words = reserve(8 * (Shared.END + self.size * Own.END)).view(np.int64)
        group_words = Group.END + self.size * APART
        self._groups = reserve(8 * MOST_GROUPS * group_words).view(np.int64).reshape(MOST_GROUPS, group_words)
        self._groups[: self.size, Group.GATE] = SHUT
        self._words[[Shared.CORES, Shared.GROUPS]] = 1, address_of(self._groups)
        self._words[Shared.GROUP_WORDS] = group_words
        self._address = address_of(self._words)
        self._scratch: list[np.ndarray] = []
        self._started = 1
        self._starting = threading.Lock()

    def _start(self, threads: int) -> None:
        with self._starting:
            while self._started < min(threads, self.size):
                self._scratch.append(reserve(SCRATCH_BYTES))
                own = self._words[Shared.END + self._started * Own.END :]
                own[[Own.POOL, Own.SCRATCH]] = self._address, address_of(self._scratch[-1])
                thread = ctypes.c_ulong()
                entry, argument = ctypes.c_void_p(self._serve), ctypes.c_void_p(address_of(own))
                if _libc.pthread_create(ctypes.byref(thread), None, entry, argument):
                    # The system allows no more threads. Those that exist do the work.
                    self.size = self._started
                    return
                _libc.pthread_setname_np(thread, b"inferloom-cpu")
                self._words[Shared.CORES] = self._started = self._started + 1


_pools: list[Pool] = []
_creating = threading.Lock()


def the_pool(cache: KernelCache) -> Pool:
    with _creating:
        if not _pools:
            _pools.append(Pool(cache, usable_cores()))
        return _pools[0]
