"""Spans as they go over the wire, from a real server. tests/deploy/test_tracing.py has someone else's receiver."""

import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from inferloom.serving.tracing import start_tracing
from inferloom_client import Client
from inferloom_client.v1.inference_pb2_grpc import InferenceServiceStub
from tests.chat import tiny as decoders
from tests.server import graphs, wires
from tests.server.calls import call, eventually, floats, refused, request, tensor
from tests.server.gated import HOLD, Gate
from tests.server_process import HTTP, serve
from tests.text import tiny as encoders

PARENT = "00f067aa0ba902b7"
BODY = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "data": [1]}]}


class Receiver(ThreadingHTTPServer):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            sent = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
            for group in sent.resource_spans:
                self.server.resource = attributes(group.resource)
                self.server.spans += [span for scope in group.scope_spans for span in scope.spans]
            self.send_response(200)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    def __init__(self):
        super().__init__(("127.0.0.1", 0), self.Handler)
        self.spans = []
        self.variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{self.server_port}"}

    def requests(self, trace, count=1):
        """A request's own span is sent after its inner ones."""

        def found():
            return [span for span in self.spans if span.trace_id.hex() == trace and span.name == "inferloom.request"]

        eventually(lambda: len(found()) >= count)
        assert len(found()) == count
        return found()

    def inside(self, outer):
        return [span for span in self.spans if (span.trace_id, span.parent_span_id) == (outer.trace_id, outer.span_id)]


def attributes(message):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in message.attributes}


def new_trace(flags="01"):
    trace = os.urandom(16).hex()
    return trace, {"traceparent": f"00-{trace}-{PARENT}-{flags}"}


def logged(server, trace):
    return [json.loads(line) for line in server.log().splitlines() if trace in line]


def require_wait_then_batch(receiver, outer):
    wait, batch = receiver.inside(outer)
    assert (wait.name, batch.name) == ("inferloom.wait", "inferloom.batch")
    inner = [time for span in (wait, batch) for time in (span.start_time_unix_nano, span.end_time_unix_nano)]
    times = [outer.start_time_unix_nano, *inner, outer.end_time_unix_nano]
    assert times == sorted(times)
    assert wait.end_time_unix_nano == batch.start_time_unix_nano < batch.end_time_unix_nano
    return wait, batch


@pytest.fixture(scope="module")
def receiver():
    with Receiver() as receiver:
        threading.Thread(target=receiver.serve_forever, daemon=True).start()
        yield receiver
        receiver.shutdown()


@pytest.fixture(scope="module")
def traced(receiver, tmp_path_factory):
    folder = tmp_path_factory.mktemp("traced")
    graphs.save(graphs.scale(2), folder / "double.onnx")
    encoders.write(folder / "embedder", encoders.encoder())
    variables = {"OTEL_BSP_SCHEDULE_DELAY": 10, "OTEL_RESOURCE_ATTRIBUTES": "k8s.pod.name=one"}
    with serve(folder, *HTTP, "--log-requests", env=receiver.variables | variables) as server:
        yield server
        server.require_clean_log()


@pytest.mark.parametrize("kind", wires.ALL_KINDS)
def test_the_callers_trace_is_continued(traced, receiver, kind):
    """The later requests are replays."""
    trace, headers = new_trace()
    if kind == "http":
        for _ in range(3):
            assert call(traced, "/v2/models/double/infer", BODY, {"TraceParent": headers["traceparent"]}).status == 200
    else:
        protocol, on_stream = wires.KINDS[kind]
        message = protocol.write("double", {"x": floats(1)})
        with grpc.insecure_channel(traced.address) as channel:
            send = channel.stream_stream(protocol.methods[on_stream])
            for messages in [[message] * 3] if on_stream else [[message]] * 3:
                for reply in send(iter(messages), metadata=[*headers.items(), ("other-bin", b"\xff")]):
                    assert protocol.read(reply, on_stream)["y"] == 2
    spans = receiver.requests(trace, 3)
    for span in spans:
        assert (span.parent_span_id.hex(), span.kind) == (PARENT, Span.SPAN_KIND_SERVER)
        expected = {"model": "double", "version": 1, "outcome": "ok", "transport": "http" if kind == "http" else "grpc"}
        assert attributes(span).items() >= {f"inferloom.{name}": value for name, value in expected.items()}.items()
        require_wait_then_batch(receiver, span)
    assert [line["span_id"] for line in logged(traced, trace)] == [span.span_id.hex() for span in spans]
    assert (receiver.resource["service.name"], receiver.resource["k8s.pod.name"]) == ("inferloom", "one")


def test_a_failure_is_marked_even_if_its_id_is_not_text(traced, receiver):
    trace, headers = new_trace()
    call(traced, "/v2/models/absent/infer", BODY, headers | {"X-Request-Id": b"a\xff"}).require(404, "absent")
    (span,) = receiver.requests(trace)
    assert (span.status.code, "no model is named" in span.status.message) == (Status.STATUS_CODE_ERROR, True)
    assert attributes(span)["inferloom.outcome"] == logged(traced, trace)[0]["outcome"] == "not_found"
    assert (attributes(span)["inferloom.request_id"], receiver.inside(span)) == ("a?", [])


