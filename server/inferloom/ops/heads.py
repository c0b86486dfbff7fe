"""What the compositions of every attention operator share. A tensor of heads is [batch, head, token, channel]."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from inferloom.graph.sizes import Size
from inferloom.ops.base import INTERNAL, Call, widened
from inferloom.ops.composing import Wire, Writer
from inferloom.ops.products import LARGEST_HEAD


class Heads(NamedTuple):
    """`queries` heads share `keys` heads of keys and values."""

    dtype: np.dtype
    queries: int
    keys: int
    depth: Size
    channels: Size

    def check(self, call: Call) -> None:
        fits = 0 < self.keys <= self.queries and self.queries % self.keys == 0
        call.require(int(fits), "{} query heads cannot share {} others", self.queries, self.keys)


class Scoring(NamedTuple):
    """How a product of a query and a key becomes a weight. Each tensor has rank 4, and broadcasts to the scores."""

    scale: float | None = None
    softcap: float = 0.0
    bias: Wire | None = None
    has_bias_by_head: bool = False
    # A query sees the keys from `first` to before `end`. Their last axis has one element.
    first: Wire | None = None
    end: Wire | None = None
    # Whether a query that sees no key gives zeros.
    zero_empty: bool = False
    softmax_type: np.dtype | None = None


def by_token(g: Writer, x: Wire, heads: int) -> Wire:
    """[batch, token, heads * channels] as [batch, token, head, channel]."""
    return x.reshaped(g.Shape(x, end=2), heads, x.size(2) / [heads])


def split_heads(g: Writer, x: Wire, heads: int) -> Wire:
    return by_token(g, x, heads).transposed(0, 2, 1, 3)


def joined_heads(x: Wire) -> Wire:
    return x.transposed(0, 2, 1, 3).reshaped(x.size(0), x.size(2), x.size(1) * x.size(3))


def query_places(g: Writer, q: Wire) -> Wire:
    """0, 1, 2 and so on along the third axis of four."""
    return g.Unsqueeze(g.positions(q.size(2)), [0, 1, 3])


def attend(g: Writer, q: Wire, k: Wire, v: Wire, heads: Heads, scoring: Scoring, inner: int | None = None) -> list[Any]:
    """The result, and with `inner` the scores: 0 as scaled, 1 as capped, 2 with their bias, or 3 as weights."""
    members = heads.queries // heads.keys
    scale, bias, bounds = scoring.scale, scoring.bias, [scoring.first, scoring.end]
    if scale is None and not isinstance(heads.depth, int):
        scale, q = 1.0, q / g.Sqrt(q.size(3).to(heads.dtype))
    elif scale is None:
        scale = 1 / math.sqrt(max(heads.depth, 1))  # type: ignore[type-var, arg-type]

    # Query heads that share keys and values get an axis of their own, along which those are broadcast, not copied.
    def grouped(x: Wire) -> Wire:
        return x.reshaped(x.size(0), heads.keys, members, g.Shape(x, start=2))

    def ungrouped(x: Wire) -> Wire:
        return x if members == 1 else x.reshaped(x.size(0), heads.queries, g.Shape(x, start=3))

    k = k.transposed(0, 1, 3, 2)
    if members > 1:
        q, k, v = grouped(q), g.Unsqueeze(k, [2]), g.Unsqueeze(v, [2])
        bounds = [each and g.Unsqueeze(each, [1]) for each in bounds]
        if bias:
            bias = (
                grouped(g.Expand(bias, [heads.queries, 1, 1])) if scoring.has_bias_by_head else g.Unsqueeze(bias, [1])
            )
    scoring = scoring._replace(scale=scale, bias=bias, first=bounds[0], end=bounds[1])

    working = widened(np.empty(0, heads.dtype)).dtype
    if scoring.softmax_type is not None and scoring.softmax_type in (heads.dtype, working):
        scoring = scoring._replace(softmax_type=None)
    has_kernel = all(isinstance(size, int) and 0 < size <= LARGEST_HEAD for size in (heads.depth, heads.channels))
    if g.may_fuse and has_kernel and working == np.float32 and inner is None and scoring.softmax_type is None:
        options: Any = {"scale": scale, "softcap": scoring.softcap, "zero_empty": int(scoring.zero_empty)}
        limits = [each and g.Min(each, [2**31 - 1]).to(np.int32) for each in bounds]
        return [ungrouped(g.write("Attention", q, k, v, bias, *limits, domain=INTERNAL, version=1, **options)), None]
    y, *stages = _spelt_out(g, q, k, v, heads.dtype, scoring)
    return [ungrouped(y), None if inner is None else ungrouped(stages[inner])]


def _spelt_out(g: Writer, q: Wire, k: Wire, v: Wire, dtype: np.dtype, scoring: Scoring) -> list[Wire]:
    scale, bias, key = scoring.scale or 0.0, scoring.bias, g.positions(k.size(-1))
    seen = [g.write(test, key, at) for test, at in (("GreaterOrEqual", scoring.first), ("Less", scoring.end)) if at]
    if seen:
        barred = g.Where(functools.reduce(g.And, seen), 0.0, g.constant(-math.inf, dtype))
        bias = bias + barred if bias else barred
    # Half of the scale goes on each side, so that half-precision products do not overflow.
    root = math.sqrt(abs(scale))
    scores = g.MatMul(q * math.copysign(root, scale), k * root)
    capped = g.Tanh(scores / scoring.softcap) * scoring.softcap if scoring.softcap > 0 else scores
    logits = capped + bias if bias else capped
    weights = (
        g.Softmax(logits) if scoring.softmax_type is None else g.Softmax(logits.to(scoring.softmax_type)).to(dtype)
    )
    y = g.MatMul(weights, v)
    if bias and scoring.zero_empty:
        sees_nothing = g.Equal(g.ReduceMax(bias, [-1]), -math.inf)
        y, weights = g.Where(sees_nothing, 0.0, y), g.Where(sees_nothing, 0.0, weights)
    return [y, scores, capped, logits, weights]


def rotated(g: Writer, x: Wire, cos: Wire, sin: Wire, dtype: np.dtype, is_interleaved: bool, is_whole: bool) -> Wire:
    """Rotary embedding of [batch, token, head, channel], by angles of [batch, token, pair]."""
    pairs, axis = cos.size(2), 4 if is_interleaved else 3
    turning = x if is_whole else x.cut(3, 0, pairs * [2])
    paired = turning.reshaped(g.Shape(x, end=3), *((pairs, 2) if is_interleaved else (2, pairs)))
    signs = g.constant(np.reshape([-1, 1], (2,) if is_interleaved else (2, 1)), dtype)
    cos, sin = (g.Unsqueeze(each, [2, axis]) for each in (cos, sin))
    y = (paired * cos + paired.cut(axis, -1, -3, -1) * (sin * signs)).reshaped(g.Shape(turning))
    return y if is_whole else g.Concat(y, x.cut(3, pairs * [2]), axis=3)
