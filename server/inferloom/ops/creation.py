"""Operators that make a tensor from attributes or from shapes."""

import math
from typing import Any

import numpy as np

from inferloom.graph import sizes
from inferloom.graph.sizes import Shape
from inferloom.ops.base import Call, DependsOnDataError, Tensor, define, widened
from inferloom.ops.composing import Wire, Writer, composes
from inferloom.ops.pointwise import element_type

_LITERALS = {"float": np.float32, "int": np.int64, "string": object}


def constant(call: Call) -> np.ndarray:
    for kind, dtype in _LITERALS.items():
        for name in (f"value_{kind}", f"value_{kind}s"):
            if call[name] is not None:
                return np.array(call[name], dtype)
    call.require(int(isinstance(call["value"], np.ndarray)), "it has no value")
    return call["value"]


def fill_value(call: Call) -> np.ndarray:
    return call.get("value", np.float32(0)).reshape(())


def _dimensions(call: Call, x: Tensor) -> Shape:
    return x.shape[call["start"] : call["end"]]


def _range_length(call: Call, start: Tensor, limit: Tensor, delta: Tensor) -> Shape:
    if start.dtype.kind != "i":
        raise DependsOnDataError("its length depends on floating-point values")
    (first,), (last,), (step,) = call.sizes(start), call.sizes(limit), call.sizes(delta)
    call.require(1 - sizes.equal(step, 0), "its step is 0")
    return (sizes.maximum(-sizes.floor_divide(first - last, step), 0),)


def _range(call: Call, start: np.ndarray, limit: np.ndarray, delta: np.ndarray) -> np.ndarray:
    first, last, step = (widened(each).item() for each in (start, limit, delta))
    call.require(int(step != 0), "its step is 0")
    length: Any = (
        _range_length(call, start, limit, delta)[0] if start.dtype.kind == "i" else math.ceil((last - first) / step)
    )
    return (first + np.arange(max(length, 0)) * step).astype(start.dtype)


@composes("EyeLike")
def _eye(g: Writer, call: Call, x: Wire) -> Wire:
    call.require(int(x.rank == 2), "its input has shape {}; expected a matrix", x.shape)
    is_diagonal = g.Equal(g.Unsqueeze(g.positions(x.size(0)) + call["k"], [1]), g.positions(x.size(1)))
    return is_diagonal.to(x.dtype if call["dtype"] is None else element_type(call["dtype"]))


define("Constant", constant, lambda call: constant(call).shape)
define(
    "ConstantOfShape",
    lambda call, shape: np.full(call.sizes(shape), fill_value(call)),
    lambda call, shape: tuple(call.sizes(shape)),
)
define(
    "Shape",
    lambda call, x: np.array(_dimensions(call, x), np.int64),
    lambda call, x: (len(_dimensions(call, x)),),
    lambda call, x: np.array(_dimensions(call, x), object),
)
define("Size", lambda call, x: np.array(x.size, np.int64), lambda call, x: (), lambda call, x: sizes.product(x.shape))
define("Range", _range, _range_length)
