"""Matrix products, and attention as compositions and the fusing rule write it."""

from typing import Any

import numpy as np

from inferloom.graph import sizes
from inferloom.graph.facts import Fact
from inferloom.graph.sizes import Shape
from inferloom.ops.base import INTERNAL, Call, Tensor, define, widened
from inferloom.ops.normalisation import log_softmax

_MISMATCH = "shapes {} and {} cannot be multiplied"
# An attention kernel keeps a block of keys and values in a worker's own memory.
LARGEST_HEAD = 512


def _matmul_shape(call: Call, a: Tensor, b: Tensor) -> Shape:
    call.require(int(len(a.shape) > 0 and len(b.shape) > 0), _MISMATCH, a.shape, b.shape)
    is_matrix = len(b.shape) > 1
    call.require(sizes.equal(a.shape[-1], b.shape[-2 if is_matrix else 0]), _MISMATCH, a.shape, b.shape)
    return (*call.broadcast(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *(b.shape[-1:] if is_matrix else ()))


def _matmul(call: Call, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    _matmul_shape(call, a, b)
    return np.asarray(widened(a) @ widened(b)).astype(a.dtype, copy=False)


def gemm_order(call: Call, a: Tensor) -> list[int]:
    """The axes of Gemm's first input, with the summed one last."""
    axes = list(range(len(a.shape)))
    return [*axes[:-2], *axes[:-3:-1]] if call["transA"] else axes


def _gemm_shape(call: Call, a: Tensor, b: Tensor, c: Tensor = None) -> Shape:
    ranks_fit = len(b.shape) == 2 and (len(a.shape) >= 1 if call.version >= 29 else len(a.shape) == 2)
    call.require(int(ranks_fit), _MISMATCH, a.shape, b.shape)
    *rows, k = (a.shape[axis] for axis in gemm_order(call, a))
    depth, n = b.shape[::-1] if call["transB"] else b.shape
    call.require(sizes.equal(k, depth), _MISMATCH, (*rows, k), (depth, n))
    if c is not None:
        call.broadcast_to(c.shape, (*rows, n))
    return (*rows, n)


def _gemm(call: Call, a: np.ndarray, b: np.ndarray, c: Any = None) -> np.ndarray:
    _gemm_shape(call, a, b, c)
    y = widened(a.transpose(gemm_order(call, a))) @ widened(b.T if call["transB"] else b)
    y = y if call["alpha"] == 1 else y * call["alpha"]
    if c is not None and call["beta"] != 0:
        y = y + (widened(c) if call["beta"] == 1 else widened(c) * call["beta"])
    return np.asarray(y).astype(a.dtype, copy=False)


def _attention(
    call: Call, q: np.ndarray, k: np.ndarray, v: np.ndarray, mask: Any = None, first: Any = None, end: Any = None
) -> np.ndarray:
    """softmax(cap(scale * q @ k) + mask) @ v, with `k` already transposed, over the keys from `first` to before `end`.

    `zero_nan` zeroes every row whose softmax is NaN, and `zero_empty` only those that see no key.
    """
    _attention_shape(call, q, k, v, mask, first, end)
    scores, key = widened(q) @ widened(k) * call["scale"], np.arange(k.shape[-1])
    scores = np.tanh(scores / call["softcap"]) * call["softcap"] if call.get("softcap", 0) > 0 else scores
    scores = scores if mask is None else scores + widened(mask)
    scores = np.where((first is None or key >= first) & (end is None or key < end), scores, -np.inf)
    weights = np.exp(log_softmax(scores, (-1,)))
    if call["zero_nan"]:
        weights[np.isnan(weights)] = 0
    if call["zero_empty"]:
        weights[(scores == -np.inf).all(-1)] = 0
    return (weights @ widened(v)).astype(q.dtype)


def _attention_shape(call: Call, q: Tensor, k: Tensor, v: Tensor, *others: Tensor) -> Shape:
    call.require(sizes.equal(q.shape[-1], k.shape[-2]), _MISMATCH, q.shape, k.shape)
    call.require(sizes.equal(k.shape[-1], v.shape[-2]), "it has {} keys and {} values", k.shape[-1], v.shape[-2])
    batch = call.broadcast(*(each.shape[:-2] for each in (q, k, v, *others) if each is not None))
    for each, keys in zip(others, (k.shape[-1], 1, 1), strict=False):
        if each is not None:
            call.broadcast_to(each.shape, (*batch, q.shape[-2], keys))
    return (*batch, q.shape[-2], v.shape[-1])


define("MatMul", _matmul, _matmul_shape)
define("Gemm", _gemm, _gemm_shape)
define(f"{INTERNAL}.Attention", _attention, _attention_shape, facts=lambda call, q, *others: [Fact(q.dtype)])
