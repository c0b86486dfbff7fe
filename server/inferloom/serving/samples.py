"""Made-up inputs that fit a model's descriptors, for warming it up and for putting load on it."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from inferloom.errors import InvalidArgumentError
from inferloom_client.descriptors import UNKNOWN, TensorDescriptor

_LARGEST_BYTES = 1 << 30


def make_inputs(
    inputs: Iterable[TensorDescriptor],
    shapes: Mapping[str, Sequence[int]],
    dimensions: Mapping[str, int],
    random: np.random.Generator,
) -> dict[str, np.ndarray]:
    """Each required input, in its entry of `shapes` or else its declared shape.

    A dynamic axis has the size that `dimensions` or `shapes` gives its name, or 1. Floats are random in [0, 1).
    Integers are 1, which is valid as a token, a mask, a size and a divisor.
    """
    wanted = {each.tensor_name: each for each in inputs if not each.optional or each.tensor_name in shapes}
    sizes = dict(dimensions)
    for name, shape in shapes.items():
        if name not in wanted:
            raise InvalidArgumentError(f"there is no input named {name!r}; expected {', '.join(map(repr, wanted))}")
        sizes = dict(zip(wanted[name].dim_names, shape, strict=False)) | sizes
    return {
        name: _fill(each, shapes[name] if name in shapes else _shape(each, sizes), random)
        for name, each in wanted.items()
    }


def _shape(descriptor: TensorDescriptor, sizes: Mapping[str, int]) -> list[int]:
    if descriptor.user_shape is None:
        return [1]
    axes = zip(descriptor.user_shape, descriptor.dim_names, strict=True)
    return [sizes.get(name, 1) if size == UNKNOWN else size for size, name in axes]


def _fill(descriptor: TensorDescriptor, shape: Sequence[int], random: np.random.Generator) -> np.ndarray:
    dtype = descriptor.data_type
    if math.prod(size or 1 for size in shape) * dtype.itemsize > _LARGEST_BYTES:
        raise InvalidArgumentError(f"input {descriptor.tensor_name!r} of shape {list(shape)} is too large to make up")
    if dtype.hasobject:
        return np.full(shape, "text", object)
    if "float" in dtype.name:
        return random.random(tuple(shape), np.float32).astype(dtype, copy=False)
    return np.ones(shape, dtype)
