"""A tensor's elements as JSON, flat or nested. Errors are ValueError.

Elements are converted a piece at a time, so that a large tensor neither becomes millions of Python objects at once nor
keeps other threads waiting. NaN and Infinity are not JSON, but Triton and its clients write them, and so do we.
"""

import json
import math
import re
from typing import Any, Literal

import msgspec
import numpy as np

from inferloom_client.codec import Payload

_PIECE_BYTES, _PIECE_ELEMENTS = 1 << 16, 1 << 12
_STRING = r'"(?:[^"\\]++|\\.)*+"'
_STRINGS = re.compile(_STRING.encode())
_STRING_OR_WORD = re.compile(f"{_STRING}|(NaN|-?Infinity)")
_LAYOUT = b"[] \t\r\n"
# JavaScript writes null for NaN.
_FLOATS = list[float | Literal["NaN", "Infinity", "-Infinity"] | None]
_ELEMENTS: dict[str, tuple[Any, str]] = {
    "b": (list[bool], "true or false"),
    **dict.fromkeys("iu", (list[int], "whole numbers")),
}


def quote_non_finite(text: str) -> str:
    """Makes JSON of text that has NaN or Infinity among its numbers."""
    if "NaN" not in text and "Infinity" not in text:
        return text
    return _STRING_OR_WORD.sub(lambda found: f'"{found[1]}"' if found[1] else found[0], text)


def from_json(data: bytes, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    """The elements in a row. `data` is valid JSON, and how it is nested does not matter."""
    if dtype.hasobject:
        return _read_strings(data, shape)
    flat = data.translate(None, _LAYOUT)
    _require_count(flat.count(b",") + 1 if flat.strip(b",") else 0, shape)
    array, (kind, expected) = np.empty(math.prod(shape), dtype), _ELEMENTS.get(dtype.kind, (_FLOATS, "numbers"))
    start = filled = 0
    while filled < array.size:
        end = comma if (comma := flat.find(b",", start + _PIECE_BYTES)) > 0 else len(flat)
        try:
            piece = msgspec.json.decode(b"[%b]" % flat[start:end], type=kind)
            with np.errstate(over="raise"):
                array[filled : filled + len(piece)] = np.array(piece, np.float64 if kind is _FLOATS else dtype)
        except msgspec.DecodeError:
            raise ValueError(f"its data are not all {expected}") from None
        except (OverflowError, FloatingPointError):
            raise ValueError(f"a number in its data is outside the range of {dtype.name}") from None
        if not piece:
            raise ValueError("its data have an empty list among them")
        start, filled = end + 1, filled + len(piece)
    return array


def to_json(array: np.ndarray) -> Payload:
    """Flat."""
    elements, pieces = array.ravel(), []
    for start in range(0, elements.size, _PIECE_ELEMENTS):
        piece = elements[start : start + _PIECE_ELEMENTS]
        if piece.dtype.kind in "biuO" or np.isfinite(piece := piece.astype(np.float64)).all():
            pieces.append(msgspec.json.encode(piece.tolist())[1:-1])
        else:
            pieces.append(json.dumps(piece.tolist(), separators=(",", ":"))[1:-1].encode())
    return b"[%b]" % b",".join(pieces)


def _read_strings(data: bytes, shape: tuple[int, ...]) -> np.ndarray:
    strings, end = [], 0
    for found in _STRINGS.finditer(data):
        if data[end : found.start()].strip(_LAYOUT + b","):
            break
        strings.append(msgspec.json.decode(found[0]))
        end = found.end()
    if data[end:].strip(_LAYOUT + b","):
        raise ValueError("its data are not all strings")
    _require_count(len(strings), shape)
    return np.array(strings, object)


def _require_count(count: int, shape: tuple[int, ...]) -> None:
    if count != math.prod(shape):
        raise ValueError(f"the shape {list(shape)} has {math.prod(shape)} elements, but {count} came")
