"""The codec of inferloom.v1: an InferRequest from its bytes, and results to those of an InferResponse."""

import asyncio
from functools import partial

from google.protobuf.message import DecodeError

from inferloom.errors import FailedPreconditionError, InvalidArgumentError, ResourceExhaustedError
from inferloom.rpc.reading import invalid_message, version_of
from inferloom.rpc.status import write_error
from inferloom.serving.model import Model
from inferloom.serving.records import new_id
from inferloom.serving.replays import Write
from inferloom.serving.request import THREADED_SHARED_BYTES, Caller, InferenceRequest, Results, Run
from inferloom_client import codec, shared_memory
from inferloom_client.formats import pack, unpack
from inferloom_client.framing import frame
from inferloom_client.v1.inference_pb2 import InferRequest, InferResponse


class NativeRequest(InferenceRequest):
    def __init__(self, buffer: bytes) -> None:
        self._buffer = buffer

    def decode(self, caller: Caller) -> None:
        try:
            message, self.payloads = codec.parse(InferRequest, "inputs", self._buffer)
        except DecodeError:
            raise invalid_message(InferRequest) from None
        self._message = message
        self.model, self.version, self.outputs = message.model, version_of(message), message.outputs
        self.id = message.id or caller.request_id or new_id()
        self.timeout = message.timeout_microseconds / 1e6 or None
        if kind := message.WhichOneof("sequence_id"):
            self.sequence_id = getattr(message, kind)
        self.sequence_start, self.sequence_end = message.sequence_start, message.sequence_end
        # What differs from one request to the next is no part of the key.
        message.id, message.timeout_microseconds, shared = "", 0, 0
        for tensor in message.inputs:
            tensor.data = b""
            if tensor.HasField("shared"):
                shared += tensor.shared.size_in_bytes
        self.size, self.uses_shared_memory = len(self._buffer) + shared, bool(shared or message.shared_region)
        self.replay_key = "v1", message.SerializeToString()

    async def read_shared_memory(self) -> None:
        region, inputs = self._message.shared_region, self._message.inputs
        if len(region) != shared_memory.KEY_BYTES:
            raise InvalidArgumentError(f"{self.model}: shared_region must be {shared_memory.KEY_BYTES} bytes")
        if size := shared_memory.shared_bytes(inputs):
            copy = partial(shared_memory.read_shared, region, inputs, self.payloads)
            try:
                self.payloads = await asyncio.to_thread(copy) if size > THREADED_SHARED_BYTES else copy()
            except OSError as error:
                raise FailedPreconditionError(
                    f"{self.model}: cannot read the shared region: {error.strerror}"
                ) from None
            self.shared_bytes_read = size

    def read(self, model: Model) -> Run:
        message = self._message
        try:
            inputs = codec.read_tensors(message.inputs, self.payloads)
        except ValueError as error:
            raise InvalidArgumentError(f"{model.name}: input {error}") from None
        defaults = model.interface.stateless_outputs if self.sequence_id else model.outputs
        names = list(dict.fromkeys(self.outputs or defaults))
        formats = message.output_formats
        if formats and (strays := sorted(set(formats).difference(names))):
            raise InvalidArgumentError(
                f"{model.name}: a format is given for {strays[0]!r}, but the outputs asked for are {', '.join(names)}"
            )
        self._formats = {name: (name in formats and formats[name]) or "LINEAR" for name in names}
        self._input_formats = [descriptor.format for descriptor, _ in inputs.values()]
        feeds = {name: unpack(array, descriptor) for name, (descriptor, array) in inputs.items()}
        return Run(feeds, names, message.priority)

    async def encode(self, model: Model, results: Results) -> bytes:
        reply = InferResponse(model=self.model, version=model.version, id=self.id)
        outputs = self._lay_out(model, results)
        try:
            if not (region := self._message.shared_region):
                return codec.serialize(reply, "outputs", outputs)
            write = partial(codec.serialize, reply, "outputs", outputs, writer := shared_memory.Writer(region))
            is_slow = sum(array.nbytes for _, array in outputs) > THREADED_SHARED_BYTES
            buffer = await asyncio.to_thread(write) if is_slow else write()
        except OverflowError as error:
            raise ResourceExhaustedError(f"{self.model}: {error}") from None
        self.shared_bytes_written = writer.written
        return buffer

    def replay_writer(self, model: Model) -> Write | None:
        if {*self._input_formats, *self._formats.values()} != {"LINEAR"}:
            return None
        head = InferResponse(model=self.model, version=model.version)
        return lambda results: codec.write_parts(head, "outputs", self._lay_out(model, results))

    def encode_replay(self, model: Model, body: bytes) -> bytes:
        id = self.id.encode()
        return b"".join((frame(InferResponse.ID_FIELD_NUMBER, len(id)), id, body))

    def encode_error(self, error: Exception) -> bytes:
        return write_error(InferResponse(model=self.model, id=self.id), error)

    def _lay_out(self, model: Model, results: Results) -> list[codec.Tensor]:
        tensors = []
        for name, format in self._formats.items():
            array = results[name]
            try:
                descriptor = codec.describe_array(name, array.dtype, array.shape, format, model.outputs.get(name))
            except ValueError as error:
                raise InvalidArgumentError(f"{model.name}: output {name!r}: {error}") from None
            tensors.append(codec.Tensor(descriptor, pack(array, descriptor)))
        return tensors
