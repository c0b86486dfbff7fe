"""An output's largest elements. test_tritonclient.py has the plain case."""

import asyncio
import threading

import numpy as np
import pytest
from tritonclient.grpc import InferRequestedOutput

from inferloom.rpc.open.classification import _smallest
from inferloom.rpc.open.regions import Regions
from inferloom.rpc.open.requests import GrpcRequest
from inferloom_client.v1.open_inference_pb2 import ModelInferRequest
from tests.protocol.calls import inputs


def top(triton, model, output, count, **arrays):
    result = triton.infer(model, inputs(**arrays), outputs=[InferRequestedOutput(output, class_count=count)])
    return result.as_numpy(output).tolist()


def test_each_row_is_ranked_though_another_tensor_has_one_dimension(triton):
    assert top(triton, "weighted", "p", 1, x=[[1, 5, 2], [9, 0, 0]], weight=[1, 1]) == [
        [b"5.000000:1"],
        [b"9.000000:0"],
    ]
    assert top(triton, "weighted", "p", 1, x=[[1, 5, 2]], weight=[1]) == [b"5.000000:1"]
    assert top(triton, "weighted_batches", "p", 1, x=[[1, 5, 2]], weight=[1]) == [[b"5.000000:1"]]


def test_only_a_line_end_ends_a_label(triton):
    assert [each.decode() for each in top(triton, "labelled", "y", 9, x=[5, 4, 3, 2, 1])] == [
        "5.000000:0:a\fb",
        "4.000000:1:c\u2028d\x85",
        "3.000000:2",
        "2.000000:3:e",
        "1.000000:4",
    ]


def test_a_large_output(triton):
    x = np.random.default_rng(0).permutation(100_000).astype(np.int32)
    assert top(triton, "INT32", "y", 3, x=x) == [b"%d:%d" % (x[index], index) for index in np.argsort(-x)[:3]]


@pytest.mark.parametrize("shape", [(0, 5), (3, 0), (1, 1), (200, 6), (3, 300)])
def test_selection_agrees_with_a_stable_sort_on_ties_and_nan(shape):
    generator = np.random.default_rng(0)
    floats = generator.choice([np.nan, np.nan, -np.inf, np.inf, -0.0, 0.0, 1.0], shape)
    for keys in (floats, generator.integers(0, 4, shape, np.uint8)):
        for count in (1, 2, 5, 6, 299, 2**63 - 1):
            np.testing.assert_array_equal(_smallest(keys, count), np.argsort(keys, kind="stable")[:, :count])


@pytest.mark.parametrize(("size", "is_on_the_loop"), [(1000, True), (100_000, False)])
def test_a_large_output_is_ranked_off_the_event_loop(size, is_on_the_loop):
    class Watched(GrpcRequest):
        def _write(self, *_):
            return threading.current_thread()

        def _finish(self, _, thread):
            return thread

    message = ModelInferRequest(outputs=[{"name": "y", "parameters": {"classification": {"int64_param": 1}}}])
    (request := Watched(Regions(), False, message.SerializeToString())).decode("")
    thread = asyncio.run(request.encode(None, {"y": np.zeros(size)}))
    assert (thread is threading.current_thread()) == is_on_the_loop
