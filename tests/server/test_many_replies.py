"""A codec that asks for several replies to one request, on a gRPC server in this process."""

import asyncio

import grpc

from inferloom.budget import LEDGER
from inferloom.rpc.handlers import InferenceHandlers
from inferloom.rpc.requests import NativeRequest
from inferloom.runtime import Options
from inferloom.serving.access import Access
from inferloom.serving.admission import Admission, RequestLimits
from inferloom.serving.batching import BatchLimits
from inferloom.serving.inference import Inference
from inferloom.serving.loading import Loader, unreported
from inferloom.serving.metrics import Metrics
from inferloom.serving.records import Recorder
from inferloom.serving.repository import Repository
from inferloom.serving.settings import ModelSettings
from inferloom.serving.sources import Source
from inferloom_client.v1.inference_pb2 import InferResponse
from tests.server import graphs
from tests.server.calls import first_output, floats, request, tensor


class Doubling(NativeRequest):
    """Feeds y back as x until it reaches 8. What it feeds back for a 6 is malformed."""

    async def encode(self, model, results):
        y = results["y"]
        self.has_more, self.payloads = y.item() < 8, [b"" if y.item() == 6 else y.tobytes()]
        return await super().encode(model, results)


async def stream(file, values):
    metrics, access = Metrics(), Access(local=True)
    settings = ModelSettings(Options(backends=("reference",)), BatchLimits(4, 100, 8))
    repository, admission = Repository(Loader(settings), None, metrics), Admission(RequestLimits(999, 9999, 1), metrics)
    with repository.accept("m", [1]) as change:
        await repository.load(change, Source("m", 1, file), unreported)
    inference = Inference(repository, access, admission, Recorder(metrics, False))
    handler = InferenceHandlers(inference, access, admission, 8, asyncio.Event()).stream(Doubling)
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("test", {"Stream": handler})])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    try:
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
            messages = [request("m", tensor("x", floats(x))).SerializeToString() for x in values]
            replies = [InferResponse.FromString(each) async for each in channel.stream_stream("/test/Stream")(messages)]
        return replies, metrics.of_model("m", 1).requests
    finally:
        await server.stop(None)
        await repository.close()


def test_they_come_in_order_an_error_is_the_last_and_the_request_counts_once(tmp_path):
    replies, counts = asyncio.run(stream(graphs.save(graphs.scale(2), tmp_path / "m.onnx"), [1, 3, 5]))
    assert [first_output(each)[0] if each.outputs else "error" for each in replies] == [2, 4, 8, 6, "error", 10]
    assert (counts["ok"], counts["invalid_argument"]) == (2, 1)
    assert LEDGER.held["requests"] == LEDGER.held["replies"] == 0
