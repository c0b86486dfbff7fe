"""Attention as ONNX Runtime's optimiser and the genai builder write it."""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from inferloom.graph import sizes
from inferloom.ops.base import INTERNAL, Call
from inferloom.ops.composing import Wire, Writer
from inferloom.ops.contrib.base import contrib, refuse_unless
from inferloom.ops.heads import Heads, Scoring, attend, by_token, joined_heads, query_places, rotated, split_heads

_MASKED = -10000.0


@contrib("Attention")
def _attention(
    g: Writer,
    call: Call,
    x: Wire,
    weights: Wire,
    bias: Wire | None = None,
    mask: Wire | None = None,
    past: Wire | None = None,
    added: Wire | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = _MASKED,
    past_present_share_buffer: int = 0,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
) -> list[Wire]:
    refuse_unless(past_present_share_buffer=(past_present_share_buffer, 0), do_rotary=(do_rotary, 0))
    call.require(int(x.rank == 3 and weights.rank == 2), "its input must have rank 3, and its weights rank 2")
    widths = list(qkv_hidden_sizes) or [weights.constant.shape[1] // 3] * 3
    call.require(sizes.equal(sum(widths), weights.shape[1]), "its weights do not have the widths {}", widths)
    parts = [(sum(widths[:number]), sum(widths[: number + 1])) for number in range(3)]
    products = [g.MatMul(x, weights.cut(1, *part)) for part in parts]
    q, k, v = (y + bias.cut(0, *part) if bias else y for y, part in zip(products, parts, strict=True))
    return self_attention(g, call, x.dtype, (q, k, v), widths, mask, past, added)


def self_attention(
    g: Writer,
    call: Call,
    dtype: np.dtype,
    projected: Sequence[Wire],
    widths: Sequence[int],
    mask: Wire | None,
    past: Wire | None,
    added: Wire | None = None,
) -> list[Wire]:
    """All of com.microsoft.Attention after its three products. Keys and values share one cache."""
    count = call["num_heads"]
    call.require(int(count > 0), "it has {} heads", count)
    heads = Heads(dtype, count, count, widths[0] // count, widths[2] // count)
    q, k, v = (split_heads(g, each, count) for each in projected)
    if past:
        k, v = (g.Concat(g.Gather(past, number), each, axis=2) for number, each in enumerate((k, v)))
    end = query_places(g, q) + (k.size(2) - q.size(2) + 1) if call["unidirectional"] else None
    y, _ = attend(g, q, k, v, heads, _scoring(g, call, dtype, k, mask, added)._replace(end=end))
    if not any(call.wanted[1:]):
        return [joined_heads(y)]
    return [joined_heads(y), g.Concat(g.Unsqueeze(k, [0]), g.Unsqueeze(v, [0]), axis=0)]


@contrib("MultiHeadAttention")
def _multi_head_attention(
    g: Writer,
    call: Call,
    q: Wire,
    k: Wire | None = None,
    v: Wire | None = None,
    bias: Wire | None = None,
    mask: Wire | None = None,
    added: Wire | None = None,
    past_key: Wire | None = None,
    past_value: Wire | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = _MASKED,
) -> list[Any]:
    call.require(int(num_heads > 0), "it has {} heads", num_heads)
    last = v or k or q
    depth = q.shape[-1] if q.rank == 5 else sizes.floor_divide(q.shape[-1], num_heads)
    channels = last.shape[-1] if last.rank > 3 else sizes.floor_divide(last.shape[-1], num_heads)
    heads, has_heads = Heads(q.dtype, num_heads, num_heads, depth, channels), k is not None and k.rank == 4
    if v is None:
        call.require(int(last.rank == 5), "it has no values")
        packed = [g.Gather(last, number, axis=3) for number in range(2 if k else 3)]
        parts = [by_token(g, q, num_heads), *packed] if k else packed
    else:
        call.require(int(k is not None and k.rank == v.rank), "its keys and values differ in rank")
        parts = [by_token(g, each, num_heads) for each in ((q,) if has_heads or k is None else (q, k, v))]
    if bias:
        width = parts[0].size(3) * num_heads
        cuts = [bias.cut(0, 0, width), bias.cut(0, width, width * 2), bias.cut(0, width * 2)]
        parts = [each + cut.reshaped(g.Shape(each, start=2)) for each, cut in zip(parts, cuts, strict=False)]
    q, *others = (each.transposed(0, 2, 1, 3) for each in parts)
    keys, values = (k, v) if has_heads and k and v else others
    if past_key:
        keys, values = g.Concat(past_key, keys, axis=2), g.Concat(past_value, values, axis=2)
    scoring = _scoring(g, call, heads.dtype, keys, mask, added)
    if unidirectional:
        # A single query sees every key.
        end = query_places(g, q) + 1 + g.Equal(q.size(2), 1).to(np.int64) * keys.size(2)
        scoring = scoring._replace(end=end + past_key.size(2) if past_key else end)
    y, scores = attend(g, q, keys, values, heads, scoring, 2 if any(call.wanted[3:]) else None)
    return [joined_heads(y), keys, values, scores]


def _scoring(g: Writer, call: Call, dtype: np.dtype, k: Wire, mask: Wire | None, added: Wire | None) -> Scoring:
    """A masked key is not left out: a large negative number is added to its score."""
    if mask:
        if mask.rank > 3:
            raise NotImplementedError("a mask of rank 4 is not supported")
        if mask.rank == 1:
            # The ends of the rows, and then their starts if there are any.
            batch, key = k.size(0), g.positions(k.size(2))
            limits = g.Concat(mask.to(np.int64), g.Expand(0, batch), axis=0)
            end, start = (g.Unsqueeze(limits.cut(0, batch * at, batch * (at + 1)), [1, 2, 3]) for at in (0, 1))
            is_kept = g.And(g.GreaterOrEqual(key, start), g.Less(key, end))
        else:
            is_kept = g.Unsqueeze(g.Greater(mask, np.zeros((), mask.dtype)), [1, 2][: 4 - mask.rank])
        lowest = max(call.get("mask_filter_value", _MASKED), float(ml_dtypes.finfo(dtype).min))
        masking = g.Where(is_kept, 0.0, g.constant(lowest, dtype))
        added = added + masking if added else masking
    return Scoring(call["scale"] or None, bias=added)


@contrib("GroupQueryAttention")
def _group_query_attention(
    g: Writer,
    call: Call,
    q: Wire,
    k: Wire | None,
    v: Wire | None,
    past_key: Wire | None,
    past_value: Wire | None,
    last_keys: Wire,
    total: Wire,
    cos: Wire | None = None,
    sin: Wire | None = None,
    positions: Wire | None = None,
    added: Wire | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    qk_output: int = 0,
    smooth_softmax: int = 0,
    sliding_window_cache: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    qk_norm_epsilon: float = 0.0,
) -> list[Any]:
    """Each row of the batch has its own length, and its new keys go at the end of that, wherever the cache ends.

    `sliding_window_cache` lets a runtime drop the keys behind the window. Here all are kept, and a past that has lost
    some is an error, as it is shorter than the place of the new keys.
    """
    refuse_unless(
        qk_output=(qk_output, 0),
        smooth_softmax=(max(smooth_softmax, 0), 0),
        k_quant_type=(k_quant_type, "NONE"),
        v_quant_type=(v_quant_type, "NONE"),
    )
    call.require(int(q.rank == 3 and (k is None) == (v is None)), "its queries, keys and values do not fit each other")
    heads = Heads(q.dtype, num_heads, kv_num_heads, 0, 0)
    heads.check(call)
    edges = [0, num_heads, num_heads + kv_num_heads, num_heads + 2 * kv_num_heads]
    depth = sizes.floor_divide(q.shape[-1], edges[1 if k else 3])
    heads, count = heads._replace(depth=depth, channels=depth), q.size(1)
    if k and v:
        parts = [by_token(g, q, num_heads), by_token(g, k, kv_num_heads), by_token(g, v, kv_num_heads)]
    else:
        parts = [by_token(g, q, edges[3]).cut(2, *edges[number : number + 2]) for number in range(3)]

    # A first prompt is padded on the right. Later tokens are not padded.
    lengths, total = last_keys.to(np.int64).reshaped(q.size(0), 1) + 1, total.to(np.int64).reshaped(1)
    starts = g.Where(g.Equal(count, total), 0, lengths - count)
    places = starts + g.positions(count)
    if do_rotary:
        call.require(int(cos is not None and sin is not None), "it has no tables of rotary angles")
        assert cos and sin
        turns = positions or g.Where(g.Less(places, lengths), places, 1)
        angles, is_whole = [g.Gather(each, turns) for each in (cos, sin)], 2 * cos.shape[-1] == depth
        parts[:2] = [
            rotated(g, each, angles[0], angles[1], q.dtype, bool(rotary_interleaved), is_whole) for each in parts[:2]
        ]
    q, k, v = (each.transposed(0, 2, 1, 3) for each in parts)
    if past_key:
        k, v = (
            g.write("CacheUpdate", past, new, starts.reshaped(q.size(0)), total, domain=INTERNAL, version=1)
            for past, new in ((past_key, k), (past_value, v))
        )
    assert k and v
    end = g.Unsqueeze(g.Min(places + 1, lengths) if causal else lengths, [1, 3])
    scoring = Scoring(scale or None, softcap, first=end - local_window_size if local_window_size > 0 else None, end=end)
    if added:
        bias = g.Pad(added, g.joined(0, k.size(2) - added.size(3)), None, [-1])
        scoring = scoring._replace(bias=bias, has_bias_by_head=added.shape[1] != 1)
    return [joined_heads(attend(g, q, k, v, heads, scoring)[0]), k, v]


@contrib("RotaryEmbedding")
def _rotary_embedding(
    g: Writer,
    call: Call,
    x: Wire,
    positions: Wire,
    cos: Wire,
    sin: Wire,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Wire:
    refuse_unless(is_packed_batching=(is_packed_batching, 0), scale=(scale, 1))
    call.require(int(x.rank in (3, 4) and cos.rank == sin.rank == 2), "its inputs have the wrong ranks")
    if x.rank == 4:
        tokens, depth = x.transposed(0, 2, 1, 3), x.shape[3]
    elif rotary_embedding_dim and num_heads > 0:
        tokens, depth = by_token(g, x, num_heads), sizes.floor_divide(x.shape[2], num_heads)
    else:
        width = cos.size(1) * 2
        tokens, depth = x.reshaped(g.Shape(x, end=2), x.size(2) / width, width), 2 * cos.shape[1]
    if positions.rank < 2:
        positions = g.Unsqueeze(positions.reshaped(1) + g.positions(tokens.size(1)), [0])
    tables = [each.cut(1, 0, rotary_embedding_dim // 2) if rotary_embedding_dim else each for each in (cos, sin)]
    is_whole = (rotary_embedding_dim or 2 * cos.shape[1]) == depth
    y = rotated(
        g, tokens, g.Gather(tables[0], positions), g.Gather(tables[1], positions), x.dtype, bool(interleaved), is_whole
    )
    return y.transposed(0, 2, 1, 3) if x.rank == 4 else y.reshaped(g.Shape(x))
