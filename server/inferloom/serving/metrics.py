"""Every Prometheus metric of the server.

No label value comes from a request. A model's series exist while it is served, and a request that reached no model
is counted under model="".

What changes with every request is counted in plain numbers, by the event loop alone, and read when it is scraped.
prometheus_client's own counters each take a lock, and together cost more than a small network's run.
"""

import asyncio
import bisect
import itertools
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from http.server import ThreadingHTTPServer
from typing import Any, NamedTuple

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    MetricsHandler,
    ProcessCollector,
    disable_created_metrics,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from inferloom.budget import LEDGER
from inferloom.errors import status_of
from inferloom.generation import Generator
from inferloom.runtime import cache_counts, gpu_usage

# All start at zero, since Prometheus sees no increase in a series that first appears at one.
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
_GENERATOR_TOTALS = ("steps", "computed_tokens", "reused_tokens", "preemptions")


class Metrics:
    """The metrics of one server, in a registry of their own."""

    def __init__(self) -> None:
        disable_created_metrics()
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.registry.register(_CacheCounts())
        self.registry.register(_GpuUsage())
        self.registry.register(_Budget())
        self.unrouted = dict.fromkeys(OUTCOMES, 0)
        self._models: dict[tuple[str, str], ModelMetrics] = {}
        self.registry.register(_Requests(self._models, self.unrouted))
        self.registry.register(_Generations(self._models))
        self._per_model: list[Any] = []

        def define(kind: Any, name: str, text: str, labels: tuple[str, ...] = (), **options: Any) -> Any:
            family = kind(f"inferloom_{name}", text, labels, registry=self.registry, **options)
            if labels == _MODEL:
                self._per_model.append(family)
            return family

        self.shared_bytes = define(Counter, "shared_memory_bytes_total", "Bytes that went through shared memory.")

        self.queue_depth = define(Gauge, "queue_depth", "Requests waiting for a batch.", _MODEL)
        self.throttled_requests = define(Gauge, "throttled_requests", "Requests waiting for room for their replies.")
        self.open_streams = define(Gauge, "open_streams", "Inference streams, sessions and workspaces that are open.")

        self.models = define(Gauge, "models_loaded", "Model versions in memory.")
        self.model_memory = define(Gauge, "model_memory_bytes", "Bytes of weights that a model holds.", _MODEL)
        self.model_load_duration = define(
            Gauge, "model_load_duration_seconds", "Time taken by a model's latest load.", _MODEL
        )
        self.evictions = define(Counter, "evictions_total", "Times a model was unloaded to make room.", _MODEL)
        loads = define(Counter, "loads_total", "Loads that have ended.", ("outcome",))
        self._loads = {outcome: loads.labels(outcome) for outcome in OUTCOMES}
        self._load_duration = define(
            Histogram, "load_duration_seconds", "Time a successful load took.", buckets=_LOAD_SECONDS
        )

    @contextmanager
    def expose(self, listening: socket.socket) -> Iterator[int]:
        """Serve the metrics over HTTP on that socket, and then close it. Gives its port."""
        address = listening.getsockname()
        server = ThreadingHTTPServer(address, MetricsHandler.factory(self.registry), bind_and_activate=False)
        server.socket.close()
        server.socket = listening
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield address[1]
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

    def of_model(self, name: str, version: int) -> "ModelMetrics":
        if (labels := (name, str(version))) not in self._models:
            self._models[labels] = ModelMetrics(self, labels)
        return self._models[labels]

    def remove(self, name: str, version: int) -> None:
        """Stop showing a model's series. Those who hold them may go on using them."""
        del self._models[name, str(version)]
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


