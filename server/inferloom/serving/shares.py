"""Backpressure: each client's share of the memory for replies that are being computed or have not been sent.

A reply's size is unknown until it exists. So a request reserves an estimate before it runs, and waits while its
client's share is full. If the results turn out larger and the share has filled meanwhile, they are dropped, and
computed again when there is room.

The oldest request of a share never waits. A stream is answered in order, so the room that the others hold would
never come free. Lives on the event loop.
"""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

from inferloom.budget import LEDGER
from inferloom.errors import Error, ResourceExhaustedError, UnavailableError

# gRPC's own record of a call is larger than a reply of this size.
SMALL_REPLY_BYTES = 4096
_MOST_WAITING = 1024


class _Waiter(NamedTuple):
    granted: asyncio.Future[bool]
    reply_bytes: int
    request_bytes: int


class Share:
    """Holds about `limit` bytes: a reply that starts below the limit may end above it.

    A stream stops reading while `waiting` has any. Unary calls cannot be held back in that way, so they get
    `most_waiting_bytes`, past which the newest are refused.
    """

    def __init__(
        self, limit: int, most_waiting_bytes: int | None = None, on_empty: Callable[[], object] = lambda: None
    ) -> None:
        self.waiting: dict[Claim, _Waiter] = {}
        self._limit, self._most_waiting_bytes, self._on_empty = limit, most_waiting_bytes, on_empty
        # In their order of arrival.
        self._claims: dict[Claim, None] = {}
        self._held = 0

    def claim(self) -> "Claim":
        self._claims[claim := Claim(self)] = None
        return claim

    def close(self) -> None:
        """Once none of its requests is running."""
        for claim in list(self._claims):
            claim.release()

    def _current_limit(self) -> int:
        """It shrinks as the budget fills, so that many stalled clients together still leave room for others."""
        return min(self._limit, LEDGER.free // 4)

    def _is_oldest(self, claim: "Claim") -> bool:
        return next(iter(self._claims)) is claim

    def _resize(self, claim: "Claim", size: int, force: bool = False) -> bool:
        if size != claim.size:
            if not LEDGER.resize("replies", claim.size, size, force):
                return False
            self._held += size - claim.size
            claim.size = size
        return True

    def _grow(self, claim: "Claim", size: int) -> bool:
        has_room = self._held - claim.size < self._current_limit() or self._is_oldest(claim)
        return has_room and self._resize(claim, size)

    def _grant(self, claim: "Claim", size: int) -> bool:
        return self._grow(claim, size) or self._is_oldest(claim)

    def _review(self) -> None:
        """Wakes those that now have room, and refuses those that are too many."""
        for claim, waiter in list(self.waiting.items()):
            if waiter.granted.cancelled():
                del self.waiting[claim]
            elif self._grant(claim, waiter.reply_bytes):
                self.waiting.pop(claim).granted.set_result(True)
        if self._most_waiting_bytes is None or not self.waiting:
            return
        is_stalled = 2 * sum(claim.size for claim in self._claims if claim.is_encoded) >= self._current_limit()
        excess = sum(each.request_bytes for each in self.waiting.values()) - self._most_waiting_bytes
        while len(self.waiting) > _MOST_WAITING or (is_stalled and excess > 0):
            _, waiter = self.waiting.popitem()
            waiter.granted.set_result(False)
            excess -= waiter.request_bytes


class Claim:
    """The room of one request's reply: `reserve` before it runs, `keep` for its results, `settle` for its bytes."""

    __slots__ = ("_share", "is_encoded", "size")

    def __init__(self, share: Share) -> None:
        self._share, self.size, self.is_encoded = share, 0, False

    async def reserve(self, reply_bytes: int, request_bytes: int) -> None:
        share = self._share
        self.clear()
        if share._grant(self, reply_bytes):
            return
        share.waiting[self] = waiter = _Waiter(asyncio.get_running_loop().create_future(), reply_bytes, request_bytes)
        try:
            share._review()
            if not await waiter.granted:
                raise UnavailableError(
                    f"this connection's replies take {share._held} bytes, and too many of its requests are waiting "
                    "for room; read the replies, or send fewer requests at once"
                )
        finally:
            share.waiting.pop(self, None)

    def keep(self, size: int) -> bool:
        """Whether results of this size may stay. If not, the caller drops them and reserves that much."""
        if size <= max(self.size, SMALL_REPLY_BYTES) or self._share._grow(self, size):
            return True
        if self._share._is_oldest(self):
            raise no_room(size, "the reply")
        return False

    def settle(self, size: int, force: bool = False) -> None:
        """`force` is for the reply to a change that has been made already."""
        share = self._share
        if not share._resize(self, size, force or size <= SMALL_REPLY_BYTES):
            raise no_room(size, "the reply")
        self.is_encoded = True
        if share.waiting:
            share._review()

    def clear(self) -> None:
        """Gives back its room, and keeps its place."""
        self.is_encoded = False
        if self.size:
            self._share._resize(self, 0)
            self._share._review()

    def release(self) -> None:
        share = self._share
        share._resize(self, 0)
        del share._claims[self]
        if share.waiting:
            share._review()
        elif not share._claims:
            share._on_empty()


def no_room(size: int, what: str) -> Error:
    """The refusal for something that does not fit the budget."""
    if size > LEDGER.budget:
        return ResourceExhaustedError(f"{what} takes {size} bytes, and --memory-budget is {LEDGER.budget}")
    return UnavailableError(
        f"{what} takes {size} bytes, and only {max(LEDGER.free, 0)} are free "
        f"(--memory-budget is {LEDGER.budget}); try again later"
    )
