"""One InferRequest, from its bytes to those of its reply, whether it came alone or on a stream."""

import asyncio
import math
import time
from collections.abc import Mapping

import numpy as np

from inferloom.errors import (
    DeadlineExceededError,
    DeviceError,
    FailedPreconditionError,
    InvalidArgumentError,
    ResourceExhaustedError,
)
from inferloom.rpc.access import Access, Metadata
from inferloom.rpc.reading import decoding, request_id_of, version_of
from inferloom.rpc.status import explain
from inferloom.serving.admission import Admission, Record, new_id
from inferloom.serving.replays import Form
from inferloom.serving.repository import Repository
from inferloom_client import codec, shared_memory
from inferloom_client.v1.inference_pb2 import InferRequest, InferResponse


class Requests:
    def __init__(self, repository: Repository, access: Access, admission: Admission) -> None:
        self._repository = repository
        self._access = access
        self._admission = admission

    async def answer(self, buffer: bytes, metadata: Metadata, reply: InferResponse, time_left: float | None) -> bytes:
        """Fills in `reply` as it learns, so that a stream can say which request an error belongs to.

        `time_left` is that of the whole call, at which gRPC cancels it.
        """
        with self._admission.recording(request_id_of(metadata)) as record:
            self._access.require_use(metadata)
            with decoding(InferRequest):
                request, payloads = codec.parse(InferRequest, "inputs", buffer)
            reply.model = request.model
            reply.id = record.id = request.id or record.id or new_id()
            record.request_bytes = len(buffer) + shared_memory.shared_bytes(request.inputs)

            timeout = request.timeout_microseconds / 1e6 or None
            deadline = time.monotonic() + min(timeout or math.inf, math.inf if time_left is None else time_left)
            room = self._admission.holding(record.request_bytes)
            form, model = _form_of(request), self._repository.at_hand(request.model, version_of(request))
            if model and time.monotonic() < deadline and (replayed := model.replay(form, payloads)):
                record.model, reply.version = model, model.version
                record.response_bytes = len(whole := reply.SerializeToString() + replayed)
                return whole
            try:
                with room:
                    async with asyncio.timeout(timeout):
                        payloads = await self._fetch_shared(request, payloads, metadata, record)
                        outputs = await self._infer(request, form, payloads, metadata, deadline, record)
                        return await _serialize(reply, outputs, request.shared_region, record)
            except TimeoutError:
                raise DeadlineExceededError(f"{request.model}: there was no answer within {timeout:.3g} s") from None
            except DeviceError as error:
                self._repository.notice(error)
                raise

    async def answer_on_stream(self, buffer: bytes, metadata: Metadata, time_left: float | None) -> bytes:
        reply = InferResponse()
        try:
            return await self.answer(buffer, metadata, reply, time_left)
        except Exception as error:
            code, reply.error.message = explain(error)
            reply.error.code = code.value[0]
            return reply.SerializeToString()

    async def _fetch_shared(
        self, request: InferRequest, payloads: list[codec.Payload], metadata: Metadata, record: Record
    ) -> list[codec.Payload]:
        size = shared_memory.shared_bytes(request.inputs)
        if not (request.shared_region or size):
            return payloads
        self._access.require_shared_memory(metadata)
        if len(request.shared_region) != shared_memory.KEY_BYTES:
            raise InvalidArgumentError(f"{request.model}: shared_region must be {shared_memory.KEY_BYTES} bytes")
        if not size:
            return payloads
        try:
            fetched = await asyncio.to_thread(
                shared_memory.read_shared, request.shared_region, request.inputs, payloads
            )
        except OSError as error:
            raise FailedPreconditionError(f"{request.model}: cannot read the shared region: {error.strerror}") from None
        record.shared_bytes += size
        return fetched

    async def _infer(
        self,
        request: InferRequest,
        form: Form,
        payloads: list[codec.Payload],
        metadata: Metadata,
        deadline: float,
        record: Record,
    ) -> list[codec.Tensor]:
        record.model = model = await self._repository.find(request.model, version_of(request))
        self._access.require_outputs(metadata, model, request.outputs)
        try:
            inputs = codec.read_tensors(request.inputs, payloads)
        except ValueError as error:
            raise InvalidArgumentError(f"{model.name}: input {error}") from None
        outputs = await model.infer(inputs, request.outputs, request.output_formats, request.priority, deadline)
        formats = {each.descriptor.format for each in (*inputs.values(), *outputs)}
        if formats == {"LINEAR"} and not request.shared_region:
            names = [descriptor.tensor_name for descriptor, _ in outputs]

            def write(places: Mapping[str, np.ndarray]) -> list[codec.Payload]:
                tensors = [model.lay_out(name, places[name], "LINEAR") for name in names]
                return codec.write_parts(InferResponse(), "outputs", tensors)

            model.teach(form, {name: tensor.array for name, tensor in inputs.items()}, names, write)
        return outputs


def _form_of(request: InferRequest) -> Form:
    """Takes out of `request` what differs from one to the next."""
    request.id, request.timeout_microseconds = "", 0
    for tensor in request.inputs:
        tensor.data = b""
    return "v1", request.SerializeToString()


async def _serialize(reply: InferResponse, outputs: list[codec.Tensor], region: bytes, record: Record) -> bytes:
    assert record.model
    reply.version, writer = record.model.version, shared_memory.Writer(region)
    try:
        if region and any(array.nbytes >= shared_memory.SMALLEST_SHARED_BYTES for _, array in outputs):
            buffer = await asyncio.to_thread(codec.serialize, reply, "outputs", outputs, writer)
        else:
            buffer = codec.serialize(reply, "outputs", outputs)
    except OverflowError as error:
        raise ResourceExhaustedError(f"{reply.model}: {error}") from None
    record.response_bytes = len(buffer) + writer.written
    record.shared_bytes += writer.written
    return buffer
