"""A client's shared memory regions. They are reused, since fresh pages cost more than the copy into them."""

import os
import sys
import threading
import time
import weakref

from inferloom_client import leftovers
from inferloom_client.shared_memory import FOLDER, KEY_BYTES, REGION_PATTERN, region_path

_MOST_REGIONS = 16
_LARGEST_KEPT_BYTES = 256 << 20
_REST_SECONDS = 60


class Region:
    """An empty file that only this user can open. It goes when `remove` is called, or with the object or process."""

    def __init__(self) -> None:
        self.key = os.urandom(KEY_BYTES)
        self.descriptor = os.open(region_path(self.key), os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        self.remove = weakref.finalize(self, _remove, self.key, self.descriptor, os.getpid())
        leftovers.claim(self.descriptor)


class RegionPool:
    """Lends each region to one request at a time, while the server has `allowed` it. Thread-safe."""

    def __init__(self) -> None:
        self.allowed = False
        self._resting_until = 0.0
        self._owner: int | None = None
        self._idle: list[Region] = []
        self._vacancies = threading.Semaphore(_MOST_REGIONS)

    def take(self) -> Region | None:
        if not self.allowed or sys.platform != "linux" or time.monotonic() < self._resting_until:
            return None
        # A forked child must not write to regions that its parent is using.
        if self._owner not in (None, os.getpid()) or not self._vacancies.acquire(blocking=False):
            return None
        try:
            return self._idle.pop()
        except IndexError:
            return self._create()

    def give_back(self, region: Region, answered: bool) -> None:
        """The server may yet write to the region of a request that it has not `answered`, so that one is not reused."""
        status = os.fstat(region.descriptor)
        if answered and self.allowed and status.st_nlink and status.st_size <= _LARGEST_KEPT_BYTES:
            self._idle.append(region)
        else:
            region.remove()
        self._vacancies.release()

    def rest(self) -> None:
        """Lend nothing for a while. The server may be on another host, or run as another user."""
        self._resting_until = time.monotonic() + _REST_SECONDS

    def close(self) -> None:
        self.allowed = False
        idle, self._idle = self._idle, []
        for region in idle:
            region.remove()

    def _create(self) -> Region | None:
        try:
            if self._owner is None:
                self._owner = os.getpid()
                for path in leftovers.abandoned(FOLDER, REGION_PATTERN):
                    path.unlink(missing_ok=True)
            return Region()
        except OSError:
            self._vacancies.release()
            self.rest()
            return None


def _remove(key: bytes, descriptor: int, owner: int) -> None:
    if os.getpid() == owner:
        region_path(key).unlink(missing_ok=True)
    os.close(descriptor)
