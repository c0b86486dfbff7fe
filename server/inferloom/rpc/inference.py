"""inferloom.v1.InferenceService: each call's messages, turned into calls on the repository.

Handlers take and give bytes, so that tensors are not copied, and so that a damaged message gets our own error.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from inferloom.errors import InvalidArgumentError, ResourceExhaustedError
from inferloom.rpc.access import Access, Metadata
from inferloom.rpc.status import Context, answering_errors, explain
from inferloom.serving import sources, uploads
from inferloom.serving.metrics import Metrics
from inferloom.serving.model import Model
from inferloom.serving.repository import Repository
from inferloom_client import codec
from inferloom_client.messages import write_description
from inferloom_client.v1 import inference_pb2 as messages

SERVICE_NAME = messages.DESCRIPTOR.services_by_name["InferenceService"].full_name

_Message = TypeVar("_Message", bound=Message)


class InferenceService:
    """`stream_window` is how many of a stream's requests may be unanswered before it is no longer read."""

    def __init__(self, repository: Repository, access: Access, metrics: Metrics, stream_window: int) -> None:
        self._repository = repository
        self._access = access
        self._metrics = metrics
        self._stream_window = stream_window

    def handlers(self) -> dict[str, grpc.RpcMethodHandler]:
        return {
            "Load": grpc.unary_stream_rpc_method_handler(answering_errors(self._load)),
            "Upload": grpc.stream_stream_rpc_method_handler(answering_errors(self._upload)),
            "Unload": grpc.unary_unary_rpc_method_handler(answering_errors(self._unload)),
            "List": grpc.unary_unary_rpc_method_handler(answering_errors(self._list)),
            "Describe": grpc.unary_unary_rpc_method_handler(answering_errors(self._describe)),
            "Infer": grpc.unary_unary_rpc_method_handler(answering_errors(self._infer)),
            "InferStream": grpc.stream_stream_rpc_method_handler(answering_errors(self._infer_stream)),
        }

    async def _load(self, buffer: bytes, context: Context) -> None:
        self._access.require_manage(_metadata(context), "loading a model")
        request = _parse(messages.LoadRequest, buffer)
        name, location = sources.check_name(request.model), sources.locate(request.source)

        def find_allowed() -> list[sources.Source]:
            self._access.require_location(name, location)
            found = sources.find_model(name, _version(request), location)
            for source in found:
                self._access.require_location(name, source.location)
            return found

        found = await asyncio.to_thread(find_allowed)
        await _narrate(context, messages.LoadResponse, lambda progress: self._repository.load(found, progress))

    async def _upload(self, buffers: AsyncIterator[bytes], context: Context) -> None:
        self._access.require_manage(_metadata(context), "uploading a model")
        parts = (_parse(messages.UploadRequest, buffer) async for buffer in buffers)
        first = await anext(parts, None)
        if first is None or not first.HasField("header"):
            raise InvalidArgumentError("an upload begins with its header")
        header, name = first.header, sources.check_name(first.header.model)
        external_files = [(file.location, file.size_in_bytes) for file in header.external_files]

        async def chunks() -> AsyncIterator[bytes]:
            async for part in parts:
                if part.HasField("header"):
                    raise InvalidArgumentError(f"{name}: an upload has only one header")
                yield part.chunk

        async def load(progress: sources.Progress) -> Model:
            async with uploads.receive(name, header.size_in_bytes, external_files, chunks(), progress) as file:
                return await self._repository.load([sources.Source(name, _version(header), file)], progress)

        await _narrate(context, messages.UploadResponse, load)

    async def _unload(self, buffer: bytes, context: Context) -> bytes:
        self._access.require_manage(_metadata(context), "unloading a model")
        request = _parse(messages.UnloadRequest, buffer)
        await self._repository.unload(request.model, _version(request))
        return messages.UnloadResponse().SerializeToString()

    async def _list(self, buffer: bytes, context: Context) -> bytes:
        self._access.require_use(_metadata(context))
        return messages.ListResponse(models=map(_info, await self._repository.list_models())).SerializeToString()

    async def _describe(self, buffer: bytes, context: Context) -> bytes:
        self._access.require_use(_metadata(context))
        request = _parse(messages.DescribeRequest, buffer)
        model = await self._repository.find(request.model, _version(request))
        shapes = {name: tuple(shape.sizes) for name, shape in request.shapes.items()}
        description = await model.describe(shapes, {name: text for name, text in request.formats.items() if text})
        return messages.DescribeResponse(description=write_description(_info(model), description)).SerializeToString()

    async def _infer(self, buffer: bytes, context: Context) -> bytes:
        return await self._run(buffer, _metadata(context), messages.InferResponse())

    async def _infer_stream(self, buffers: AsyncIterator[bytes], context: Context) -> None:
        metadata = _metadata(context)
        self._access.require_use(metadata)
        unanswered: asyncio.Queue[Awaitable[bytes] | None] = asyncio.Queue(self._stream_window)

        async def answer(buffer: bytes) -> bytes:
            reply = messages.InferResponse()
            try:
                return await self._run(buffer, metadata, reply)
            except Exception as error:
                code, reply.error.message = explain(error)
                reply.error.code = code.value[0]
                return reply.SerializeToString()

        async def read(tasks: asyncio.TaskGroup) -> None:
            async for buffer in buffers:
                await unanswered.put(tasks.create_task(answer(buffer)))
            await unanswered.put(None)

        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(read(tasks))
            while reply := await unanswered.get():
                await context.write(await reply)

    async def _run(self, buffer: bytes, metadata: Metadata, reply: messages.InferResponse) -> bytes:
        """Fills in `reply` as it learns, so that a stream can say which request an error belongs to."""
        with self._metrics.count_request() as tally:
            self._access.require_use(metadata)
            with _decoding(messages.InferRequest):
                request, payloads = codec.parse(messages.InferRequest, "inputs", buffer)
            reply.model, reply.id = request.model, request.id
            model = await self._repository.find(request.model, _version(request))
            reply.version, tally.model = model.version, model.metrics

            if inner := [name for name in request.outputs if name not in model.outputs]:
                action = f"{model.name}: {inner[0]!r} is not among the outputs ({', '.join(model.outputs)}), and "
                self._access.require_manage(metadata, action + "reading an inner tensor")
            try:
                inputs = codec.read_tensors(request.inputs, payloads)
            except ValueError as error:
                raise InvalidArgumentError(f"{model.name}: input {error}") from None

            outputs = await model.infer(inputs, request.outputs, request.output_formats)
            try:
                return codec.serialize(reply, "outputs", outputs)
            except OverflowError as error:
                raise ResourceExhaustedError(f"{model.name}: {error}") from None


