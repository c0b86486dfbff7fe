import asyncio
import os
import queue
import time
import uuid

import numpy as np
import pytest
from tritonclient.grpc import InferenceServerClient, InferInput, InferRequestedOutput, aio
from tritonclient.utils import shared_memory, triton_to_np_dtype

from tests.protocol.calls import inputs, refused, streaming
from tests.protocol.models import DATATYPES
from tests.server import graphs
from tests.server.gated import HOLD, Gate
from tests.server_process import serve

X = np.arange(8, dtype=np.float32).reshape(2, 4)


def test_health_and_metadata(triton):
    assert triton.is_server_live() and triton.is_server_ready() and triton.is_model_ready("dense", "1")
    assert not triton.is_model_ready("dense", "2") and not triton.is_model_ready("absent")
    assert {"statistics", "system_shared_memory"} <= set(triton.get_server_metadata().extensions)
    metadata = triton.get_model_metadata("dense", as_json=True)
    assert metadata["versions"] == ["1"]
    assert metadata["inputs"] == [{"name": "x", "datatype": "FP32", "shape": ["-1", "4"]}]
    config = triton.get_model_config("dense").config
    assert config.max_batch_size > 0 and config.input[0].dims == [4]
    with refused("NOT_FOUND", "no model is named 'absent'"):
        triton.get_model_metadata("absent")


@pytest.mark.parametrize("datatype", DATATYPES)
@pytest.mark.parametrize("shape", [(2, 2), (3, 0)])
def test_every_type_comes_back(triton, datatype, shape):
    values = [b"", b"a\0b", "\u00e9".encode(), b"text"] if datatype == "BYTES" else [0, 1, 2, 100]
    x = np.array(values[: np.prod(shape)], triton_to_np_dtype(datatype)).reshape(shape)
    y = triton.infer(datatype, inputs(x=x)).as_numpy("y")
    assert y.shape == shape and y.tolist() == x.tolist()


def test_large_inputs_keep_their_order(triton):
    a, b = np.random.default_rng(0).random((2, 2**20, 2), np.float32)
    result = triton.infer("add", inputs(b=b, a=a), request_id="caf\u00e9")
    assert np.array_equal(result.as_numpy("sum"), a + b)
    assert (result.get_response().id, result.get_response().model_version) == ("caf\u00e9", "1")


def test_chosen_outputs(triton):
    assert [each.name for each in triton.infer("dense", inputs(x=X)).get_response().outputs] == ["positive", "negated"]
    result = triton.infer("dense", inputs(x=X), outputs=[InferRequestedOutput("negated")])
    assert result.as_numpy("positive") is None
    np.testing.assert_allclose(result.as_numpy("negated"), -(X @ graphs.DENSE_WEIGHTS), rtol=1e-5)


def test_a_scalar_travels_as_one_element(triton):
    assert triton.get_model_metadata("scalar").inputs[0].shape == [1]
    assert triton.infer("scalar", inputs(x=[7])).as_numpy("y").tolist() == [7]


def test_classification(triton):
    top = [InferRequestedOutput("y", class_count=2)]
    assert triton.infer("classifier", inputs(x=[[0, 0.25, 3], [1, 1, -1]]), outputs=top).as_numpy("y").tolist() == [
        ["3.000000:2:caf\u00e9".encode(), b"0.250000:1:bee"],
        [b"1.000000:0:ant", b"1.000000:1:bee"],
    ]
    x = np.array([[0, 255], [7, 1]], np.uint8)
    assert triton.infer("UINT8", inputs(x=x), outputs=top).as_numpy("y").tolist() == [b"255:1", b"7:2"]


def test_callbacks_and_asyncio(triton, open_server):
    replies = queue.Queue()
    triton.async_infer("FP32", inputs(x=[1]), lambda result, error: replies.put(result))
    assert replies.get(timeout=60).as_numpy("y") == 1

    async def many():
        async with aio.InferenceServerClient(open_server.address) as client:
            return await asyncio.gather(*(client.infer("FP32", inputs(x=[index] * index)) for index in range(1, 30)))

    assert [each.as_numpy("y").tolist() for each in asyncio.run(many())] == [[index] * index for index in range(1, 30)]


def test_a_stream_outlives_an_error(triton):
    with streaming(triton) as reply:
        triton.async_stream_infer("absent", inputs(x=[1]), request_id="first")
        triton.async_stream_infer("FP32", inputs(x=[2]), request_id="second", enable_empty_final_response=True)
        assert "[request id: first] no model is named 'absent'" in str(reply()[1])
        result, _ = reply()
    assert result.as_numpy("y") == 2 and result.get_response().id == "second"
    assert result.get_response().parameters["triton_final_response"].bool_param


