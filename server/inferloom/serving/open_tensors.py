"""The Open Inference Protocol's names for types, and its raw encoding of a tensor. Errors are ValueError."""

import math
import struct
from collections.abc import Iterable

import ml_dtypes
import numpy as np

from inferloom_client.codec import Payload, check_bools
from inferloom_client.descriptors import type_name
from inferloom_client.v1.open_inference_pb2 import DataType

TYPES = {
    "BOOL": np.dtype(bool),
    **{f"{sign}INT{bits}": np.dtype(f"{sign.lower()}int{bits}") for sign in ("", "U") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "BYTES": np.dtype(object),
}
_NAMES = {dtype: name for name, dtype in TYPES.items()}
_LENGTH = struct.Struct("<I")


def datatype_of(dtype: np.dtype) -> str:
    if dtype not in _NAMES:
        raise ValueError(f"the Open Inference Protocol has no type for {type_name(dtype)}; use inferloom.v1")
    return _NAMES[dtype]


def config_type_of(dtype: np.dtype) -> DataType.ValueType:
    """TYPE_INVALID where the protocol has none."""
    return DataType.Value("TYPE_" + _NAMES.get(dtype, "INVALID").replace("BYTES", "STRING"))


def from_raw(payload: Payload, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    """Numbers are a view of `payload`. The shape has passed `check_shape`."""
    count = math.prod(shape)
    if dtype.hasobject:
        return from_strings(_split(payload, count), shape)
    if len(payload) != count * dtype.itemsize:
        raise ValueError(f"{_NAMES[dtype]} {list(shape)} takes {count * dtype.itemsize} bytes, but {len(payload)} came")
    array = np.ndarray(shape, dtype, payload)
    if dtype.kind == "b":
        check_bools(array)
    return array


def from_strings(elements: Iterable[Payload], shape: tuple[int, ...]) -> np.ndarray:
    try:
        return np.array([str(element, "utf-8") for element in elements], object).reshape(shape)
    except UnicodeDecodeError:
        raise ValueError("an element is not UTF-8, which ONNX's strings are") from None


def to_raw(array: np.ndarray) -> Payload:
    """For numbers in C order, a view."""
    if array.dtype.hasobject:
        return b"".join(_LENGTH.pack(len(element)) + element for element in map(str.encode, array.flat))
    return array.ravel().view(np.uint8).data


def _split(payload: Payload, count: int) -> list[Payload]:
    elements: list[Payload] = []
    end = 0
    while len(elements) < count and (start := end + _LENGTH.size) <= len(payload):
        end = start + _LENGTH.unpack_from(payload, end)[0]
        elements.append(payload[start:end])
    if len(elements) != count or end != len(payload):
        raise ValueError(f"its {len(payload)} bytes are not {count} elements, each after its length in four bytes")
    return elements
