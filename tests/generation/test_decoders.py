"""Decoders in each spelling against ONNX Runtime, and against themselves under load."""

import functools

import pytest

import inferloom
from inferloom.budget import LEDGER
from inferloom.generation import Generator, Limits, NotADecoderError, Stream
from tests.generation.networks import (
    VOCABULARY,
    Greedy,
    decoder,
    generate,
    greedy_by_onnx_runtime,
    load_decoder,
    prompt,
)
from tests.runtime.harness import assert_close, build
from tests.server.calls import eventually

loaded = functools.cache(lambda spelling: load_decoder(decoder(spelling)))


@pytest.mark.parametrize(
    ("spelling", "reason"),
    [
        ("grouped", ""),
        ("spelt out", ""),
        ("eager", ""),
        ("unfused", "does not go straight"),
        ("bidirectional", "is not causal"),
    ],
)
def test_logits_are_those_of_onnx_runtime(spelling, reason):
    assert reason in loaded(spelling).reason and bool(reason) == bool(loaded(spelling).reason)
    prompts = [prompt(1), prompt(62), prompt(500)]
    for tokens, rows in zip(prompts, generate(loaded(spelling), prompts, 6), strict=True):
        assert_close({"logits": rows}, {"logits": greedy_by_onnx_runtime(decoder(spelling), tokens, 6)}, 1e-4)


@pytest.mark.parametrize("spelling", ["grouped", "spelt out", "quantised", "unfused"])
def test_logits_keep_their_bits_in_a_crowd_after_a_prefix_hit_and_after_preemption(spelling):
    prompts = [prompt(128) + prompt(length, seed) for seed, length in enumerate([0, 1, 9, 60, 63, 130])]
    alone = [generate(loaded(spelling), [tokens], 70)[0] for tokens in prompts]
    generator = Generator(loaded(spelling), Limits(token_budget=17, max_cache_tokens=64 * 11))
    for _ in range(2):
        for rows, expected in zip(generate(generator, prompts, 70), alone, strict=True):
            assert rows.tobytes() == expected.tobytes()
    assert generator.counts.preemptions and bool(generator.counts.reused_tokens) == (spelling != "unfused")
    assert generator.pool.used == 0


def test_a_second_turn_computes_only_what_is_new_and_closing_frees_the_cache():
    generator = Generator(loaded("grouped"), Limits())
    before, first = LEDGER.held["kv_cache"], prompt(200, 7)
    (rows,) = generate(generator, [first], 70)
    computed = generator.counts.computed_tokens
    generate(generator, [[*first, *rows.argmax(1).tolist(), *prompt(10)]], 1)
    assert generator.counts.computed_tokens - computed == 280 - 256
    assert LEDGER.held["kv_cache"] - before == 4 * generator.pool.page_bytes
    generator.close()
    eventually(lambda: LEDGER.held["kv_cache"] == before)


def test_a_stream_that_fails_harms_no_other():
    generator, failing = Generator(loaded("grouped"), Limits()), Greedy(9)
    # It runs past the table of rotary angles.
    generator.submit(Stream(prompt(1022), failing))
    (rows,) = generate(generator, [prompt(5)], 30)
    assert failing.ended.wait(60) and "index 1024 is out of range" in str(failing.errors[0]) and len(failing.rows) == 3
    assert rows.tobytes() == generate(loaded("grouped"), [prompt(5)], 30)[0].tobytes()
    with pytest.raises(inferloom.Error, match=f"token id {VOCABULARY}, outside the vocabulary"):
        generator.submit(Stream([1, VOCABULARY], Greedy(1)))


def test_an_encoder_is_not_a_decoder():
    with pytest.raises(NotADecoderError, match="does not take input_ids and past"):
        load_decoder(build("logits = Cast<to=1>(input_ids)", {"input_ids": "int64[b,s]"}))
