"""Operators that combine all the elements along some axes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from inferloom.graph.sizes import Shape
from inferloom.ops.base import Call, Tensor, define, highest, lowest, widened


def reduced_axes(call: Call, x: Tensor, axes: Tensor = None) -> list[int]:
    rank = len(x.shape)
    if call.name.startswith("Global"):
        return list(range(2, rank))
    listed = call.integers(axes, "axes") or ([] if call["noop_with_empty_axes"] else range(rank))
    return sorted({call.axis(axis, rank) for axis in listed})


def _reduced_shape(call: Call, x: Tensor, axes: Tensor = None) -> Shape:
    reduced, keep = reduced_axes(call, x, axes), call.get("keepdims", 1)
    return tuple(1 if axis in reduced else size for axis, size in enumerate(x.shape) if keep or axis not in reduced)


def _reduction(name: str, function: Callable[[np.ndarray, tuple[int, ...]], Any]) -> None:
    def compute(call: Call, x: np.ndarray, axes: np.ndarray | None = None) -> np.ndarray:
        exact = x.astype(np.float64) if widened(x).dtype.kind == "f" else x
        result = function(exact, tuple(reduced_axes(call, x, axes)))
        return np.asarray(result).astype(x.dtype).reshape(_reduced_shape(call, x, axes))  # type: ignore[arg-type]

    define(name, compute, _reduced_shape)


def _mean(x: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    return x.sum(axes) / np.float64(math.prod(x.shape[axis] for axis in axes))


def _maximum(x: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    return x.max(axes, initial=lowest(x.dtype))


_reduction("ReduceSum", lambda x, axes: x.sum(axes))
_reduction("ReduceProd", lambda x, axes: x.prod(axes))
_reduction("ReduceMean", _mean)
_reduction("ReduceMax", _maximum)
_reduction("ReduceMin", lambda x, axes: x.min(axes, initial=highest(x.dtype)))
_reduction("ReduceL1", lambda x, axes: np.abs(x).sum(axes))
_reduction("ReduceL2", lambda x, axes: np.sqrt(np.square(x).sum(axes)))
_reduction("ReduceSumSquare", lambda x, axes: np.square(x).sum(axes))
_reduction("GlobalAveragePool", _mean)
_reduction("GlobalMaxPool", _maximum)
