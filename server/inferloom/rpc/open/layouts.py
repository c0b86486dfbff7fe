"""Cuts a ModelInferRequest into its id, its header and its raw entries.

A client's requests mostly differ in the id and the entries alone. So the places of those are remembered, and a later
message whose every other byte is the same is cut there, which is faster than protobuf.
"""

import itertools
import struct
from collections.abc import Sequence
from typing import NamedTuple

from google.protobuf.message import DecodeError

from inferloom.rpc.reading import invalid_message
from inferloom_client import codec, framing
from inferloom_client.v1.open_inference_pb2 import ModelInferRequest

_ID, _RAW = ModelInferRequest.ID_FIELD_NUMBER, ModelInferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER
_MOST_LAYOUTS, _MOST_FIELDS = 1024, 64
_LONGEST_MESSAGE, _LONGEST_HEADER = 16 << 10, 1024


class _Layout(NamedTuple):
    """`cut` gives in turn a constant part and one that varies. The id is the first of those, even if it is empty."""

    cut: struct.Struct
    constants: tuple[bytes, ...]
    header: bytes


# Both are by the length of a message.
_layouts: dict[int, _Layout] = {}
_last_headers: dict[int, bytes | None] = {}


def split(buffer: bytes) -> tuple[str, bytes, Sequence[codec.Payload]]:
    """The id, the header for `read_header`, and the raw entries, which are views if they are large."""
    if layout := _layouts.get(len(buffer)):
        cut, constants, header = layout
        if (parts := cut.unpack(buffer))[::2] == constants and parts[1].isascii():
            return parts[1].decode(), header, parts[3::2]
    id, header, payloads = _parse(buffer)
    if len(buffer) <= _LONGEST_MESSAGE and len(header) <= _LONGEST_HEADER:
        _note(buffer, header)
    return id, header, payloads


def _parse(buffer: bytes) -> tuple[str, bytes, Sequence[codec.Payload]]:
    carved = codec.carve_repeated(buffer, _RAW)
    try:
        request = ModelInferRequest.FromString(carved[0] if carved else buffer)
    except DecodeError:
        raise invalid_message(ModelInferRequest) from None
    id, raw = request.id, request.raw_input_contents
    payloads = carved[1] if carved else raw[:]
    request.id = ""
    del raw[:]
    return id, request.SerializeToString(), payloads


def _note(buffer: bytes, header: bytes) -> None:
    """A layout is worked out once two messages in a row of one length have needed it."""
    if _last_headers.get(len(buffer)) != header:
        if len(_last_headers) >= _MOST_LAYOUTS:
            _last_headers.clear()
            _layouts.clear()
        _last_headers[len(buffer)] = header
    elif layout := _layout_of(buffer, header):
        _layouts[len(buffer)] = layout
        _last_headers[len(buffer)] = None


def _layout_of(buffer: bytes, header: bytes) -> _Layout | None:
    try:
        fields = list(itertools.islice(framing.fields(buffer, 0, len(buffer)), _MOST_FIELDS))
    except ValueError:  # It has a group, which protobuf skips.
        return None
    ids, raws = ([(f.value, f.end) for f in fields if f.number == number and f.delimited] for number in (_ID, _RAW))
    bounds = [0, *itertools.chain(*(ids or [(0, 0)]), *raws), len(buffer)]
    if len(fields) == _MOST_FIELDS or len(ids) > 1 or bounds != sorted(bounds):
        return None
    cut = struct.Struct("".join(f"{end - start}s" for start, end in itertools.pairwise(bounds)))
    return _Layout(cut, cut.unpack(buffer)[::2], header)
