"""What each protocol's own replies and checks keep in a replay. test_behaviour.py has what they share."""

import pytest
from tritonclient.grpc import InferenceServerClient

from inferloom_client.v1.open_inference_pb2 import ModelInferRequest, ModelInferResponse
from tests.protocol.calls import inputs, streaming
from tests.server import graphs
from tests.server.calls import first_output, floats, refused, request, tensor


@pytest.fixture
def triton(server):
    with InferenceServerClient(server.address) as client:
        yield client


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
