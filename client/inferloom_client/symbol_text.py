"""How Python values are written as the text of a symbol's or a graph's attribute."""

import base64
import json
from typing import Any

import numpy as np

from inferloom_client.arrays import to_array
from inferloom_client.descriptors import type_name

_SHORT = 8


def to_text(value: Any) -> str:
    """A string as it is, a type by its name, an array with its type and shape, and anything else as JSON.

    Raises ValueError for what has no such form.
    """
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, np.dtype | type):
        return "string" if value is str else type_name(np.dtype(value))
    if isinstance(value, np.ndarray):
        array = to_array(value, None)
        tensor: dict[str, Any] = {"dtype": type_name(array.dtype), "shape": array.shape}
        if array.dtype.hasobject or (array.size <= _SHORT and array.dtype.kind in "iuf" and np.isfinite(array).all()):
            return to_json(tensor | {"values": array.ravel().tolist()})
        return to_json(tensor | {"base64": base64.b64encode(array.tobytes()).decode()})
    return to_json(value)


def to_json(value: Any) -> str:
    try:
        return json.dumps(value, default=_plain)
    except TypeError as error:
        raise ValueError(str(error)) from None


def with_type(value: Any) -> list[Any]:
    """`[type name, value]` for a value that JSON holds."""
    return [next(name for name, fits in JSON_TYPES.items() if fits(value)), value]


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, np.dtype | type | bytes):
        return to_text(value)
    raise TypeError(f"a {type(value).__name__} cannot be written as JSON")


def _list_of(*types: type) -> Any:
    return lambda value: isinstance(value, list) and all(type(item) in types for item in value)


# The narrowest first.
JSON_TYPES = {
    "null": lambda value: value is None,
    "bool": lambda value: isinstance(value, bool),
    "int": lambda value: type(value) is int,
    "float": lambda value: type(value) in (int, float),
    "str": lambda value: isinstance(value, str),
    "list_int": _list_of(int),
    "list_float": _list_of(int, float),
    "list_str": _list_of(str),
    "list_shape": _list_of(list, type(None)),
    "list": lambda value: isinstance(value, list),
    "dict": lambda value: isinstance(value, dict),
}