class Buckets:
    """The numbers behind a histogram."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds, self.counts, self.sum = bounds, [0] * (len(bounds) + 1), 0.0

    def observe(self, amount: float) -> None:
        self.counts[bisect.bisect_left(self.bounds, amount)] += 1
        self.sum += amount

    def cumulative(self) -> list[tuple[str, float]]:
        bounds = [*map(floatToGoString, self.bounds), "+Inf"]
        return list(zip(bounds, itertools.accumulate(self.counts), strict=True))


class GenerationMetrics:
    """Its generators' threads count the tokens. While a reload lets streams finish, there are two."""

    def __init__(self) -> None:
        self.time_to_first_token, self.time_between_tokens = Buckets(_SECONDS), Buckets(_SECONDS)
        self.prompt_tokens = self.generated_tokens = 0
        self.is_used = False
        # Its generators, and the totals of those that have gone. One value, so that a scrape counts each once.
        self._sources: tuple[tuple[Generator, ...], dict[str, int]] = (), dict.fromkeys(_GENERATOR_TOTALS, 0)

    def add(self, generator: Generator) -> None:
        self._sources, self.is_used = ((*self._sources[0], generator), self._sources[1]), True

    def remove(self, generator: Generator) -> None:
        generators, gone = self._sources
        totals = {name: count + getattr(generator.counts, name) for name, count in gone.items()}
        self._sources = tuple(each for each in generators if each is not generator), totals

    def read(self) -> dict[str, int]:
        generators, gone = self._sources
        totals = {name: n + sum(getattr(each.counts, name) for each in generators) for name, n in gone.items()}
        return {
            "prompt_tokens": self.prompt_tokens,
            "generated_tokens": self.generated_tokens,
            "computed_tokens": totals["computed_tokens"],
            "prefix_hit_tokens": totals["reused_tokens"],
            "preemptions": totals["preemptions"],
            "generation_steps": totals["steps"],
            "generations_running": sum(each.running for each in generators),
            "generations_waiting": sum(each.waiting for each in generators),
            "kv_pages_used": sum(each.pool.used for each in generators),
            "kv_pages_cached": sum(each.pool.cached for each in generators),
        }


class ModelMetrics:
    """The series of one model version. They carry on through reloads and evictions."""

    def __init__(self, metrics: Metrics, labels: tuple[str, str]) -> None:
        self.requests = dict.fromkeys(OUTCOMES, 0)
        self.request_bytes = self.response_bytes = 0
        self.request_duration, self.queue_duration, self.batch_duration = (Buckets(_SECONDS) for _ in range(3))
        self.batch_size = Buckets(_BATCH_SIZES)
        self.generation = GenerationMetrics()
        self.queue_depth = metrics.queue_depth.labels(*labels)
        self.memory = metrics.model_memory.labels(*labels)
        self.load_duration = metrics.model_load_duration.labels(*labels)
        self.evictions = metrics.evictions.labels(*labels)
        self._compute_seconds = self._last_run = 0.0

    def record_batch(self, waits: Sequence[float], seconds: float) -> None:
        for wait in waits:
            self.queue_duration.observe(wait)
        self.batch_duration.observe(seconds)
        self.batch_size.observe(len(waits))
        self._compute_seconds += seconds * len(waits)
        self._last_run = time.time()

    def record_brief_run(self, seconds: float) -> None:
        """A batch of one that did not wait."""
        self.queue_duration.counts[0] += 1
        self.batch_duration.observe(seconds)
        self.batch_size.counts[0] += 1
        self.batch_size.sum += 1
        self._compute_seconds += seconds
        self._last_run = time.time()

    def totals(self) -> Totals:
        return Totals(
            succeeded=self.requests["ok"],
            failed=sum(self.requests.values()) - self.requests["ok"],
            run=sum(self.queue_duration.counts),
            batches=sum(self.batch_size.counts),
            request_seconds=self.request_duration.sum,
            queue_seconds=self.queue_duration.sum,
            compute_seconds=self._compute_seconds,
            last_run=self._last_run,
        )


