"""Operators that combine all the elements along some axes."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from inferloom.graph import sizes
from inferloom.graph.facts import Fact
from inferloom.graph.sizes import Shape, Size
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


def _reduction(
    name: str,
    function: Callable[[np.ndarray, tuple[int, ...]], Any],
    on_pair: Callable[[Size, Size], Size] | None = None,
) -> None:
    def compute(call: Call, x: np.ndarray, axes: np.ndarray | None = None) -> np.ndarray:
        exact = x.astype(np.float64) if widened(x).dtype.kind == "f" else x
        result = function(exact, tuple(reduced_axes(call, x, axes)))
        return np.asarray(result).astype(x.dtype).reshape(_reduced_shape(call, x, axes))  # type: ignore[arg-type]

    def on_sizes(call: Call, x: Fact, axes: Fact | None = None) -> Any:
        if (
            on_pair is None
            or x.sizes is None
            or x.sizes.size == 0
            or reduced_axes(call, x, axes) != [0]
            or x.sizes.ndim != 1
        ):
            return None
        total = functools.reduce(on_pair, x.sizes)
        return np.array([total], object) if call["keepdims"] else total

    define(name, compute, _reduced_shape, on_sizes)


def _mean(x: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    return x.sum(axes) / np.float64(math.prod(x.shape[axis] for axis in axes))


def _maximum(x: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    return x.max(axes, initial=lowest(x.dtype))


def _log_sum_exp(x: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    top = x.astype(np.float64).max(axes, keepdims=True, initial=-np.inf)
    top = np.where(np.isfinite(top), top, 0)
    return np.log(np.exp(x - top).sum(axes, keepdims=True)) + top


def _global_lp_pool(call: Call, x: np.ndarray) -> np.ndarray:
    powers = np.abs(x.astype(np.float64)) ** call["p"]
    return (powers.sum(tuple(reduced_axes(call, x)), keepdims=True) ** (1 / call["p"])).astype(x.dtype)


def running_axis(call: Call, x: Tensor, axis: Tensor) -> int:
    listed = call.integers(axis, "axis")
    call.require(int(len(listed) == 1), "its axis has {} elements", len(listed))
    return call.axis(listed[0], len(x.shape))


def _running_shape(call: Call, x: Tensor, axis: Tensor) -> Shape:
    running_axis(call, x, axis)
    return x.shape


def _running(function: np.ufunc, call: Call, x: np.ndarray, axis: np.ndarray) -> np.ndarray:
    along, direction = running_axis(call, x, axis), -1 if call["reverse"] else 1
    rows = np.moveaxis(widened(x), along, 0)[::direction]
    if call["exclusive"]:
        rows = np.concatenate([np.full_like(rows[:1], function.identity), rows[:-1]])
    return np.moveaxis(function.accumulate(rows, dtype=rows.dtype)[::direction], 0, along).astype(x.dtype, copy=False)


define("CumSum", functools.partial(_running, np.add), _running_shape)
define("CumProd", functools.partial(_running, np.multiply), _running_shape)
define("GlobalLpPool", _global_lp_pool, _reduced_shape, covers=lambda call: call["p"] > 0)
_reduction("ReduceLogSum", lambda x, axes: np.log(x.sum(axes)))
_reduction("ReduceLogSumExp", _log_sum_exp)
_reduction("ReduceSum", lambda x, axes: x.sum(axes), operator.add)
_reduction("ReduceProd", lambda x, axes: x.prod(axes), operator.mul)
_reduction("ReduceMean", _mean)
_reduction("ReduceMax", _maximum, sizes.maximum)
_reduction("ReduceMin", lambda x, axes: x.min(axes, initial=highest(x.dtype)), sizes.minimum)
_reduction("ReduceL1", lambda x, axes: np.abs(x).sum(axes))
_reduction("ReduceL2", lambda x, axes: np.sqrt(np.square(x).sum(axes)))
_reduction("ReduceSumSquare", lambda x, axes: np.square(x).sum(axes))
_reduction("GlobalAveragePool", _mean)
_reduction("GlobalMaxPool", _maximum)
