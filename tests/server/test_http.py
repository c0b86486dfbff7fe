"""What is HTTP's own: bodies, connections, web pages and stopping. test_behaviour.py has what it shares with gRPC."""

import codecs
import gzip
import http.client
import json
import socket
from contextlib import ExitStack, closing

import numpy as np
import pytest
from tritonclient.http import InferenceServerClient, InferInput, InferRequestedOutput

from tests.server import graphs
from tests.server.calls import HttpReply, call, eventually
from tests.server.gated import HOLD, Gate
from tests.server.wires import connect
from tests.server_process import HTTP, serve

INFER, PAGE, CONNECTIONS = "/v2/models/double/infer", "https://app.example", 6
BODY = json.dumps(
    {"id": "caf\u00e9", "inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "data": [3]}]}, indent=1
)


@pytest.fixture(scope="module")
def server(served_folder, tmp_path_factory):
    expand = graphs.save(graphs.expand(), tmp_path_factory.mktemp("http") / "expand.onnx")
    limits = ["--max-message-bytes", "1MB", "--max-json-bytes", "500kB", "--max-http-connections", CONNECTIONS]
    allowed = ["--allow-origin", f"{PAGE}/", "--allow-host", "proxy.example"]
    sources = [served_folder / "double.onnx", expand, "--backends", "reference", "--memory-budget", "100MB"]
    with serve(*sources, *HTTP, *limits, *allowed, "--http-body-timeout", 0.5) as running:
        yield running
        running.require_clean_log()


@pytest.fixture(autouse=True)
def others_are_served(server):
    yield
    eventually(lambda: not server.metric("inferloom_queued_bytes") + server.metric("inferloom_unsent_reply_bytes"))
    assert call(server, INFER, BODY).json["outputs"][0]["data"] == [6]


def open_socket(server, sent=""):
    host, port = server.http_address.split(":")
    connection = socket.create_connection((host, int(port)), timeout=60)
    connection.sendall(sent.encode())
    return connection


def begin(server, headers, start=""):
    return open_socket(server, f"POST {INFER} HTTP/1.1\r\nHost: localhost\r\n{headers}\r\n\r\n{start}")


def reply_on(connection):
    with closing(http.client.HTTPResponse(connection)) as response:
        response.begin()
        return HttpReply.read(response)


@pytest.mark.parametrize("binary", [(), ("negated",), ("positive", "negated")])
def test_replays_give_each_output_in_the_form_asked_for(shared_server, binary):
    generator = np.random.default_rng(0)
    outputs = [InferRequestedOutput(name, name in binary) for name in ("negated", "positive")]
    with InferenceServerClient(shared_server.http_address) as triton:
        for turn, rows in enumerate([2, 0, 600] * 3):
            x = generator.standard_normal((rows, 4), np.float32)
            given = InferInput("x", [rows, 4], "FP32").set_data_from_numpy(x, binary_data=False)
            result, product = triton.infer("dense", [given], "", outputs, str(turn)), x @ graphs.DENSE_WEIGHTS
            assert result.get_response()["id"] == str(turn)
            for name, expected in {"positive": np.maximum(product, 0), "negated": -product}.items():
                assert ("data" in result.get_output(name)) == (name not in binary)
                np.testing.assert_allclose(result.as_numpy(name), expected, atol=1e-5)


def test_a_body_as_people_save_it_gives_the_same_answer(server):
    raw, expected = BODY.replace("\\u00e9", "\u00e9"), call(server, INFER, BODY).json
    assert expected["id"] == "caf\u00e9"
    for body in (codecs.BOM_UTF8 + raw.encode(), raw.replace("\n", "\r\n").encode(), iter([b" ", raw.encode()])):
        assert call(server, INFER, body, {"Content-Type": "application/x-www-form-urlencoded"}).json == expected
    for encoding in ("utf-16", "cp1252"):
        call(server, INFER, raw.encode(encoding)).require(400, "the body is not UTF-8")


@pytest.mark.parametrize(
    ("body", "phrase"),
    [
        ("", "the body is empty"),
        (BODY[:-1], "not valid JSON: Input data was truncated"),
        (BODY.replace('"', "'"), "not valid JSON"),
        ("[]", "Expected `object`, got `array`"),
        ("{}", "missing required field `inputs`"),
        (BODY.replace('"FP32"', "32"), "$.inputs[0].datatype"),
        ('{"inputs": [], "parameters": {"priority": 99999999999999999999}}', "priority does not fit 64 bits"),
        ('{"inputs": [], "more": ' + "[" * 100_000 + "]" * 100_000 + "}", "nested too deeply"),
    ],
    ids=range(8),
)
def test_a_bad_body_is_refused_and_counted(server, body, phrase):
    before = server.metric("inferloom_requests_total", outcome="invalid_argument")
    call(server, INFER, body.encode()).require(400, phrase)
    assert server.metric("inferloom_requests_total", outcome="invalid_argument") == before + 1


def test_a_body_past_a_limit_is_refused_however_it_comes(server):
    with begin(server, "Content-Length: 1000000000000") as connection:
        reply_on(connection).require(413, "--max-message-bytes is 1000000")
    call(server, INFER, b" " * 600_000).require(413, "--max-json-bytes is 500000")
    call(server, INFER, iter([b" " * 100_000] * 7)).require(413, "--max-json-bytes")
    zeros = '{"inputs": [{"name": "x", "datatype": "FP64", "shape": [200000], "data": [%s0]}]}' % ("0," * 199_999)
    call(server, INFER, zeros).require(413, "the request is 1600000 bytes")
    packed = {"Content-Encoding": "gzip", "Inference-Header-Content-Length": 10}
    call(server, INFER, gzip.compress(bytes(20_000_000), 1), packed).require(413, "--max-message-bytes")
    call(server, INFER, b"not packed", packed).require(400, "the body cannot be read", "gzip")


@pytest.mark.parametrize(
    ("header", "start"), [("Content-Length: 99", "{"), ("Transfer-Encoding: chunked", "1\r\n{\r\n")]
)
def test_a_body_that_never_ends_is_given_up(server, header, start):
    with begin(server, header, start) as connection:
        reply = reply_on(connection)
    reply.require(408, "after 1 bytes", "--http-body-timeout")
    assert reply.headers["Connection"] == "close"


def test_a_client_that_asks_first_is_told_to_go_on(server):
    with begin(server, f"Content-Length: {len(BODY)}\r\nExpect: 100-continue") as connection:
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(BODY.encode())
        assert reply_on(connection).status == 200


def test_what_is_not_http_is_turned_away(server):
    with open_socket(server, "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n") as connection:
        assert b" 400 " in connection.recv(100)


def test_wrong_paths_and_methods(server):
    call(server, "/v2/nothing").require(404, "/openapi.json")
    call(server, "/v2/models/%ff%00/infer", BODY).require(404, "no model is named")
    call(server, "/v2/models/double/versions/one/infer", BODY).require(400, "version 'one' is not a number")
    for path in (INFER, "/v1/embeddings"):
        (reply := call(server, path)).require(405, "takes POST")
        assert reply.headers["Allow"] == "POST"
    assert set(reply.json["error"]) == {"message", "type", "param", "code"}


@pytest.mark.parametrize(
    ("headers", "phrase"),
    [
        ({"Origin": "https://other.example"}, "--allow-origin"),
        ({"Origin": "null"}, "--allow-origin"),
        ({"Origin": "http://localhost:3000"}, "--allow-origin"),
        ({"Sec-Fetch-Site": "cross-site"}, "--allow-origin"),
        ({"Host": "rebound.example", "Origin": "http://rebound.example"}, "--allow-host"),
        ({"Host": "127.0.0.1.rebound.example:8000"}, "--allow-host"),
    ],
)
def test_a_foreign_page_can_do_nothing(server, headers, phrase):
    for method in ("POST", "OPTIONS"):
        (reply := call(server, "/v2/repository/models/double/unload", b"", headers, method)).require(403, phrase)
        assert "Access-Control-Allow-Origin" not in reply.headers


def test_allowed_pages_and_names(server):
    for host in ("localhost:1", "[::1]:8000", "LOCALHOST", "proxy.example:443"):
        assert call(server, INFER, BODY, {"Host": host}).status == 200
    asked = {"Origin": PAGE, "Access-Control-Request-Headers": "authorization,content-type"}
    headers = call(server, INFER, None, asked, "OPTIONS").headers
    assert headers["Access-Control-Allow-Headers"] == "authorization, content-type"
    for body in (BODY, "broken"):
        assert call(server, INFER, body, {"Origin": PAGE}).headers["Access-Control-Allow-Origin"] == PAGE


def test_idle_connections_make_way_for_a_new_one(server):
    with ExitStack() as stack:
        idle = [stack.enter_context(open_socket(server, "POST / HT")) for _ in range(CONNECTIONS)]
        assert call(server, INFER, BODY).status == 200
        assert idle[0].recv(1) == b""


def test_unread_replies_are_in_the_ledger_and_bounded_in_number(server):
    elements = 3_000_000
    with connect(server, "http") as wire:
        sent = []
        for index in range(CONNECTIONS):
            sent.append(wire.send("expand", {"x": [index], "size": np.array([elements])}))
            eventually(lambda: server.metric("inferloom_requests_total", model="expand", outcome="ok") == len(sent))
        assert server.metric("inferloom_unsent_reply_bytes") > 4 * elements * CONNECTIONS
        (reply := call(server, INFER, BODY)).require(503, "--max-http-connections")
        assert reply.headers["Retry-After"] == "1"
        assert sent[1].result()["y"].sum() == elements


def test_a_reply_that_would_be_too_large_as_json_is_never_written(server):
    tensors = [("x", "FP32", 0.1), ("size", "INT64", 6_000_000)]
    body = {"inputs": [{"name": name, "datatype": kind, "shape": [1], "data": [x]} for name, kind, x in tensors]}
    call(server, "/v2/models/expand/infer", body).require(413, "--memory-budget")


@pytest.mark.slow
def test_stopping_finishes_what_was_accepted(served_folder, tmp_path):
    gate = Gate(tmp_path)
    arguments = [served_folder / "double.onnx", "--backends", "reference", "--drain-delay", 1]
    with serve(*arguments, *HTTP, **gate.launch) as server, connect(server, "http") as wire:
        with open_socket(server) as idle, gate.closed():
            running = wire.send("double", {"x": [HOLD]})
            eventually(gate.batches)
            with begin(server, f"Content-Length: {len(BODY)}", BODY[:5]) as arriving:
                server.process.terminate()
                assert idle.recv(1) == b""
                arriving.sendall(BODY[5:].encode())
                eventually(lambda: server.metric("inferloom_queue_depth") == 1)
                with pytest.raises(ConnectionRefusedError):
                    call(server, "/v2/health/ready")
                late = arriving.dup()
        with late:
            reply = reply_on(late)
        assert (reply.json["outputs"][0]["data"], reply.headers["Connection"]) == ([6], "close")
        assert running.result()["y"] == 2 * HOLD
        assert server.process.wait(60) == 0 and "Traceback" not in server.log()
