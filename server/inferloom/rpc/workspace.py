"""inferloom.v1.GraphService: each request's call, made on the method of `symbol.calls.Calls` that has its name."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from dataclasses import asdict
from typing import Any

import grpc
import numpy as np
import onnx
from google.protobuf.message import EncodeError

from inferloom.errors import InvalidArgumentError, ResourceExhaustedError
from inferloom.rpc.callers import credentials_of
from inferloom.rpc.inference import model_info
from inferloom.rpc.reading import parse, version_of
from inferloom.rpc.status import Context, StoppingError, answering_errors, write_error
from inferloom.rpc.streams import send, unless_stopping
from inferloom.runtime import Options
from inferloom.serving import sources
from inferloom.serving.access import Access
from inferloom.serving.admission import Admission
from inferloom.serving.loading import unreported
from inferloom.serving.repository import Repository
from inferloom.serving.shares import Share
from inferloom.serving.uploads import Uploads
from inferloom.symbol.calls import Calls
from inferloom.symbol.graphs import Graph
from inferloom.symbol.handles import HandleLimits, Handles
from inferloom.symbol.nodes import Heads
from inferloom.symbol.onnx_files import from_model
from inferloom_client.codec import read_tensors
from inferloom_client.formats import unpack
from inferloom_client.messages import write_description
from inferloom_client.operators import OperatorInfo
from inferloom_client.v1 import graph_pb2 as messages
from inferloom_client.v1 import tensor_pb2

_Response = messages.WorkspaceResponse


class GraphService:
    name = messages.DESCRIPTOR.services_by_name["GraphService"].full_name

    def __init__(
        self,
        repository: Repository,
        uploads: Uploads,
        access: Access,
        admission: Admission,
        options: Options,
        limits: HandleLimits,
        stopping: asyncio.Event,
    ) -> None:
        self._repository, self._uploads, self._access, self._admission = repository, uploads, access, admission
        self._options, self._limits, self._stopping = options, limits, stopping

    def handlers(self) -> dict[str, grpc.RpcMethodHandler]:
        return {"Workspace": grpc.stream_stream_rpc_method_handler(answering_errors(self._workspace))}

    async def _workspace(self, buffers: AsyncIterator[bytes], context: Context) -> None:
        self._access.require_manage(credentials_of(context), "a workspace")
        workspace = _Workspace(Calls(self._options), Handles(self._limits))

        async def answer_all(share: Share) -> None:
            async for buffer in buffers:
                try:
                    reply = (await self._answer(workspace, buffer)).SerializeToString()
                except Exception as error:
                    reply = write_error(_Response(), error)
                await send(context, share, reply)

        try:
            with self._admission.streaming() as share:
                if not await unless_stopping(answer_all(share), self._stopping):
                    raise StoppingError("the server is stopping")
        finally:
            workspace.handles = Handles(self._limits)

    async def _answer(self, workspace: "_Workspace", buffer: bytes) -> _Response:
        request = parse(messages.WorkspaceRequest, buffer)
        workspace.handles.release(request.release)
        name = request.WhichOneof("call")
        if name is None:
            if request.release:
                return _Response()
            raise InvalidArgumentError("the request has no call that this server knows")
        self._admission.require_reply_room()
        call = getattr(request, name)
        if name == "from_model":
            model = await self._repository.find(call.model, version_of(call))
            return await asyncio.to_thread(lambda: workspace.reply(Heads(from_model(model.engine.model))))
        if name == "serve_symbol":
            return await self._serve(workspace, call)
        return await asyncio.to_thread(workspace.call, name, call)

    async def _serve(self, workspace: "_Workspace", call: messages.ServeSymbolCall) -> _Response:
        name = sources.check_name(call.model)
        export = messages.ToOnnxCall(symbol=call.symbol, weights=call.weights, output_names=call.output_names)

        async def chunks() -> AsyncIterator[bytes]:
            yield file

        with self._uploads.accept(name, [version := version_of(call)]) as change:
            file = await asyncio.to_thread(lambda: _serialized(workspace.result("to_onnx", export)))
            model = await self._uploads.load(change, version, len(file), [], chunks(), unreported)
        return _Response(served=write_description(model_info(model), model.description))


class _Workspace:
    def __init__(self, calls: Calls, handles: Handles) -> None:
        self._calls, self.handles = calls, handles

    def call(self, name: str, call: Any) -> _Response:
        if name == "set_entries_attr":
            self.handles.require_room(0, len(self.handles.get(call.symbol.id, Heads).entries))
        result = self.result(name, call)
        if name in ("compose", "set_entries_attr", "set_json_attr"):
            self.handles.recount((call.symbol if name == "compose" else call.graph).id)
        if name == "list_input_variables":
            return _Response(symbols={"items": [{"id": each} for each in self.handles.add(result)]})  # type: ignore[arg-type]
        return self.reply(result)

    def result(self, name: str, call: Any) -> Any:
        fields = {field.name: self._argument(call, field) for field in call.DESCRIPTOR.fields}
        return getattr(self._calls, name)(**fields)

    def reply(self, result: Any) -> _Response:
        fields: dict[str, Any]
        match result:
            case Heads() | Graph():
                fields = {"symbol" if isinstance(result, Heads) else "graph": {"id": self.handles.add([result])[0]}}
            case list() | dict():
                fields = {"names" if isinstance(result, list) else "attrs": {"items": result}}
            case str() | int():
                fields = {"text" if isinstance(result, str) else "count": result}
            case OperatorInfo():
                fields = {"operator": asdict(result)}
            case onnx.ModelProto():
                fields = {"onnx": _serialized(result)}
            case _:
                fields = {}
        return _Response(**fields)

    def _argument(self, call: Any, field: Any) -> Any:
        value = getattr(call, field.name)
        match field.name:
            case "symbol" | "dependencies":
                return self.handles.get(value.id, Heads)
            case "graph":
                return self.handles.get(value.id, Graph)
            case "symbols":
                return [self.handles.get(each.id, Heads) for each in value]
            case "arguments":
                return [self.handles.get(each.id, Heads) if each.id else None for each in value]
            case "weights":
                return _arrays(value)
            case "value":
                return next(iter(_arrays([value]).values())) if call.HasField("value") else None
            case "attrs":
                return dict(sorted(value.items()))
        return list(value) if field.is_repeated else value


def _arrays(tensors: Sequence[tensor_pb2.Tensor]) -> dict[str, np.ndarray]:
    try:
        found = read_tensors(tensors, [each.data for each in tensors])
    except ValueError as reason:
        raise InvalidArgumentError(str(reason)) from None
    return {name: unpack(array, descriptor) for name, (descriptor, array) in found.items()}


def _serialized(model: onnx.ModelProto) -> bytes:
    try:
        return model.SerializeToString()
    except (EncodeError, ValueError):
        raise ResourceExhaustedError("the model is above 2 GiB, which is the most that one ONNX file holds") from None
