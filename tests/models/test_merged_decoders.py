"""optimum's merged decoders, served as they are, decode from an empty cache."""

import itertools

import pytest

from benchmarks.peers import onnx_runtime
from benchmarks.tools import seq2seq
from inferloom_client import Client
from tests.server_process import serve

pytestmark = [pytest.mark.models, pytest.mark.timeout(1800)]


def tokens(run, first):
    return [feeds["input_ids"].item() for feeds in itertools.islice(seq2seq.greedy_requests(run, first), 8)]


@pytest.mark.parametrize("decoder", seq2seq.FILES, ids=lambda decoder: decoder.name)
def test_the_tokens_are_those_of_onnx_runtime(decoder):
    file = decoder.path()
    first = seq2seq.first_request(file)
    expected = tokens(onnx_runtime(file, 1), first)
    assert len(set(expected)) > 3
    with serve(f"decoder={file}", "--backends", "cpu,reference") as server, Client(server.address) as client:
        assert tokens(lambda feeds: client.infer("decoder", feeds, timeout=120), first) == expected
