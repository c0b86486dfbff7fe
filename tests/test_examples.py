"""The digit classifier that `make run` serves. The examples that download networks are tested in models/."""

import json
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
def client():
    with serve(MODEL) as server, Client(server.address) as client:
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


def test_the_file_is_small_and_holds_no_stack_traces():
    content = MODEL.read_bytes()
    assert len(content) < 200_000
    assert b"stack_trace" not in content
    assert b".py" not in content
