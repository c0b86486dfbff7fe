"""Moves a tensor's elements between the model's own shape and the layout that a descriptor gives.

An array that is *in* a format is C-contiguous with its axes in memory order, so its bytes are the bytes on the
wire. For user shape [1, 10, 3, 4]:

    LINEAR  (1, 10, 3, 4)      HWC  (1, 3, 4, 10)      HWC8  (1, 3, 4, 16)      CHW4  (1, 3, 3, 4, 4)
"""

import math
from dataclasses import replace

import numpy as np

from inferloom_client.descriptors import UNKNOWN, TensorDescriptor, describe_tensor


def with_layout(descriptor: TensorDescriptor, user_shape: tuple[int, ...], format: str) -> TensorDescriptor:
    """The same tensor at another shape or in another format. Raises ValueError if the format does not fit."""
    dim_names = descriptor.dim_names if len(descriptor.dim_names) == len(user_shape) else ()
    laid_out = describe_tensor(
        descriptor.tensor_name, descriptor.data_type, user_shape, dim_names, descriptor.io_mode, format=format
    )
    return replace(laid_out, mem_placement=descriptor.mem_placement, optional=descriptor.optional)


def memory_shape(descriptor: TensorDescriptor) -> tuple[int, ...]:
    """The shape of an array in the descriptor's format."""
    shape = _known(descriptor.shape)
    if descriptor.format == "LINEAR":
        return shape
    return tuple(math.prod(shape[axis] for axis in group) for group in _memory_axes(descriptor))


def user_shape_of(array_shape: tuple[int, ...], declared: TensorDescriptor, format: str) -> tuple[int, ...]:
    """The user shape of an array in `format`. Padding hides the number of channels, so `declared` supplies it."""
    layout = with_layout(declared, declared.user_shape or (), format)
    groups = _memory_axes(layout)
    if len(array_shape) != len(groups):
        raise ValueError(f"in {format} it has rank {len(groups)}, not {len(array_shape)}")
    sizes = {group[0]: size for group, size in zip(groups, array_shape, strict=True)}
    if (channel := layout.vectorized_dim) >= 0:
        sizes.pop(channel + 1, None)
        sizes[channel] = _known(layout.user_shape)[channel]
        if sizes[channel] == UNKNOWN:
            raise ValueError(f"its number of channels is dynamic and {format} pads it, so give its user shape too")
    return tuple(size for _, size in sorted(sizes.items()))


def pack(array: np.ndarray, descriptor: TensorDescriptor) -> np.ndarray:
    """An array of the user shape, laid out in the descriptor's format with zeros for padding."""
    if descriptor.format == "LINEAR":
        return array
    shape = _known(descriptor.shape)
    if (channel := descriptor.vectorized_dim) >= 0:
        padded = np.zeros(_join_channels(shape, channel), array.dtype)
        padded[_real_channels(descriptor)] = array
        array = padded.reshape(shape)
    return np.ascontiguousarray(array.transpose(_slowest_first(descriptor))).reshape(memory_shape(descriptor))


def unpack(array: np.ndarray, descriptor: TensorDescriptor) -> np.ndarray:
    """The inverse of `pack`."""
    if descriptor.format == "LINEAR":
        return array
    shape, order = _known(descriptor.shape), _slowest_first(descriptor)
    array = array.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))
    if (channel := descriptor.vectorized_dim) >= 0:
        array = array.reshape(_join_channels(shape, channel))[_real_channels(descriptor)]
    return np.ascontiguousarray(array)


def _slowest_first(descriptor: TensorDescriptor) -> list[int]:
    ranks = _known(descriptor.stride_order)
    return sorted(range(len(ranks)), key=lambda axis: -ranks[axis])


def _memory_axes(descriptor: TensorDescriptor) -> list[list[int]]:
    """The axes of `shape` behind each axis of the array. The halves of a split channel axis rejoin if adjacent."""
    order, channel = _slowest_first(descriptor), descriptor.vectorized_dim
    if channel >= 0 and order[-2] == channel:
        return [[axis] for axis in order[:-2]] + [order[-2:]]
    return [[axis] for axis in order]


def _join_channels(shape: tuple[int, ...], channel: int) -> tuple[int, ...]:
    return (*shape[:channel], shape[channel] * shape[channel + 1], *shape[channel + 2 :])


def _real_channels(descriptor: TensorDescriptor) -> tuple[slice, ...]:
    return tuple(slice(size) for size in _known(descriptor.user_shape))


def _known(sizes: tuple[int, ...] | None) -> tuple[int, ...]:
    assert sizes is not None, "a tensor that holds data has a rank"
    return sizes
