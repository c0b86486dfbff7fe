"""How each request ended, counted in the metrics and written to the log. Lives on the event loop."""

import logging
import random
import time

from inferloom.errors import Error
from inferloom.serving.metrics import Metrics, ModelMetrics, outcome_of
from inferloom.serving.model import Model
from inferloom.serving.request import Caller, InferenceRequest

_log = logging.getLogger(__name__)

_FAILURES_LOGGED_A_SECOND = 20
_LONGEST_LOGGED_TEXT = 500


def new_id() -> str:
    return f"{random.getrandbits(64):016x}"


class Record:
    """What is known of a request so far. As a context, it counts and logs the request by how the block ends."""

    metrics: ModelMetrics | None = None
    version = reply_bytes = 0

    def __init__(self, recorder: "Recorder", request: InferenceRequest, caller: Caller) -> None:
        self._recorder, self.request, self._caller, self.start = recorder, request, caller, time.monotonic()

    @property
    def request_id(self) -> str:
        """It may be empty."""
        return self.request.id or self._caller.request_id

    def reached(self, model: Model) -> None:
        """It keeps no hold on the model, whose weights must be free to go while a request waits for its client."""
        self.metrics, self.version = model.metrics, model.version

    def __enter__(self) -> "Record":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._recorder.finish(self, error)


class Recorder:
    """Failed requests are logged, but not so many that a flood of them slows the server. `log_all` logs every one."""

    def __init__(self, metrics: Metrics, log_all: bool) -> None:
        self._metrics = metrics
        self._log_all = log_all
        self._second = self._logged = 0

    def finish(self, record: Record, error: BaseException | None) -> None:
        metrics, request, seconds = record.metrics, record.request, time.monotonic() - record.start
        outcome = "ok" if error is None else outcome_of(error)
        if metrics:
            metrics.requests[outcome] += 1
            metrics.request_bytes += request.size
            if error is None:
                metrics.response_bytes += record.reply_bytes + request.shared_bytes_written
                metrics.request_duration.observe(seconds)
        else:
            self._metrics.unrouted[outcome] += 1
        if request.uses_shared_memory:
            self._metrics.shared_bytes.inc(request.shared_bytes_read + request.shared_bytes_written)
        if not self._log_all and (error is None or not self._may_log_failure()):
            return
        request_id = record.request_id[:_LONGEST_LOGGED_TEXT] or new_id()
        reason = "" if error is None else str(error) if isinstance(error, Error) else type(error).__name__
        fields = {"request_id": request_id, "outcome": outcome, "seconds": round(seconds, 6)}
        if metrics:
            fields |= {"model": request.model, "version": record.version}
        detail = reason and f": {reason[:_LONGEST_LOGGED_TEXT]!r}"
        _log.info("Request %r: %s%s", request_id, outcome, detail, extra={"fields": fields})

    def _may_log_failure(self) -> bool:
        if (second := int(time.monotonic())) != self._second:
            self._second, self._logged = second, 0
        self._logged += 1
        return self._logged <= _FAILURES_LOGGED_A_SECOND
