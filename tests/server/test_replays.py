"""A brief request like an earlier one takes a shorter way through the server. No client may be able to tell."""

import numpy as np
import pytest
from tritonclient.grpc import InferenceServerClient, InferRequestedOutput

from inferloom_client.v1.open_inference_pb2 import ModelInferRequest, ModelInferResponse
from tests.protocol.calls import inputs, streaming
from tests.server import graphs
from tests.server.calls import factor, first_output, floats, refused, request, tensor

RANDOM = np.random.default_rng(0)


@pytest.fixture
def triton(server):
    with InferenceServerClient(server.address) as client:
        yield client


@pytest.fixture(params=["v1", "open"])
def infer(request, client, triton):
    def by_open_protocol(model, feeds, outputs=()):
        result = triton.infer(model, inputs(**feeds), outputs=[*map(InferRequestedOutput, outputs)])
        return {each.name: result.as_numpy(each.name) for each in result.get_response().outputs}

    def by_ours(model, feeds, outputs=()):
        return client.infer(model, feeds, outputs=outputs or None)

    return by_open_protocol if request.param == "open" else by_ours


def test_each_gets_its_own_answer_in_the_order_asked_for(infer):
    for rows, outputs in [(1, ["negated", "positive"]), (3, ["positive"]), (1, ["positive", "negated"]), (0, [])] * 3:
        x = RANDOM.standard_normal((rows, 4), np.float32)
        product, result = x @ graphs.DENSE_WEIGHTS, infer("dense", {"x": x}, outputs)
        expected = {"positive": np.maximum(product, 0), "negated": -product}
        assert list(result) == (outputs or list(expected))
        for name in result:
            np.testing.assert_allclose(result[name], expected[name], atol=1e-5)


def test_inputs_may_come_in_any_order(infer, upload):
    name = upload(graphs.parse("g (float[2] a, float[2] b) => (float[2] y) { y = Sub(a, b) }"))
    for order in ["ab", "ba"] * 3:
        feeds = {each: RANDOM.standard_normal(2, np.float32) for each in order}
        assert np.array_equal(infer(name, feeds)["y"], feeds["a"] - feeds["b"])


def test_a_bad_index_is_refused_and_the_next_request_is_answered(infer):
    for _ in range(2):
        assert infer("table", {"ids": np.array([3])})["y"].tolist() == [[1, 1]]
        with pytest.raises(Exception, match="embed"):
            infer("table", {"ids": np.array([10])})


def test_a_reload_and_a_new_version_take_effect(infer, upload):
    for value, version in [(3, 1), (4, 1), (5, 2)]:
        name = upload(graphs.scale(value), version=version)
        assert [infer(name, {"x": floats(x)})["y"].item() for x in (1, 2, 3)] == [value, 2 * value, 3 * value]


def test_every_one_is_counted(server, client, upload):
    name = upload(graphs.scale(3), "counted")
    sent = []
    for _ in range(4):
        assert factor(client, name) == 3
        sent.append(server.metric("inferloom_response_bytes_total", model=name))
    assert sent == [sent[0] * count for count in (1, 2, 3, 4)]
    for metric in ("requests_total", "request_duration_seconds_count", "batch_size_count", "batch_size_sum"):
        assert server.metric(f"inferloom_{metric}", model=name) == 4


def test_ids_and_wrong_lengths(stub):
    for id in ("first", "another", "x" * 200):
        reply = stub.Infer(request("double", tensor("x", floats(1, len(id))), id=id))
        assert (reply.id, reply.model, reply.version, first_output(reply)) == (id, "double", 1, [2, 2 * len(id)])
    for size in (0, 4, 12):
        with refused("INVALID_ARGUMENT", f"takes 8 bytes, but {size} came"):
            stub.Infer(request("double", tensor("x", floats(1, 2), data=bytes(size))))


def test_ids_and_wrong_lengths_in_the_open_protocol(triton, channel):
    with streaming(triton) as next_reply:
        for id in ("first", "", "x" * 200):
            triton.async_stream_infer("double", inputs(x=[1, len(id)]), request_id=id)
            result, _ = next_reply()
            assert (result.get_response().id, result.as_numpy("y").tolist()) == (id, [2, 2 * len(id)])

    def call(*raw):
        x = {"name": "x", "datatype": "FP32", "shape": [2]}
        message = ModelInferRequest(model_name="double", inputs=[x], raw_input_contents=raw).SerializeToString()
        return ModelInferResponse.FromString(channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(message))

    assert [call(floats(1, x).tobytes()).raw_output_contents[0] for x in (2, 3)][1] == floats(2, 6).tobytes()
    for raw in ([], [bytes(4)], [bytes(8), bytes(8)]):
        with refused("INVALID_ARGUMENT", "double"):
            call(*raw)


def test_a_bool_is_checked_every_time(stub, upload):
    name = upload(graphs.parse("g (bool[1] x) => (bool[1] y) { y = Not(x) }"))
    assert [stub.Infer(request(name, tensor("x", [x]))).outputs[0].data for x in (True, False)] == [b"\0", b"\1"]
    with refused("INVALID_ARGUMENT", "0 or 1"):
        stub.Infer(request(name, tensor("x", [True], data=b"\2")))
