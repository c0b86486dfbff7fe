"""What a registry lists, the same in process and from a server."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes  # noqa: F401  It teaches NumPy the name bfloat16.
import numpy as np

# A type and a shape for each input of a layer.
Inputs = Sequence[tuple[Any, Sequence[int]]]


@dataclass(frozen=True)
class RegistryEntry:
    """`plugin` is the one that added it, or empty."""

    name: str
    description: str
    plugin: str


@dataclass(frozen=True)
class PrototypeInfo(RegistryEntry):
    has_loops: bool
    has_cuda_source: bool
    has_validator: bool


@dataclass(frozen=True)
class StandInInfo(RegistryEntry):
    """A count of -1 allows any."""

    inputs: int
    outputs: int


@dataclass(frozen=True)
class BackendInfo(RegistryEntry):
    available: bool
    # What it would run on, or why it is missing.
    detail: str


@dataclass(frozen=True)
class KernelInfo:
    operator: str
    backend: str
    formats: tuple[str, ...]


@dataclass(frozen=True)
class PluginInfo:
    """`version` is that of its package, or empty. `provides` names all that it registered."""

    name: str
    description: str
    version: str
    api_version: int
    provides: tuple[str, ...]


def read_inputs(inputs: Inputs) -> list[tuple[np.dtype, list[int]]]:
    """Raises ValueError for anything but pairs of a type and a shape."""
    try:
        found = [(np.dtype(dtype), [operator.index(size) for size in shape]) for dtype, shape in inputs]
    except (TypeError, ValueError, SyntaxError) as error:
        raise ValueError(f"each input is a type and a shape, such as ('float32', [-1, 8]): {error}") from None
    if any(not -1 <= size < 2**63 for _, shape in found for size in shape):
        raise ValueError("a size is a number from 0 up, or -1 for any")
    return found
