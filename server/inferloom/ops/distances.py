"""The squared distance from each row of one matrix to each row of another, summed from the differences themselves.

As `|a|^2 - 2 a.b + |b|^2` it would be one product, but would lose the digits of points that are close together.
"""

import numpy as np

from inferloom.graph import sizes
from inferloom.graph.facts import Fact
from inferloom.graph.sizes import Shape
from inferloom.ops.base import INTERNAL, Call, Tensor, define


def _distances_shape(call: Call, x: Tensor, points: Tensor) -> Shape:
    call.require(int(x.dtype == points.dtype and x.dtype.kind == "f"), "its inputs must be of one floating-point type")
    problem = "its input has shape {}, and the points that it is compared with {}"
    call.require(int(len(x.shape) == 2), problem, x.shape, points.shape)
    call.same(x.shape[1:], points.shape[1:], problem, x.shape, points.shape)
    return x.shape[0], points.shape[0]


def _distances(call: Call, x: np.ndarray, points: np.ndarray) -> np.ndarray:
    result = np.empty((len(x), len(points)), x.dtype)
    for row, line in zip(x, result, strict=True):
        line[:] = np.square(points - row).sum(1)
    return result


define(
    f"{INTERNAL}.SquaredDistances",
    _distances,
    _distances_shape,
    facts=lambda call, x, points: [Fact(x.dtype, (sizes.symbol(), sizes.symbol()))],
)
