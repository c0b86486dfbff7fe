"""Files as mainstream tools write them, through a server, against ONNX Runtime."""

import numpy as np
import pytest

from benchmarks import inputs
from benchmarks.peers import onnx_runtime
from benchmarks.tools import FILES
from benchmarks.tools.language import decoder_feeds, in_floats, token_errors
from inferloom_client import Client
from tests.server_process import serve

# The first file of a tool installs it.
pytestmark = [pytest.mark.models, pytest.mark.timeout(1800)]


@pytest.mark.parametrize("name", FILES)
def test_answers(name):
    file = FILES[name].path()
    with serve(f"{name}={file}", "--backends", "cpu,reference") as server, Client(server.address) as client:
        for feeds in FILES[name].workloads(file).values():
            FILES[name].judge(file, feeds, client.infer(name, feeds, timeout=120))


def test_a_decoder_with_8_bit_activations_is_as_near_the_float_answer_as_onnx_runtime():
    file, ratios = FILES["smollm-genai-int4"].path(), []
    exact, theirs, feeds = in_floats(file), onnx_runtime(file, 1), decoder_feeds(file, 64, 0)
    with serve(f"smol={file}", "--backends", "cpu,reference") as server, Client(server.address) as client:
        for chapter in range(8):
            feeds["input_ids"] = np.array([inputs.prose(file.with_name("tokenizer.json"), 64, chapter=chapter)])
            right = exact(feeds)
            ratios.append(token_errors(client.infer("smol", feeds), right) / token_errors(theirs(feeds), right))
    assert np.exp(np.log(ratios).mean()) < 1.1
