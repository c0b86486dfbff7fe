"""The arenas kept between runs, since fresh pages are slow. One pool serves every network of the process.

An arena is kept only while the memory budget has room for it, and only for a few seconds after its last run.
"""

import os
import threading
import time
from dataclasses import dataclass

import numpy as np

from inferloom.budget import LEDGER, Ledger

LARGEST_KEPT = 512 * 2**20
_MOST_KEPT = 16
_IDLE_SECONDS = 5
# Small runs must not keep a large arena from expiring, so a run takes none above both of these bounds.
_MOST_OVERSIZE, _ALWAYS_REUSED = 8, 32 * 2**20


@dataclass(eq=False, slots=True)
class Arena:
    block: np.ndarray
    address: int
    # The most bytes that a run has used. The pages beyond them have never been touched, and cost nothing.
    used: int = 0
    expiry: float = 0


class ArenaPool:
    """Thread-safe. It has a thread of its own only while it keeps something."""

    def __init__(self, ledger: Ledger, idle_seconds: float = _IDLE_SECONDS) -> None:
        self._ledger, self._idle_seconds = ledger, idle_seconds
        # The least recently used comes first.
        self._kept: list[Arena] = []
        self._lock, self._is_expiring = threading.Lock(), False
        ledger.reclaim = self._reclaim

    def take(self, size: int) -> Arena | None:
        """The latest one that suits. If none does, the caller makes one, and the largest that it outgrew is dropped."""
        most = max(size * _MOST_OVERSIZE, _ALWAYS_REUSED)
        with self._lock:
            for arena in reversed(self._kept):
                if size <= arena.block.size and arena.used <= most:
                    return self._remove(arena)
            if outgrown := [arena for arena in self._kept if arena.block.size < size]:
                self._remove(max(outgrown, key=lambda arena: arena.used))
        return None

    def keep(self, arena: Arena) -> None:
        with self._lock:
            if arena.block.size > LARGEST_KEPT or not self._ledger.take("arenas", arena.used):
                return
            arena.expiry = time.monotonic() + self._idle_seconds
            self._kept.append(arena)
            if len(self._kept) > _MOST_KEPT:
                self._remove(self._kept[0])
            if not self._is_expiring:
                try:
                    threading.Thread(target=self._expire, name="inferloom-arenas", daemon=True).start()
                    self._is_expiring = True
                except RuntimeError:  # The system allows no more threads, or the interpreter is shutting down.
                    self._remove(arena)

    def forget_threads(self) -> None:
        """A forked child has none of its parent's."""
        self._lock, self._is_expiring = threading.Lock(), False

    def _remove(self, arena: Arena) -> Arena:
        self._kept.remove(arena)
        self._ledger.give_back("arenas", arena.used)
        return arena

    def _reclaim(self) -> None:
        with self._lock:
            while self._kept and self._ledger.total > self._ledger.budget:
                self._remove(self._kept[0])

    def _expire(self) -> None:
        pause = self._idle_seconds
        while True:
            time.sleep(pause)
            with self._lock:
                now = time.monotonic()
                while self._kept and self._kept[0].expiry <= now:
                    self._remove(self._kept[0])
                if not self._kept:
                    self._is_expiring = False
                    return
                pause = self._kept[0].expiry - now


ARENAS = ArenaPool(LEDGER)
os.register_at_fork(after_in_child=ARENAS.forget_threads)
