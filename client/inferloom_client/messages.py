"""Descriptors to and from their protobuf messages."""

import ml_dtypes
import numpy as np

from inferloom_client.descriptors import Description, IOMode, MemoryPlacement, TensorDescriptor, type_name
from inferloom_client.v1 import inference_pb2, tensor_pb2


def _numpy_type(wire_name: str) -> np.dtype:
    name = wire_name.removeprefix("DATA_TYPE_").lower()
    return np.dtype(object if name == "string" else getattr(ml_dtypes, name, name))


_TYPES = {number: _numpy_type(name) for name, number in tensor_pb2.DataType.items() if number}
_TYPE_NUMBERS = {data_type: number for number, data_type in _TYPES.items()}
_MODE_NUMBERS = {mode: tensor_pb2.IOMode.Value(f"IO_MODE_{mode}") for mode in IOMode}
_MODES = {number: mode for mode, number in _MODE_NUMBERS.items()}
_PLACEMENT_NUMBERS = {place: tensor_pb2.MemoryPlacement.Value(f"MEMORY_PLACEMENT_{place}") for place in MemoryPlacement}
_PLACEMENTS = {number: place for place, number in _PLACEMENT_NUMBERS.items()}


def write_descriptor(descriptor: TensorDescriptor) -> tensor_pb2.TensorDescriptor:
    """Raises ValueError for a type that the wire does not have."""
    if descriptor.data_type not in _TYPE_NUMBERS:
        raise ValueError(f"{type_name(descriptor.data_type)} is not a tensor type")
    return tensor_pb2.TensorDescriptor(
        tensor_name=descriptor.tensor_name,
        data_type=_TYPE_NUMBERS[descriptor.data_type],
        user_shape=descriptor.user_shape,
        dim_names=descriptor.dim_names,
        shape=descriptor.shape,
        stride=descriptor.stride,
        stride_order=descriptor.stride_order,
        bytes_per_component=descriptor.bytes_per_component,
        components_per_vector=descriptor.components_per_vector,
        vectorized_dim=descriptor.vectorized_dim,
        size_in_bytes=descriptor.size_in_bytes,
        io_mode=_MODE_NUMBERS[descriptor.io_mode],
        mem_placement=_PLACEMENT_NUMBERS[descriptor.mem_placement],
        optional=descriptor.optional,
        format=descriptor.format,
        unknown_rank=descriptor.user_shape is None,
    )


def read_descriptor(message: tensor_pb2.TensorDescriptor) -> TensorDescriptor:
    """The descriptor as it was sent, unchecked. Raises ValueError for a type that is missing or unknown."""
    if message.data_type not in _TYPES:
        raise ValueError(f"unknown data_type {message.data_type}" if message.data_type else "data_type is not set")
    ranked = not message.unknown_rank
    return TensorDescriptor(
        tensor_name=message.tensor_name,
        data_type=_TYPES[message.data_type],
        user_shape=tuple(message.user_shape) if ranked else None,
        dim_names=tuple(message.dim_names),
        shape=tuple(message.shape) if ranked else None,
        stride=tuple(message.stride) if ranked else None,
        stride_order=tuple(message.stride_order) if ranked else None,
        bytes_per_component=message.bytes_per_component,
        components_per_vector=message.components_per_vector,
        vectorized_dim=message.vectorized_dim,
        size_in_bytes=message.size_in_bytes,
        io_mode=_MODES.get(message.io_mode, IOMode.NONE),
        mem_placement=_PLACEMENTS.get(message.mem_placement, MemoryPlacement.CPU),
        optional=message.optional,
        format=message.format or "LINEAR",
    )


def write_description(model: inference_pb2.ModelInfo, description: Description) -> inference_pb2.ModelDescription:
    return inference_pb2.ModelDescription(
        model=model,
        inputs=map(write_descriptor, description.inputs),
        outputs=map(write_descriptor, description.outputs),
    )


def read_description(message: inference_pb2.ModelDescription) -> Description:
    inputs, outputs = (list(map(read_descriptor, each)) for each in (message.inputs, message.outputs))
    model = message.model
    return Description(inputs, outputs, model.task or None, model.no_task_reason or None, model.slow_reason or None)
