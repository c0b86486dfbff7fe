"""A request that is cut by a remembered layout reads as protobuf reads it."""

import itertools

import pytest
from google.protobuf.message import DecodeError

from inferloom.errors import InvalidArgumentError
from inferloom.rpc.open import layouts
from inferloom_client.framing import frame
from inferloom_client.v1.open_inference_pb2 import ModelInferRequest

HEADER = ModelInferRequest(model_name="m", inputs=[{"name": "x", "datatype": "INT8", "shape": [2, 3]}])
HEAD, ID, RAW = HEADER.SerializeToString(), frame(3, 2) + b"id", frame(7, 6) + b"abcdef"
MESSAGES = {
    "plain": HEAD + ID + RAW,
    "no id": HEAD + RAW,
    "no entries": HEAD + ID,
    "an empty entry": ID + HEAD + RAW + frame(7, 0) + RAW,
    "the id last": HEAD + RAW + ID,
    "two ids": ID + HEAD + frame(3, 1) + b"2" + RAW,
    "a number in the id's field": HEAD + b"\x18\x05" + RAW,
    "a group that holds an id": HEAD + b"\x7b" + ID + b"\x7c" + RAW,
    "many entries": HEAD + ID + frame(7, 0) * 70 + RAW,
    "empty": b"",
}


def by_protobuf(buffer):
    try:
        request = ModelInferRequest.FromString(buffer)
    except DecodeError:
        return None
    id, entries = request.id, list(request.raw_input_contents)
    request.ClearField("id")
    request.ClearField("raw_input_contents")
    return id, request, entries


def by_layout(buffer):
    try:
        id, header, entries = layouts.split(buffer)
    except InvalidArgumentError:
        return None
    return id, ModelInferRequest.FromString(header), list(entries)


@pytest.mark.parametrize("message", MESSAGES.values(), ids=MESSAGES)
def test_every_change_of_one_byte_is_noticed(message):
    for place, bits in itertools.product(range(len(message) or 1), (1, 2, 8, 0x80)):
        for _ in range(3):
            assert by_layout(message) == by_protobuf(message)
        changed = bytes(byte ^ bits * (index == place) for index, byte in enumerate(message))
        assert by_layout(changed) == by_protobuf(changed)


def test_a_repeated_layout_needs_no_protobuf(monkeypatch):
    for _ in range(2):
        layouts.split(MESSAGES["plain"])
    monkeypatch.delattr(layouts, "ModelInferRequest")
    assert layouts.split(HEAD + frame(3, 2) + b"42" + frame(7, 6) + b"uvwxyz") == ("42", HEAD, (b"uvwxyz",))


def test_layouts_are_bounded():
    for length in range(2 * layouts._MOST_LAYOUTS):
        for _ in range(2):
            layouts.split(HEAD + frame(7, length) + bytes(length))
    assert 0 < len(layouts._layouts) <= layouts._MOST_LAYOUTS
