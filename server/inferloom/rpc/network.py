"""inferloom.v1.NetworkService: each call's messages, turned into calls on a served model's network."""

import asyncio
from collections.abc import AsyncIterator, Callable
from dataclasses import asdict
from typing import Any

import grpc

from inferloom.rpc import layers
from inferloom.rpc.callers import UnaryCaller, credentials_of
from inferloom.rpc.reading import decoding, parse
from inferloom.rpc.sessions import Sessions, find_network
from inferloom.rpc.status import Context, answering_errors
from inferloom.runtime.network import Network
from inferloom.serving.access import Access
from inferloom.serving.admission import Admission
from inferloom.serving.inspection import Inspected, profile
from inferloom.serving.repository import Repository
from inferloom_client import codec
from inferloom_client.layer_messages import write_layer, write_step, write_timing
from inferloom_client.v1 import network_pb2 as messages

_ACTION = "looking inside a model"


class NetworkService:
    name = messages.DESCRIPTOR.services_by_name["NetworkService"].full_name

    def __init__(self, repository: Repository, access: Access, admission: Admission, stopping: asyncio.Event) -> None:
        self._repository = repository
        self._access = access
        self._admission = admission
        self._sessions = Sessions(repository, admission, stopping)

    def handlers(self) -> dict[str, grpc.RpcMethodHandler]:
        def of_graph(answer: Callable[[Any, Any], Any]) -> Callable[[Inspected, Any], bytes]:
            return lambda model, request: answer(model.engine.view, request).SerializeToString()

        return {
            "Inspect": self._question(messages.InspectRequest, _inspect),
            "QueryLayers": self._question(messages.QueryLayersRequest, of_graph(layers.query_layers)),
            "DescribeTensor": self._question(messages.DescribeTensorRequest, of_graph(layers.describe_tensor)),
            "GetWeights": self._question(messages.GetWeightsRequest, _get_weights),
            "InferShapes": self._question(messages.InferShapesRequest, of_graph(layers.infer_shapes)),
            "Profile": grpc.unary_unary_rpc_method_handler(answering_errors(self._profile)),
            "Session": grpc.stream_stream_rpc_method_handler(answering_errors(self._session)),
        }

    def _question(self, request_type: Any, answer: Callable[[Inspected, Any], bytes]) -> grpc.RpcMethodHandler:
        async def handle(buffer: bytes, context: Context) -> bytes:
            self._access.require_manage(credentials_of(context), _ACTION)
            request = parse(request_type, buffer)
            claim = UnaryCaller(context, self._admission).claim()
            size = self._admission.estimate_reply(len(buffer), None)
            while True:
                await claim.reserve(size, len(buffer))
                reply = await asyncio.to_thread(answer, await find_network(self._repository, request.network), request)
                if claim.keep(size := len(reply)):
                    claim.settle(size)
                    return reply
                del reply

        return grpc.unary_unary_rpc_method_handler(answering_errors(handle))

    async def _profile(self, buffer: bytes, context: Context) -> bytes:
        self._access.require_manage(credentials_of(context), _ACTION)
        with decoding(messages.ProfileRequest):
            request, payloads = codec.parse(messages.ProfileRequest, "inputs", buffer)
        with self._admission.holding(len(buffer)):
            model = await find_network(self._repository, request.network)
            timings = await profile(model, layers.read_tensors(model.name, request.inputs, payloads), request.runs)
        return messages.ProfileResponse(timings=map(write_timing, timings)).SerializeToString()

    async def _session(self, buffers: AsyncIterator[bytes], context: Context) -> None:
        self._access.require_manage(credentials_of(context), "opening a session")
        await self._sessions.serve(buffers, context)


def _inspect(model: Inspected, request: messages.InspectRequest) -> bytes:
    network, loader = Network(model.engine), model.engine.options.weights
    backends = [network.backend(each.name) for each in model.engine.preferences]
    return messages.InspectResponse(
        network=messages.NetworkRef(model=model.name, version=model.version, graph_digest=model.engine.view.digest),
        layers=map(write_layer, model.engine.view.records()),
        steps=map(write_step, network.steps),
        fusions=[messages.Fusion(**asdict(each)) for each in network.fusions],
        backends=[messages.NetworkBackend(name=each.name, detail=each.detail) for each in backends],
        default_format=network.default_format,
        weights_loader=getattr(loader, "name", type(loader).__name__) if loader else "",
    ).SerializeToString()


def _get_weights(model: Inspected, request: messages.GetWeightsRequest) -> bytes:
    return layers.with_tensors(
        model.name, messages.GetWeightsResponse(), layers.get_weights(model.engine.view, request)
    )
