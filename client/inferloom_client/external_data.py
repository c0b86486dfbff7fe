"""Finds the files in which an ONNX model keeps weights, without the onnx package and without reading the weights."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from inferloom_client import framing

# The fields of onnx.proto through which a tensor's external_data can be reached: message -> field number -> message.
_ROUTES = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
    "tensor": {13: "entry"},
}
_KEY, _VALUE = 1, 2


def external_locations(model_file: Path) -> list[PurePosixPath]:
    """Each file's path from the model's folder. Raises ValueError for one that leaves that folder.

    A file that is not an ONNX model has none; the loader says what it is instead.
    """
    with model_file.open("rb") as file:
        try:
            locations = set(_find_locations(FileBytes(file)))
        except ValueError:
            return []
    return sorted(set(map(check_location, locations)))


def check_location(location: str) -> PurePosixPath:
    """`location` as a path that cannot leave the folder it is joined to. Raises ValueError otherwise."""
    path = PurePosixPath(location)
    if not path.parts or path.is_absolute() or ".." in path.parts or "\0" in location:
        raise ValueError(f"external data {location!r} is not inside the model's folder")
    return path


class FileBytes:
    """Not a mapping, which would kill the process if the file were being overwritten."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.size = os.fstat(file.fileno()).st_size

    def __getitem__(self, position: int) -> int:
        return self.read(position, position + 1)[0]

    def read(self, start: int, end: int) -> bytes:
        self._file.seek(start)
        if len(data := self._file.read(end - start)) < end - start:
            raise ValueError("the file has shrunk")
        return data


def _find_locations(buffer: FileBytes) -> Iterator[str]:
    pending = [("model", 0, buffer.size)]
    while pending:
        kind, start, end = pending.pop()
        fields = (field for field in framing.fields(buffer, start, end) if field.delimited)
        if kind == "entry":
            entry = {field.number: buffer.read(field.value, field.end) for field in fields}
            if entry.get(_KEY) == b"location":
                yield entry.get(_VALUE, b"").decode()
        else:
            routes = _ROUTES[kind]
            pending += ((routes[field.number], field.value, field.end) for field in fields if field.number in routes)
