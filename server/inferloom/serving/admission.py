"""The room for requests in the server, and the record of how each ended. Lives on the event loop."""

import logging
import os
import time
from collections.abc import Iterator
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


@dataclass(slots=True)
class Record:
    """What is known of a request so far."""

    id: str
    model: Model | None = None
    request_bytes: int = 0
    response_bytes: int = 0
    shared_bytes: int = 0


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

    @contextmanager
    def holding(self, size: int) -> Iterator[None]:
        """Room for a request of `size` bytes."""
        limits = self.limits
        for flag, limit in (("message", limits.max_message_bytes), ("queued", limits.max_queued_bytes)):
            if size > limit:
                raise ResourceExhaustedError(f"the request is {size} bytes, and --max-{flag}-bytes is {limit}")
        if self._bytes + size > limits.max_queued_bytes:
            raise UnavailableError(
                f"the server holds {self._bytes} bytes of requests and has no room for {size} more "
                f"(--max-queued-bytes is {limits.max_queued_bytes}); try again later"
            )
        self._bytes += size
        try:
            yield
        finally:
            self._bytes -= size

    @contextmanager
    def streaming(self) -> Iterator[None]:
        if self._streams >= self.limits.max_streams:
            raise UnavailableError(f"the server has {self._streams} streams open (--max-streams); try again later")
        self._streams += 1
        try:
            yield
        finally:
            self._streams -= 1

    @contextmanager
    def recording(self, request_id: str) -> Iterator[Record]:
        """Counts and logs the request that the block handles, by the way that the block ends."""
        record, start = Record(request_id or os.urandom(8).hex()), time.perf_counter()
        try:
            yield record
        except BaseException as error:
            reason = str(error) if isinstance(error, Error) else type(error).__name__
            self._finish(record, outcome_of(error), reason, time.perf_counter() - start)
            raise
        self._finish(record, "ok", "", time.perf_counter() - start)

    def _finish(self, record: Record, outcome: str, reason: str, seconds: float) -> None:
        model = record.model
        (model.metrics.requests if model else self._metrics.unrouted)[outcome].inc()
        if model:
            model.metrics.request_bytes.inc(record.request_bytes)
            if outcome == "ok":
                model.metrics.response_bytes.inc(record.response_bytes)
                model.metrics.request_duration.observe(seconds)
        if record.shared_bytes:
            self._metrics.shared_bytes.inc(record.shared_bytes)
        if not self._log_all and (outcome == "ok" or not self._may_log_failure()):
            return
        request_id, reason = record.id[:_LONGEST_LOGGED_TEXT], reason[:_LONGEST_LOGGED_TEXT]
        fields = {"request_id": request_id, "outcome": outcome, "seconds": round(seconds, 6)}
        if model:
            fields |= {"model": model.name, "version": model.version}
        _log.info("Request %r: %s%s", request_id, outcome, reason and f": {reason!r}", extra={"fields": fields})

    def _may_log_failure(self) -> bool:
        if (second := int(time.monotonic())) != self._second:
            self._second, self._logged = second, 0
        self._logged += 1
        return self._logged <= _FAILURES_LOGGED_A_SECOND
