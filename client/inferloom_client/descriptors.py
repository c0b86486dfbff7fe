"""What a tensor is and how its elements lie in memory. Any size, stride or byte count that is not known is -1."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

import numpy as np

UNKNOWN = -1


class IOMode(StrEnum):
    """Whether a tensor goes into a network, comes out of it, or neither."""

    NONE = "NONE"
    INPUT = "INPUT"
    OUTPUT = "OUTPUT"


class MemoryPlacement(StrEnum):
    """Where the plan holds a tensor."""

    CPU = "CPU"
    CPU_PINNED = "CPU_PINNED"
    GPU = "GPU"


@dataclass(frozen=True, slots=True)
class TensorDescriptor:
    """Everything needed to allocate, read and write one tensor.

    `user_shape` is the shape as the model has it. `shape` is the same with a vectorised dimension K split into
    ceil(K / T) and T; `stride` counts elements along it, and `stride_order` ranks its dimensions, 0 being the
    fastest. All four are None when the model does not say the rank.
    """

    tensor_name: str
    data_type: np.dtype
    user_shape: tuple[int, ...] | None
    dim_names: tuple[str, ...]
    shape: tuple[int, ...] | None
    stride: tuple[int, ...] | None
    stride_order: tuple[int, ...] | None
    bytes_per_component: int
    components_per_vector: int
    vectorized_dim: int
    size_in_bytes: int
    io_mode: IOMode
    mem_placement: MemoryPlacement
    optional: bool = False
    format: str = "LINEAR"


@dataclass(frozen=True, slots=True)
class Description:
    """A network's inputs, those with a default last, and its outputs. A server adds the rest, as in `ModelInfo`."""

    inputs: list[TensorDescriptor]
    outputs: list[TensorDescriptor]
    task: str | None = field(default=None, compare=False)
    no_task_reason: str | None = field(default=None, compare=False)
    slow_reason: str | None = field(default=None, compare=False)


class _Format(NamedTuple):
    spatial_rank: int
    vector: int
    channels_last: bool


_CHANNEL_FORMATS = {
    "CHW2": _Format(2, 2, False),
    "CHW4": _Format(2, 4, False),
    "CHW16": _Format(2, 16, False),
    "CHW32": _Format(2, 32, False),
    "CDHW32": _Format(3, 32, False),
    "HWC": _Format(2, 1, True),
    "HWC8": _Format(2, 8, True),
    "HWC16": _Format(2, 16, True),
    "DHWC": _Format(3, 1, True),
    "DHWC8": _Format(3, 8, True),
}
FORMATS = ("LINEAR", *_CHANNEL_FORMATS)


def describe_tensor(
    name: str,
    data_type: np.dtype,
    user_shape: tuple[int, ...] | None,
    dim_names: tuple[str, ...],
    io_mode: IOMode,
    mem_placement: MemoryPlacement = MemoryPlacement.CPU,
    format: str = "LINEAR",
    optional: bool = False,
) -> TensorDescriptor:
    """Work out a tensor's layout. Raises ValueError for a format that is unknown or does not fit the tensor."""
    data_type = np.dtype(data_type)
    width = UNKNOWN if data_type.hasobject else data_type.itemsize
    if user_shape is not None:
        user_shape = tuple(int(size) for size in user_shape)
        dim_names = tuple(dim_names) or ("",) * len(user_shape)

    shape = stride = stride_order = None
    vector, vectorized_dim, size_in_bytes = 1, -1, UNKNOWN
    if format != "LINEAR":
        shape, fastest_first, vector, vectorized_dim = _arrange_channels(format, data_type, user_shape)
    elif user_shape is not None:
        shape, fastest_first = user_shape, list(reversed(range(len(user_shape))))
    if shape is not None:
        stride_order = tuple(fastest_first.index(axis) for axis in range(len(shape)))
        stride = tuple(_product(shape[axis] for axis in fastest_first[:rank]) for rank in stride_order)
        size_in_bytes = _product((*shape, width))

    return TensorDescriptor(
        tensor_name=name,
        data_type=data_type,
        user_shape=user_shape,
        dim_names=dim_names,
        shape=shape,
        stride=stride,
        stride_order=stride_order,
        bytes_per_component=width,
        components_per_vector=vector,
        vectorized_dim=vectorized_dim,
        size_in_bytes=size_in_bytes,
        io_mode=io_mode,
        mem_placement=mem_placement,
        optional=optional,
        format=format,
    )


def type_name(data_type: np.dtype) -> str:
    """`float32`, `bfloat16`, `string`: a type as messages and listings spell it."""
    return "string" if data_type.hasobject else data_type.name


def signature(descriptor: TensorDescriptor) -> str:
    """`int64 [batch, 8]`: a tensor's type and shape as messages and listings spell them."""
    if descriptor.user_shape is None:
        return f"{type_name(descriptor.data_type)} of any rank"
    sizes = zip(descriptor.user_shape, descriptor.dim_names, strict=True)
    shape = ", ".join(str(size) if size != UNKNOWN else name or "?" for size, name in sizes)
    return f"{type_name(descriptor.data_type)} [{shape}]"


def _arrange_channels(
    format: str, data_type: np.dtype, user_shape: tuple[int, ...] | None
) -> tuple[tuple[int, ...], list[int], int, int]:
    """The physical shape, its axes from fastest to slowest, the vector length and the vectorised dimension."""
    if format not in _CHANNEL_FORMATS:
        raise ValueError(f"unknown format {format!r}; the formats are {', '.join(FORMATS)}")
    spatial_rank, vector, channels_last = _CHANNEL_FORMATS[format]
    if data_type.hasobject:
        raise ValueError(f"format {format} is for numbers; strings are always LINEAR")
    if user_shape is None or len(user_shape) <= spatial_rank:
        rank = "an unknown rank" if user_shape is None else f"rank {len(user_shape)}"
        raise ValueError(f"format {format} needs rank {spatial_rank + 1} or more, and this tensor has {rank}")

    channel = len(user_shape) - spatial_rank - 1
    channels = user_shape[channel]
    split = (channels,) if vector == 1 else (UNKNOWN if channels == UNKNOWN else -(-channels // vector), vector)
    shape = (*user_shape[:channel], *split, *user_shape[channel + 1 :])

    channel_axes = list(range(channel, channel + len(split)))
    innermost = channel_axes if channels_last else channel_axes[1:]
    slowest_first = [axis for axis in range(len(shape)) if axis not in innermost] + innermost
    return shape, slowest_first[::-1], vector, channel if vector > 1 else -1


def _product(sizes: Iterable[int]) -> int:
    total = 1
    for size in sizes:
        if size == UNKNOWN:
            return UNKNOWN
        total *= size
    return total
