"""The process's one ledger of the memory that grows with traffic. Weights and running kernels are not in it."""

import os
import threading
from collections.abc import Callable
from typing import Literal, get_args

from inferloom.cgroup import memory_limit

Part = Literal["requests", "replies", "arenas", "state", "kv_cache"]


class Ledger:
    """Thread-safe. Kept arenas are only a cache, so they give way to every other part."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.held: dict[Part, int] = dict.fromkeys(get_args(Part), 0)
        self.total = 0
        # Drops kept arenas until the total is within the budget.
        self.reclaim: Callable[[], None] = lambda: None
        self.renew_lock()

    @property
    def free(self) -> int:
        """What a part other than the arenas can still take."""
        return self.budget - self.total + self.held["arenas"]

    def take(self, part: Part, size: int, force: bool = False) -> bool:
        """Whether there was room. `force` is for memory that exists already and cannot be given up."""
        with self._lock:
            excess = self.total + size - self.budget
            if excess > (0 if part == "arenas" else self.held["arenas"]) and not force:
                return False
            self.held[part] += size
            self.total += size
        if excess > 0:
            self.reclaim()
        return True

    def give_back(self, part: Part, size: int) -> None:
        with self._lock:
            self.held[part] -= size
            self.total -= size

    def resize(self, part: Part, old: int, new: int, force: bool = False) -> bool:
        """Whether there was room. Shrinking always succeeds."""
        if new > old:
            return self.take(part, new - old, force)
        self.give_back(part, old - new)
        return True

    def renew_lock(self) -> None:
        """A forked child may have been copied while another thread held it."""
        self._lock = threading.Lock()


LEDGER = Ledger(memory_limit() // 2)
os.register_at_fork(after_in_child=LEDGER.renew_lock)
