"""Finds and frames the fields of a serialised protobuf message without copying them, which protobuf cannot do."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5


class Bytes(Protocol):
    def __getitem__(self, position: int, /) -> int: ...


class Field(NamedTuple):
    """One field at `buffer[start:end]`. If it is `delimited` (bytes, text or a message), its value is `[value:end]`."""

    number: int
    delimited: bool
    start: int
    value: int
    end: int


def fields(buffer: Bytes, start: int, end: int) -> Iterator[Field]:
    """The fields of the message at `buffer[start:end]`. Raises ValueError where it is not a message."""
    while start < end:
        key, value = _read_varint(buffer, start, end)
        if key < 8:
            # A file that was preallocated and never written would otherwise be walked two bytes at a time.
            raise ValueError("a field has the number 0")
        wire_type = key & 7
        if wire_type == _DELIMITED:
            length, value = _read_varint(buffer, value, end)
            stop = value + length
        elif wire_type == _VARINT:
            stop = _read_varint(buffer, value, end)[1]
        elif wire_type in (_FIXED64, _FIXED32):
            stop = value + (8 if wire_type == _FIXED64 else 4)
        else:
            raise ValueError(f"unknown wire type {wire_type}")
        if stop > end:
            raise ValueError("a field runs past the end of its message")
        yield Field(key >> 3, wire_type == _DELIMITED, start, value, stop)
        start = stop


def frame(number: int, length: int) -> bytes:
    """What goes before the `length` bytes of a delimited field."""
    if number < 16 and length < 0x80:
        return bytes((number << 3 | _DELIMITED, length))
    return _write_varint(number << 3 | _DELIMITED) + _write_varint(length)


def _read_varint(buffer: Bytes, start: int, end: int) -> tuple[int, int]:
    value = 0
    for position in range(start, min(end, start + 10)):
        byte = buffer[position]
        value |= (byte & 0x7F) << 7 * (position - start)
        if byte < 0x80:
            return value, position + 1
    raise ValueError("a number has no end")


def _write_varint(value: int) -> bytes:
    digits = bytearray()
    while value >= 0x80:
        digits.append(value & 0x7F | 0x80)
        value >>= 7
    digits.append(value)
    return bytes(digits)
