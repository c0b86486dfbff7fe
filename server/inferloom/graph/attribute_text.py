"""Attributes, shapes and types as text, which is how they cross into other languages and into JSON.

Each `parse_` function raises ValueError with a short reason.
"""

import base64
import json
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from inferloom.graph.weights import from_numpy, to_numpy
from inferloom_client.arrays import to_array
from inferloom_client.descriptors import type_name
from inferloom_client.symbol_text import JSON_TYPES, to_text

Kind = ir.AttributeType
# Sizes, names of sizes, and None for one that has no name.
Dimensions = tuple[int | str | None, ...]

_TYPES = {type_name(each.numpy()): each.numpy() for each in ir.DataType if each != ir.DataType.UNDEFINED}
_ELEMENTS = {Kind.INTS: Kind.INT, Kind.FLOATS: Kind.FLOAT, Kind.STRINGS: Kind.STRING}


def parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def typed_value(pair: Any) -> Any:
    """The value of a graph's attribute, from `[type name, value]`."""
    if not isinstance(pair, list) or len(pair) != 2 or not isinstance(pair[0], str) or pair[0] not in JSON_TYPES:
        raise ValueError(f"{pair!r:.80} is not [type name, value], with one of {', '.join(JSON_TYPES)}")
    if not JSON_TYPES[pair[0]](pair[1]):
        raise ValueError(f"{pair[1]!r:.80} is not a {pair[0]}")
    return pair[1]


def parse_dtype(text: str) -> np.dtype:
    if not isinstance(text, str) or text not in _TYPES:
        raise ValueError(f"{text!r} is not a tensor type; expected one of {', '.join(_TYPES)}")
    return _TYPES[text]


def to_dimensions(sizes: Any) -> Dimensions:
    """-1 is a size with no name, as in descriptors."""
    if not isinstance(sizes, list | tuple) or not all(
        size is None or isinstance(size, str) or (type(size) is int and -1 <= size < 2**63) for size in sizes
    ):
        raise ValueError(f"{sizes!r:.80} is not a shape: a list of sizes, names and nulls")
    return tuple(None if size in (-1, "") else size for size in sizes)


def parse_shape(text: str) -> Dimensions:
    return to_dimensions(_value(text))


def parse_tensor(text: str) -> np.ndarray:
    """The forms that `to_text` writes, or a bare number or list."""
    given = _value(text)
    if not isinstance(given, dict):
        array = to_array(given, None)
        return to_array(array, np.dtype(np.float32)) if array.dtype == np.float64 else array
    dtype, shape = parse_dtype(given.get("dtype", "")), given.get("shape")
    if not isinstance(shape, list) or not all(type(size) is int and 0 <= size < 2**63 for size in shape):
        raise ValueError("a tensor's shape is a list of sizes")
    if dtype.hasobject or not isinstance(given.get("base64"), str):
        return to_array(given.get("values"), dtype).reshape(shape)
    return np.frombuffer(base64.b64decode(given["base64"], validate=True), dtype).reshape(shape)


def parse_attribute(name: str, kind: Kind, text: str) -> ir.Attr:
    value: Any
    if kind == Kind.STRING:
        value = text
    elif kind == Kind.TENSOR:
        value = from_numpy(parse_tensor(text))
    elif kind == Kind.INT:
        # So that Cast's `to` and its like may be given as "float32".
        value = int(ir.DataType.from_numpy(_TYPES[text])) if text in _TYPES else _element(kind, _value(text))
    elif kind == Kind.FLOAT:
        value = _element(kind, _value(text))
    elif kind in _ELEMENTS:
        items = _value(text)
        items = parse_tensor(text).tolist() if isinstance(items, dict) else items
        value = [_element(_ELEMENTS[kind], item) for item in (items if isinstance(items, list) else [items])]
    else:
        try:
            found = ir.serde.deserialize_attribute(onnx.AttributeProto.FromString(base64.b64decode(text)))
        except (DecodeError, ir.serde.SerdeError, ValueError):
            found = None
        if found is None or found.type != kind or found.is_ref():
            raise ValueError(f"it is not an AttributeProto of the type {kind.name} in base64")
        value = found.value
    return ir.Attr(name, kind, value)


def attribute_text(attribute: ir.Attr) -> str:
    if attribute.type == Kind.TENSOR:
        return to_text(to_numpy(attribute.as_tensor()))
    if attribute.type in (Kind.INT, Kind.FLOAT, Kind.STRING, *_ELEMENTS):
        return to_text(attribute.value)
    return base64.b64encode(ir.serde.serialize_attribute(attribute).SerializeToString()).decode()


def _value(text: str) -> Any:
    try:
        return parse_json(text)
    except ValueError:
        raise ValueError(f"{text!r:.80} is not JSON") from None


def _element(kind: Kind, item: Any) -> Any:
    if kind == Kind.STRING and isinstance(item, str):
        return item
    if kind == Kind.INT and isinstance(item, int) and -(2**63) <= item < 2**63:
        return int(item)
    if kind == Kind.FLOAT and isinstance(item, int | float):
        to_array(item if isinstance(item, int) else float(item), np.dtype(np.float64))
        return float(item)
    raise ValueError(f"{item!r:.80} is not of the type {kind.name.lower()}")
