"""Tensors to and from the bytes of a message. The client and the server both use this, and nothing else.

protobuf copies a bytes field when it is set, serialised, parsed and read. Here a payload is copied once on the way
out, into the finished message, and not at all on the way in, where an array is a view of the received buffer. The
bytes on the wire are ordinary protobuf.

Nothing is allocated from a size that a message merely claims.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple, TypeVar

import numpy as np
from google.protobuf.message import Message

from inferloom_client import framing
from inferloom_client.descriptors import IOMode, MemoryPlacement, TensorDescriptor, describe_tensor, signature
from inferloom_client.formats import memory_shape, with_layout
from inferloom_client.messages import read_descriptor, write_descriptor
from inferloom_client.v1 import tensor_pb2

MAX_MESSAGE_BYTES = 2**31 - 1
GRPC_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.http2.max_frame_size", 2**24 - 1),
    ("grpc.enable_channelz", 0),
)
# The trailer by which a server says that it is there, and that asking again at once will not help.
RETRY_PUSHBACK = "grpc-retry-pushback-ms"

_DATA = tensor_pb2.Tensor.DATA_FIELD_NUMBER
_MAX_RANK = 32
_MAX_EXTENT = 2**53  # with the most padding and the widest element, its bytes still fit int64
_SMALL_MESSAGE_BYTES = 64 << 10  # protobuf's copies of less than this cost less than finding the payloads
_MAX_FIELDS_SEARCHED = 4096
_MAX_CACHED_DESCRIPTOR_BYTES = 1024

_Message = TypeVar("_Message", bound=Message)
Payload = bytes | memoryview
Divert = Callable[[memoryview], tensor_pb2.SharedRange | None]
"""Takes a tensor's bytes by another route and says where they are, or returns None to leave them in the message."""


class Tensor(NamedTuple):
    """A descriptor with every size known, and a C-contiguous array in its format."""

    descriptor: TensorDescriptor
    array: np.ndarray


@lru_cache(maxsize=4096)
def describe_array(
    name: str,
    data_type: np.dtype,
    user_shape: tuple[int, ...],
    format: str,
    declared: TensorDescriptor | None,
) -> TensorDescriptor:
    """The descriptor that travels with an array. `declared` is the model's, if it declares that tensor."""
    if declared is None:
        return describe_tensor(name, data_type, user_shape, (), IOMode.NONE, MemoryPlacement.CPU, format)
    return with_layout(replace(declared, data_type=data_type), user_shape, format)


def serialize(message: Message, field: str, tensors: Iterable[Tensor], divert: Divert | None = None) -> bytes:
    """`message` with `tensors` in its repeated Tensor field.

    Raises ValueError, naming a tensor that cannot be sent, or OverflowError if together they are too large.
    """
    return b"".join(write_parts(message, field, tensors, divert))


def write_parts(message: Message, field: str, tensors: Iterable[Tensor], divert: Divert | None = None) -> list[Payload]:
    """What `serialize` joins. The elements of numbers in C order are views."""
    number = message.DESCRIPTOR.fields_by_name[field].number
    parts: list[Payload] = [message.SerializeToString()]
    for descriptor, array in tensors:
        try:
            body = _serialize_tensor(descriptor, array, divert)
        except ValueError as error:
            raise ValueError(f"{descriptor.tensor_name!r}: {error}") from None
        parts += framing.frame(number, sum(map(len, body))), *body
    if (size := sum(map(len, parts))) > MAX_MESSAGE_BYTES:
        raise OverflowError(f"the {field} take {size} bytes, and a message holds at most {MAX_MESSAGE_BYTES}")
    return parts


def parse(message_type: type[_Message], field: str, buffer: bytes) -> tuple[_Message, list[Payload]]:
    """A message, and the `data` of each entry of its repeated Tensor field. Pass both to `read_tensors`.

    Raises DecodeError, as protobuf does.
    """
    carved = None
    if len(buffer) > _SMALL_MESSAGE_BYTES:
        carved = _carve(buffer, message_type.DESCRIPTOR.fields_by_name[field].number)
    message = message_type.FromString(carved[0] if carved else buffer)
    return message, carved[1] if carved else [tensor.data for tensor in getattr(message, field)]


def read_tensors(messages: Sequence[tensor_pb2.Tensor], payloads: Sequence[Payload]) -> dict[str, Tensor]:
    """Checked tensors by name; their arrays may be read-only and unaligned. Raises ValueError, naming a bad one."""
    tensors = {}
    for message, payload in zip(messages, payloads, strict=True):
        name = message.tensor_descriptor.tensor_name
        if name in tensors:
            raise ValueError(f"{name!r} is given twice")
        try:
            tensors[name] = _read_tensor(message, payload)
        except ValueError as error:
            raise ValueError(f"{name!r}: {error}") from None
    return tensors


def _serialize_tensor(descriptor: TensorDescriptor, array: np.ndarray, divert: Divert | None) -> list[Payload]:
    head = _serialize_descriptor(descriptor)
    if array.dtype.hasobject:
        return [head, tensor_pb2.Tensor(strings=array.ravel().tolist()).SerializeToString()]
    data = array.ravel().view(np.uint8).data
    if divert and (place := divert(data)):
        return [head, tensor_pb2.Tensor(shared=place).SerializeToString()]
    return [head, framing.frame(_DATA, len(data)), data]


