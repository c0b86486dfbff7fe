"""Each task through our client, the commands and HTTP."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import openai
import pytest

from inferloom_client import AsyncClient
from tests.server.calls import call, command, refused
from tests.text import tiny

TEXTS = ["a b c", "", "\u732b \u00e9 \u0416 \U0001f600", "z"]
LONG = " ".join("abcdefghij" * 4)
QUERY = "q r"


def embedding(text):
    return tiny.unit(tiny.hidden(text).mean(0))


def relevance(query, text):
    return 1 / (1 + np.exp(-tiny.logits(1, query, text).item()))


def first(count, text=LONG):
    return " ".join(text.split()[:count])


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.fixture
def open_ai(text_server):
    with openai.OpenAI(base_url=f"{text_server.url}/v1", api_key="unused") as client:
        yield client


def test_each_task(client):
    vectors, scores = client.embed("embedder", TEXTS), client.rerank("reranker", QUERY, TEXTS)
    assert vectors.dtype == scores.dtype == np.float32
    close(vectors, [*map(embedding, TEXTS)])
    close(scores, [relevance(QUERY, text) for text in TEXTS])
    for text, found in zip(TEXTS, client.classify("classifier", TEXTS), strict=True):
        assert list(found) == tiny.LABELS
        close([*found.values()], (weights := np.exp(tiny.logits(3, text))) / weights.sum())
    assert client.embed("embedder", []).shape == (0, tiny.WIDTH) and client.rerank("reranker", "a", []).shape == (0,)


def test_the_async_client_agrees(text_server, client):
    async def ask():
        async with AsyncClient(text_server.address) as other:
            calls = other.embed("embedder", TEXTS), other.rerank("reranker", QUERY, TEXTS)
            return await asyncio.gather(*calls, other.classify("classifier", TEXTS))

    vectors, scores, labels = asyncio.run(ask())
    assert np.array_equal(vectors, client.embed("embedder", TEXTS))
    assert np.array_equal(scores, client.rerank("reranker", QUERY, TEXTS))
    assert labels == client.classify("classifier", TEXTS)


def test_texts_are_batched_past_the_queues_limit_and_keep_their_solo_bits(text_server, client):
    def counts():
        names = ("requests_total", "batch_size_sum", "batch_size_count")
        return np.array([text_server.metric(f"inferloom_{name}", model="embedder") for name in names])

    texts = [first(count) for count in range(30)]
    solo, before = np.concatenate([client.embed("embedder", [text]) for text in texts]), counts()
    with ThreadPoolExecutor(3) as threads:
        for vectors in threads.map(client.embed, ["embedder"] * 3, [texts * 10] * 3):
            assert np.array_equal(vectors, np.tile(solo, (10, 1)))
    requests, run, batches = counts() - before
    assert (requests, run) == (3, 900) and batches < run


def test_long_text_is_cut_or_refused(client):
    close(client.embed("embedder", [LONG]), [embedding(first(tiny.POSITIONS - 2))])
    close(client.rerank("reranker", QUERY, [LONG]), [relevance(QUERY, first(tiny.POSITIONS - 5))])
    close(client.rerank("reranker", LONG, [first(30)]), [relevance(first(11), first(10))])
    client.embed("embedder", [first(tiny.POSITIONS - 2)], truncate=False)
    with refused("INVALID_ARGUMENT", "embedder: text 1 is 42 tokens long, and the model takes 24"):
        client.embed("embedder", ["a", LONG], truncate=False)
    with refused("INVALID_ARGUMENT", "text 0 with the query is 45 tokens long"):
        client.rerank("reranker", QUERY, [LONG], truncate=False)


def test_bad_calls(client):
    with refused("INVALID_ARGUMENT", "reranker: it cannot embed, since its task is to rerank"):
        client.embed("reranker", TEXTS)
    with refused("INVALID_ARGUMENT", "double: it cannot classify, since there is no tokenizer.json"):
        client.classify("double", TEXTS)
    with refused("RESOURCE_EXHAUSTED", "301 texts, and --max-texts is 300"):
        client.embed("embedder", ["a"] * 301)
    with refused("RESOURCE_EXHAUSTED", "the query is 120000 bytes, and --max-text-bytes is 100000"):
        client.rerank("reranker", "\u00e9" * 60_000, TEXTS)
    with refused("INVALID_ARGUMENT", "surrogate"):
        client.embed("embedder", ["\ud800"])
    with pytest.raises(TypeError, match="a list of texts"):
        client.embed("embedder", "a b")


def test_plain_inference_is_unchanged(client):
    ids = np.array([[2, tiny.VOCABULARY["a"], 3]])
    result = client.infer("embedder", {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0})
    assert list(result) == ["last_hidden_state"]
    close(result["last_hidden_state"][0], tiny.hidden("a"))
    assert not [layer for layer in client.network("embedder").layers if "head" in layer.name]


@pytest.mark.slow
def test_the_commands(text_server):
    def run(*words):
        done = command(*words, "--server", text_server.address)
        assert done.returncode == 0, done.stderr
        return done.stdout

    close(json.loads(run("embed", "embedder", *TEXTS, "--json")), [*map(embedding, TEXTS)])
    best = max(range(len(TEXTS)), key=lambda index: relevance(QUERY, TEXTS[index]))
    row = run("rerank", "reranker", QUERY, *TEXTS).splitlines()[1].split()
    assert row[:2] == [f"{relevance(QUERY, TEXTS[best]):.4f}", str(best)]
    rows = {line.split()[0]: line.strip() for line in run("list").splitlines()}
    assert rows["classifier"].endswith("classify") and "none, since there is no tokenizer.json" in rows["double"]
    assert "\nTask: rerank\n" in run("describe", "reranker")


def test_openais_client(open_ai, client):
    def embed(given, **options):
        reply = open_ai.embeddings.create(model="embedder", input=given, **options)
        assert [each.index for each in reply.data] == [*range(len(reply.data))]
        return np.float32([each.embedding for each in reply.data]), reply.usage.total_tokens

    expected, ids = client.embed("embedder", TEXTS), [2, tiny.VOCABULARY["z"], 3]
    for options in ({}, {"encoding_format": "float"}):
        vectors, tokens = embed(TEXTS, **options)
        assert np.array_equal(vectors, expected) and tokens == 16
    for given in ("z", ids, [ids]):
        assert np.array_equal(embed(given)[0], expected[3:])
    close(embed("z", dimensions=2)[0], [tiny.unit(expected[3, :2])])
    tasks = {model.id: model.task for model in open_ai.models.list()}
    assert tasks == {"classifier": "classify", "double": None, "embedder": "embed", "reranker": "rerank"}
    assert open_ai.models.retrieve("reranker").id == "reranker"
    with pytest.raises(openai.NotFoundError, match="no model is named 'text-embedding-3-small'") as caught:
        open_ai.embeddings.create(model="text-embedding-3-small", input="a")
    assert (caught.value.type, caught.value.code) == ("invalid_request_error", "not_found")
    with pytest.raises(openai.BadRequestError, match=r"token id 15339, .*check_embedding_ctx_length=False"):
        embed([[15339, 1917]])


def test_rerank_and_classify_over_http(text_server, client):
    scores, documents = client.rerank("reranker", QUERY, TEXTS).tolist(), [{"text": TEXTS[0]}, *TEXTS[1:]]
    body = {"model": "reranker", "query": QUERY, "documents": documents}
    ranked = [{"index": scores.index(score), "relevance_score": score} for score in sorted(scores, reverse=True)]
    assert call(text_server, "/v1/rerank", body).json["results"] == ranked
    top = call(text_server, "/v1/rerank", body | {"top_n": 2, "return_documents": True}).json["results"]
    assert top == [each | {"document": {"text": TEXTS[each["index"]]}} for each in ranked[:2]]
    found = call(text_server, "/v1/classify", {"model": "classifier", "input": TEXTS}).json["data"]
    assert [each["probabilities"] for each in found] == (expected := client.classify("classifier", TEXTS))
    assert [each["label"] for each in found] == [max(each, key=each.get) for each in expected]


@pytest.mark.parametrize(
    ("fields", "status", "phrase"),
    [
        ({"input": []}, 400, "input is an empty list"),
        ({"input": [[]]}, 400, "text 0 has no tokens"),
        ({"input": ["a", 1]}, 400, "token ids among its texts"),
        ({"input": [[-1]]}, 400, "token id -1"),
        ({"input": [None]}, 400, "$.input[0]"),
        ({"input": "\ud800"}, 400, "surrogate"),
        ({"input": LONG, "truncate": False}, 400, "42 tokens long"),
        ({"input": ["a"] * 301}, 413, "--max-texts"),
        ({"input": "a" * 100_001}, 413, "--max-text-bytes"),
        ({"input": ["a" * 90_000] * 12}, 413, "--max-text-json-bytes"),
        ({"dimensions": 7}, 400, "expected 1 to 6"),
        ({"encoding_format": "int8"}, 400, "$.encoding_format"),
        ({"prompt_name": "query"}, 400, "unknown field `prompt_name`"),
        ({"model": "classifier"}, 400, "its task is to classify"),
    ],
    ids=range(14),
)
def test_bad_bodies(text_server, fields, status, phrase):
    reply = call(text_server, "/v1/embeddings", {"model": "embedder", "input": "a"} | fields)
    reply.require(status, phrase)
    assert reply.json["error"]["type"] == "invalid_request_error"


def test_requests_and_replies_fit_the_description(text_server):
    document = call(text_server, "/openapi.json").json
    tensor = {"name": "x", "datatype": "FP32", "shape": [1], "data": [1]}
    bodies = {
        "/v1/embeddings": {"model": "embedder", "input": TEXTS},
        "/v1/rerank": {"model": "reranker", "query": QUERY, "documents": TEXTS, "return_documents": True},
        "/v1/classify": {"model": "classifier", "input": "a"},
        "/v2/models/{model}/infer": {"id": "one", "inputs": [tensor]},
        "/v2/repository/index": {},
    }

    def check(value, part):
        schema = part["content"]["application/json"]["schema"] | {"components": document["components"]}
        jsonschema.Draft202012Validator(schema).validate(value)

    statuses = []
    for path, operations in document["paths"].items():
        if operation := operations.get("post" if (body := bodies.get(path)) is not None else "get"):
            reply = call(text_server, path.format(model="double", version=1, region="none"), body)
            check(reply.json, operation["responses"]["200" if reply.status == 200 else "default"])
            statuses.append(reply.status)
            if body is not None:
                check(body, operation["requestBody"])
    # Shared memory is not allowed here.
    assert sorted(statuses) == [200] * 22 + [412] * 2