class _Requests(Collector):
    def __init__(self, models: dict[tuple[str, str], ModelMetrics], unrouted: dict[str, int]) -> None:
        self._models, self._unrouted = models, unrouted

    def collect(self) -> Iterator[Metric]:
        models = self._models.copy().items()
        ended = CounterMetricFamily(
            "inferloom_requests", "Inference requests that have ended.", labels=(*_MODEL, "outcome")
        )
        for labels, counts in [(("", ""), self._unrouted), *((labels, each.requests) for labels, each in models)]:
            for outcome in OUTCOMES:
                ended.add_metric((*labels, outcome), counts[outcome])
        yield ended
        for name, text in (
            ("request_bytes", "Bytes of requests, shared memory too."),
            ("response_bytes", "Bytes of replies, shared memory too."),
        ):
            counter = CounterMetricFamily(f"inferloom_{name}", text, labels=_MODEL)
            for labels, model in models:
                counter.add_metric(labels, getattr(model, name))
            yield counter
        for name, unit, text in (
            ("request_duration", "seconds", "Time from a successful request's arrival until its reply is ready."),
            ("queue_duration", "seconds", "Time a request waited for its batch."),
            ("batch_duration", "seconds", "Time a batch took to compute."),
            ("batch_size", "", "Requests in a batch."),
        ):
            histogram = HistogramMetricFamily(f"inferloom_{name}", text, labels=_MODEL, unit=unit)
            for labels, model in models:
                observed: Buckets = getattr(model, name)
                histogram.add_metric(labels, observed.cumulative(), observed.sum)
            yield histogram


class _Generations(Collector):
    """Only a model that generates has these series."""

    def __init__(self, models: dict[tuple[str, str], ModelMetrics]) -> None:
        self._models = models

    def collect(self) -> Iterator[Metric]:
        models = {labels: each.generation for labels, each in self._models.copy().items() if each.generation.is_used}
        values = {labels: each.read() for labels, each in models.items()}
        for kind, name, text in (
            (CounterMetricFamily, "prompt_tokens", "Tokens of the prompts that have been read."),
            (CounterMetricFamily, "generated_tokens", "Tokens generated."),
            (CounterMetricFamily, "computed_tokens", "Tokens that went through the network."),
            (CounterMetricFamily, "prefix_hit_tokens", "Tokens of prompts that were found in the KV cache."),
            (CounterMetricFamily, "preemptions", "Times a stream gave up its pages, to compute them again later."),
            (CounterMetricFamily, "generation_steps", "Runs of the network for all its streams."),
            (GaugeMetricFamily, "generations_running", "Streams that hold pages."),
            (GaugeMetricFamily, "generations_waiting", "Streams that wait for pages or a place."),
            (GaugeMetricFamily, "kv_pages_used", "Pages of the KV cache that streams are using."),
            (GaugeMetricFamily, "kv_pages_cached", "Pages kept only for their prefixes."),
        ):
            family: Any = kind(f"inferloom_{name}", text, labels=_MODEL)
            for labels, each in values.items():
                family.add_metric(labels, each[name])
            yield family
        for name, text in (
            ("time_to_first_token", "Time from a request's arrival until its first token is chosen."),
            ("time_between_tokens", "Time from one token of a stream to its next."),
        ):
            histogram = HistogramMetricFamily(f"inferloom_{name}", text, labels=_MODEL, unit="seconds")
            for labels, model in models.items():
                histogram.add_metric(labels, getattr(model, name).cumulative(), getattr(model, name).sum)
            yield histogram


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


class _Budget(Collector):
    def collect(self) -> Iterator[GaugeMetricFamily]:
        held = LEDGER.held.copy()
        for name, size, text in (
            (
                "memory_budget",
                LEDGER.budget,
                "Bytes that requests, replies, kept arenas, state and KV caches may take.",
            ),
            ("queued", held["requests"], "Bytes of the requests that are waiting or running."),
            ("unsent_reply", held["replies"], "Bytes of unsent replies, and those reserved for running requests."),
            ("kept_arena", held["arenas"], "Bytes of working memory kept for later runs."),
            ("state", held["state"], "Bytes of state that open sequences carry."),
            ("kv_cache", held["kv_cache"], "Bytes of the pages of every KV cache."),
        ):
            yield GaugeMetricFamily(f"inferloom_{name}_bytes", text, size)


class _CacheCounts(Collector):
    def collect(self) -> Iterator[CounterMetricFamily]:
        hits, misses = cache_counts()
        yield CounterMetricFamily("inferloom_cache_hits", "Times compiled code was found in the cache.", hits)
        yield CounterMetricFamily("inferloom_cache_misses", "Times code had to be compiled.", misses)


def outcome_of(error: BaseException) -> str:
    outcome = "cancelled" if isinstance(error, asyncio.CancelledError | GeneratorExit) else status_of(error).lower()
    return outcome if outcome in OUTCOMES else "internal"
