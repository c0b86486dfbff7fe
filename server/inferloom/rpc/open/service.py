"""inference.GRPCInferenceService: each call's messages, turned into calls on the repository."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from importlib.metadata import version as version_of_package
from typing import Any

import grpc
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import Message

from inferloom.errors import InvalidArgumentError, NotFoundError, UnsupportedError
from inferloom.rpc.callers import credentials_of
from inferloom.rpc.handlers import InferenceHandlers
from inferloom.rpc.open import descriptions
from inferloom.rpc.open.headers import read_version
from inferloom.rpc.open.loading import load_files
from inferloom.rpc.open.regions import Regions
from inferloom.rpc.open.requests import GrpcRequest
from inferloom.rpc.reading import parse
from inferloom.rpc.status import Context, answering_errors
from inferloom.serving import sources
from inferloom.serving.access import Access, Credentials
from inferloom.serving.catalogue import Catalogue
from inferloom.serving.readiness import Readiness
from inferloom.serving.repository import Repository
from inferloom.serving.uploads import Uploads
from inferloom_client.v1 import open_inference_pb2 as messages

_EXTENSIONS = (
    "classification",
    "sequence",
    "model_repository",
    "schedule_policy",
    "model_configuration",
    "statistics",
)
FILE_PARAMETER = "file:"


class OpenService:
    name = messages.DESCRIPTOR.services_by_name["GRPCInferenceService"].full_name

    def __init__(
        self,
        repository: Repository,
        catalogue: Catalogue,
        readiness: Readiness,
        uploads: Uploads,
        access: Access,
        inference: InferenceHandlers,
    ) -> None:
        self._repository = repository
        self._catalogue = catalogue
        self._readiness = readiness
        self._uploads = uploads
        self._access = access
        self._inference = inference
        self.regions = Regions()
        use, share = access.require_use, access.require_shared_memory
        # For each call but inference, what checks its caller, and what answers it.
        self.calls: dict[str, tuple[Callable[[Credentials], None] | None, Callable[[Any], Awaitable[Message]]]] = {
            "ServerLive": (None, self._live),
            "ServerReady": (None, self._ready),
            "ModelReady": (use, self._model_ready),
            "ServerMetadata": (use, self._server_metadata),
            "ModelMetadata": (use, self._model_metadata),
            "ModelConfig": (use, self._model_config),
            "ModelStatistics": (use, self._statistics),
            "RepositoryIndex": (use, self._index),
            "RepositoryModelLoad": (lambda given: access.require_manage(given, "loading a model"), self._load),
            "RepositoryModelUnload": (
                lambda given: access.require_manage(given, "unloading a model"),
                self._unload,
            ),
            "SystemSharedMemoryStatus": (share, self._region_status),
            "SystemSharedMemoryRegister": (share, self._register),
            "SystemSharedMemoryUnregister": (share, self._unregister),
            "CudaSharedMemoryStatus": (use, _nothing),
            "CudaSharedMemoryRegister": (use, _refuse_cuda_region),
            "CudaSharedMemoryUnregister": (use, _nothing),
        }

    def handlers(self) -> dict[str, grpc.RpcMethodHandler]:
        return {name: _unary(name, *call) for name, call in self.calls.items()} | {
            "ModelInfer": self._inference.unary(partial(GrpcRequest, self.regions, False)),
            "ModelStreamInfer": self._inference.stream(partial(GrpcRequest, self.regions, True)),
        }

    async def _live(self, _: messages.ServerLiveRequest) -> Message:
        return messages.ServerLiveResponse(live=not self._repository.device_failed.is_set())

    async def _ready(self, _: messages.ServerReadyRequest) -> Message:
        return messages.ServerReadyResponse(ready=self._readiness.is_ready)

    async def _model_ready(self, request: messages.ModelReadyRequest) -> Message:
        version, versions = read_version(request.name, request.version), self._repository.versions(request.name)
        return messages.ModelReadyResponse(ready=bool(versions) if version is None else version in versions)

    async def _server_metadata(self, _: messages.ServerMetadataRequest) -> Message:
        extensions = _EXTENSIONS + ("system_shared_memory",) * self._access.shared_memory
        return messages.ServerMetadataResponse(
            name="inferloom", version=version_of_package("inferloom"), extensions=extensions
        )

    async def _model_metadata(self, request: messages.ModelMetadataRequest) -> Message:
        model = await self._repository.find(request.name, version := read_version(request.name, request.version))
        return descriptions.metadata(model, self._repository.versions(model.name) if version is None else [version])

    async def _model_config(self, request: messages.ModelConfigRequest) -> Message:
        model = await self._repository.find(request.name, read_version(request.name, request.version))
        return messages.ModelConfigResponse(config=descriptions.configuration(model))

    async def _statistics(self, request: messages.ModelStatisticsRequest) -> Message:
        entries, version = await self._repository.list_entries(), read_version(request.name, request.version)
        if request.name:
            await self._repository.lookup(request.name, version)
            entries = [each for each in entries if each.name == request.name and version in (None, each.version)]
        return messages.ModelStatisticsResponse(model_stats=map(descriptions.statistics, entries))

    async def _index(self, request: messages.RepositoryIndexRequest) -> Message:
        served = [(entry.name, entry.version) for entry in await self._repository.list_entries()]
        found = [] if request.ready else await self._catalogue.sources()
        listed = [(source.name, sources.number(source)) for source in found]
        states = {key: ("UNAVAILABLE", self._readiness.reason(*key)) for key in listed}
        states |= dict.fromkeys(served, ("READY", ""))
        reply = messages.RepositoryIndexResponse()
        for (name, version), (state, reason) in sorted(states.items()):
            reply.models.add(name=name, version=str(version), state=state, reason=reason)
        return reply

    async def _load(self, request: messages.RepositoryModelLoadRequest) -> Message:
        name, config, files = sources.check_name(request.model_name), None, {}
        for key, parameter in request.parameters.items():
            if key == "config" and parameter.HasField("string_param"):
                config = parameter.string_param
            elif key.startswith(FILE_PARAMETER) and parameter.HasField("bytes_param"):
                files[key.removeprefix(FILE_PARAMETER)] = parameter.bytes_param
            else:
                raise InvalidArgumentError(f"{name}: parameter {key!r} is neither config as text nor file: as bytes")
        if files:
            await load_files(self._uploads, name, files, config)
        else:
            await self._catalogue.reload(name, config)
        return Empty()

    async def _unload(self, request: messages.RepositoryModelUnloadRequest) -> Message:
        """As in Triton, unloading what is not loaded succeeds, and a model that failed to load no longer counts."""
        self._readiness.forgive(request.model_name)
        with suppress(NotFoundError):
            await self._uploads.unload(request.model_name, None, delete_kept=False)
        return Empty()

    async def _region_status(self, request: messages.SystemSharedMemoryStatusRequest) -> Message:
        reply = messages.SystemSharedMemoryStatusResponse()
        for region in self.regions.named(request.name):
            status = reply.regions[region.name]
            status.name, status.key, status.offset, status.byte_size = (
                region.name,
                region.key,
                region.offset,
                region.size,
            )
        return reply

    async def _register(self, request: messages.SystemSharedMemoryRegisterRequest) -> Message:
        self.regions.register(request.name, request.key, request.offset, request.byte_size)
        return Empty()

    async def _unregister(self, request: messages.SystemSharedMemoryUnregisterRequest) -> Message:
        self.regions.unregister(request.name)
        return Empty()


async def _nothing(_: Message) -> Message:
    return Empty()


async def _refuse_cuda_region(_: Message) -> Message:
    raise UnsupportedError("CUDA shared memory is not supported; use system shared memory")


def _unary(
    name: str, require: Callable[[Credentials], None] | None, call: Callable[[Any], Awaitable[Message]]
) -> grpc.RpcMethodHandler:
    request_type = getattr(messages, f"{name}Request")

    async def handle(buffer: bytes, context: Context) -> bytes:
        if require:
            require(credentials_of(context))
        return (await call(parse(request_type, buffer))).SerializeToString()

    return grpc.unary_unary_rpc_method_handler(answering_errors(handle))
