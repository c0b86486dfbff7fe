"""The REST codec of the Open Inference Protocol: JSON, and after it the bytes of any tensors that are binary.

All but its tensors' elements mean what they do over gRPC, so they are put into that message and read from there.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Annotated, Any

import msgspec
import numpy as np

from inferloom.errors import InvalidArgumentError
from inferloom.http import json_tensors
from inferloom.http.exchange import BODY, THREADED_BYTES, Exchange
from inferloom.http.routes import BINARY, Reply
from inferloom.rpc.open import headers, replies
from inferloom.rpc.open.regions import Region, Regions
from inferloom.rpc.open.requests import OpenRequest
from inferloom.serving import open_tensors
from inferloom.serving.json_text import decode_json, to_text
from inferloom.serving.model import Model
from inferloom.serving.replays import Write
from inferloom.serving.request import Caller, Results
from inferloom_client.codec import Payload
from inferloom_client.v1.open_inference_pb2 import ModelInferRequest

JSON_LENGTH = "Inference-Header-Content-Length"

_LONGEST_CACHED_BYTES = 1024
_JSON_BYTES_AN_ELEMENT = 20
_NO_DATA = msgspec.Raw(b"null")
_FIELDS = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param"}

_Parameters = dict[str, bool | int | float | str | None] | None
_Shape = list[Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]]
_Data = Annotated[msgspec.Raw, msgspec.Meta(description="The elements in row-major order. Absent if they are binary.")]


class RequestInput(msgspec.Struct):
    """Parameters: binary_data_size, and shared_memory_region, _offset and _byte_size."""

    name: str
    shape: _Shape
    datatype: Annotated[str, msgspec.Meta(extra_json_schema={"enum": list(open_tensors.TYPES)})]
    parameters: _Parameters = None
    data: _Data = msgspec.field(default_factory=lambda: _NO_DATA)


class RequestOutput(msgspec.Struct):
    """Parameters: binary_data, classification, and those of shared memory."""

    name: str
    parameters: _Parameters = None


class InferRequest(msgspec.Struct):
    """Parameters: binary_data_output, priority, timeout, sequence_id, sequence_start and sequence_end."""

    inputs: list[RequestInput]
    id: str | None = None
    parameters: _Parameters = None
    outputs: list[RequestOutput] | None = None


class ResponseOutput(msgspec.Struct, omit_defaults=True):
    name: str
    datatype: str
    shape: list[int]
    parameters: _Parameters = None
    data: _Data | msgspec.UnsetType = msgspec.UNSET


class InferResponse(msgspec.Struct, omit_defaults=True):
    model_name: str
    model_version: str
    outputs: list[ResponseOutput]
    id: str | None = None


class RestRequest(OpenRequest):
    is_arriving = True

    def __init__(self, registered: Regions, exchange: Exchange) -> None:
        super().__init__(registered)
        self._exchange = exchange

    async def receive(self) -> None:
        exchange = self._exchange
        if (text := exchange.headers.get(JSON_LENGTH)) is None:
            await exchange.receive(lambda body: self._parse(body, len(body)), "max_json_bytes")
            return
        if not (text.isascii() and text.isdecimal() and len(text) < 20):
            raise InvalidArgumentError(f"{JSON_LENGTH} is {text!r}; expected the length of the JSON in bytes")
        exchange.require_within("max_json_bytes", length := int(text))
        await exchange.receive(lambda body: self._parse(body, length), is_slow=length > THREADED_BYTES)

    def decode(self, caller: Caller) -> None:
        """It was read as it arrived."""

    def reply_size(self, results: Results, outputs: Sequence[str]) -> int:
        return super().reply_size(results, outputs) + self._json_size(results)

    def replay_writer(self, model: Model) -> Write | None:
        """A replay gives the reply in binary. One that is slow to turn into JSON gets no parts, and so no replay."""

        def write(results: Results) -> list[Payload]:
            arrays, _ = replies.lay_out(model, self._outputs, results, {})
            return [] if self._is_slow_to_write(results) else self._serialize(model, arrays, lambda output: True)

        return write if super().replay_writer(model) else None

    def encode_replay(self, model: Model, body: bytes) -> bytes:
        self._outputs, places = _read_layout(body[: body.index(b"\n") + 1])
        if all(map(self._is_binary, self._outputs)):
            return self._finish(model, [body])
        arrays = [np.ndarray(shape, dtype, body, offset) for shape, dtype, offset in places]
        return self._finish(model, self._serialize(model, arrays, self._is_binary))

    def as_reply(self, body: bytes) -> Reply:
        """The JSON ends with its only line break."""
        if (length := body.index(b"\n") + 1) == len(body) and not any(map(self._is_binary, self._outputs)):
            return Reply(body)
        return Reply(body, headers={JSON_LENGTH: str(length)}, content_type=BINARY)

    def _parse(self, body: Payload, length: int) -> None:
        if length > len(body):
            raise InvalidArgumentError(f"{JSON_LENGTH} is {length}, but {BODY} has only {len(body)} bytes")
        view, path = memoryview(body), self._exchange.parameters
        text = json_tensors.quote_non_finite(to_text(view[:length], BODY))
        request: InferRequest = decode_json(text, InferRequest, BODY)
        # What differs from one request to the next is no part of the key.
        self.id, request.id, elements = request.id or "", None, [bytes(each.data) for each in request.inputs]
        for each in request.inputs:
            each.data = _NO_DATA
        key = msgspec.json.encode(request)
        read = _read_header if len(key) <= _LONGEST_CACHED_BYTES else _read_header.__wrapped__
        self._take(read(path["model"], path.get("version", ""), key), len(body), ("rest", key))
        self.payloads = self._read_payloads(request.inputs, elements, view[length:])
        # Short numbers take more room once they have been read.
        self.size = max(self.size, sum(map(len, self.payloads)))
        self._is_binary_by_default = (request.parameters or {}).get("binary_data_output") is True
        self._output_parameters = {each.name: each.parameters or {} for each in request.outputs or ()}

    def _read_payloads(self, inputs: list[RequestInput], elements: list[bytes], rest: memoryview) -> list[Payload]:
        payloads: list[Payload] = []
        for given, tensor, data in zip(inputs, self._header.inputs, elements, strict=True):
            size, has_data = (given.parameters or {}).get("binary_data_size"), data != bytes(_NO_DATA)
            try:
                if has_data + (size is not None) + bool(tensor.shared) != 1:
                    raise ValueError("it needs one of data, binary_data_size and shared_memory_region")
                if has_data:
                    payloads.append(open_tensors.to_raw(json_tensors.from_json(data, tensor.dtype, tensor.shape)))
                elif size is not None:
                    if type(size) is not int or not 0 <= size <= len(rest):
                        raise ValueError(f"binary_data_size is {size!r}, and {len(rest)} bytes are left after the JSON")
                    payloads.append(rest[:size])
                    rest = rest[size:]
            except ValueError as error:
                raise InvalidArgumentError(f"{self.model}: input {tensor.name!r}: {error}") from None
        if rest:
            raise InvalidArgumentError(f"{self.model}: {len(rest)} bytes after the JSON belong to no input")
        return payloads

    def _is_binary(self, output: headers.Output) -> bool:
        return bool(self._output_parameters.get(output.name, {}).get("binary_data", self._is_binary_by_default))

    def _json_size(self, results: Results) -> int:
        written = (each for each in self._outputs if not (each.shared or each.classes or self._is_binary(each)))
        return _JSON_BYTES_AN_ELEMENT * sum(results[each.name].size for each in written)

    def _is_slow_to_write(self, results: Results) -> bool:
        return self._json_size(results) > THREADED_BYTES or super()._is_slow_to_write(results)

    def _write(self, model: Model, results: Results, regions: Mapping[str, Region]) -> list[Payload]:
        arrays, self.shared_bytes_written = replies.lay_out(model, self._outputs, results, regions)
        return self._serialize(model, arrays, self._is_binary)

    def _serialize(
        self, model: Model, arrays: Sequence[np.ndarray], is_binary: Callable[[headers.Output], bool]
    ) -> list[Payload]:
        """The JSON lacks its opening brace, so that an id can go first."""
        reply, binary = InferResponse(model.name, str(model.version), []), []
        for output, array in zip(self._outputs, arrays, strict=True):
            reply.outputs.append(
                entry := ResponseOutput(output.name, open_tensors.datatype_of(array.dtype), [*array.shape])
            )
            # Triton's C++ client takes any output that has parameters for a binary one.
            if output.shared:
                continue
            if is_binary(output):
                binary.append(open_tensors.to_raw(array))
                entry.parameters = {"binary_data_size": len(binary[-1])}
            else:
                entry.data = msgspec.Raw(json_tensors.to_json(array))
        return [msgspec.json.encode(reply)[1:], b"\n", *binary]

    def _finish(self, model: Model, parts: list[Payload]) -> bytes:
        return b"".join([b'{"id":%b,' % msgspec.json.encode(self.id) if self.id else b"{", *parts])


@lru_cache(maxsize=1024)
def _read_header(model: str, version: str, key: bytes) -> headers.Header:
    request = msgspec.json.decode(key, type=InferRequest)
    message = ModelInferRequest(model_name=model, model_version=version)
    _copy_parameters(model, request.parameters, message)
    for each in request.inputs:
        tensor = message.inputs.add(name=each.name, datatype=each.datatype, shape=each.shape)
        _copy_parameters(model, each.parameters, tensor)
    for output in request.outputs or ():
        _copy_parameters(model, output.parameters, message.outputs.add(name=output.name))
    return headers.to_header(message)


@lru_cache(maxsize=1024)
def _read_layout(head: bytes) -> tuple[list[headers.Output], list[tuple[list[int], np.dtype, int]]]:
    """The outputs of a binary reply that begins with `head`, and the shape, type and offset of each."""
    entries, places, offset = msgspec.json.decode(b"{" + head)["outputs"], [], len(head)
    for entry in entries:
        places.append((entry["shape"], open_tensors.TYPES[entry["datatype"]], offset))
        offset += entry["parameters"]["binary_data_size"]
    return [headers.Output(entry["name"]) for entry in entries], places


def _copy_parameters(model: str, parameters: _Parameters, message: Any) -> None:
    for name, value in (parameters or {}).items():
        try:
            if value is not None:
                field = "uint64_param" if type(value) is int and value > 0 else _FIELDS[type(value)]
                setattr(message.parameters[name], field, value)
        except ValueError:
            raise InvalidArgumentError(f"{model}: parameter {name} does not fit 64 bits") from None
