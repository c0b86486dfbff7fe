"""The digit classifier that `make run` serves. The examples that download networks are tested in models/."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.accuracy import require_close
from benchmarks.peers import onnx_runtime
from inferloom_client import Client
from tests.server_process import serve

DIGITS = Path(__file__).parents[1] / "examples" / "digits"
MODEL = DIGITS / "digits.onnx"


@pytest.fixture(scope="module")
def server():
    with serve(DIGITS) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with Client(server.address) as client:
        yield client


def test_the_held_out_seven_is_a_seven(client):
    probabilities = client.infer("digits", json.loads((DIGITS / "seven.json").read_text()))["probabilities"]
    assert probabilities.shape == (1, 10)
    assert probabilities[0, 7] > 0.99


@pytest.mark.parametrize("batch", [1, 5, 64])
def test_digits_match_onnx_runtime(client, batch):
    # Noise leaves the classifier unsure, so a wrong score is not hidden by a saturated softmax.
    feeds = {"image": np.random.default_rng(batch).integers(0, 17, (batch, 1, 8, 8)).astype(np.float32)}
    require_close(client.infer("digits", feeds), onnx_runtime(MODEL, threads=1)(feeds))


def example(name, server):
    words = [sys.executable, DIGITS.parent / name, "--server", server.address]
    return subprocess.check_output(words, text=True).splitlines()


def test_inner_embeddings_pair_the_digits(server):
    lines = [line.split(" (")[0] for line in example("inner_embeddings.py", server)]
    assert lines == [f"bold {digit} is most like slim {digit}" for digit in ("seven", "one", "zero")]


def test_a_swapped_head_reads_signs(server):
    assert example("swap_head.py", server)[1:] == [
        "As signs: plus cross box",
        "That run computed only node_linear_1 and node_softmax",
    ]


def test_streamed_rows_give_onnx_runtimes_guesses(server):
    peer, memory, guesses = onnx_runtime(DIGITS / "rows.onnx", threads=1), np.zeros((1, 32), np.float32), []
    for row in np.float32(json.loads((DIGITS / "seven.json").read_text())["image"]).reshape(8, 1, 8):
        probabilities, memory = peer({"row": row, "memory": memory}).values()
        guesses.append(f"{probabilities.argmax()} ({probabilities.max():.0%})")
    assert [line.split("|  ")[-1] for line in example("streaming_rows.py", server)] == guesses
    assert guesses[-1].startswith("7")


@pytest.mark.parametrize("name", ["digits.onnx", "rows.onnx"])
def test_the_file_is_small_and_holds_no_stack_traces(name):
    content = (DIGITS / name).read_bytes()
    assert len(content) < 200_000
    assert b"stack_trace" not in content
    assert b".py" not in content
