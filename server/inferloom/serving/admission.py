"""The room for requests in the server, and the record of how each ended. Lives on the event loop."""

import logging
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from inferloom.errors import Error, ResourceExhaustedError, UnavailableError
from inferloom.serving.metrics import Metrics, outcome_of
from inferloom.serving.model import Model

_log = logging.getLogger(__name__)

_FAILURES_LOGGED_A_SECOND = 20
_LONGEST_LOGGED_TEXT = 500


@dataclass(frozen=True)
class RequestLimits:
    max_message_bytes: int
    max_queued_bytes: int
    max_streams: int


def new_id() -> str:
    return f"{random.getrandbits(64):016x}"


class Record:
    """What is known of a request so far. As a context, it counts and logs the request by how the block ends."""

    model: Model | None = None
    request_bytes = response_bytes = shared_bytes = 0

    def __init__(self, id: str, finish: Callable[["Record", str, str, float], None]) -> None:
        self.id, self._finish, self._start = id, finish, time.perf_counter()

    def __enter__(self) -> "Record":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            return self._finish(self, "ok", "", time.perf_counter() - self._start)
        reason = str(error) if isinstance(error, Error) else type(error).__name__
        self._finish(self, outcome_of(error), reason, time.perf_counter() - self._start)


class _Room:
    def __init__(self, admission: "Admission", size: int) -> None:
        self._admission, self._size = admission, size

    def __enter__(self) -> None:
        self._admission._bytes += self._size

    def __exit__(self, *error: object) -> None:
        self._admission._bytes -= self._size


class Admission:
    """Failed requests are logged, but not so many that a flood of them slows the server. `log_all` logs every one."""

    def __init__(self, limits: RequestLimits, metrics: Metrics, log_all: bool) -> None:
        self.limits = limits
        self._metrics = metrics
        self._log_all = log_all
        self._bytes = self._streams = 0
        self._second = self._logged = 0
        metrics.queued_bytes.set_function(lambda: self._bytes)
        metrics.open_streams.set_function(lambda: self._streams)

    def holding(self, size: int) -> _Room:
        """Room for a request of `size` bytes, for a `with` block. Raises at once if there is none."""
        limits = self.limits
        if size <= limits.max_message_bytes and self._bytes + size <= limits.max_queued_bytes:
            return _Room(self, size)
        for flag, limit in (("message", limits.max_message_bytes), ("queued", limits.max_queued_bytes)):
            if size > limit:
                raise ResourceExhaustedError(f"the request is {size} bytes, and --max-{flag}-bytes is {limit}")
        raise UnavailableError(
            f"the server holds {self._bytes} bytes of requests and has no room for {size} more "
            f"(--max-queued-bytes is {limits.max_queued_bytes}); try again later"
        )

    @contextmanager
    def streaming(self) -> Iterator[None]:
        if self._streams >= self.limits.max_streams:
            raise UnavailableError(f"the server has {self._streams} streams open (--max-streams); try again later")
        self._streams += 1
        try:
            yield
        finally:
            self._streams -= 1

    def recording(self, request_id: str) -> Record:
        """A request with no id gets one if it is logged."""
        return Record(request_id, self._finish)

    def _finish(self, record: Record, outcome: str, reason: str, seconds: float) -> None:
        model = record.model
        if model:
            metrics = model.metrics
            metrics.requests[outcome] += 1
            metrics.request_bytes += record.request_bytes
            if outcome == "ok":
                metrics.response_bytes += record.response_bytes
                metrics.request_duration.observe(seconds)
        else:
            self._metrics.unrouted[outcome] += 1
        if record.shared_bytes:
            self._metrics.shared_bytes.inc(record.shared_bytes)
        if not self._log_all and (outcome == "ok" or not self._may_log_failure()):
            return
        request_id, reason = record.id[:_LONGEST_LOGGED_TEXT] or new_id(), reason[:_LONGEST_LOGGED_TEXT]
        fields = {"request_id": request_id, "outcome": outcome, "seconds": round(seconds, 6)}
        if model:
            fields |= {"model": model.name, "version": model.version}
        _log.info("Request %r: %s%s", request_id, outcome, reason and f": {reason!r}", extra={"fields": fields})

    def _may_log_failure(self) -> bool:
        if (second := int(time.monotonic())) != self._second:
            self._second, self._logged = second, 0
        self._logged += 1
        return self._logged <= _FAILURES_LOGGED_A_SECOND
