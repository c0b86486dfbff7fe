"""Networks of many kinds and from several exporters, through a server, against ONNX Runtime."""

import contextlib

import numpy as np
import pytest

import inferloom
from benchmarks import inputs, kokoro, networks
from benchmarks.accuracy import require_same_bits
from benchmarks.workloads import judge, workloads
from inferloom_client import Client
from tests.server_process import serve

pytestmark = pytest.mark.models


def two_sentences():
    feeds = inputs.piper_phonemes(12, seed=1)
    return feeds | {"input": feeds["input"].repeat(2, 0), "input_lengths": np.array([27, 15])}


def padded_prompts():
    feeds = inputs.decoding(3, 5, 9)
    feeds["attention_mask"][1, :4] = 0
    return feeds


# Requests of other shapes than those that are timed.
MORE = {
    "minilm-int8": lambda: [inputs.text(1, 7), inputs.text(3, 37, padded=True)],
    "piper": lambda: [inputs.piper_phonemes(1), two_sentences()],
    "kokoro": lambda: [inputs.kokoro_phonemes(12, seed=1)],
    "distilgpt2": lambda: [inputs.decoding(1, 1, 0), padded_prompts()],
    "whisper": lambda: [inputs.noise("input_features", 2, 80, 3000)],
    "mobilenet": lambda: [inputs.images(3)],
    "unet": lambda: [inputs.noise("pixel_values", 2, 3, 40, 72)],
    "ocr-detector": lambda: [inputs.written_lines(96, 352)],
    "ocr-reader": lambda: [inputs.written_lines(48, 555)],
    "ocr-angle": lambda: [inputs.noise("x", 3, 3, 48, 192)],
    "magika": lambda: [inputs.file_bytes(3)],
    "basic-pitch": lambda: [inputs.noise("serving_default_input_2:0", 2, 43844, 1)],
}


@contextlib.contextmanager
def served(name, file=None):
    with serve(f"{name}={file or networks.path(name)}") as server, Client(server.address) as client:
        yield lambda feeds: client.infer(name, feeds, timeout=120)


@pytest.mark.parametrize("name", networks.OTHERS)
def test_answers(name):
    with contextlib.ExitStack() as servers:
        infer = servers.enter_context(served(name))
        is_cut = name == "kokoro"
        check = kokoro.judge(servers.enter_context(served(name, kokoro.cut_file()))) if is_cut else judge(name)
        for feeds in (*workloads(name).values(), *MORE[name.removesuffix("-torchscript")]()):
            check(feeds, infer(feeds))


@pytest.mark.parametrize("name", ["distilgpt2", "distilgpt2-torchscript"])
def test_decoding_with_the_cache_that_it_gave(name):
    check, feeds = judge(name), inputs.decoding(1, 6, 0)
    with served(name) as infer:
        for past in range(6, 10):
            check(feeds, answer := infer(feeds))
            feeds = inputs.decoding(1, 1, past) | {"input_ids": answer["logits"][:, -1:].argmax(-1)}
            feeds |= {key: answer[key.replace("past", "present")] for key in feeds if key.startswith("past")}


def test_speech_of_different_lengths_batches():
    network = inferloom.load(networks.path("piper"))
    requests = [inputs.piper_phonemes(count, seed=count) for count in (3, 20, 9)]
    require_same_bits(network.run_batch(requests), [network.run(feeds) for feeds in requests])
