"""Writes a ModelInferResponse. An output's bytes are copied once, into the finished message or into its region."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np

from inferloom.errors import InvalidArgumentError, ResourceExhaustedError
from inferloom.rpc.open.classification import classify
from inferloom.rpc.open.headers import Output
from inferloom.rpc.open.regions import Region
from inferloom.serving import open_tensors
from inferloom.serving.model import Model
from inferloom_client.codec import MAX_MESSAGE_BYTES, Payload
from inferloom_client.framing import frame
from inferloom_client.v1.open_inference_pb2 import ModelInferResponse, ModelStreamInferResponse

# Clients wait for this on a stream, since one of Triton's models may answer a request several times.
_FINAL = ModelInferResponse(parameters={"triton_final_response": {"bool_param": True}}).SerializeToString()  # type: ignore[dict-item]
_ID = ModelInferResponse.ID_FIELD_NUMBER
_RAW = ModelInferResponse.RAW_OUTPUT_CONTENTS_FIELD_NUMBER
_RESPONSE = ModelStreamInferResponse.INFER_RESPONSE_FIELD_NUMBER


def lay_out(
    model: Model, outputs: Sequence[Output], results: Mapping[str, np.ndarray], regions: Mapping[str, Region]
) -> tuple[list[np.ndarray], int]:
    """Each output as its client asked for it. Those for shared memory are written there, and their bytes counted."""
    arrays, written, interface = [], 0, model.interface
    for name, classes, place in outputs:
        array, port = results[name], interface.outputs.get(name)
        if port and port.inner is not None:
            array = array.reshape(port.outward(array.shape))
        try:
            if classes:
                array = classify(array, classes, interface, name)
            open_tensors.datatype_of(array.dtype)
            if place:
                if len(data := open_tensors.to_raw(array)) > place.size:
                    raise ValueError(f"it takes {len(data)} bytes, and its shared memory has room for {place.size}")
                regions[place.region].write(place, data)
                written += len(data)
        except ValueError as error:
            raise InvalidArgumentError(f"{model.name}: output {name!r}: {error}") from None
        arrays.append(array)
    return arrays, written


def write(model: Model, outputs: Sequence[Output], arrays: Sequence[np.ndarray]) -> list[Payload]:
    """The parts for `finish`."""
    parts: list[Payload] = [_serialize_model(model.name, model.version)]
    for output, array in zip(outputs, arrays, strict=True):
        data = b"" if output.shared else open_tensors.to_raw(array)
        parts += _serialize_tensor(output, array.dtype, array.shape), frame(_RAW, len(data)), data
    return parts


def finish(model: Model, id: str, parts: list[Payload], on_stream: bool) -> bytes:
    if id:
        parts += frame(_ID, len(encoded := id.encode())), encoded
    size = sum(map(len, parts))
    if size > MAX_MESSAGE_BYTES - 64:
        raise ResourceExhaustedError(f"{model.name}: the outputs take {size} bytes, and a message holds under 2 GiB")
    if on_stream:
        parts.insert(0, frame(_RESPONSE, size + len(_FINAL)) + _FINAL)
    return b"".join(parts)


def serialize_failure(id: str, message: str) -> bytes:
    reply = ModelStreamInferResponse(error_message=f"[request id: {id}] {message}" if id else message)
    reply.infer_response.MergeFromString(_FINAL)
    reply.infer_response.id = id
    return reply.SerializeToString()


@lru_cache(maxsize=1024)
def _serialize_model(name: str, version: int) -> bytes:
    return ModelInferResponse(model_name=name, model_version=str(version)).SerializeToString()


@lru_cache(maxsize=4096)
def _serialize_tensor(output: Output, dtype: np.dtype, shape: tuple[int, ...]) -> bytes:
    reply = ModelInferResponse()
    parameters = reply.outputs.add(name=output.name, datatype=open_tensors.datatype_of(dtype), shape=shape).parameters
    if output.shared:
        parameters["shared_memory_region"].string_param = output.shared.region
        parameters["shared_memory_offset"].int64_param = output.shared.offset
        parameters["shared_memory_byte_size"].int64_param = output.shared.size
    return reply.SerializeToString()
