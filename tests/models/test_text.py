"""Real text models through a server, against sentence-transformers and transformers."""

import json
from pathlib import Path

import numpy as np
import openai
import pytest

from benchmarks import networks, programs
from inferloom_client import Client
from tests.server_process import HTTP, serve

pytestmark = pytest.mark.models

MINILM = "embed:sentence-transformers/all-MiniLM-L6-v2"
TEXTS = [
    "How many people live in Berlin?",
    "  Berlin has 3.7 million inhabitants,\r\nand I LOVE its caf\u00e9s and cafe\u0301s. [SEP] <s> ",
    "",
    "\u67cf\u6797\u6709\u591a\u5c11\u4eba\uff1f \u0411\u0435\u0440\u043b\u0438\u043d "
    "\u0628\u0631\u0644\u064a\u0646 \ubca0\ub97c\ub9b0 \U0001f600\u200b\0",
    " ".join(f"On day {day} the dull train was late again." for day in range(70)),
]
EMBEDDERS = [
    MINILM,
    "embed:sentence-transformers/all-mpnet-base-v2",
    "embed:sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "embed:rebuilt",
]


def exported(case):
    """Its ONNX file, and its own library's answers."""

    def export(folder):
        folder.mkdir()
        (folder / "texts.json").write_text(json.dumps(TEXTS))
        networks.run_with_pytorch("export_text.py", case, folder)

    script = Path(networks.__file__).with_name("export_text.py").read_text()
    folder = programs.once("text-model", [case, *TEXTS, script], export)
    return folder / "onnx/model.onnx", json.loads((folder / "answers.json").read_text())


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)


@pytest.fixture(scope="module")
def server():
    with serve("hf://Xenova/all-MiniLM-L6-v2", *HTTP) as running:
        yield running


@pytest.fixture
def client(server):
    with Client(server.address) as client:
        yield client


@pytest.mark.parametrize("case", EMBEDDERS)
def test_embeddings(client, case):
    file, expected = exported(case)
    assert client.load("m", file).task == "embed"
    close(vectors := client.embed("m", TEXTS), expected)
    assert np.array_equal(vectors, np.concatenate([client.embed("m", [text]) for text in TEXTS]))


def test_a_hub_address_is_all_that_openais_client_needs(server):
    """This copy does not state the original's length of 256 tokens, so the long text is left out."""
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
        reply = client.embeddings.create(model="all-MiniLM-L6-v2", input=TEXTS[:-1])
    close([each.embedding for each in reply.data], exported(MINILM)[1][:-1])
    assert "mean pooling (assumed" in server.log()


def test_the_task_shares_the_models_weights(server):
    held = server.metric("inferloom_model_memory_bytes", model="all-MiniLM-L6-v2")
    assert 0.95 < held / networks.path("minilm").stat().st_size < 1.05


def test_rerank_scores(client):
    file, expected = exported("rerank:cross-encoder/ms-marco-MiniLM-L6-v2")
    assert client.load("m", file).task == "rerank"
    # Most are close to 0, so the error is taken as a share of each.
    np.testing.assert_allclose([client.rerank("m", query, TEXTS) for query in TEXTS], expected, rtol=1e-4)


def test_labels(client):
    file, expected = exported("classify:distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    assert client.load("m", file).task == "classify"
    assert client.classify("m", TEXTS) == [pytest.approx(each, abs=1e-4) for each in expected]
