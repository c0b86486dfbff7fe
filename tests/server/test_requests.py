"""Awkward but valid requests get exact answers, and wrong ones get an error that names the cause."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper

from inferloom_client.v1 import tensor_pb2
from tests.server import graphs
from tests.server.calls import first_output, floats, refused, request, tensor


def test_a_64_mb_tensor_comes_back_exactly(client):
    x = np.random.default_rng(0).random(16 << 20, np.float32)
    assert client.infer("identity", {"x": x}, timeout=120)["y"].tobytes() == x.tobytes()


@pytest.mark.parametrize("value", [3.0, np.float32(3), np.array(3, np.float32)])
def test_rank_0(client, upload, value):
    result = client.infer(upload(graphs.parse("g (float x) => (float y) { y = Mul(x, x) }")), {"x": value})
    assert (result["y"].shape, result["y"].item()) == ((), 9)
    assert (result.descriptors["y"].user_shape, result.descriptors["y"].size_in_bytes) == ((), 4)


def test_an_input_with_a_zero_dimension(client):
    result = client.infer("dense", {"x": np.zeros((0, 4), np.float32)})
    assert [array.shape for array in result.values()] == [(0, 3), (0, 3)]


def test_a_detector_that_finds_nothing(client, upload):
    name = upload(graphs.parse("g (float[h, w] x) => (int64[2, found] y) { y = NonZero(x) }"))
    assert client.infer(name, {"x": np.zeros((3, 3))})["y"].shape == (2, 0)
    assert client.infer(name, {"x": [[0, 5], [0, 0]]})["y"].tolist() == [[0], [1]]


def test_batch_10_then_2_then_10(client):
    for seed, batch in enumerate([10, 2, 10]):
        x = np.random.default_rng(seed).standard_normal((batch, 4), dtype=np.float32)
        np.testing.assert_allclose(client.infer("dense", {"x": x})["negated"], -x @ graphs.DENSE_WEIGHTS, atol=1e-5)


class OnlyDLPack:
    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


GRID = np.arange(12, dtype=np.float32).reshape(3, 4)
LAYOUTS = {
    "transposed": (GRID.T, GRID.T),
    "fortran": (np.asfortranarray(GRID), GRID),
    "negative stride": (GRID[::-1, ::-2], GRID[::-1, ::-2]),
    "broadcast": (np.broadcast_to(GRID[0], (5, 4)), np.tile(GRID[0], (5, 1))),
    "big-endian": (GRID.astype(">f4"), GRID),
    "list": (GRID.tolist(), GRID),
    "dlpack": (OnlyDLPack(GRID.T), GRID.T),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_is_the_same_as_a_contiguous_array(client, layout):
    given, expected = LAYOUTS[layout]
    np.testing.assert_array_equal(client.infer("identity", {"x": given})["y"], expected, strict=True)


def test_the_client_converts_where_values_survive(client):
    assert client.infer("table", {"ids": np.array([1, 2], np.int32)})["y"].shape == (2, 2)
    assert client.infer("double", {"x": np.array([1.5], np.float64)})["y"].tolist() == [3]
    with refused("INVALID_ARGUMENT", "table", "'ids'", "1.5 does not fit int64"):
        client.infer("table", {"ids": [1.5]})
    with refused("INVALID_ARGUMENT", "double", "'x'", "1e+300 does not fit float32"):
        client.infer("double", {"x": [1e300]})


def test_the_server_converts_nothing(stub):
    with refused("INVALID_ARGUMENT", "table: input 'ids' is int32 [1]; expected int64 [n]"):
        stub.Infer(request("table", tensor("ids", np.array([1], np.int32))))
    with refused("INVALID_ARGUMENT", "double: input 'x' is float64 [1]; expected float32 [n]"):
        stub.Infer(request("double", tensor("x", [1.0])))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_16_bit_float_comes_back_exactly(client, upload, dtype):
    x = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    y = client.infer(upload(graphs.identity(helper.np_dtype_to_tensor_dtype(x.dtype), ["n"])), {"x": x})["y"]
    assert (y.dtype, y.tobytes()) == (x.dtype, x.tobytes())


def test_strings_come_back_exactly(client, upload):
    texts = [["", "naïve 東京 🙂"], ["a\0b", "ends\0"]]
    result = client.infer(upload(graphs.identity(TensorProto.STRING, ["n", 2])), {"x": texts})
    assert result["y"].tolist() == texts
    assert result.descriptors["y"].size_in_bytes == -1


PAIR = np.ones((1, 2), np.float32)
B = tensor("b", PAIR)
WRONG_INPUTS = {
    "too few bytes": ([tensor("a", PAIR, data=b"1234"), B], ["'a'", "takes 8 bytes, but 4 came"]),
    "too many bytes": ([tensor("a", PAIR, data=bytes(9)), B], ["'a'", "takes 8 bytes, but 9 came"]),
    "a terabyte claimed": ([tensor("a", PAIR, user_shape=[2**37, 2]), B], ["'a'", "but 8 came"]),
    "negative dimension": ([tensor("a", PAIR, user_shape=[-1, 2]), B], ["'a'", "negative"]),
    "overflow to zero": ([tensor("a", PAIR, user_shape=[2**62, 4], data=b""), B], ["'a'", "too large"]),
    "huge but empty": ([tensor("a", PAIR, user_shape=[0, 2**62, 2**62], data=b""), B], ["'a'", "too large"]),
    "two sizes that do not fit": (
        [tensor("a", PAIR.repeat(3, 0)), tensor("b", PAIR.repeat(2, 0))],
        ["do not broadcast", "'batch' is 3 in input 'a' but 2 in input 'b'"],
    ),
    "wrong static size": ([tensor("a", np.ones((1, 3), np.float32)), B], ["'a'", "[1, 3]", "[batch, 2]"]),
    "wrong rank": ([tensor("a", PAIR[0]), B], ["'a'", "[2]", "[batch, 2]"]),
    "missing": ([B], ["'a' is missing"]),
    "repeated": ([tensor("a", PAIR), B, B], ["'b' is given twice"]),
    "misspelt": ([tensor("aa", PAIR), B], ["'aa'", "'a'"]),
    "no name": ([tensor("", PAIR), B], ["tensor_name"]),
    "no type": ([tensor("a", PAIR, data_type=0), B], ["'a'", "data_type"]),
    "unknown type": ([tensor("a", PAIR, data_type=99), B], ["'a'", "99"]),
    "no descriptor": ([tensor_pb2.Tensor(data=b"1234"), B], ["data_type"]),
    "unknown format": ([tensor("a", PAIR, format="NCHW"), B], ["'a'", "'NCHW'", "HWC8"]),
    "another stride": ([tensor("a", PAIR, stride=[1, 1]), B], ["'a'", "stride"]),
}


@pytest.mark.parametrize("case", WRONG_INPUTS)
def test_a_wrong_input_is_named_and_the_next_request_works(stub, case):
    inputs, phrases = WRONG_INPUTS[case]
    with refused("INVALID_ARGUMENT", "add: ", *phrases):
        stub.Infer(request("add", *inputs))
    assert first_output(stub.Infer(request("add", tensor("a", PAIR), B))) == [2, 2]


def test_two_sizes_under_one_name_that_do_fit(client):
    (total,) = client.infer("add", {"a": PAIR.repeat(3, 0), "b": PAIR}).values()
    assert total.tolist() == [[2, 2]] * 3


@pytest.mark.parametrize("method", ["Infer", "Describe", "Unload"])
def test_bytes_that_are_no_message(channel, method):
    with refused("INVALID_ARGUMENT", f"not a valid inferloom.v1.{method}Request"):
        channel.unary_unary(f"/inferloom.v1.InferenceService/{method}")(b"\xff" * 100)


def test_an_unknown_model_version_or_output(client, stub):
    with refused("NOT_FOUND", "'duoble'", "double"):
        client.infer("duoble", {"x": [1]})
    with refused("NOT_FOUND", "double", "no version 7"):
        client.infer("double", {"x": [1]}, version=7)
    with refused("INVALID_ARGUMENT", "'positiv'", "'positive'"):
        client.infer("dense", {"x": GRID}, outputs=["positiv"])
    with refused("NOT_FOUND", "no model is named"):
        stub.Infer(request("é" * 100_000))


@pytest.mark.parametrize("name", ["org/model", "../../escaped", "a b;$(c)", "模型"])
def test_names_stay_text(server, client, upload, name):
    names = ("a/b:0", '"; } @0 %s \\')
    model = graphs.identity(shape=["n"], names=names)
    model.graph.node[0].op_type = "Neg"
    upload(model, name)
    assert client.infer(name, {names[0]: [1]}, outputs=[names[1]])[names[1]].tolist() == [-1]
    assert client.describe(name, {names[0]: (5,)}).outputs[0].user_shape == (5,)
    assert server.metric("inferloom_requests_total", model=name, outcome="ok") == 1


def test_a_supplied_initializer_wins_over_constant_folding(client, upload):
    text = "g (float[2] bias, float[2] x) => (float[2] y) { twice = Add(bias, bias) y = Add(x, twice) }"
    name = upload(graphs.parse(text, bias=floats(1, 2)))
    assert [(each.tensor_name, each.optional) for each in client.describe(name).inputs] == [
        ("x", False),
        ("bias", True),
    ]
    assert client.infer(name, {"x": [0, 0]})["y"].tolist() == [2, 4]
    assert client.infer(name, {"x": [0, 0], "bias": [10, 20]})["y"].tolist() == [20, 40]
    assert client.infer(name, {"x": [0, 0]})["y"].tolist() == [2, 4]


@pytest.mark.parametrize("token", [10, -11, 2**62])
def test_an_out_of_range_token_names_the_layer(client, token):
    with refused("INVALID_ARGUMENT", "table: ", "embed"):
        client.infer("table", {"ids": [0, token]})
    assert client.infer("table", {"ids": [9]})["y"].tolist() == [[1, 1]]


FORKING = """
import os, signal, sys
from inferloom_client import Client, InferloomError

def in_child(client):
    if os.fork() == 0:
        signal.alarm(60)
        try:
            print(client.infer("double", {"x": [2]})["y"], flush=True)
        except InferloomError as error:
            print(error.code.name, flush=True)
        client.close()
        os._exit(0)
    assert os.wait()[1] == 0

client = Client(sys.argv[1])
in_child(client)
client.list()
in_child(client)
in_child(Client(sys.argv[1]))
print(client.infer("double", {"x": [3]})["y"])
"""


def test_after_a_fork_the_client_works_or_raises(server):
    output = subprocess.check_output([sys.executable, "-c", FORKING, server.address], text=True, timeout=120)
    assert output.split() == ["[4.]", "FAILED_PRECONDITION", "FAILED_PRECONDITION", "[6.]"]
