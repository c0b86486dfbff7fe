"""Operators that say where elements are: the largest, the k largest, or those that are not zero."""

import weakref

import numpy as np

from inferloom.graph import sizes
from inferloom.graph.facts import Fact
from inferloom.graph.sizes import Shape, Size
from inferloom.ops.base import Call, Tensor, define, widened
from inferloom.ops.indexing import single

# Exporters repeat a NonZero for each tensor that a mask selects from. These give them all one size.
_counts: weakref.WeakKeyDictionary[Fact, Size] = weakref.WeakKeyDictionary()


def _extreme_shape(call: Call, x: Tensor) -> Shape:
    axis = call.axis(call["axis"], len(x.shape))
    call.require(sizes.less(0, x.shape[axis]), "axis {} of shape {} is empty", axis, x.shape)
    return (*x.shape[:axis], *[1] * bool(call["keepdims"]), *x.shape[axis + 1 :])


def _extreme(call: Call, x: np.ndarray) -> np.ndarray:
    _extreme_shape(call, x)
    axis, find = call["axis"], np.argmax if call.name == "ArgMax" else np.argmin
    if call["select_last_index"]:
        return x.shape[axis] - 1 - find(np.flip(widened(x), axis), axis, keepdims=bool(call["keepdims"]))
    return find(widened(x), axis, keepdims=bool(call["keepdims"]))


def _top_shapes(call: Call, x: Tensor, k: Tensor = None) -> list[Shape]:
    single(call, k, "k")
    axis, count = call.axis(call["axis"], len(x.shape)), call["k"] if k is None else call.sizes(k)[0]
    fits = sizes.both(sizes.at_most(0, count), sizes.at_most(count, x.shape[axis]))
    call.require(fits, "k is {}, and axis {} of shape {} has not that many elements", count, axis, x.shape)
    return [(*x.shape[:axis], count, *x.shape[axis + 1 :])] * 2


def _top(call: Call, x: np.ndarray, k: np.ndarray | None = None) -> list[np.ndarray]:
    """Of equal elements the first comes first. NaN ranks as infinity."""
    axis, keys = call["axis"], widened(x)
    count: Tensor = _top_shapes(call, x, k)[0][axis]
    keys = np.where(np.isnan(keys), np.inf, keys) if keys.dtype.kind == "f" else keys
    if call.get("largest", 1):
        keys = -keys if keys.dtype.kind == "f" else ~keys
    indices = np.argsort(keys, axis, kind="stable").take(np.arange(count), axis)
    return [np.take_along_axis(x, indices, axis), indices]


def _non_zero(call: Call, x: np.ndarray) -> np.ndarray:
    return np.argwhere(x).T


def _non_zero_shape(call: Call, x: Tensor) -> Shape:
    return len(x.shape), _counts.setdefault(x, sizes.symbol()) if isinstance(x, Fact) else sizes.symbol()


define("ArgMax", _extreme, _extreme_shape)
define("ArgMin", _extreme, _extreme_shape)
define("TopK", _top, _top_shapes)
define("NonZero", _non_zero, _non_zero_shape)
