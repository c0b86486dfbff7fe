"""ONNX's Attention and RotaryEmbedding."""

import functools
import math
from typing import Any

import numpy as np

from inferloom.graph import sizes
from inferloom.ops.base import Call
from inferloom.ops.composing import Wire, Writer, composes
from inferloom.ops.heads import Heads, Scoring, attend, by_token, joined_heads, query_places, rotated, split_heads
from inferloom.ops.pointwise import element_type


@composes("Attention")
def _attention(
    g: Writer,
    call: Call,
    q: Wire,
    k: Wire,
    v: Wire,
    mask: Wire | None = None,
    past_key: Wire | None = None,
    past_value: Wire | None = None,
    lengths: Wire | None = None,
) -> list[Any] | None:
    """Heads whose number depends on the request are left to ONNX's own function body."""
    is_flat, mode = q.rank == 3, call["qk_matmul_output_mode"]
    call.require(int(q.rank == k.rank == v.rank and q.rank in (3, 4)), "its inputs must all have rank 3 or rank 4")
    call.require(int((past_key is None) == (past_value is None)), "past_key and past_value must come together")
    call.require(int(past_key is None or lengths is None), "it has both past_key and nonpad_kv_seqlen")
    call.require(int(0 <= mode <= 3), "its qk_matmul_output_mode is not one of ONNX's")
    counts: Any = (call["q_num_heads"] or 0, call["kv_num_heads"] or 0) if is_flat else (q.shape[1], k.shape[1])
    if not all(isinstance(count, int) for count in counts) or v.dtype != q.dtype:
        return None
    heads = Heads(q.dtype, counts[0], counts[1], q.shape[-1], v.shape[-1])
    heads.check(call)
    if is_flat:
        depth, channels = map(sizes.floor_divide, (heads.depth, heads.channels), counts)
        heads = heads._replace(depth=depth, channels=channels)
        q, k, v = split_heads(g, q, heads.queries), split_heads(g, k, heads.keys), split_heads(g, v, heads.keys)
    if past_key is not None:
        k, v = g.Concat(past_key, k, axis=2), g.Concat(past_value, v, axis=2)
    scoring = Scoring(
        call["scale"],
        call["softcap"],
        mask and _bias(g, call, heads.dtype, k.size(2), mask),
        mask is not None and mask.rank >= 3 and mask.shape[-3] != 1,
        *_bounds(g, call, q, past_key, lengths),
        zero_empty=bool(mask or lengths or call.get("left_window_size", -1) >= 0),
        softmax_type=element_type(call["softmax_precision"]) if call["softmax_precision"] else None,
    )
    y, scores = attend(g, q, k, v, heads, scoring, mode if any(call.wanted[3:]) else None)
    return [joined_heads(y) if is_flat else y, k, v, scores]


def _bounds(g: Writer, call: Call, q: Wire, past: Wire | None, lengths: Wire | None) -> tuple[Wire | None, Wire | None]:
    left, right = (call.get(f"{side}_window_size", -1) for side in ("left", "right"))
    call.require(int(min(left, right) >= -1), "a window size is less than -1")
    place, ends = query_places(g, q), []
    if past is not None:
        place += past.size(2)
    if lengths is not None:
        ends.append(g.Unsqueeze(lengths, [1, 2, 3]))
        place += ends[0] - q.size(2)
    if call["is_causal"] or right >= 0:
        ends.append(place + (1 if call["is_causal"] else min(right, 2**31) + 1))
    return place - min(left, 2**31) if left >= 0 else None, functools.reduce(g.Min, ends) if ends else None


def _bias(g: Writer, call: Call, dtype: np.dtype, keys: Wire, mask: Wire) -> Wire:
    is_switch, rank, never = mask.dtype == bool, mask.rank, g.constant(-math.inf, dtype)
    call.require(int(1 <= rank <= 4), "its mask has rank {}", rank)
    bias = g.Where(mask, 0.0, never) if is_switch else mask.to(dtype)
    if call.version >= 24:
        bias = g.Pad(bias, g.joined(0, g.Max(keys - mask.size(-1), 0)), never, [-1])
    return g.Unsqueeze(bias, list(range(4 - rank))) if rank < 4 else bias


@composes("RotaryEmbedding")
def _rotary_embedding(g: Writer, call: Call, x: Wire, cos: Wire, sin: Wire, positions: Wire | None = None) -> Wire:
    heads, turned = call.get("num_heads", 0), call["rotary_embedding_dim"]
    call.require(int(x.rank == 4 or (x.rank == 3 and heads > 0)), "its input needs rank 4, or rank 3 and num_heads")
    call.require(int(cos.rank == sin.rank == (2 if positions else 3)), "its caches have the wrong rank")
    depth = x.shape[-1] if x.rank == 4 else sizes.floor_divide(x.shape[-1], heads)
    call.require(sizes.equal(2 * cos.shape[-1], turned or depth), "its caches have {} angles", cos.shape[-1])
    if positions:
        cos, sin = g.Gather(cos, positions), g.Gather(sin, positions)
    tokens = x.transposed(0, 2, 1, 3) if x.rank == 4 else by_token(g, x, heads)
    y = rotated(g, tokens, cos, sin, x.dtype, bool(call["interleaved"]), turned in (0, depth))
    return y.transposed(0, 2, 1, 3) if x.rank == 4 else y.reshaped(g.Shape(x))