async def _narrate(
    context: Context,
    reply_type: type[messages.LoadResponse | messages.UploadResponse],
    load: Callable[[sources.Progress], Coroutine[Any, Any, Model]],
) -> None:
    """Runs a load, sending its progress and then its model. The load is abandoned if the client leaves."""
    events: asyncio.Queue[messages.Progress | None] = asyncio.Queue()

    def progress(stage: str, done: int, total: int) -> None:
        events.put_nowait(messages.Progress(stage=stage, done=done, total=total))

    task = asyncio.create_task(load(progress))
    task.add_done_callback(lambda _: events.put_nowait(None))
    try:
        while (event := await events.get()) is not None:
            await context.write(reply_type(progress=event).SerializeToString())
        model = await task
    finally:
        task.cancel()
    await context.write(reply_type(loaded=write_description(_info(model), model.description)).SerializeToString())


def _parse(message_type: type[_Message], buffer: bytes) -> _Message:
    with _decoding(message_type):
        return message_type.FromString(buffer)


@contextmanager
def _decoding(message_type: type[Message]) -> Iterator[None]:
    try:
        yield
    except DecodeError:
        raise InvalidArgumentError(f"the message is not a valid {message_type.DESCRIPTOR.full_name}") from None


def _metadata(context: Context) -> Metadata:
    return context.invocation_metadata() or ()


def _version(request: Any) -> int | None:
    return request.version if request.HasField("version") else None


def _info(model: Model) -> messages.ModelInfo:
    return messages.ModelInfo(name=model.name, version=model.version, steps_by_backend=model.steps_by_backend)
