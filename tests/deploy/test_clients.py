"""Other people's clients, unchanged, against a real server."""

import base64
import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from benchmarks import programs
from inferloom_client import Client
from tests.chat import tiny as tiny_decoder
from tests.deploy.outside import DIGITS, MARKS, ROOT, SEVEN, program, run
from tests.protocol import models
from tests.server import graphs
from tests.server.calls import call
from tests.server_process import HTTP, serve
from tests.text import tiny

pytestmark = MARKS


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    recurrent = models.write(tmp_path_factory.mktemp("models") / "recurrent", {1: models.recurrent()})
    (recurrent / "model.toml").write_text('state = { total = "next_total", product = "next_product" }')
    embedder = tiny.write(recurrent.with_name("embedder"), tiny.encoder())
    decoder = tiny_decoder.write(recurrent.with_name("decoder"))
    # As old files do, it lists its weight among its inputs.
    old = graphs.parse("g (float[1, 3] x, float[3] w) => (float[1, 3] y) { y = Add(x, w) }", w=np.ones(3, np.float32))
    old = models.write(recurrent.with_name("old"), {1: old})
    with serve(
        DIGITS, recurrent, embedder, decoder, old, *HTTP, "--allow-folder", DIGITS.parent, "--allow-shared-memory"
    ) as running:
        yield running


def test_kserve(server):
    script = Path(__file__).with_name("kserve_side.py")
    answer = run(
        program("python"), "-P", script, "call", server.address, server.url, SEVEN, env={"PYTHONPATH": ROOT / "client"}
    )
    assert json.loads(answer) == [7] * 4


def test_langchain(server):
    python, texts = programs.from_pypi("langchain", ["langchain-openai==1.8.11"]) / "bin/python", ["a b", "", "\u732b"]
    answer = run(python, "-P", Path(__file__).with_name("langchain_side.py"), f"{server.url}/v1", "embedder", *texts)
    with Client(server.address) as client:
        assert json.loads(answer) == client.embed("embedder", [*texts, texts[0]]).tolist()


def test_langchain_chat(server):
    python = programs.from_pypi("langchain", ["langchain-openai==1.8.11"]) / "bin/python"
    answer = run(python, "-P", Path(__file__).with_name("langchain_chat_side.py"), f"{server.url}/v1", "decoder", "Hi")
    with Client(server.address) as client:
        pieces = [*client.generate("decoder", messages=[{"role": "user", "content": "Hi"}], max_tokens=20)]
    assert json.loads(answer) == [["".join(piece.text for piece in pieces), pieces[-1].generated_tokens]] * 2


def test_the_openapi_description_is_valid(server):
    validator = programs.from_pypi("openapi", ["openapi-spec-validator==0.7.2"]) / "bin/openapi-spec-validator"
    assert "OK" in run(validator, "-", input=json.dumps(call(server, "/openapi.json").json))


@pytest.mark.parametrize(
    "options",
    [
        "-i grpc -m digits",
        "-i grpc -m digits -b 4 --async --streaming",
        "-i grpc -m digits --shared-memory system",
        "-i grpc -m recurrent --async --streaming --sequence-length 5",
        "-i grpc -m old",
        "-i http -m digits",
        "-i http -m digits -b 4 --async --input-tensor-format json --output-tensor-format json",
        "-i http -m digits --shared-memory system",
        "-i http -m recurrent --sequence-length 5",
    ],
)
def test_perf_analyzer(server, options, tmp_path):
    def failures():
        return server.metric("inferloom_requests_total") - server.metric("inferloom_requests_total", outcome="ok")

    before = failures(), server.metric("inferloom_shared_memory_bytes_total")
    quick = ("--measurement-interval", 300, "--stability-percentage", 999, "--concurrency-range", 2)
    target = ("-u", server.http_address if "-i http" in options else server.address, "-f", tmp_path / "report.csv")
    run(*programs.perf_analyzer(), *target, *quick, *options.split(), timeout=120)
    (row,) = csv.DictReader((tmp_path / "report.csv").read_text().splitlines())
    assert float(row["Inferences/Second"]) > 0 and int(row["Server Compute Infer"]) > 0
    assert failures() == before[0]
    assert (server.metric("inferloom_shared_memory_bytes_total") > before[1]) == ("shared-memory" in options)


def test_grpcurl_needs_only_reflection(server):
    def call(method, request):
        return run(program("grpcurl"), "-plaintext", "-d", json.dumps(request), server.address, method)

    assert '"loaded"' in call("inferloom.v1.InferenceService/Load", {"model": "reader", "source": str(DIGITS)})
    (wanted,) = json.loads(call("inferloom.v1.InferenceService/Describe", {"model": "reader"}))["description"]["inputs"]
    image = np.array(json.loads(SEVEN.read_text())["image"], "<f4")
    descriptor = {"tensor_name": wanted["tensor_name"], "data_type": wanted["data_type"], "user_shape": image.shape}
    tensor = {"tensor_descriptor": descriptor, "data": base64.b64encode(image).decode()}
    reply = json.loads(call("inferloom.v1.InferenceService/Infer", {"model": "reader", "inputs": [tensor]}))
    assert np.frombuffer(base64.b64decode(reply["outputs"][0]["data"]), "<f4").argmax() == 7
    metadata = json.loads(call("inference.GRPCInferenceService/ModelMetadata", {"name": "reader"}))
    assert metadata["inputs"][0]["datatype"] == "FP32"


def test_the_node_example(server, tmp_path):
    example = tmp_path / "examples/node"
    shutil.copytree(ROOT / "examples/node", example, ignore=shutil.ignore_patterns("node_modules", "generated"))
    shutil.copytree(ROOT / "proto", tmp_path / "proto")
    for words in (["install", "--no-audit", "--no-fund", "--prefer-offline"], ["run", "generate"]):
        run("npm", "--no-update-notifier", *words, cwd=example)
    assert run("node", "digit.js", SEVEN, server.address, cwd=example).startswith("7 (")
