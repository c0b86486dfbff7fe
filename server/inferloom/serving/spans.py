"""A request's spans, in OpenTelemetry's terms. Lives on the event loop, and the library sends them from a thread.

    the caller's span
      `- inferloom.request    |------------------------------------|
           |- inferloom.wait      |---------|
           `- inferloom.batch               |-----------------|

The inner ones are made from the request's timeline once it has ended, so no queue or kernel thread knows of them.
"""

import atexit
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import entry_points

from opentelemetry import propagate, trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

from inferloom.errors import Error
from inferloom.serving.metrics import outcome_of
from inferloom.serving.records import Record
from inferloom.serving.request import Caller
from inferloom.serving.timeline import TIMELINE, Timeline

_LONGEST_TEXT = 500
_SECONDS_TO_FLUSH = 3


class Tracer:
    """The library reads its own variables. The last spans are sent when the process exits."""

    def __init__(self, exporters: Sequence[str]) -> None:
        own = Resource.create({SERVICE_NAME: "inferloom"})
        provider = TracerProvider(resource=own.merge(OTELResourceDetector().detect()), shutdown_on_exit=False)
        for exporter in list(map(_make_exporter, exporters)):
            provider.add_span_processor(BatchSpanProcessor(exporter))
        _flush_at_exit(provider)
        self._tracer = provider.get_tracer("inferloom")
        # They warn of each malformed header, so any client could flood the log.
        for name in ("opentelemetry.baggage", "opentelemetry.trace"):
            logging.getLogger(name).setLevel(logging.ERROR)

    @contextmanager
    def follow(self, record: Record, caller: Caller) -> Iterator[None]:
        """Enters `record`, inside the request's span."""
        offset = time.time_ns() - time.monotonic_ns()

        def since_1970(seconds: float) -> int:
            return offset + int(seconds * 1e9)

        parent = propagate.extract(_headers(caller), Context())
        span = self._tracer.start_span(
            "inferloom.request", parent, trace.SpanKind.SERVER, start_time=since_1970(record.start)
        )
        ids = span.get_span_context()
        timeline = Timeline(trace.format_trace_id(ids.trace_id), trace.format_span_id(ids.span_id))
        token = TIMELINE.set(timeline)
        try:
            with record:
                yield
        except BaseException as error:
            _describe_failure(span, error)
            raise
        else:
            span.set_attribute("inferloom.outcome", "ok")
        finally:
            if span.is_recording():
                now = time.monotonic()
                _describe(span, record, caller, timeline)
                self._add_turns(trace.set_span_in_context(span, parent), timeline, now, since_1970)
                span.end(since_1970(now))
            TIMELINE.reset(token)

    def _add_turns(self, parent: Context, timeline: Timeline, now: float, since_1970: Callable[[float], int]) -> None:
        def add(name: str, start: float, end: float, attributes: dict[str, int]) -> None:
            span = self._tracer.start_span(name, parent, attributes=attributes, start_time=since_1970(start))
            span.end(since_1970(end))

        for batch, arrival in timeline.turns.items():
            add("inferloom.wait", arrival, batch.start if batch else now, {})
            if batch:
                add("inferloom.batch", batch.start, min(batch.end or now, now), {"inferloom.batch.size": batch.size})


def _flush_at_exit(provider: TracerProvider) -> None:
    """The library would wait 30 s for a receiver that is down, which is all the time that Kubernetes gives a pod."""
    exiting = threading.Event()

    def flush() -> None:
        exiting.wait()
        provider.shutdown()

    # No thread can be started once the interpreter is exiting. The last to be registered is called first.
    (thread := threading.Thread(target=flush, name="inferloom-spans", daemon=True)).start()
    atexit.register(thread.join, _SECONDS_TO_FLUSH)
    atexit.register(exiting.set)


def _make_exporter(name: str) -> SpanExporter:
    for found in entry_points(group="opentelemetry_traces_exporter", name=name):
        return found.load()()
    raise ValueError(f"no exporter named {name!r} is installed; use otlp, console or none")


def _headers(caller: Caller) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for name, value in caller.metadata():
        if isinstance(value, str):
            found.setdefault(name.lower(), []).append(value)
    return found


def _describe(span: trace.Span, record: Record, caller: Caller, timeline: Timeline) -> None:
    span.set_attribute("inferloom.transport", caller.transport)
    if request_id := record.request_id:
        span.set_attribute("inferloom.request_id", _sendable(request_id))
    if record.metrics:
        span.set_attribute("inferloom.model", record.request.model)
        span.set_attribute("inferloom.version", record.version)
    if timeline.tokens:
        span.set_attribute("gen_ai.usage.input_tokens", timeline.tokens[0])
        span.set_attribute("gen_ai.usage.output_tokens", timeline.tokens[1])


def _describe_failure(span: trace.Span, error: BaseException) -> None:
    span.set_attribute("inferloom.outcome", outcome := outcome_of(error))
    if outcome != "cancelled":
        span.set_status(trace.StatusCode.ERROR, _sendable(str(error)) if isinstance(error, Error) else outcome)


def _sendable(text: str) -> str:
    """A header that is not UTF-8 leaves surrogates, and one of those would lose every span that is sent with it."""
    return text[:_LONGEST_TEXT].encode(errors="replace").decode()