@lru_cache(maxsize=4096)
def _serialize_descriptor(descriptor: TensorDescriptor) -> bytes:
    return tensor_pb2.Tensor(tensor_descriptor=write_descriptor(descriptor)).SerializeToString()


def carve_repeated(buffer: bytes, number: int) -> tuple[bytes, list[Payload]] | None:
    """A large message without one of its repeated bytes fields, and views of that. None leaves the job to protobuf."""
    if len(buffer) <= _SMALL_MESSAGE_BYTES:
        return None
    view = memoryview(buffer)
    kept: list[Payload] = []
    payloads: list[Payload] = []
    try:
        for count, field in enumerate(framing.fields(buffer, 0, len(buffer))):
            if count == _MAX_FIELDS_SEARCHED:
                return None
            if field.number == number and field.delimited:
                payloads.append(view[field.value : field.end])
            else:
                kept.append(view[field.start : field.end])
    except ValueError:
        return None
    return b"".join(kept), payloads


def _carve(buffer: bytes, number: int) -> tuple[bytes, list[Payload]] | None:
    """The message without its tensors' data, and views of that data. None leaves the whole job to protobuf."""
    view, allowance = memoryview(buffer), _MAX_FIELDS_SEARCHED
    kept: list[Payload] = []
    payloads: list[Payload] = []

    def search(start: int, end: int) -> Iterator[framing.Field]:
        nonlocal allowance
        for field in framing.fields(buffer, start, end):
            allowance -= 1
            if allowance < 0:
                raise ValueError("so many fields (strings, say) are read faster by protobuf")
            yield field

    try:
        for outer in search(0, len(buffer)):
            if outer.number != number or not outer.delimited:
                kept.append(view[outer.start : outer.end])
                continue
            rest, data = [], view[:0]
            for inner in search(outer.value, outer.end):
                if inner.number == _DATA and inner.delimited:
                    data = view[inner.value : inner.end]
                else:
                    rest.append(view[inner.start : inner.end])
            kept += framing.frame(number, sum(map(len, rest))), *rest
            payloads.append(data)
    except ValueError:
        return None
    return b"".join(kept), payloads


def _read_tensor(message: tensor_pb2.Tensor, payload: Payload) -> Tensor:
    sent = message.tensor_descriptor.SerializeToString()
    check = _check_descriptor if len(sent) <= _MAX_CACHED_DESCRIPTOR_BYTES else _check_descriptor.__wrapped__
    descriptor, shape = check(sent)

    if descriptor.data_type.hasobject:
        if payload:
            raise ValueError("the elements of a string tensor go in `strings`, not in `data`")
        if len(message.strings) != math.prod(shape):
            raise ValueError(
                f"{signature(descriptor)} has {math.prod(shape)} elements, but {len(message.strings)} came"
            )
        return Tensor(descriptor, np.array(list(message.strings), dtype=object).reshape(shape))

    if message.strings:
        raise ValueError(f"the elements of {signature(descriptor)} go in `data`, not in `strings`")
    if len(payload) != descriptor.size_in_bytes:
        layout = "" if descriptor.format == "LINEAR" else f" in {descriptor.format}"
        raise ValueError(
            f"{signature(descriptor)}{layout} takes {descriptor.size_in_bytes} bytes, but {len(payload)} came"
        )
    array = np.frombuffer(payload, descriptor.data_type).reshape(shape)
    if array.dtype == np.bool_:
        check_bools(array)
    return Tensor(descriptor, array)


def check_bools(array: np.ndarray) -> None:
    if (largest := array.view(np.uint8).max(initial=0)) > 1:
        raise ValueError(f"a bool is the byte 0 or 1, not {largest}")


@lru_cache(maxsize=4096)
def _check_descriptor(serialized: bytes) -> tuple[TensorDescriptor, tuple[int, ...]]:
    """The whole descriptor that a sent one implies, and the shape of its array."""
    sent = read_descriptor(tensor_pb2.TensorDescriptor.FromString(serialized))
    if not sent.tensor_name:
        raise ValueError("tensor_name is not set")
    if sent.user_shape is None:
        raise ValueError("a tensor that holds data cannot have an unknown rank")
    check_shape(sent.user_shape)

    implied = with_layout(sent, sent.user_shape, sent.format)
    for field in ("shape", "stride", "stride_order", "size_in_bytes"):
        if (given := getattr(sent, field)) and given != getattr(implied, field):
            raise ValueError(
                f"{field} is {given}, but user_shape {list(sent.user_shape)} in {sent.format} "
                f"gives {getattr(implied, field)}"
            )
    return implied, memory_shape(implied)


def check_shape(shape: Sequence[int]) -> None:
    """Raises ValueError for a shape that no array can have."""
    if len(shape) > _MAX_RANK:
        raise ValueError(f"rank {len(shape)} is above the limit of {_MAX_RANK}")
    if any(size < 0 for size in shape):
        raise ValueError(f"shape {list(shape)} has a negative dimension")
    # Strides multiply the other sizes even when one of them is zero.
    if math.prod(size or 1 for size in shape) > _MAX_EXTENT:
        raise ValueError(f"shape {list(shape)} is too large for any memory")
