"""The protocol's REST form, through Triton's own client and as plain JSON."""

import json
import uuid

import numpy as np
import pytest
from tritonclient.http import InferenceServerClient, InferInput, InferRequestedOutput
from tritonclient.utils import InferenceServerException, np_to_triton_dtype, shared_memory, triton_to_np_dtype

from tests.protocol.models import DATATYPES
from tests.server import graphs
from tests.server.calls import call

X = np.arange(8, dtype=np.float32).reshape(2, 4)


@pytest.fixture
def triton(open_server):
    with InferenceServerClient(open_server.http_address) as client:
        yield client


def inputs(binary=True, **arrays):
    arrays = {name: np.float32(each) if isinstance(each, list) else each for name, each in arrays.items()}
    return [
        InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(array, binary)
        for name, array in arrays.items()
    ]


def echo(server, datatype, shape, data):
    """`data` is JSON text."""
    body = f'{{"inputs": [{{"name": "x", "datatype": "{datatype}", "shape": {shape}, "data": {data}}}]}}'
    return call(server, f"/v2/models/{datatype}/infer", body.encode())


def test_health_and_metadata(triton):
    assert triton.is_server_live() and triton.is_server_ready() and triton.is_model_ready("dense", "1")
    assert not triton.is_model_ready("dense", "2") and not triton.is_model_ready("absent")
    assert {"binary_tensor_data", "statistics", "sequence"} <= set(triton.get_server_metadata()["extensions"])
    assert triton.get_model_metadata("dense", "1")["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 4]}]
    config = triton.get_model_config("classifier")
    assert (config["max_batch_size"], config["input"][0]["dims"]) == (8, [3])
    assert config["input"][0]["data_type"] == "TYPE_FP32" and "sequence_batching" not in config
    with pytest.raises(InferenceServerException, match=r"\[404\] no model is named 'absent'"):
        triton.get_model_metadata("absent")


@pytest.mark.parametrize("datatype", DATATYPES)
def test_every_type_comes_back_in_either_form(triton, datatype):
    values = [b"", b'"[a],\0', "\u00e9".encode(), b"NaN"] if datatype == "BYTES" else [0, 1, 2, 100]
    for shape in [(2, 2), (3, 0)]:
        x = np.array(values[: np.prod(shape)], triton_to_np_dtype(datatype)).reshape(shape)
        # The client has only the binary form of BF16.
        for sent, wanted in [(True, True), (False, True), (True, False)][: 1 if datatype == "BF16" else 3]:
            y = triton.infer(datatype, inputs(sent, x=x), outputs=[InferRequestedOutput("y", wanted)]).as_numpy("y")
            flat = [each.encode() if isinstance(each, str) else each for each in y.ravel().tolist()]
            assert (y.shape, flat) == (shape, x.ravel().tolist())


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_large_inputs_of_both_forms_keep_every_bit(triton, compression):
    a, b = np.random.default_rng(0).standard_normal((2, 9000, 2), np.float32)
    a[:3, 0] = np.nan, np.inf, -np.inf
    options = {"request_id": "caf\u00e9\n", "request_compression_algorithm": compression}
    for outputs in (None, [InferRequestedOutput("sum", binary_data=False)]):
        result = triton.infer("add", [*inputs(b=b), *inputs(False, a=a)], outputs=outputs, **options)
        np.testing.assert_array_equal(result.as_numpy("sum"), a + b)
        assert (result.get_response()["id"], result.get_response()["model_version"]) == ("caf\u00e9\n", "1")


def test_classification_and_sequences(triton):
    top = [InferRequestedOutput("y", class_count=2)]
    classes = triton.infer("classifier", inputs(x=[[0, 0.25, 3]]), outputs=top).as_numpy("y")
    assert classes.tolist() == [["3.000000:2:caf\u00e9".encode(), b"0.250000:1:bee"]]
    for x, flags, expected in [(2, {"sequence_start": True}, [2, 2]), (3, {"sequence_end": True}, [5, 6])]:
        assert triton.infer("recurrent", inputs(x=[[x]]), sequence_id="r", **flags).as_numpy("y").tolist() == [expected]


def test_statistics(triton):
    (before,) = triton.get_inference_statistics("dense")["model_stats"]
    triton.infer("dense", inputs(x=X))
    (after,) = triton.get_inference_statistics("dense", "1")["model_stats"]
    assert after["inference_stats"]["queue"]["count"] == before["inference_stats"]["queue"]["count"] + 1
    assert len(triton.get_inference_statistics()["model_stats"]) > len(DATATYPES)


def test_the_repository(triton):
    def states():
        return [each["state"] for each in triton.get_model_repository_index() if each["name"] == "all"]

    triton.unload_model("all")
    assert states() == ["UNAVAILABLE"] * 3
    triton.load_model("all")
    assert states() == ["READY"] * 3
    name, files = "an org/caf\u00e9", {"file:3/model.onnx": graphs.scale(5).SerializeToString()}
    triton.load_model(name, config=json.dumps({"backend": "onnxruntime"}), files=files)
    assert triton.infer(name, inputs(x=[1]), "3").as_numpy("y") == 5
    assert triton.get_model_metadata(name)["name"] == name
    triton.unload_model(name)
    assert not triton.is_model_ready(name)


def test_shared_memory(triton):
    handle = shared_memory.create_shared_memory_region("rest", key := f"/inferloom-test-{uuid.uuid4().hex}", 64)
    try:
        triton.register_system_shared_memory("rest", key, 64)
        assert triton.get_system_shared_memory_status() == [{"name": "rest", "key": key, "offset": 0, "byte_size": 64}]
        shared_memory.set_shared_memory_region(handle, [a := X.reshape(4, 2)])
        total = InferRequestedOutput("sum")
        total.set_shared_memory("rest", 32, offset=32)
        shared = InferInput("a", [4, 2], "FP32").set_shared_memory("rest", 32)
        assert triton.infer("add", [shared, *inputs(b=a)], outputs=[total]).get_output("sum")["shape"] == [4, 2]
        assert np.array_equal(shared_memory.get_contents_as_numpy(handle, np.float32, [4, 2], 32), 2 * a)
    finally:
        triton.unregister_system_shared_memory()
        triton.unregister_cuda_shared_memory()
        shared_memory.destroy_shared_memory_region(handle)


@pytest.mark.parametrize(
    ("datatype", "shape", "data", "expected"),
    [
        ("FP32", [2, 2], "[[1, 2.5],\r\n [-3e1, 4]]", [1, 2.5, -30, 4]),
        ("FP32", [2, 0], "[[], []]", []),
        ("FP64", [2], "[0.1, -Infinity]", [0.1, -np.inf]),
        ("BF16", [1], "[1.5]", [1.5]),
        ("UINT64", [1], "[18446744073709551615]", [2**64 - 1]),
        ("BYTES", [2, 1], '[["caf\u00e9"], ["caf\\u00e9 \\"NaN\\""]]', ["caf\u00e9", 'caf\u00e9 "NaN"']),
    ],
)
def test_data_may_be_flat_or_nested(open_server, datatype, shape, data, expected):
    (output,) = echo(open_server, datatype, shape, data).json["outputs"]
    assert output == {"name": "y", "datatype": datatype, "shape": shape, "data": expected}


@pytest.mark.parametrize(
    ("datatype", "shape", "data", "phrase"),
    [
        ("FP32", [3], "[1, 2]", "the shape [3] has 3 elements, but 2 came"),
        ("FP32", [2**40], "[1]", "but 1 came"),
        ("FP32", [-1], "[1]", "negative dimension"),
        ("FP32", [1], '["1"]', "not all numbers"),
        ("FP32", [2], "[[1], []]", "not all numbers"),
        ("FP32", [1], "[1e39]", "outside the range of float32"),
        ("FP32", [1], "null", "it needs one of data,"),
        ("INT32", [1], "[1.5]", "not all whole numbers"),
        ("UINT8", [1], "[-1]", "outside the range of uint8"),
        ("INT64", [1], f"[{2**70}]", "outside the range of int64"),
        ("BOOL", [1], "[2]", "not all true or false"),
        ("BYTES", [2], '["a", 1]', "not all strings"),
        ("BYTES", [1], '{"a": "b"}', "not all strings"),
        ("BYTES", [1], '["\\ud800"]', "surrogate"),
        ("FLOAT", [1], "[1]", "unknown datatype 'FLOAT'"),
    ],
)
def test_bad_data(open_server, datatype, shape, data, phrase):
    echo(open_server, datatype, shape, data).require(400, phrase)


@pytest.mark.parametrize(
    ("size", "after", "length", "phrase"),
    [
        (4, 3, None, "binary_data_size is 4, and 3 bytes are left"),
        (4, 6, None, "2 bytes after the JSON belong to no input"),
        (8, 8, None, "takes 4 bytes, but 8 came"),
        ("4", 4, None, "binary_data_size is '4'"),
        (4, 4, "-1", "expected the length of the JSON"),
        (4, 4, "999", "but the body has only"),
    ],
)
def test_bad_binary_parts(open_server, size, after, length, phrase):
    tensor = {"name": "x", "datatype": "FP32", "shape": [1], "parameters": {"binary_data_size": size}}
    head = json.dumps({"inputs": [tensor]}).encode()
    headers = {"Inference-Header-Content-Length": length or len(head)}
    call(open_server, "/v2/models/FP32/infer", head + bytes(after), headers).require(400, phrase)
