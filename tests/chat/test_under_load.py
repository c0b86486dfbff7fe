"""What users report of other servers, and what a server does when it is full or its clients misbehave."""

import asyncio
import json
import socket
from contextlib import ExitStack

import grpc
import pytest

from inferloom_client import AsyncClient, InferloomError
from tests.chat import tiny
from tests.chat.calls import STALLED_TOKENS, stalled, text, tokens, wait_for
from tests.generation.networks import prompt

SEEDED = {"temperature": 1.5, "top_p": 0.9, "repetition_penalty": 1.1, "seed": 7}


def together(server, model, prompts, **options):
    async def one(client, ids):
        return tokens([piece async for piece in client.generate(model, ids, ignore_eos=True, **options)])

    async def run():
        async with AsyncClient(server.address) as client:
            return await asyncio.gather(*(one(client, ids) for ids in prompts))

    return asyncio.run(run())


def is_idle(server, model):
    names = "kv_pages_used", "generations_running", "generations_waiting"
    return not any(server.metric(f"inferloom_{name}", model=model) for name in names)


def generated(server, model):
    return server.metric("inferloom_generated_tokens_total", model=model)


@pytest.mark.parametrize("options", [{}, SEEDED], ids=["greedy", "seeded"])
def test_the_same_tokens_alone_in_a_crowd_after_a_prefix_hit_and_after_preemption(server, client, options):
    prompts, options = [prompt(100 + n, 100 * len(options) + n) for n in range(8)], {"max_tokens": 100, **options}
    alone = [[*client.generate("optimum", ids, ignore_eos=True, **options)] for ids in prompts]
    assert [pieces[-1].cached_tokens for pieces in alone] == [0] * 8
    hits = server.metric("inferloom_prefix_hit_tokens_total", model="optimum")
    assert together(server, "optimum", prompts, **options) == [*map(tokens, alone)]
    assert server.metric("inferloom_prefix_hit_tokens_total", model="optimum") == hits + 8 * 64
    preemptions = server.metric("inferloom_preemptions_total", model="cramped")
    assert together(server, "cramped", prompts, **options) == [*map(tokens, alone)]
    assert server.metric("inferloom_preemptions_total", model="cramped") > preemptions


def test_a_client_that_leaves_stops_its_stream_and_memory_follows_use(server):
    before = generated(server, "genai")
    with stalled(server, "genai", [1]):
        assert 0 < server.metric("inferloom_kv_pages_used", model="genai") < tiny.CONTEXT // 64
    wait_for(lambda: is_idle(server, "genai"))
    assert generated(server, "genai") - before < STALLED_TOKENS
    wait_for(lambda: server.metric("inferloom_unsent_reply_bytes") == server.metric("inferloom_queued_bytes") == 0)


@pytest.mark.parametrize("stream", [False, True])
def test_an_http_client_that_leaves_stops_its_stream(server, stream):
    def cancelled():
        return server.metric("inferloom_requests_total", model="bare", outcome="cancelled")

    before, count = generated(server, "bare"), cancelled()
    body = json.dumps({"model": "bare", "prompt": [1], "max_tokens": 1000, "ignore_eos": True, "stream": stream})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    with ExitStack() as connections:
        for _ in range(16):
            connection = connections.enter_context(socket.create_connection(server.http_address.split(":")))
            connection.sendall((head + body).encode())
        wait_for(lambda: server.metric("inferloom_generations_running", model="bare") == 16)
    wait_for(lambda: is_idle(server, "bare") and cancelled() == count + 16)
    assert generated(server, "bare") - before < 16 * 1000


def test_a_slow_reader_holds_up_only_its_own_stream_which_outlasts_a_reload(server, client, folder):
    before = generated(server, "reloaded")
    with stalled(server, "reloaded", [2]) as (first, rest):
        expected = tokens(client.generate("reloaded", [2], max_tokens=STALLED_TOKENS, ignore_eos=True))
        assert generated(server, "reloaded") - before < 2 * STALLED_TOKENS
        client.load("reloaded", folder / "reloaded/model.onnx")
        assert tokens(client.generate("reloaded", [2], max_tokens=5, ignore_eos=True)) == expected[:5]
        assert tokens([first, *rest]) == expected
    wait_for(lambda: server.metric("inferloom_kv_pages_cached", model="reloaded") == 0)


def test_waiting_streams_are_bounded(server, client):
    with ExitStack() as streams:
        for token in range(3):
            streams.enter_context(stalled(server, "narrow", [token]))
        with pytest.raises(InferloomError, match="--max-queue") as refusal:
            list(client.generate("narrow", "a"))
        assert refusal.value.code == grpc.StatusCode.UNAVAILABLE
    wait_for(lambda: is_idle(server, "narrow"))
    assert tokens(client.generate("narrow", "a", max_tokens=1))


def test_a_long_prompt_is_read_in_chunks_and_another_stream_gets_a_token_in_every_step(server, client):
    def steps():
        return server.metric("inferloom_generation_steps_total", model="genai")

    before = steps()
    assert len(tokens(client.generate("genai", prompt(tiny.CONTEXT - 1, 1), max_tokens=9))) == 1
    assert steps() - before == 3
    short = client.generate("genai", [3], max_tokens=1000, ignore_eos=True)
    first = next(short)
    list(client.generate("genai", prompt(tiny.CONTEXT - 1, 2)))
    assert len(tokens([first, *short])) == 1000
    # If the short one has ended first, the prompt takes its three steps alone.
    assert steps() - before - 3 <= 1000 + 3


@pytest.mark.parametrize("model", ["optimum", "genai"])
def test_the_second_turn_of_a_chat_computes_only_what_is_new(server, client, model):
    chat = [{"role": "user", "content": "Tell me a story. " * 12}]
    first = [*client.generate(model, messages=chat, max_tokens=150, logit_bias=tiny.LETTERS)]
    chat += [{"role": "assistant", "content": text(first)}, {"role": "user", "content": "And then?"}]
    before = server.metric("inferloom_computed_tokens_total", model=model)
    (second,) = client.generate(model, messages=chat, max_tokens=1)
    assert second.cached_tokens == (first[-1].prompt_tokens + 149) // 64 * 64
    computed = server.metric("inferloom_computed_tokens_total", model=model) - before
    assert computed == len(tiny.chat_ids(chat)) - second.cached_tokens


def test_a_deadline_ends_a_stream(server, client):
    with pytest.raises(InferloomError) as failure:
        list(client.generate("bare", [1], max_tokens=1000, ignore_eos=True, timeout=0.02))
    assert failure.value.code == grpc.StatusCode.DEADLINE_EXCEEDED
    wait_for(lambda: is_idle(server, "bare"))
