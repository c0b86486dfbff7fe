"""Reads the header of a ModelInferRequest. It repeats from one request to the next, so it is read once."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from inferloom.errors import InvalidArgumentError
from inferloom.rpc.open.regions import Range
from inferloom.serving import open_tensors
from inferloom.serving.sequences import SequenceId
from inferloom_client import codec
from inferloom_client.v1.open_inference_pb2 import InferParameter, InferTensorContents, ModelInferRequest

_LONGEST_CACHED_BYTES = 1024
_CONTENTS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    "INT64": "int64_contents",
    "UINT64": "uint64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
    "BYTES": "bytes_contents",
}
_KINDS = {int: "a whole number from 0 up", str: "text", bool: "true or false"}


class Input(NamedTuple):
    """Its elements are in `shared` memory, or came as typed `contents`, or else are the next raw entry."""

    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    shared: Range | None
    contents: np.ndarray | None


class Output(NamedTuple):
    name: str
    classes: int = 0
    shared: Range | None = None


@dataclass(frozen=True, slots=True)
class Header:
    """A request without its id and raw entries."""

    model: str
    version: int | None
    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]
    output_names: tuple[str, ...]
    raw_count: int
    places: tuple[Range, ...]
    shared_input_bytes: int
    priority: int
    queue_microseconds: int
    # An id of 0 or "" is no sequence.
    sequence: SequenceId
    start: bool
    end: bool


def read_header(rest: bytes) -> Header:
    return _read_header(rest) if len(rest) <= _LONGEST_CACHED_BYTES else _read_header.__wrapped__(rest)


def read_version(model: str, text: str) -> int | None:
    if text and not (text.isascii() and text.isdecimal() and len(text) < 20):
        raise InvalidArgumentError(f"{model}: version {text!r} is not a number; leave it empty for the highest")
    return int(text) if text else None


@lru_cache(maxsize=1024)
def _read_header(rest: bytes) -> Header:
    return to_header(ModelInferRequest.FromString(rest))


def to_header(request: ModelInferRequest) -> Header:
    model, parameters = request.model_name, request.parameters
    try:
        inputs = tuple(map(_read_input, request.inputs))
        outputs = tuple(
            Output(each.name, _parameter(each.parameters, "classification", int), _read_range(each.parameters))
            for each in request.outputs
        )
        for kind, names in (("input", [each.name for each in inputs]), ("output", [each.name for each in outputs])):
            seen: set[str] = set()
            for name in names:
                if name in seen:
                    raise ValueError(f"{kind} {name!r} is given twice")
                seen.add(name)
        return Header(
            model,
            read_version(model, request.model_version),
            inputs,
            outputs,
            output_names=tuple(each.name for each in outputs),
            raw_count=sum(each.shared is None and each.contents is None for each in inputs),
            places=tuple(place for place in [each.shared for each in inputs] + [o.shared for o in outputs] if place),
            shared_input_bytes=sum(each.shared.size for each in inputs if each.shared),
            priority=_parameter(parameters, "priority", int),
            queue_microseconds=_parameter(parameters, "timeout", int),
            sequence=_parameter(parameters, "sequence_id", int, str),
            start=_parameter(parameters, "sequence_start", bool),
            end=_parameter(parameters, "sequence_end", bool),
        )
    except ValueError as error:
        raise InvalidArgumentError(f"{model}: {error}") from None


def _read_input(tensor: ModelInferRequest.InferInputTensor) -> Input:
    try:
        if (dtype := open_tensors.TYPES.get(tensor.datatype)) is None:
            raise ValueError(f"unknown datatype {tensor.datatype!r}; expected one of {', '.join(open_tensors.TYPES)}")
        codec.check_shape(shape := tuple(tensor.shape))
        shared, contents = _read_range(tensor.parameters), None
        if tensor.contents.ListFields():
            if shared:
                raise ValueError("it has both contents and a shared memory region")
            contents = _read_contents(tensor.contents, tensor.datatype, dtype, shape)
            contents.flags.writeable = False
        return Input(tensor.name, dtype, shape, shared, contents)
    except ValueError as error:
        raise ValueError(f"input {tensor.name!r}: {error}") from None


def _read_contents(contents: InferTensorContents, datatype: str, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    field = _CONTENTS.get(datatype, "raw_input_contents")
    for used, _ in contents.ListFields():
        if used.name != field:
            raise ValueError(f"the elements of {datatype} go in {field}, not in {used.name}")
    if len(elements := getattr(contents, field)) != math.prod(shape):
        raise ValueError(f"{datatype} {list(shape)} has {math.prod(shape)} elements, but {len(elements)} came")
    if dtype.hasobject:
        return open_tensors.from_strings(elements, shape)
    try:
        return np.array(elements[:], dtype).reshape(shape)
    except OverflowError as error:
        raise ValueError(str(error)) from None


def _read_range(parameters: Mapping[str, InferParameter]) -> Range | None:
    if not (region := _parameter(parameters, "shared_memory_region", str)):
        return None
    if "shared_memory_byte_size" not in parameters:
        raise ValueError("shared_memory_region needs shared_memory_byte_size too")
    offset, size = (_parameter(parameters, f"shared_memory_{name}", int) for name in ("offset", "byte_size"))
    return Range(region, offset, size)


def _parameter(parameters: Mapping[str, InferParameter], name: str, *kinds: type) -> Any:
    """One that is absent is the zero of its first kind."""
    if name not in parameters or (choice := parameters[name].WhichOneof("parameter_choice")) is None:
        return kinds[0]()
    value = getattr(parameters[name], choice)
    if type(value) not in kinds or (type(value) is int and value < 0):
        raise ValueError(f"parameter {name} is {value!r}; expected {' or '.join(_KINDS[kind] for kind in kinds)}")
    return value
