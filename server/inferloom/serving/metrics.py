"""Every Prometheus metric of the server.

No label value comes from a request. A model's series exist while it is loaded, and a request that reached no model
is counted under model="".
"""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
    start_http_server,
)

from inferloom.errors import status_of

OUTCOMES = (
    "ok",
    "cancelled",
    "internal",
    "invalid_argument",
    "not_found",
    "permission_denied",
    "resource_exhausted",
    "unauthenticated",
    "unavailable",
    "unimplemented",
)

_MODEL = ("model", "version")
_SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_LOAD_SECONDS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
_BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256)


class Metrics:
    """The metrics of one server, in a registry of their own."""

    def __init__(self) -> None:
        disable_created_metrics()
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def histogram(name: str, text: str, buckets: tuple[float, ...] = _SECONDS) -> Histogram:
            return Histogram(name, text, _MODEL, buckets=buckets, registry=registry)

        self.requests = Counter(
            "inferloom_requests_total", "Inference requests that have ended.", (*_MODEL, "outcome"), registry=registry
        )
        self.request_duration = histogram(
            "inferloom_request_duration_seconds", "Time from a successful request's arrival until its reply is ready."
        )
        self.queue_duration = histogram("inferloom_queue_duration_seconds", "Time a request waited for its batch.")
        self.batch_duration = histogram("inferloom_batch_duration_seconds", "Time a batch took to run.")
        self.batch_size = histogram("inferloom_batch_size", "Requests in a batch.", _BATCH_SIZES)
        self.model_load_duration = Gauge(
            "inferloom_model_load_duration_seconds",
            "Time taken to fetch, read and compile a model that is being served.",
            _MODEL,
            registry=registry,
        )
        self.models = Gauge("inferloom_models_loaded", "Model versions being served.", registry=registry)
        self._loads = Counter("inferloom_loads_total", "Loads that have ended.", ("outcome",), registry=registry)
        self._load_duration = Histogram(
            "inferloom_load_duration_seconds", "Time a successful load took.", buckets=_LOAD_SECONDS, registry=registry
        )
        self._unrouted = _series_by_outcome(self.requests, "", "")
        self._load_outcomes = _series_by_outcome(self._loads)

    @contextmanager
    def expose(self, host: str, port: int) -> Iterator[int]:
        """Serve the metrics over HTTP. Gives the port, which the system picks if `port` is 0."""
        server, _ = start_http_server(port, host, self.registry)
        try:
            yield server.server_port
        finally:
            server.shutdown()
            server.server_close()

    @contextmanager
    def count_request(self) -> Iterator["Tally"]:
        """Counts the request that the block handles, by the way that the block ends."""
        tally, start = Tally(), time.perf_counter()
        try:
            yield tally
        except BaseException as error:
            (tally.model.requests if tally.model else self._unrouted)[_outcome(error)].inc()
            raise
        if tally.model:
            tally.model.requests["ok"].inc()
            tally.model.request_duration.observe(time.perf_counter() - start)

    @contextmanager
    def count_load(self) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        except BaseException as error:
            self._load_outcomes[_outcome(error)].inc()
            raise
        self._load_outcomes["ok"].inc()
        self._load_duration.observe(time.perf_counter() - start)


class ModelMetrics:
    """The series of one model version. A reload carries them on; after `remove` they still work but are not shown."""

    def __init__(self, metrics: Metrics, name: str, version: int, load_seconds: float) -> None:
        self._metrics = metrics
        self._labels = labels = (name, str(version))
        self.requests = _series_by_outcome(metrics.requests, *labels)
        self.request_duration = metrics.request_duration.labels(*labels)
        self._queue_duration = metrics.queue_duration.labels(*labels)
        self._batch_duration = metrics.batch_duration.labels(*labels)
        self._batch_size = metrics.batch_size.labels(*labels)
        metrics.model_load_duration.labels(*labels).set(load_seconds)

    def record_batch(self, waits: list[float], seconds: float) -> None:
        for wait in waits:
            self._queue_duration.observe(wait)
        self._batch_duration.observe(seconds)
        self._batch_size.observe(len(waits))

    def remove(self) -> None:
        metrics = self._metrics
        for outcome in OUTCOMES:
            metrics.requests.remove(*self._labels, outcome)
        for family in (metrics.request_duration, metrics.queue_duration, metrics.batch_duration, metrics.batch_size):
            family.remove(*self._labels)
        metrics.model_load_duration.remove(*self._labels)


@dataclass
class Tally:
    """Set `model` as soon as it is known which one a request is for."""

    model: ModelMetrics | None = None


def _series_by_outcome(counter: Counter, *labels: str) -> dict[str, Counter]:
    """All start at zero, since Prometheus sees no increase in a series that first appears at one."""
    return {outcome: counter.labels(*labels, outcome) for outcome in OUTCOMES}


def _outcome(error: BaseException) -> str:
    outcome = "cancelled" if isinstance(error, asyncio.CancelledError) else status_of(error).lower()
    return outcome if outcome in OUTCOMES else "internal"