def test_an_unsampled_trace_is_only_logged_and_a_malformed_one_starts_afresh(traced, receiver):
    unsampled, headers = new_trace("00")
    malformed = {"traceparent": "00-nonsense", "baggage": "==;,;"}
    for sent in (headers | {"tracestate": "no state"}, malformed):
        assert call(traced, "/v2/models/double/infer", BODY, sent).status == 200
    first, second = map(json.loads, traced.log().splitlines()[-2:])
    assert first["trace_id"] == unsampled
    assert receiver.requests(second["trace_id"])[0].parent_span_id == b""
    assert unsampled not in {span.trace_id.hex() for span in receiver.spans}


def test_each_text_is_in_one_of_its_requests_batches(traced, receiver):
    trace, headers = new_trace()
    assert call(traced, "/v1/embeddings", {"model": "embedder", "input": ["a b", "c", "d"]}, headers).status == 200
    inner = receiver.inside(*receiver.requests(trace))
    assert sum(attributes(span).get("inferloom.batch.size", 0) for span in inner) == 3


@pytest.mark.slow
def test_a_generation_tells_its_tokens(traced, receiver, tmp_path):
    with Client(traced.address) as client:
        client.load("decoder", decoders.write(tmp_path))
    trace, headers = new_trace()
    usage = call(traced, "/v1/completions", {"model": "decoder", "prompt": "a", "max_tokens": 3}, headers).json["usage"]
    told = attributes(*receiver.requests(trace))
    assert told["gen_ai.usage.input_tokens"] == usage["prompt_tokens"]
    assert told["gen_ai.usage.output_tokens"] == usage["completion_tokens"]


def test_requests_that_queue_share_a_batch_and_their_spans_are_sent_at_the_stop(receiver, tmp_path):
    gate, file = Gate(tmp_path), graphs.save(graphs.scale(2), tmp_path / "double.onnx")
    variables = gate.launch["env"] | receiver.variables | {"OTEL_BSP_SCHEDULE_DELAY": 10**6}
    flags = ("--threads", 1, "--max-batch-ms", 10**9, "--log-format", "text")
    (held, holding), (queued, queuing), (late, giving_up) = (new_trace() for _ in range(3))
    with (
        serve(file, *flags, **gate.launch | {"env": variables}) as server,
        grpc.insecure_channel(server.address) as channel,
        ThreadPoolExecutor(2) as threads,
    ):

        def infer(x, headers, **fields):
            message = request("double", tensor("x", floats(x)), **fields)
            return InferenceServiceStub(channel).Infer(message, metadata=list(headers.items()))

        with gate.holding(lambda: infer(HOLD, holding)):
            replies = [threads.submit(infer, 1, queuing) for _ in range(2)]
            eventually(lambda: server.metric("inferloom_queue_depth") == 2)
            with refused("DEADLINE_EXCEEDED"):
                infer(1, giving_up, timeout_microseconds=200_000)
        assert all(reply.result().outputs for reply in replies)
        assert f"(trace {late})" in server.log()

    _, first = require_wait_then_batch(receiver, *receiver.requests(held))
    for span in receiver.requests(queued, 2):
        wait, batch = require_wait_then_batch(receiver, span)
        assert wait.start_time_unix_nano < first.end_time_unix_nano < batch.end_time_unix_nano
        assert attributes(batch) == {"inferloom.batch.size": 2}
    assert [span.name for span in receiver.inside(*receiver.requests(late))] == ["inferloom.wait"]


def test_a_server_that_traces_nothing_imports_nothing(tmp_path):
    file = graphs.save(graphs.scale(2), tmp_path / "double.onnx")
    with serve(file, *HTTP, "--log-requests", env={"PYTHONPROFILEIMPORTTIME": 1, "OTEL_SERVICE_NAME": "x"}) as server:
        assert call(server, "/v2/models/double/infer", BODY, new_trace()[1]).status == 200
        log = server.log()
    assert "inferloom.serving.tracing" in log
    assert [word for word in ("opentelemetry", "obstore", "trace_id") if word in log] == []


@pytest.mark.parametrize(
    ("variable", "value", "warning"),
    [
        ("OTEL_SDK_DISABLED", " True", None),
        ("OTEL_TRACES_EXPORTER", "none", None),
        ("OTEL_TRACES_EXPORTER", "jaeger", "no exporter named 'jaeger'"),
        ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "http/json", "expected http/protobuf or grpc"),
    ],
)
def test_settings_that_leave_tracing_off(receiver, monkeypatch, caplog, variable, value, warning):
    for name, text in (receiver.variables | {variable: value}).items():
        monkeypatch.setenv(name, text)
    assert start_tracing() is None
    assert warning in caplog.text if warning else not caplog.text
