"""Holds the weights in memory to --memory-limit. Lives on the event loop.

Only a whole load shows that a file is good, so a new file is built beside the models in memory, and they are evicted
afterwards. For a file that has loaded before, they are evicted first.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from inferloom.errors import ResourceExhaustedError, is_caused_by
from inferloom.serving import policy
from inferloom.serving.changes import Condition
from inferloom.serving.entries import Entries
from inferloom.serving.loading import Built
from inferloom.serving.policy import NoRoom, Resident


@dataclass(eq=False)
class _Reservation:
    bytes: int
    # Whether models have been evicted for it already.
    has_room: bool = False


class Evictor:
    """With no `limit` it evicts nothing.

    The version being loaded never counts against itself: its old copy serves until the new one takes over.
    """

    def __init__(self, limit: int | None, entries: Entries) -> None:
        self.limit = limit
        self._entries = entries
        self._reservations: list[_Reservation] = []
        self._released = Condition()

    @asynccontextmanager
    async def building(
        self, name: str, version: int, size: int, is_checked: bool, build: Callable[[], Awaitable[Built]]
    ) -> AsyncIterator[Built]:
        """What `build` makes, of about `size` bytes. Nothing is evicted for a file that fails to load."""
        if (limit := self.limit) is None:
            yield await build()
            return

        def may_build() -> bool:
            ahead = [each.bytes for each in self._reservations[: self._reservations.index(reservation)]]
            return policy.may_build(size, ahead, limit, self._others(name, version))

        self._choose(name, version, size)
        self._reservations.append(reservation := _Reservation(size))
        try:
            await self._released.wait_for(may_build)
            if is_checked:
                await self._make_room(name, version, limit, reservation)
            built = None
            try:
                built = await build()
            except Exception as error:
                # A GPU may have no memory to spare beyond the limit.
                if is_checked or not is_caused_by(error, MemoryError) or not self._choose(name, version, size):
                    raise
            if built is None:
                await self._make_room(name, version, limit, reservation)
                built = await build()
            yield built
        finally:
            self._reservations.remove(reservation)
            self._released.notify_all()

    async def victims(self, name: str, version: int, size: int) -> list[Resident]:
        """The models that must go for it to fit. That holds until the caller next waits."""
        while isinstance(chosen := self._choose(name, version, size), NoRoom):
            await asyncio.sleep(0)
        return chosen

    async def _make_room(self, name: str, version: int, limit: int, reservation: _Reservation) -> None:
        reservation.has_room = True
        promised = sum(each.bytes for each in self._reservations if each.has_room)
        # Models may have been pinned since the others were promised theirs.
        size = max(reservation.bytes, min(promised, limit - policy.pinned_bytes(self._others(name, version))))
        if victims := await self.victims(name, version, size):
            await asyncio.wait([self._entries.evict(victim, name) for victim in victims])

    def _choose(self, name: str, version: int, size: int) -> list[Resident] | NoRoom:
        """Raises if it can never fit."""
        if self.limit is None:
            return []
        others = self._others(name, version)
        if (chosen := policy.choose_victims(size, self.limit, others)) is NoRoom.BESIDE_PINNED:
            taken = f", of which pinned models hold {pinned}" if (pinned := policy.pinned_bytes(others)) else ""
            raise ResourceExhaustedError(f"{name}: it needs {size} bytes, and --memory-limit is {self.limit}{taken}")
        return chosen

    def _others(self, name: str, version: int) -> list[Resident]:
        return [each for each in self._entries.residents() if (each.name, each.version) != (name, version)]