def test_statistics_count_each_request(triton):
    (before,) = triton.get_inference_statistics("dense").model_stats
    for _ in range(3):
        triton.infer("dense", inputs(x=X))
    with refused("INVALID_ARGUMENT", r"expected float32 \[batch, 4\]"):
        triton.infer("dense", inputs(x=[1]))
    (after,) = triton.get_inference_statistics("dense", "1").model_stats
    assert (after.inference_count - before.inference_count, after.execution_count - before.execution_count) == (3, 3)
    for name, count in {"success": 3, "fail": 1, "queue": 3, "compute_infer": 3}.items():
        assert getattr(after.inference_stats, name).count - getattr(before.inference_stats, name).count == count
    assert after.inference_stats.success.ns > after.inference_stats.compute_infer.ns > 0
    assert len(triton.get_inference_statistics().model_stats) > len(DATATYPES)


@pytest.fixture
def region(triton):
    key = f"/inferloom-test-{uuid.uuid4().hex}"
    handle = shared_memory.create_shared_memory_region("data", key, 4 << 20)
    triton.register_system_shared_memory("data", key, (4 << 20) - 64, offset=64)
    yield key, handle
    triton.unregister_system_shared_memory()
    triton.unregister_cuda_shared_memory()
    assert not triton.get_system_shared_memory_status().regions
    shared_memory.destroy_shared_memory_region(handle)


def shared_add(triton, b, room):
    a = InferInput("a", list(b.shape), "FP32").set_shared_memory("data", b.nbytes)
    total = InferRequestedOutput("sum")
    total.set_shared_memory("data", room, offset=2 << 20)
    return triton.infer("add", [a, *inputs(b=b)], outputs=[total])


@pytest.mark.parametrize("rows", [3, 2**17])
def test_shared_memory(triton, region, rows):
    key, handle = region
    a, b = np.random.default_rng(0).random((2, rows, 2), np.float32)
    shared_memory.set_shared_memory_region(handle, [a], offset=64)
    reply = shared_add(triton, b, b.nbytes).get_response()
    assert reply.raw_output_contents == [b""]
    total = shared_memory.get_contents_as_numpy(handle, np.float32, list(reply.outputs[0].shape), 64 + (2 << 20))
    assert np.array_equal(total, a + b)
    assert triton.get_system_shared_memory_status("data").regions["data"].key == key


def test_shared_memory_that_does_not_fit(triton, region):
    key, b = region[0], np.ones((3, 2), np.float32)
    with refused("INVALID_ARGUMENT", "takes 24 bytes, and its shared memory has room for 8"):
        shared_add(triton, b, 8)
    with refused("INVALID_ARGUMENT", "ends at byte"):
        shared_add(triton, b, 4 << 20)
    for name, other, size, text in [
        ("data", key, 8, "already registered"),
        ("more", key, 5 << 20, "would end at byte"),
        ("more", f"{key}-absent", 8, "No such file"),
        ("more", f"/../shm{key}", 8, "not the name of a shared memory object"),
    ]:
        with refused("INVALID_ARGUMENT", text):
            triton.register_system_shared_memory(name, other, size)
    os.truncate(f"/dev/shm{key}", 0)
    with refused("INVALID_ARGUMENT", "cannot read region 'data'"):
        shared_add(triton, b, 24)


def test_priorities_timeouts_and_access(tmp_path):
    gate, use = Gate(tmp_path), {"authorization": "Bearer secret"}
    gate.launch["env"]["INFERLOOM_TOKEN"] = "secret"
    file = graphs.save(graphs.dense(), tmp_path / "dense.onnx")
    with (
        serve(file, "--max-batch", 1, "--backends", "reference", **gate.launch) as server,
        InferenceServerClient(server.address) as triton,
    ):
        done = queue.Queue()

        def send(value, **options):
            x = inputs(x=[[value] * 4])
            triton.async_infer("dense", x, lambda result, error: done.put(error), headers=use, **options)

        def wait_until(condition):
            while not condition():
                time.sleep(0.01)

        with gate.closed():
            send(HOLD)
            wait_until(gate.batches)
            for value, priority in [(30, 0), (20, 2), (10, 1)]:
                send(value, priority=priority)
            wait_until(lambda: server.metric("inferloom_queue_depth") == 3)
            with refused("UNAVAILABLE", "timeout of 0.01 s passed in the queue"):
                triton.infer("dense", inputs(x=X), timeout=10_000, headers=use)
        assert [done.get(timeout=60) for _ in range(4)] == [None] * 4
        assert gate.batches() == [[HOLD], [10], [20], [30]]

        assert triton.is_server_ready()
        with refused("UNAUTHENTICATED", "needs a token"):
            triton.infer("dense", inputs(x=X))
        with refused("UNAUTHENTICATED", "needs a token"):
            triton.get_model_repository_index()
        with refused("PERMISSION_DENIED", "inner tensor"):
            triton.infer("dense", inputs(x=X), outputs=[InferRequestedOutput("product")], headers=use)
        for call in (triton.load_model, triton.unload_model):
            with refused("PERMISSION_DENIED", "admin token"):
                call("dense", headers=use)
        with refused("FAILED_PRECONDITION", "--allow-shared-memory"):
            triton.register_system_shared_memory("data", "/data", 8, headers=use)
        assert "system_shared_memory" not in triton.get_server_metadata(headers=use).extensions
