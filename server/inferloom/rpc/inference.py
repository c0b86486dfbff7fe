"""inferloom.v1.InferenceService: each call's messages, turned into calls on the repository.

Handlers take and give bytes, so that tensors are not copied, and so that a damaged message gets our own error.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from dataclasses import replace
from typing import Any

import grpc

from inferloom.errors import InvalidArgumentError
from inferloom.rpc.callers import credentials_of
from inferloom.rpc.handlers import InferenceHandlers
from inferloom.rpc.reading import parse, version_of
from inferloom.rpc.requests import NativeRequest
from inferloom.rpc.status import Context, answering_errors
from inferloom.serving import sources
from inferloom.serving.access import Access
from inferloom.serving.model import Model
from inferloom.serving.repository import Loaded, Repository
from inferloom.serving.uploads import Uploads
from inferloom_client.layer_messages import read_settings
from inferloom_client.messages import write_description
from inferloom_client.v1 import inference_pb2 as messages


class InferenceService:
    name = messages.DESCRIPTOR.services_by_name["InferenceService"].full_name

    def __init__(self, repository: Repository, uploads: Uploads, access: Access, inference: InferenceHandlers) -> None:
        self._repository = repository
        self._uploads = uploads
        self._access = access
        self._inference = inference

    def handlers(self) -> dict[str, grpc.RpcMethodHandler]:
        return {
            "Load": grpc.unary_stream_rpc_method_handler(answering_errors(self._load)),
            "Upload": grpc.stream_stream_rpc_method_handler(answering_errors(self._upload)),
            "Unload": grpc.unary_unary_rpc_method_handler(answering_errors(self._unload)),
            "List": grpc.unary_unary_rpc_method_handler(answering_errors(self._list)),
            "Describe": grpc.unary_unary_rpc_method_handler(answering_errors(self._describe)),
            "Infer": self._inference.unary(NativeRequest),
            "InferStream": self._inference.stream(NativeRequest),
        }

    async def _load(self, buffer: bytes, context: Context) -> None:
        self._access.require_manage(credentials_of(context), "loading a model")
        request = parse(messages.LoadRequest, buffer)
        name, location = sources.check_name(request.model), sources.locate(request.source)

        def find_allowed() -> list[sources.Source]:
            self._access.require_location(name, location)
            found = sources.find_model(name, version_of(request), location)
            for source in found:
                self._access.require_location(name, source.location)
            settings = self._settings(name, request.settings)
            return [replace(source, settings=settings) for source in found]

        async def load(progress: sources.Progress) -> Loaded:
            return await self._repository.load_versions(change, await asyncio.to_thread(find_allowed), progress)

        with self._repository.accept(name) as change:
            await _load_with_progress(context, messages.LoadResponse, load)

    async def _upload(self, buffers: AsyncIterator[bytes], context: Context) -> None:
        self._access.require_manage(credentials_of(context), "uploading a model")
        parts = (parse(messages.UploadRequest, buffer) async for buffer in buffers)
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

        async def load(progress: sources.Progress) -> Loaded:
            size = header.size_in_bytes
            settings = await asyncio.to_thread(self._settings, name, header.settings)
            return await self._uploads.load(change, version, size, external_files, chunks(), progress, settings)

        with self._uploads.accept(name, [version := version_of(header)]) as change:
            await _load_with_progress(context, messages.UploadResponse, load)

    def _settings(self, name: str, sent: messages.LoadSettings) -> dict[str, Any]:
        settings = read_settings(sent)
        if sent.weights:
            if "\0" in sent.weights or "://" in sent.weights:
                raise InvalidArgumentError(f"{name}: weights is {sent.weights!r}; expected a path on the server")
            self._access.require_location(name, path := sources.absolute(sent.weights))
            settings["weights"] = str(path)
        return settings

    async def _unload(self, buffer: bytes, context: Context) -> bytes:
        self._access.require_manage(credentials_of(context), "unloading a model")
        request = parse(messages.UnloadRequest, buffer)
        await self._uploads.unload(request.model, version_of(request), request.delete_uploads)
        return messages.UnloadResponse().SerializeToString()

    async def _list(self, buffer: bytes, context: Context) -> bytes:
        self._access.require_use(credentials_of(context))
        infos = (
            model_info(entry.model) if entry.model else messages.ModelInfo(name=entry.name, version=entry.version)
            for entry in await self._repository.list_entries()
        )
        return messages.ListResponse(models=infos).SerializeToString()

    async def _describe(self, buffer: bytes, context: Context) -> bytes:
        self._access.require_use(credentials_of(context))
        request = parse(messages.DescribeRequest, buffer)
        model = await self._repository.find(request.model, version_of(request))
        shapes = {name: tuple(shape.sizes) for name, shape in request.shapes.items()}
        formats = {name: text for name, text in request.formats.items() if text}
        description = await model.describe(shapes, formats, request.profile if request.HasField("profile") else None)
        return messages.DescribeResponse(
            description=write_description(model_info(model), description),
            shared_memory=self._access.shared_memory and self._access.may_manage(credentials_of(context)),
        ).SerializeToString()


async def _load_with_progress(
    context: Context,
    reply_type: type[messages.LoadResponse | messages.UploadResponse],
    load: Callable[[sources.Progress], Coroutine[Any, Any, Loaded]],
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
    await context.write(reply_type(loaded=write_description(model_info(model), model.description)).SerializeToString())


def model_info(model: Model | Loaded) -> messages.ModelInfo:
    return messages.ModelInfo(
        name=model.name,
        version=model.version,
        steps_by_backend=model.steps_by_backend,
        loaded=True,
        task=model.task.name or "",
        no_task_reason=model.task.reason or "",
        slow_reason=model.task.slow_reason or "",
    )
