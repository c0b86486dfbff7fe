"""Operators that write elements at given places. Where places repeat, updates are applied in their order."""

from typing import Any

import numpy as np

from inferloom.graph import sizes
from inferloom.graph.sizes import Shape
from inferloom.ops.base import Call, Tensor, define
from inferloom.ops.indexing import checked, gather_elements_shape, gather_nd_shape
from inferloom.ops.windows import spreads

# NumPy and the loop description have the same names for these.
COMBINERS = {"none": None, "add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}

_MISFIT = "updates of shape {} do not fit indices of shape {}"


def _updated(call: Call, x: np.ndarray, places: tuple[Any, ...], updates: np.ndarray) -> np.ndarray:
    y = x.copy()
    if combiner := COMBINERS[call.get("reduction", "none")]:
        getattr(np, combiner).at(y, places, updates)
    else:
        y[places] = updates
    return y


def _elements_shape(call: Call, x: Tensor, indices: Tensor, updates: Tensor) -> Shape:
    call.same(updates.shape, gather_elements_shape(call, x, indices), _MISFIT, updates.shape, indices.shape)
    return x.shape


def _scatter_elements(call: Call, x: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> np.ndarray:
    _elements_shape(call, x, indices, updates)
    places = list(np.indices(indices.shape))
    places[call["axis"]] = checked(call, indices, x.shape[call["axis"]])
    return _updated(call, x, tuple(each.ravel() for each in places), updates.ravel())


def _nd_shape(call: Call, x: Tensor, indices: Tensor, updates: Tensor) -> Shape:
    call.same(updates.shape, gather_nd_shape(call, x, indices), _MISFIT, updates.shape, indices.shape)
    return x.shape


def _scatter_nd(call: Call, x: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> np.ndarray:
    _nd_shape(call, x, indices, updates)
    rows = indices.reshape(-1, indices.shape[-1])
    places = tuple(checked(call, column, size) for column, size in zip(rows.T, x.shape, strict=False))
    return _updated(call, x, places, updates.reshape(len(rows), *x.shape[len(places) :]))


def _cache_shape(call: Call, cache: Tensor, update: Tensor, starts: Tensor = None) -> Shape:
    axis = call.axis(call["axis"], len(cache.shape))
    problem = ("an update of shape {} does not fit a cache of shape {} along axis {}", update.shape, cache.shape, axis)
    call.require(int(axis > 0 and len(update.shape) == len(cache.shape)), *problem)
    for each, (size, room) in enumerate(zip(update.shape, cache.shape, strict=True)):
        call.require(sizes.at_most(size, room) if each == axis else sizes.equal(size, room), *problem)
    if starts is not None:
        call.same(starts.shape, cache.shape[:1], "its write indices have shape {}", starts.shape)
    return cache.shape


BAD_START = "an update at {} does not fit a cache of {} positions"


def _tensor_scatter(call: Call, cache: np.ndarray, update: np.ndarray, starts: Any = None) -> np.ndarray:
    _cache_shape(call, cache, update, starts)
    y, axis = cache.copy(), call["axis"]
    room, length = cache.shape[axis], update.shape[axis]
    for row, start in enumerate([0] * len(cache) if starts is None else starts.tolist()):
        if cache.size:
            fits = start >= 0 and (call["mode"] == "circular" or start + length <= room)
            call.require(int(fits), BAD_START, start, room)
            np.moveaxis(y, axis, 1)[row, (start % room + np.arange(length)) % room] = np.moveaxis(update, axis, 1)[row]
    return y


def _unpooled_shape(call: Call, x: Tensor, indices: Tensor, shape: Tensor = None) -> Shape:
    call.same(indices.shape, x.shape, _MISFIT, x.shape, indices.shape)
    if shape is None:
        return (*x.shape[:2], *(each.length for each in spreads(call, x, call["kernel_shape"])))
    asked = call.sizes(shape)
    call.require(int(len(asked) == len(x.shape)), "shape {} cannot be unpooled to {}", x.shape, asked)
    return tuple(asked)


def _unpool(call: Call, x: np.ndarray, indices: np.ndarray, shape: Any = None) -> np.ndarray:
    unpooled: Any = _unpooled_shape(call, x, indices, shape)
    y = np.zeros(unpooled, x.dtype)
    y.flat[checked(call, indices.ravel(), y.size)] = x.ravel()
    return y


def _is_known(call: Call) -> bool:
    return call.get("reduction", "none") in COMBINERS


define("MaxUnpool", _unpool, _unpooled_shape)
define("Scatter", _scatter_elements, _elements_shape)
define("ScatterElements", _scatter_elements, _elements_shape, covers=_is_known)
define("ScatterND", _scatter_nd, _nd_shape, covers=_is_known)
define("TensorScatter", _tensor_scatter, _cache_shape, covers=lambda call: call["mode"] in ("linear", "circular"))
