"""Each limit gives a refusal that says which it is, and the server goes on."""

import json
import queue

import numpy as np
import pytest
import typer

from inferloom.cli.flags import parse_size
from inferloom_client import InferloomError
from inferloom_client.v1.inference_pb2 import UploadHeader, UploadRequest
from tests.server import graphs
from tests.server.calls import eventually, factor, first_output, floats, refused, request, tensor
from tests.server_process import serve

LIMITS = {
    "--max-message-bytes": "1MB",
    "--max-upload-bytes": "2MB",
    "--max-layers": 10,
    "--max-nesting": 1,
    "--max-request-bytes": "8MB",
    "--max-loop-iterations": 100,
    "--max-streams": 1,
}
ONE = request("double", tensor("x", floats(1)))


@pytest.fixture(scope="module")
def server(served_folder):
    with serve(served_folder, *(word for pair in LIMITS.items() for word in pair), "--log-requests") as running:
        yield running
        running.require_clean_log()


@pytest.fixture(autouse=True)
def still_serving(client):
    yield
    assert factor(client, "double") == 2


def test_message_size(client):
    large = {"x": np.zeros(300_000, np.float32)}
    with refused("RESOURCE_EXHAUSTED", "--max-message-bytes"):
        client.infer("double", large)
    with refused("RESOURCE_EXHAUSTED", "--max-message-bytes"):
        list(client.infer_stream("double", [large]))


def test_an_upload_is_refused_by_its_header(stub):
    with refused("RESOURCE_EXHAUSTED", "big", "--max-upload-bytes"):
        list(stub.Upload(iter([UploadRequest(header=UploadHeader(model="big", size_in_bytes=2_000_001))])))


def test_layers(upload):
    chain = " ".join(f"t{index + 1} = Neg(t{index})" for index in range(11))
    with refused("RESOURCE_EXHAUSTED", "11 layers", "10"):
        upload(graphs.parse(f"g (float[n] t0) => (float[n] t11) {{ {chain} }}"))


def test_nesting(upload):
    def branch(result, body):
        other = f"e () => (float[n] {result}2) {{ {result}2 = Neg(x) }}"
        return f"If(c) <then_branch = t () => (float[n] {result}) {{ {result} = {body} }}, else_branch = {other}>"

    with refused("RESOURCE_EXHAUSTED", "nested more than 1"):
        upload(graphs.parse(f"g (bool c, float[n] x) => (float[n] y) {{ y = {branch('a', branch('b', 'Abs(x)'))} }}"))


def test_memory_of_one_request(client, upload):
    name = upload(graphs.parse("g (float[1] x, int64[1] shape) => (float[n] y) { y = Expand(x, shape) }"))
    for size in (4_000_000, 2**45):
        with refused("RESOURCE_EXHAUSTED", name):
            client.infer(name, {"x": [1], "shape": [size]})
    assert client.infer(name, {"x": [1], "shape": [3]})["y"].tolist() == [1, 1, 1]


def test_memory_of_one_constant_fold(client, upload):
    text = "g (float[1] x) => (float[n] y) { t = ConstantOfShape(shape) y = Add(t, x) }"
    with refused("RESOURCE_EXHAUSTED", "uploaded"):
        client.infer(upload(graphs.parse(text, shape=np.array([2**40]))), {"x": [1]})


def test_loop_iterations(client, upload):
    body = "b (int64 i, bool c, float[1] a) => (bool d, float[1] z) { d = Identity(c) z = Neg(a) }"
    text = f"g (int64 n, float[1] x) => (float[1] y) {{ y = Loop(n, yes, x) <body = {body}> }}"
    name = upload(graphs.parse(text, yes=np.array(True)))
    assert client.infer(name, {"n": 3, "x": [1]})["y"].tolist() == [-1]
    with refused("RESOURCE_EXHAUSTED", name, "100"):
        client.infer(name, {"n": 1000, "x": [1]})


def test_open_streams(server, stub):
    requests = queue.SimpleQueue()
    requests.put(ONE)
    eventually(lambda: server.metric("inferloom_open_streams") == 0)
    first = stub.InferStream(iter(requests.get, None))
    assert first_output(next(first)) == [2]
    with refused("UNAVAILABLE", "--max-streams"):
        list(stub.InferStream(iter([ONE])))
    requests.put(None)
    assert list(first) == []
    assert len(list(stub.InferStream(iter([ONE])))) == 1


def test_the_log_is_json_and_names_each_request(server, client, stub):
    good = client.infer("double", {"x": [1]}, request_id='mine\n"')
    with pytest.raises(InferloomError) as bad:
        client.infer("double", {"x": [[1]]})
    stub.Infer(ONE, metadata=[("x-request-id", "from-a-proxy")])
    made = stub.Infer(ONE).id

    entries = {entry.get("request_id"): entry for entry in map(json.loads, server.log().splitlines())}
    assert (good.request_id, entries[good.request_id]["model"]) == ('mine\n"', "double")
    assert entries["from-a-proxy"]["outcome"] == entries[made]["outcome"] == "ok"
    assert entries[bad.value.request_id]["outcome"] == "invalid_argument"


def test_sizes_as_people_type_them():
    texts = ["1024", "1KiB", "2 kb", "1.5G", "512Mi", " 3B "]
    assert list(map(parse_size, texts)) == [1024, 1024, 2000, 1_500_000_000, 512 << 20, 3]
    for text in ("0", "-1", "1,5GB", "lots", ""):
        with pytest.raises(typer.BadParameter, match="is not a size"):
            parse_size(text)
