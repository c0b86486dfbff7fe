"""One request at a time: its tokens, its text, where it ends, and what is refused."""

import json
import subprocess

import jsonschema
import numpy as np
import pytest

from inferloom_client import InferloomError
from tests.chat import tiny
from tests.chat.calls import text, tokens
from tests.generation.networks import decoder, greedy_by_onnx_runtime, prompt
from tests.server_process import INFERLOOM, environment

CHAT = [{"role": "user", "content": "Hello"}]


@pytest.mark.parametrize(("model", "spelling"), [("optimum", "spelt out"), ("genai", "grouped"), ("bare", "unfused")])
def test_greedy_tokens_and_log_probabilities_are_onnx_runtimes(client, model, spelling):
    logits = greedy_by_onnx_runtime(decoder(spelling), ids := prompt(9), 12).astype(np.float64)
    pieces = [*client.generate(model, ids, max_tokens=12, ignore_eos=True, logprobs=3)]
    assert tokens(pieces) == logits.argmax(1).tolist()
    assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + ["length"]
    expected = np.sort(logits - np.logaddexp.reduce(logits, 1, keepdims=True))[:, :-4:-1]
    found = [[other.logprob for other in each.likeliest] for piece in pieces for each in piece.logprobs]
    np.testing.assert_allclose(found, expected, atol=2e-3)


@pytest.mark.parametrize("model", ["optimum", "genai"])
def test_a_prompt_and_a_chat_have_one_bos(client, model):
    for given, ids in (({"prompt": "Hello"}, [tiny.BOS, *b"Hello"]), ({"messages": CHAT}, tiny.chat_ids(CHAT))):
        pieces = [*client.generate(model, **given, max_tokens=8)]
        assert pieces[-1].prompt_tokens == len(ids)
        assert tokens(pieces) == tokens(client.generate(model, ids, max_tokens=8))


@pytest.mark.parametrize("model", ["optimum", "genai"])
@pytest.mark.parametrize("end", [tiny.EOS, tiny.END_OF_TURN])
def test_every_end_token_stops(client, model, end):
    (piece,) = client.generate(model, "a", logit_bias={end: 100})
    assert (piece.token_ids, piece.text, piece.finish_reason) == ([end], "", "stop")
    assert tokens(client.generate(model, "a", max_tokens=3, ignore_eos=True, logit_bias={end: 100})) == [end] * 3


@pytest.mark.parametrize("seed", range(4))
def test_the_pieces_add_up_to_the_text_of_the_tokens(client, seed):
    pieces = [*client.generate("genai", "a", None, 300, 50, True, seed=seed)]
    assert text(pieces) == tiny.text_of(tokens(pieces))


def test_stop_strings_span_tokens_and_stop_ids_have_no_text(client):
    def generate(**options):
        return [*client.generate("genai", "a", None, 40, 4, seed=1, logit_bias=tiny.LETTERS, **options)]

    whole = text(generate())
    cut = generate(stop=[whole[3:6] + "!", stop := whole[20:24]])
    assert (text(cut), cut[-1].finish_reason) == (whole[: whole.index(stop)], "stop")
    assert text(generate(stop=whole[-3:] + "!")) == whole
    assert text(generate(stop_token_ids=[ord(whole[9])])) == whole[: whole.index(whole[9])]


@pytest.mark.parametrize("temperature", [0, 5])
def test_json_fits_its_schema_and_ends_though_the_model_prefers_white_space(client, temperature):
    fields = {
        "name": {"type": "string", "maxLength": 5},
        "ages": {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 99}, "maxItems": 3},
    }
    schema = {"type": "object", "properties": fields, "required": [*fields], "additionalProperties": False}
    options = {"json_schema": schema, "seed": 0, "logit_bias": dict.fromkeys(b" \n\t", 100)}
    pieces = [*client.generate("optimum", None, CHAT, 200, temperature, **options)]
    assert pieces[-1].finish_reason == "stop"
    jsonschema.validate(json.loads(text(pieces)), schema)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": [1] * 1500}, "optimum: the prompt is 1500 tokens long, and the model's context of 1024"),
        ({"prompt": [300]}, "token id 300, outside the vocabulary of 300"),
        ({"prompt": "a" * (2**20 + 1)}, "--max-text-bytes"),
        ({"prompt": None}, "either a prompt or messages"),
        ({"messages": CHAT}, "either a prompt or messages"),
        ({"prompt": None, "messages": [{"role": "cat", "content": ""}]}, "its chat template fails: no such role"),
        ({"temperature": float("nan")}, "temperature is nan; expected 0 to 100"),
        ({"top_k": -2}, "top_k is -2"),
        ({"max_tokens": 0}, "max_tokens is 0"),
        ({"logprobs": 21}, "expected 0 to 20"),
        ({"logit_bias": {-1: 1}}, "logit_bias has the token id -1"),
        ({"stop": [""]}, "1 to 256 characters"),
        ({"json_schema": "{"}, "the JSON schema cannot be followed"),
        ({"json_schema": {"type": "cat"}}, "the JSON schema cannot be followed.*cat"),
        ({"json_schema": {"$ref": "#/absent"}}, "the JSON schema cannot be followed"),
        ({"model": "bare"}, "it takes token ids and not text"),
        ({"model": "cramped", "prompt": [1] * 400}, "no room for 400 tokens: it holds 384 at most"),
    ],
)
def test_refusals(client, options, message):
    with pytest.raises(InferloomError, match=message):
        list(client.generate(**{"model": "optimum", "prompt": "a"} | options))


def test_the_task_is_shown_with_why_it_is_slow(client):
    models = {model.name: model for model in client.list()}
    assert (models["genai"].task, models["genai"].slow_reason) == ("generate", None)
    assert "cannot be paged" in models["bare"].slow_reason == client.describe("bare").slow_reason
    with pytest.raises(InferloomError, match="it cannot embed, since its task is to generate"):
        client.embed("genai", ["a"])


def test_the_chat_command_keeps_the_turns(server, client):
    chat, expected = [], ""
    for line in ("Caf\u00e9?", "More"):
        chat.append({"role": "user", "content": line})
        chat.append({"role": "assistant", "content": text(client.generate("genai", None, chat, 9))})
        expected += chat[-1]["content"] + "\n"
    command = [*INFERLOOM, "chat", "genai", "--max-tokens", "9"]
    env, lines = environment({"INFERLOOM_SERVER": server.address}), "\ufeffCaf\u00e9?\r\n\r\nMore".encode()
    assert subprocess.check_output(command, input=lines, env=env).decode() == expected
