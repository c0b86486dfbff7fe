"""The parts of a call, read so that a damaged message gets our own error."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from google.protobuf.message import DecodeError, Message

from inferloom.errors import InvalidArgumentError
from inferloom.rpc.access import Metadata
from inferloom.rpc.status import Context

_Message = TypeVar("_Message", bound=Message)


def parse(message_type: type[_Message], buffer: bytes) -> _Message:
    with decoding(message_type):
        return message_type.FromString(buffer)


@contextmanager
def decoding(message_type: type[Message]) -> Iterator[None]:
    try:
        yield
    except DecodeError:
        raise invalid_message(message_type) from None


def invalid_message(message_type: type[Message]) -> InvalidArgumentError:
    return InvalidArgumentError(f"the message is not a valid {message_type.DESCRIPTOR.full_name}")


def metadata_of(context: Context) -> Metadata:
    return context.invocation_metadata() or ()


def request_id_of(metadata: Metadata) -> str:
    for key, text in metadata:
        if key == "x-request-id":
            return str(text)
    return ""


def version_of(request: Any) -> int | None:
    return request.version if request.HasField("version") else None
