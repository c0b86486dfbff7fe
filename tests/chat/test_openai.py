"""OpenAI's own client, and the bytes that it does not show."""

import json
import urllib.request

import openai
import pydantic
import pytest

from tests.chat import tiny

# The client calls /v1/completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Caf\u00e9?"}]
GREEDY = {"model": "optimum", "temperature": 0, "extra_body": {"ignore_eos": True}}


@pytest.fixture
def api(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as api:
        yield api


def expected(client, ids, count):
    return "".join(piece.text for piece in client.generate("optimum", ids, max_tokens=count, ignore_eos=True))


def test_a_chat_whole_and_streamed(api, client):
    text, prompt = expected(client, ids := tiny.chat_ids(CHAT), 30), len(ids)
    whole = api.chat.completions.create(messages=CHAT, max_completion_tokens=30, **GREEDY)
    (choice,) = whole.choices
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", text, "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (prompt, 30)
    parts = [{"role": "developer", "content": [{"type": "text", "text": "Be brief."}]}, CHAT[1]]
    options = {"max_tokens": 30, "stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = api.chat.completions.create(messages=parts, **options, **GREEDY)
    assert "".join(each.choices[0].delta.content for each in chunks) == text
    assert [each.choices[0].delta.role for each in chunks] == ["assistant"] + [None] * (len(chunks) - 1)
    assert [each.choices[0].finish_reason for each in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (last.choices, last.usage.total_tokens) == ([], prompt + 30)


@pytest.mark.parametrize("prompt", ["Hi", ["Hi"], [tiny.BOS, *b"Hi"], [[tiny.BOS, *b"Hi"]]])
def test_a_completion_whole_and_streamed(api, client, prompt):
    text = expected(client, [tiny.BOS, *b"Hi"], 16)
    assert api.completions.create(prompt=prompt, **GREEDY).choices[0].text == text
    assert (
        "".join(each.choices[0].text for each in api.completions.create(prompt=prompt, stream=True, **GREEDY)) == text
    )


def test_log_probabilities(api):
    options = {"max_tokens": 3, "logit_bias": {"65": 100}, **GREEDY}
    chat = api.chat.completions.create(messages=CHAT, logprobs=True, top_logprobs=2, **options).choices[0].logprobs
    plain = api.completions.create(prompt=tiny.chat_ids(CHAT), logprobs=2, **options).choices[0].logprobs
    assert [(each.token, each.bytes, len(each.top_logprobs)) for each in chat.content] == [("A", [65], 2)] * 3
    assert (plain.token_logprobs, plain.text_offset) == ([each.logprob for each in chat.content], [0, 1, 2])


def test_structured_output(api):
    class Verdict(pydantic.BaseModel):
        good: bool

    answer = api.chat.completions.parse(model="genai", messages=CHAT, response_format=Verdict)
    assert isinstance(answer.choices[0].message.parsed, Verdict)


def test_events_on_the_wire(server):
    body = json.dumps({"model": "genai", "prompt": "a", "stream": True, "ignore_eos": True}).encode()
    with urllib.request.urlopen(f"{server.url}/v1/completions", body) as reply:
        *events, done, nothing = reply.read().split(b"\n\n")
        assert reply.headers["Content-Type"] == "text/event-stream"
    assert (done, nothing) == (b"data: [DONE]", b"")
    assert len({json.loads(each.removeprefix(b"data: "))["id"] for each in events}) == 1


def test_a_failure_after_the_first_event_is_raised(api):
    with pytest.raises(openai.APIError, match="the KV cache has no room for 385 tokens"):
        list(api.completions.create(prompt="a", max_tokens=500, stream=True, **GREEDY | {"model": "cramped"}))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"n": 2}, "n is not supported, except as 1"),
        ({"tools": [{"type": "function"}]}, "tools is not supported"),
        ({"best_of_all": 1}, "unknown field `best_of_all`"),
        ({"top_p": 1.5}, "top_p is 1.5; expected 0 to 1"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"messages": []}, "there are 0 messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        ({"response_format": {"type": "json_schema"}}, "no json_schema.schema"),
        ({"model": "double"}, "it cannot generate"),
    ],
)
def test_refusals(api, stream, fields, message):
    with pytest.raises(openai.BadRequestError, match=message):
        api.chat.completions.create(model="optimum", messages=CHAT, stream=stream, extra_body=fields)
