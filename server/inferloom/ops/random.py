"""Random operators. One with a `seed` gives the same series of draws after every load."""

from collections.abc import Callable
from typing import Any

import numpy as np

from inferloom.graph.sizes import Shape
from inferloom.ops.base import Call, Tensor, define
from inferloom.ops.pointwise import element_type


def _distribution(name: str, draw: Callable[[Call, Any, Any], np.ndarray]) -> None:
    def shape(call: Call, like: Tensor = None) -> Shape:
        return tuple(call["shape"]) if like is None else like.shape

    def compute(call: Call, like: Any = None) -> np.ndarray:
        dtype = like.dtype if call["dtype"] is None else element_type(call["dtype"])
        return np.asarray(draw(call, shape(call, like), "f8" if dtype == np.float64 else "f4")).astype(
            dtype, copy=False
        )

    define(name, compute, shape)
    define(f"{name}Like", compute, shape)


def _bernoulli(call: Call, chances: np.ndarray) -> np.ndarray:
    drawn = call.generator.random(chances.shape) < chances.astype(np.float64)
    return np.asarray(drawn).astype(chances.dtype if call["dtype"] is None else element_type(call["dtype"]))


def _multinomial_shape(call: Call, logits: Tensor) -> Shape:
    call.require(int(len(logits.shape) == 2), "its input has shape {}; expected [batch, classes]", logits.shape)
    return logits.shape[0], call["sample_size"]


def _multinomial(call: Call, logits: np.ndarray) -> np.ndarray:
    shape: Any = _multinomial_shape(call, logits)
    picks = np.empty(shape, element_type(call["dtype"]))
    for target, row in zip(picks, logits.astype(np.float64), strict=True):
        weights = np.exp(row - row.max())
        target[:] = call.generator.choice(len(row), len(target), p=weights / weights.sum())
    return picks


_distribution("RandomNormal", lambda call, *like: call.generator.standard_normal(*like) * call["scale"] + call["mean"])
_distribution(
    "RandomUniform", lambda call, *like: call.generator.random(*like) * (call["high"] - call["low"]) + call["low"]
)
define("Bernoulli", _bernoulli, lambda call, chances: chances.shape)
define("Multinomial", _multinomial, _multinomial_shape)
