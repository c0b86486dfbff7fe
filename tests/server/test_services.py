"""Descriptors, formats, streams, health, reflection and metrics, as a client of any language sees them."""

import asyncio
import dataclasses

import grpc
import numpy as np
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

import inferloom
from inferloom_client import AsyncClient
from tests.server import graphs
from tests.server.calls import first_output, floats, health, refused, request, tensor


@pytest.fixture
def image(upload):
    return upload(graphs.identity(shape=["batch", 10, 3, 4]))


def test_every_descriptor_field(client, image):
    (x,) = client.describe(image, shapes={"x": (1, 10, 3, 4)}, formats={"x": "HWC8"}).inputs
    assert dataclasses.asdict(x) | {"dim_names": None} == {
        "tensor_name": "x",
        "data_type": np.float32,
        "user_shape": (1, 10, 3, 4),
        "dim_names": None,
        "shape": (1, 2, 8, 3, 4),
        "stride": (192, 8, 1, 64, 16),
        "stride_order": (4, 1, 0, 3, 2),
        "bytes_per_component": 4,
        "components_per_vector": 8,
        "vectorized_dim": 1,
        "size_in_bytes": 768,
        "io_mode": "INPUT",
        "mem_placement": "CPU",
        "optional": False,
        "format": "HWC8",
    }
    (y,) = client.describe(image).outputs
    assert (y.user_shape, y.dim_names, y.size_in_bytes) == ((-1, 10, 3, 4), ("batch", "", "", ""), -1)
    assert (y.io_mode, y.components_per_vector, y.vectorized_dim) == ("OUTPUT", 1, -1)


@pytest.mark.parametrize(("name", "shapes"), [("dense", None), ("dense", {"x": (7, 4)}), ("identity", None)])
def test_describe_is_the_same_as_in_process(client, served_folder, name, shapes):
    assert client.describe(name, shapes) == inferloom.load(served_folder / f"{name}.onnx").describe(shapes)


def test_describe_refuses_shapes_that_cannot_be(client):
    with refused("INVALID_ARGUMENT", "dense", "'x'", "negative"):
        client.describe("dense", {"x": (-2, 4)})
    with refused("INVALID_ARGUMENT", "dense", "'x'", "[batch, 4]"):
        client.describe("dense", {"x": (2, 5)})
    with refused("INVALID_ARGUMENT", "dense", "'x'", "rank 3 or more"):
        client.describe("dense", formats={"x": "HWC"})


def test_tensors_travel_in_any_format(client, image):
    x = np.arange(240, dtype=np.float32).reshape(2, 10, 3, 4)
    padded = np.pad(x.transpose(0, 2, 3, 1), [(0, 0)] * 3 + [(0, 6)])
    np.testing.assert_array_equal(client.infer(image, {"x": x}, formats={"y": "HWC8"})["y"], padded)
    np.testing.assert_array_equal(client.infer(image, {"x": padded}, formats={"x": "HWC8"})["y"], x)
    blocked = client.infer(image, {"x": x}, formats={"y": "CHW2"})["y"]
    np.testing.assert_array_equal(blocked, x.reshape(2, 5, 2, 3, 4).transpose(0, 1, 3, 4, 2))


def test_chosen_and_inner_outputs(client):
    result = client.infer("dense", {"x": np.eye(4)}, outputs=["product", "positive"])
    assert list(result) == ["product", "positive"]
    np.testing.assert_array_equal(result["product"], graphs.DENSE_WEIGHTS)
    assert [each.io_mode for each in result.descriptors.values()] == ["NONE", "OUTPUT"]


def test_a_stream_answers_in_order_and_outlives_errors(stub):
    requests = [request("double", tensor("x", floats(index)), id=str(index)) for index in range(200)]
    requests[3].model = "absent"
    del requests[5].inputs[:]
    replies = list(stub.InferStream(iter(requests)))
    assert [reply.id for reply in replies] == [each.id for each in requests]
    assert replies[3].error.code == grpc.StatusCode.NOT_FOUND.value[0]
    assert "'x' is missing" in replies[5].error.message
    good = [reply for reply in replies if not reply.HasField("error")]
    assert [first_output(reply) for reply in good] == [[2 * index] for index in range(200) if index not in (3, 5)]


def test_the_async_client_makes_every_call(server, tmp_path):
    file, stages = graphs.save(graphs.scale(3), tmp_path / "triple.onnx"), []

    async def calls():
        async with AsyncClient(server.address) as client:
            loaded = await client.load("triple", file, progress=lambda stage, done, total: stages.append(stage))
            assert loaded == await client.describe("triple")
            assert "triple" in [model.name for model in await client.list()]
            results = await asyncio.gather(*(client.infer("triple", {"x": [index]}) for index in range(20)))
            assert [result["y"].item() for result in results] == list(range(0, 60, 3))
            await client.unload("triple")
            with refused("NOT_FOUND", "triple"):
                await client.infer("triple", {"x": [1]})

    asyncio.run(calls())
    assert stages[0] == "uploading"


def test_health(server):
    assert health(server.address) == health(server.address, "inferloom.v1.InferenceService") == "SERVING"


def test_reflection_gives_the_whole_contract(channel):
    database = ProtoReflectionDescriptorDatabase(channel)
    assert {"inferloom.v1.InferenceService", "grpc.health.v1.Health"} <= set(database.get_services())
    service = DescriptorPool(database).FindServiceByName("inferloom.v1.InferenceService")
    inputs = service.methods_by_name["Infer"].input_type.fields_by_name["inputs"]
    assert inputs.message_type.full_name == "inferloom.v1.Tensor"


def test_metrics_count_requests_and_loads(server, client, upload):
    loads = server.metric("inferloom_loads_total", outcome="ok")
    name = upload(graphs.scale(1), "counted")
    for _ in range(3):
        client.infer(name, {"x": [1]})
    with refused("INVALID_ARGUMENT"):
        client.infer(name, {"x": [[1]]})

    assert server.metric("inferloom_requests_total", model=name, version="1", outcome="ok") == 3
    assert server.metric("inferloom_requests_total", model=name, outcome="invalid_argument") == 1
    for histogram in ("request_duration_seconds", "queue_duration_seconds", "batch_duration_seconds", "batch_size"):
        assert server.metric(f"inferloom_{histogram}_bucket", model=name, le="+Inf") == 3
    assert server.metric("inferloom_model_load_duration_seconds", model=name) > 0
    assert server.metric("inferloom_loads_total", outcome="ok") == loads + 1
    for direction in ("request", "response"):
        assert server.metric(f"inferloom_{direction}_bytes_total", model=name) > 3 * 4
    assert server.metric("inferloom_models_loaded") == len(client.list())


def test_no_label_comes_from_a_request_or_outlives_its_model(server, client, stub, upload):
    client.unload(upload(graphs.scale(1), "gone"))
    before = server.metric("inferloom_requests_total", model="", outcome="not_found")
    with refused("NOT_FOUND"):
        stub.Infer(request("invented"))
    assert server.metric("inferloom_requests_total", model="", outcome="not_found") == before + 1
    assert not {"gone", "invented"} & {sample.labels.get("model") for sample in server.samples()}
