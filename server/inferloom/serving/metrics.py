"""Every Prometheus metric of the server.

No label value comes from a request. A model's series exist while it is served, and a request that reached no model
is counted under model="".
"""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
    start_http_server,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from inferloom.errors import status_of
from inferloom.runtime import cache_counts, gpu_usage

OUTCOMES = (
    "ok",
    "cancelled",
    "deadline_exceeded",
    "failed_precondition",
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
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.registry.register(_CacheCounts())
        self.registry.register(_GpuUsage())
        self._per_model: list[Any] = []

        def define(kind: Any, name: str, text: str, labels: tuple[str, ...] = (), **options: Any) -> Any:
            family = kind(f"inferloom_{name}", text, labels, registry=self.registry, **options)
            if labels == _MODEL:
                self._per_model.append(family)
            return family

        def duration(name: str, text: str) -> Histogram:
            return define(Histogram, f"{name}_duration_seconds", text, _MODEL, buckets=_SECONDS)

        self.requests = define(Counter, "requests_total", "Inference requests that have ended.", (*_MODEL, "outcome"))
        self.request_duration = duration(
            "request", "Time from a successful request's arrival until its reply is ready."
        )
        self.request_bytes = define(Counter, "request_bytes_total", "Bytes of requests, shared memory too.", _MODEL)
        self.response_bytes = define(Counter, "response_bytes_total", "Bytes of replies, shared memory too.", _MODEL)
        self.shared_bytes = define(Counter, "shared_memory_bytes_total", "Bytes that went through shared memory.")

        self.queue_duration = duration("queue", "Time a request waited for its batch.")
        self.queue_depth = define(Gauge, "queue_depth", "Requests waiting for a batch.", _MODEL)
        self.queued_bytes = define(Gauge, "queued_bytes", "Bytes of the requests that are waiting or running.")
        self.open_streams = define(Gauge, "open_streams", "Inference streams, sessions and workspaces that are open.")
        self.batch_duration = duration("batch", "Time a batch took to compute.")
        self.batch_size = define(Histogram, "batch_size", "Requests in a batch.", _MODEL, buckets=_BATCH_SIZES)

        self.models = define(Gauge, "models_loaded", "Model versions in memory.")
        self.model_memory = define(Gauge, "model_memory_bytes", "Bytes of weights that a model holds.", _MODEL)
        self.model_load_duration = define(
            Gauge, "model_load_duration_seconds", "Time taken by a model's latest load.", _MODEL
        )
        self.evictions = define(Counter, "evictions_total", "Times a model was unloaded to make room.", _MODEL)
        self._loads = _series_by_outcome(define(Counter, "loads_total", "Loads that have ended.", ("outcome",)))
        self._load_duration = define(
            Histogram, "load_duration_seconds", "Time a successful load took.", buckets=_LOAD_SECONDS
        )
        self.unrouted = _series_by_outcome(self.requests, "", "")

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
    def count_load(self) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        except BaseException as error:
            self._loads[outcome_of(error)].inc()
            raise
        self._loads["ok"].inc()
        self._load_duration.observe(time.perf_counter() - start)

    def remove(self, name: str, version: int) -> None:
        """Stop showing a model's series. Those who hold them may go on using them."""
        for outcome in OUTCOMES:
            self.requests.remove(name, version, outcome)
        for family in self._per_model:
            family.remove(name, version)


class Totals(NamedTuple):
    """Of one model version. Seconds are summed over requests, and `last_run` is since 1970."""

    succeeded: int
    failed: int
    run: int
    batches: int
    request_seconds: float
    queue_seconds: float
    compute_seconds: float
    last_run: float


class ModelMetrics:
    """The series of one model version. They carry on through reloads and evictions."""

    def __init__(self, metrics: Metrics, name: str, version: int) -> None:
        labels = (name, str(version))
        self.requests = _series_by_outcome(metrics.requests, *labels)
        self.request_duration = metrics.request_duration.labels(*labels)
        self.request_bytes = metrics.request_bytes.labels(*labels)
        self.response_bytes = metrics.response_bytes.labels(*labels)
        self.queue_depth = metrics.queue_depth.labels(*labels)
        self.memory = metrics.model_memory.labels(*labels)
        self.load_duration = metrics.model_load_duration.labels(*labels)
        self.evictions = metrics.evictions.labels(*labels)
        self._queue_duration = metrics.queue_duration.labels(*labels)
        self._batch_duration = metrics.batch_duration.labels(*labels)
        self._batch_size = metrics.batch_size.labels(*labels)
        self._compute_seconds = self._last_run = 0.0

    def record_batch(self, waits: list[float], seconds: float) -> None:
        for wait in waits:
            self._queue_duration.observe(wait)
        self._batch_duration.observe(seconds)
        self._batch_size.observe(len(waits))
        self._compute_seconds += seconds * len(waits)
        self._last_run = time.time()

    def totals(self) -> Totals:
        def read(series: Any, suffix: str) -> float:
            return next(each.value for each in series.collect()[0].samples if each.name.endswith(suffix))

        return Totals(
            succeeded=int(read(self.requests["ok"], "_total")),
            failed=int(sum(read(series, "_total") for outcome, series in self.requests.items() if outcome != "ok")),
            run=int(read(self._queue_duration, "_count")),
            batches=int(read(self._batch_size, "_count")),
            request_seconds=read(self.request_duration, "_sum"),
            queue_seconds=read(self._queue_duration, "_sum"),
            compute_seconds=self._compute_seconds,
            last_run=self._last_run,
        )


class _GpuUsage(Collector):
    """Of each GPU that a model has used, counting every process on it."""

    def collect(self) -> Iterator[GaugeMetricFamily]:
        usage = gpu_usage()
        for name, field, text in (
            ("memory_used_bytes", "used_bytes", "Bytes in use on a GPU."),
            ("memory_total_bytes", "total_bytes", "Bytes of memory that a GPU has."),
            ("utilization_ratio", "utilisation", "The share of recent time in which a GPU ran some kernel."),
        ):
            family = GaugeMetricFamily(f"inferloom_gpu_{name}", text, labels=["device"])
            for number, each in usage.items():
                if (value := getattr(each, field)) is not None:
                    family.add_metric([str(number)], value)
            yield family


class _CacheCounts(Collector):
    def collect(self) -> Iterator[CounterMetricFamily]:
        hits, misses = cache_counts()
        yield CounterMetricFamily("inferloom_cache_hits", "Times compiled code was found in the cache.", hits)
        yield CounterMetricFamily("inferloom_cache_misses", "Times code had to be compiled.", misses)


def outcome_of(error: BaseException) -> str:
    outcome = "cancelled" if isinstance(error, asyncio.CancelledError) else status_of(error).lower()
    return outcome if outcome in OUTCOMES else "internal"


def _series_by_outcome(counter: Counter, *labels: str) -> dict[str, Counter]:
    """All start at zero, since Prometheus sees no increase in a series that first appears at one."""
    return {outcome: counter.labels(*labels, outcome) for outcome in OUTCOMES}
