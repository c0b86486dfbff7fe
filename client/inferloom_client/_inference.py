"""One inference: the caller's values to a message, and the reply to arrays, through shared memory where it can."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from inferloom_client import codec, shared_memory
from inferloom_client._errors import InferloomError, invalid_argument
from inferloom_client._regions import RegionPool
from inferloom_client._results import InferResult
from inferloom_client._steps import Call, Rpc
from inferloom_client.arrays import to_array
from inferloom_client.descriptors import TensorDescriptor, signature
from inferloom_client.formats import memory_shape, user_shape_of
from inferloom_client.v1.inference_pb2 import InferRequest, InferResponse

_CODES = {code.value[0]: code for code in grpc.StatusCode}
_LONGEST_TIMEOUT_SECONDS = 1e9


def prepare(
    model: str,
    inputs: Mapping[str, object],
    declared: Mapping[str, TensorDescriptor],
    formats: Mapping[str, str],
    shapes: Mapping[str, Sequence[int]],
) -> list[codec.Tensor]:
    """An input that the model does not declare goes as it is, for the server to refuse."""
    tensors = []
    for name, value in inputs.items():
        try:
            tensors.append(_tensor(name, value, declared.get(name), formats.get(name, "LINEAR"), shapes.get(name)))
        except ValueError as error:
            expected = f"; expected {signature(declared[name])}" if name in declared else ""
            raise invalid_argument(f"{model}: input {name!r}: {error}{expected}") from None
    return tensors


def snapshot(inputs: Mapping[str, object]) -> Mapping[str, object]:
    """A copy, for a request that may be sent again after the caller has refilled its buffers."""
    try:
        return {name: to_array(value, None).copy() for name, value in inputs.items()}
    except (ValueError, AttributeError):
        return inputs  # `infer` says what is wrong with them.


def set_sequence(request: InferRequest, id: object, start: bool, end: bool) -> None:
    request.sequence_start, request.sequence_end = bool(start), bool(end)
    if isinstance(id, str):
        request.sequence_name = id
    elif isinstance(id, numbers.Integral) and 0 <= int(id) < 2**64:
        request.sequence_number = int(id)
    elif id is not None:
        raise invalid_argument(f"{request.model}: sequence_id is {id!r}; expected text, or a whole number from 1 up")


def send(
    request: InferRequest, tensors: list[codec.Tensor], regions: RegionPool, time_left: Callable[[], float | None]
) -> Call[InferResult]:
    """If shared memory fails, the request goes again without it."""
    if region := regions.take():
        answered = False
        try:
            result = yield from exchange(request, tensors, region.key, time_left())
            answered = True
            return result
        except InferloomError as error:
            if error.code != grpc.StatusCode.FAILED_PRECONDITION:
                raise
            regions.rest()
        finally:
            regions.give_back(region, answered)
    return (yield from exchange(request, tensors, b"", time_left()))


def raise_error(reply: Any) -> None:
    """That of a reply on a stream, if it has one."""
    if reply.HasField("error"):
        raise InferloomError(_CODES.get(reply.error.code, grpc.StatusCode.UNKNOWN), reply.error.message)


def _tensor(
    name: str, value: object, declared: TensorDescriptor | None, format: str, user_shape: Sequence[int] | None
) -> codec.Tensor:
    array = to_array(value, declared.data_type if declared else None)
    if user_shape is None:
        user_shape = user_shape_of(array.shape, declared, format) if declared and format != "LINEAR" else array.shape
    descriptor = codec.describe_array(name, array.dtype, tuple(user_shape), format, declared)
    if array.shape != (needed := memory_shape(descriptor)):
        raise ValueError(f"{list(user_shape)} in {format} has the shape {list(needed)}, not {list(array.shape)}")
    return codec.Tensor(descriptor, array)


def exchange(
    request: InferRequest, tensors: list[codec.Tensor], region: bytes, timeout: float | None
) -> Call[InferResult]:
    request.shared_region = region
    if timeout is not None:
        request.timeout_microseconds = max(1, int(min(timeout, _LONGEST_TIMEOUT_SECONDS) * 1e6))
    try:
        buffer = codec.serialize(request, "inputs", tensors, shared_memory.Writer(region) if region else None)
    except ValueError as error:
        raise invalid_argument(f"{request.model}: input {error}") from None
    except OverflowError as error:
        raise InferloomError(grpc.StatusCode.RESOURCE_EXHAUSTED, f"{request.model}: {error}") from None
    return _read_result((yield Rpc("Infer", buffer, timeout)), region)


def _read_result(buffer: bytes, region: bytes) -> InferResult:
    try:
        reply, payloads = codec.parse(InferResponse, "outputs", buffer)
        if region and shared_memory.shared_bytes(reply.outputs):
            payloads = shared_memory.read_shared(region, reply.outputs, payloads)
        tensors = codec.read_tensors(reply.outputs, payloads)
    except OSError as error:
        raise InferloomError(grpc.StatusCode.FAILED_PRECONDITION, f"cannot read shared memory: {error}") from None
    except (DecodeError, ValueError) as error:
        raise InferloomError(grpc.StatusCode.INTERNAL, f"cannot read the server's reply: {error}") from None
    raise_error(reply)
    # A view of the reply is read-only and perhaps unaligned, which callers' libraries do not expect.
    arrays = {name: array if array.flags.writeable else array.copy() for name, (_, array) in tensors.items()}
    descriptors = {name: tensor.descriptor for name, tensor in tensors.items()}
    return InferResult(reply.model, reply.version, reply.id, arrays, descriptors)
