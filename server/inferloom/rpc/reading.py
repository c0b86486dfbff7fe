"""The parts of a call, read so that a damaged message gets our own error."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from google.protobuf.message import DecodeError, Message

from inferloom.errors import InvalidArgumentError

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


def version_of(request: Any) -> int | None:
    return request.version if request.HasField("version") else None
