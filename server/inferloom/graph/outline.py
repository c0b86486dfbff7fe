"""Reads an ONNX file without its large weights, which protobuf would copy three times over, and says where they lie."""

from typing import BinaryIO, NamedTuple

from inferloom_client import framing
from inferloom_client.external_data import FileBytes

# Field numbers in onnx.proto: ModelProto.graph, GraphProto.initializer and TensorProto.raw_data.
_ROUTE = (7, 5, 9)
_SMALLEST = 4096


class Outline(NamedTuple):
    message: bytes
    # For each initializer whose raw data was left out, by its place in the graph's list: where that starts and ends.
    spans: dict[int, tuple[int, int]]


def outline(file: BinaryIO) -> Outline:
    """What is not a message, or cannot be read out of order, is given whole."""
    source, count = FileBytes(file), 0
    spans: dict[int, tuple[int, int]] = {}

    def copy(start: int, end: int, route: tuple[int, ...]) -> bytes:
        nonlocal count
        parts, done = [], start
        for field in framing.fields(source, start, end):
            if not field.delimited or field.number != route[0]:
                continue
            count += len(route) == 2
            if len(route) == 1:
                spans.pop(count - 1, None)
            if field.end - field.value >= _SMALLEST:
                parts.append(source.read(done, field.start))
                done = field.end
                if len(route) == 1:
                    spans[count - 1] = (field.value, field.end)
                else:
                    inner = copy(field.value, field.end, route[1:])
                    parts += [framing.frame(field.number, len(inner)), inner]
        return b"".join([*parts, source.read(done, end)])

    if source.size:
        try:
            return Outline(copy(0, source.size, _ROUTE), spans)
        except ValueError:
            file.seek(0)
    return Outline(file.read(), {})
