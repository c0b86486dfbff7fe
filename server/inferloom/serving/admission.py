"""The room in the server for requests, streams and each client's replies. Lives on the event loop."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from inferloom.budget import LEDGER
from inferloom.errors import ResourceExhaustedError, UnavailableError
from inferloom.serving.metrics import Metrics
from inferloom.serving.shares import Claim, Share, no_room

_STREAM_SHARES = 8
# One connection may carry the unary calls of many threads, or of a proxy's clients.
_STREAM_SHARES_OF_A_CONNECTION = 4
_UNKNOWN_REPLIES_IN_A_SHARE = 4


@dataclass(frozen=True)
class RequestLimits:
    max_message_bytes: int
    max_queued_bytes: int
    max_streams: int


class _Queued:
    def __init__(self, size: int) -> None:
        self._size = size

    def __enter__(self) -> None:
        if not LEDGER.take("requests", self._size):
            raise no_room(self._size, "the request")

    def __exit__(self, *error: object) -> None:
        LEDGER.give_back("requests", self._size)


class Admission:
    def __init__(self, limits: RequestLimits, metrics: Metrics) -> None:
        self.limits = limits
        # What one stream may hold of requests, and again of replies.
        self.share_bytes = max(1, min(limits.max_queued_bytes, LEDGER.budget) // _STREAM_SHARES)
        self._streams: set[Share] = set()
        self._connections: dict[str, Share] = {}
        metrics.open_streams.set_function(lambda: len(self._streams))
        metrics.throttled_requests.set_function(
            lambda: sum(len(share.waiting) for share in (*self._streams.copy(), *self._connections.copy().values()))
        )

    def holding(self, size: int) -> _Queued:
        """Room for a request of `size` bytes, for a `with` block. Raises at once if there is none."""
        limits, held = self.limits, LEDGER.held["requests"]
        if size <= limits.max_message_bytes and held + size <= limits.max_queued_bytes:
            return _Queued(size)
        self.require_size(size)
        raise UnavailableError(
            f"the server holds {held} bytes of requests and has no room for {size} more "
            f"(--max-queued-bytes is {limits.max_queued_bytes}); try again later"
        )

    def require_size(self, size: int) -> None:
        """That a request of `size` bytes could be held, if the server were idle."""
        for flag, limit in (("message", self.limits.max_message_bytes), ("queued", self.limits.max_queued_bytes)):
            if size > limit:
                raise ResourceExhaustedError(f"the request is {size} bytes, and --max-{flag}-bytes is {limit}")

    @contextmanager
    def streaming(self) -> Iterator[Share]:
        """A place for one stream, and its share of the room for replies."""
        if len(self._streams) >= self.limits.max_streams:
            raise UnavailableError(f"the server has {len(self._streams)} streams open (--max-streams); try again later")
        self._streams.add(share := Share(self.share_bytes))
        try:
            yield share
        finally:
            self._streams.remove(share)
            share.close()

    def claim(self, connection: str) -> Claim:
        """For a unary call, in the share of its connection."""
        if (share := self._connections.get(connection)) is None:
            limit = self.share_bytes * _STREAM_SHARES_OF_A_CONNECTION
            share = Share(limit, self.share_bytes, on_empty=partial(self._connections.pop, connection))
            self._connections[connection] = share
        return share.claim()

    def estimate_reply(self, request_bytes: int, expansion: float | None) -> int:
        """The room to reserve. With nothing to judge by, enough that a client has only a few such requests running."""
        if expansion is None:
            return self.share_bytes // _UNKNOWN_REPLIES_IN_A_SHARE
        return min(int(request_bytes * expansion), self.share_bytes)

    def require_reply_room(self) -> None:
        """Before a call of a session or a workspace, whose reply cannot be refused once the call has taken effect."""
        if (held := LEDGER.held["replies"]) > LEDGER.budget // 2:
            raise UnavailableError(
                f"the server holds {held} bytes of unsent replies (--memory-budget is {LEDGER.budget}); try again later"
            )
