"""Tokens from SmolLM2 through a server, against llama-server, onnxruntime-genai and OpenVINO GenAI."""

import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import count, pairwise

import numpy as np

from benchmarks import generation_peers, inputs
from benchmarks.generation_peers import STREAMS, Generate
from benchmarks.report import Row, Section
from benchmarks.servers import MODEL, OURS
from benchmarks.settings import Settings
from benchmarks.timing import in_turns, seconds
from benchmarks.tools import FILES
from inferloom_client import Client
from tests.server_process import serve

PRECISIONS = {"smollm-genai-int4": "int4", "smollm-genai": "fp32"}

_PROMPT, _NEW, _LONG_CONTEXT, _LONG_PROMPT = 128, 64, 2048, 2000
_PAUSE_SECONDS = 0.2
_UNCACHED_BYTES = 2**30

# Gives a prompt of some length, which starts as no earlier one did.
Prompts = Callable[[int], list[int]]


def measure(settings: Settings) -> Iterator[Row]:
    for name in settings.networks:
        yield from _compare(name, settings)


def _compare(name: str, settings: Settings) -> Iterator[Row]:
    file, precision, threads, numbers = FILES[name].path(), PRECISIONS[name], max(settings.threads), count(1)

    def prompt(length: int) -> list[int]:
        return inputs.prose(file.with_name("tokenizer.json"), length, chapter=next(numbers))

    with ExitStack() as stack:
        peers = generation_peers.contestants(precision, threads) if settings.has_peers else {}
        contestants = {peer: stack.enter_context(starting) for peer, starting in peers.items()}
        server = stack.enter_context(serve(f"{MODEL}={file}", *settings.server_flags))
        stream = partial(_stream, stack.enter_context(Client(server.address)))
        contestants[OURS] = generation_peers.served(stream)

        warming = [prompt(_PROMPT) for _ in range(STREAMS)]
        tokens = {each: generate(warming, 4).tokens for each, generate in contestants.items()}
        assert precision != "fp32" or all(each == tokens[OURS] for each in tokens.values()), tokens
        runs = in_turns(contestants, partial(_turn, prompt=prompt), settings.rounds)
        rates = {
            each: {key: statistics.median(run[key] for run in its) for key in its[0]} for each, its in runs.items()
        }
        for each, generate in contestants.items():
            rates[each][f"decode at {_LONG_CONTEXT:,}"] = _alone(generate, prompt(_LONG_CONTEXT))["decode"]
        gap, reading = _longest_gap(stream, prompt)

    limit = _memory_bandwidth(threads) / file.with_name("model.onnx.data").stat().st_size
    for each, its in rates.items():
        cells = {column: f"{rate:.1f}" for column, rate in its.items()}
        yield {
            "contestant": f"{each} {precision}",
            **cells,
            "decode of limit": f"{its['decode'] / limit:.0%} of {limit:.0f}",
            "longest gap": f"{gap * 1e3:.0f} ms, {gap / reading:.1%} of {reading:.1f} s" if each == OURS else "",
        }
    if peers:
        gains = {key: f"{rate / max(rates[peer][key] for peer in peers):.2f}" for key, rate in rates[OURS].items()}
        yield {"contestant": f"speed-up {precision}", **gains}


def _stream(client: Client, prompt: list[int], tokens: int) -> Iterator[list[int]]:
    for piece in client.generate(MODEL, prompt, max_tokens=tokens, temperature=0, ignore_eos=True):
        yield piece.token_ids
    assert piece.generated_tokens == tokens, piece


def _turn(generate: Generate, prompt: Prompts) -> dict[str, float]:
    alone = _alone(generate, prompt(_PROMPT))
    return alone | {"eight": STREAMS * _NEW / generate([prompt(_PROMPT) for _ in range(STREAMS)], _NEW).last}


def _alone(generate: Generate, prompt: list[int]) -> dict[str, float]:
    time.sleep(_PAUSE_SECONDS)
    first, last, _ = generate([prompt], _NEW)
    return {"prompt": len(prompt) / first, "decode": (_NEW - 1) / (last - first)}


def _longest_gap(stream: Callable[[list[int], int], Iterator[list[int]]], prompt: Prompts) -> tuple[float, float]:
    """Between a running stream's tokens while a long prompt is read, and that prompt's time to its first token."""
    long, running = prompt(_LONG_PROMPT), stream(prompt(_PROMPT), _LONG_PROMPT)
    next(running)
    times = [time.perf_counter()]
    with ThreadPoolExecutor(1) as other:
        reading = other.submit(seconds, lambda: list(stream(long, 1)))
        while not reading.done():
            next(running)
            times.append(time.perf_counter())
    return max(later - earlier for earlier, later in pairwise(times)), reading.result()


def _memory_bandwidth(threads: int) -> float:
    """The most bytes that so many threads read in a second."""
    parts = [np.ones(_UNCACHED_BYTES // threads, np.uint8) for _ in range(threads)]
    with ThreadPoolExecutor(threads) as readers:
        return _UNCACHED_BYTES / min(seconds(lambda: list(readers.map(np.max, parts))) for _ in range(5))


SECTION = Section(
    f"SmolLM2-135M-Instruct in tokens a second: prompts of {_PROMPT} tokens, and {_NEW} greedy tokens after each",
    "Eight: so many requests at once, with their prompts' time. Speed-up: ours divided by the best peer's in that "
    "column. Limit: the measured memory bandwidth divided by the size of our file's weights. Longest gap: of a running "
    f"stream while a prompt of {_LONG_PROMPT:,} tokens is read, and its share of that prompt's time.",
    measure,
    tuple(PRECISIONS),
)
