"""Sentences in and vectors out over HTTP, against llama-server and infinity."""

import json
import random
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack

import numpy as np
from tokenizers import Tokenizer

from benchmarks import http_load, networks, servers, text_peers
from benchmarks.peers import onnx_runtime
from benchmarks.report import Row, Section
from benchmarks.servers import MODEL, OURS, Figures
from benchmarks.settings import Settings
from benchmarks.timing import in_turns, milliseconds, speed_up
from tests.server_process import HTTP, serve

NETWORK, CONNECTIONS = "minilm", 16
PEERS = {"llama-server": text_peers.llama_embedder, "infinity": text_peers.infinity}

_LENGTHS, _SENTENCES = (4, 6, 8, 12, 16, 24, 32, 64), 4096
# In BERT's vocabulary these are the commonest whole words.
_COMMON_IDS = range(2000, 6000)
_WARM_UP_SECONDS, _TURN_SECONDS = 1, 4
# llama.cpp approximates GELU.
_OUR_TOLERANCE, _PEERS_TOLERANCE = 1e-4, 2e-3


def measure(settings: Settings) -> Iterator[Row]:
    if NETWORK not in settings.networks:
        return
    tokenizer, threads = Tokenizer.from_pretrained(text_peers.REPOSITORY).compile(), max(settings.threads)
    words, generator = [word for word in map(tokenizer.id_to_token, _COMMON_IDS) if word.isalpha()], random.Random(0)
    sentences = [" ".join(generator.choices(words, k=generator.choice(_LENGTHS))) for _ in range(_SENTENCES)]
    bodies = [json.dumps({"model": MODEL, "input": each, "encoding_format": "float"}).encode() for each in sentences]

    with ExitStack() as stack:
        urls = {name: stack.enter_context(start(threads, CONNECTIONS)) for name, start in PEERS.items()}
        ours = serve(f"{MODEL}=hf://{text_peers.REPOSITORY}", *HTTP, *settings.server_flags)
        urls[OURS] = stack.enter_context(ours).url
        urls = {name: f"{url}/v1/embeddings" for name, url in urls.items()}
        network = onnx_runtime(networks.path(NETWORK), threads=1)
        for sentence, body in zip(sentences[:8], bodies, strict=False):
            ids = np.array([tokenizer.encode(sentence, padding=None).ids])
            feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
            mean = network(feeds)["last_hidden_state"][0].mean(axis=0)
            for name, url in urls.items():
                tolerance = _OUR_TOLERANCE if name == OURS else _PEERS_TOLERANCE
                np.testing.assert_allclose(_embed(url, body), mean / np.linalg.norm(mean), 0, tolerance, err_msg=name)

        def drive(url: str) -> Figures:
            http_load.drive(url, bodies[::-1], CONNECTIONS, _WARM_UP_SECONDS)
            return http_load.drive(url, bodies, CONNECTIONS, _TURN_SECONDS)

        runs = in_turns(urls, drive, settings.rounds)

    faster = max(PEERS, key=lambda name: servers.typical(runs[name]).per_second)
    gain = speed_up(*([1 / run.per_second for run in runs[name]] for name in (faster, OURS)))
    for name in urls:
        figures = servers.typical(runs[name])
        yield {
            "server": name,
            "requests/s": f"{figures.per_second:.0f}",
            "median": milliseconds(figures.median),
            "p99": milliseconds(figures.p99),
            **(gain if name == OURS else dict.fromkeys(gain, "")),
        }


def _embed(url: str, body: bytes) -> list[float]:
    with urllib.request.urlopen(urllib.request.Request(url, body, {"Content-Type": "application/json"})) as reply:
        return json.load(reply)["data"][0]["embedding"]


SECTION = Section(
    f"FP32 MiniLM embeddings over HTTP: one sentence of 4 to 64 words a request, on {CONNECTIONS} connections",
    "Speed-up: our requests a second divided by the faster peer's. llama-server has kernels built for this processor, "
    "and infinity runs ONNX Runtime.",
    measure,
    (NETWORK,),
)
