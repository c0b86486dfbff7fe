"""Unique: the distinct elements of a tensor, or its distinct slices along an axis. All NaNs count as one, the last."""

import math

import numpy as np

from inferloom.graph import sizes
from inferloom.graph.sizes import Shape
from inferloom.ops.base import Call, Tensor, define, widened


def _unique_shapes(call: Call, x: Tensor) -> list[Shape]:
    count = sizes.symbol()
    shape, axis = (
        ((sizes.product(x.shape),), 0) if call["axis"] is None else (x.shape, call.axis(call["axis"], len(x.shape)))
    )
    return [(*shape[:axis], count, *shape[axis + 1 :]), (count,), (shape[axis],), (count,)][: call.output_count]


def _unique(call: Call, x: np.ndarray) -> list[np.ndarray]:
    x, axis = (x.ravel(), 0) if call["axis"] is None else (x, call["axis"])
    slices = np.moveaxis(widened(x), axis, 0)
    # NumPy compares slices only if they hold numbers other than NaN, so each element is replaced by its rank.
    ranks = np.unique(slices, return_inverse=True)[1].reshape(len(slices), math.prod(slices.shape[1:]))
    _, first, inverse, counts = np.unique(ranks, True, True, True, axis=None if ranks.shape[1] == 1 else 0)
    order = np.arange(len(first)) if call["sorted"] else np.argsort(first)
    return [x.take(first[order], axis), first[order], np.argsort(order)[inverse.ravel()], counts[order]]


define("Unique", _unique, _unique_shapes)
