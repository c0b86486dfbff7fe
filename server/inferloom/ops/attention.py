"""Attention, written as the products and the softmax that the fused kernel is recognised from."""

import functools
import math
from typing import Any

import numpy as np

from inferloom.ops.base import Call, widened
from inferloom.ops.composing import Wire, Writer, composes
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
    """Heads whose number or size depends on the request are left to ONNX's own function body."""
    dtype, is_flat = q.dtype, q.rank == 3
    call.require(int(q.rank == k.rank == v.rank and q.rank in (3, 4)), "its inputs must all have rank 3 or rank 4")
    call.require(int((past_key is None) == (past_value is None)), "past_key and past_value must come together")
    call.require(int(past_key is None or lengths is None), "it has both past_key and nonpad_kv_seqlen")
    numbers: list[Any] = [call["q_num_heads"] or 0, call["kv_num_heads"] or 0] if is_flat else [q.shape[1], k.shape[1]]
    numbers += [each.shape[-1] for each in (q, k, v)]
    if not all(isinstance(number, int) for number in numbers) or v.dtype != dtype:
        return None
    heads, groups, *widths = numbers
    call.require(
        int(0 < groups <= heads and heads % groups == 0), "{} query heads cannot share {} others", heads, groups
    )
    if is_flat:
        counts = (heads, groups, groups)
        widths = [width // count for width, count in zip(widths, counts, strict=True)]
        q, k, v = (
            each.reshaped(g.Shape(each, end=2), count, width).transposed(0, 2, 1, 3)
            for each, count, width in zip((q, k, v), counts, widths, strict=True)
        )
    if past_key is not None:
        k, v = g.Concat(past_key, k, axis=2), g.Concat(past_value, v, axis=2)
    present, batch, queries = [k, v], q.size(0), q.size(2)
    bias = _bias(g, call, dtype, queries, k.size(2), mask, past_key, lengths)

    # Query heads that share keys and values get an axis of their own, along which those are broadcast, not copied.
    def grouped(x: Wire) -> Wire:
        return x if heads == groups else x.reshaped(x.size(0), groups, heads // groups, g.Shape(x, start=2))

    def ungrouped(x: Wire) -> Wire:
        return x if heads == groups else x.reshaped(x.size(0), heads, g.Shape(x, start=3))

    q, k = grouped(q), k.transposed(0, 1, 3, 2)
    if heads != groups:
        k, v, bias = g.Unsqueeze(k, [2]), g.Unsqueeze(v, [2]), bias and _grouped_bias(g, bias, mask, heads, grouped)

    # Half of the scale goes on each side, so that half-precision products do not overflow.
    scale = call.get("scale", 1 / math.sqrt(max(widths[0], 1)))
    root = math.sqrt(abs(scale))
    scores = g.MatMul(q * math.copysign(root, scale), k * root)
    capped = g.Tanh(scores / call["softcap"]) * call["softcap"] if call["softcap"] > 0 else scores
    logits = capped if bias is None else capped + bias
    precision = element_type(call["softmax_precision"]) if call["softmax_precision"] else dtype
    if precision in (dtype, widened(np.empty(0, dtype)).dtype):
        weights = g.Softmax(logits)
    else:
        weights = g.Softmax(logits.to(precision)).to(dtype)
    y = g.MatMul(weights, v)
    if mask is not None or lengths is not None or call.get("left_window_size", -1) >= 0:
        sees_nothing = g.Equal(g.ReduceMax(bias, [-1]), -math.inf)
        y, weights = g.Where(sees_nothing, 0.0, y), g.Where(sees_nothing, 0.0, weights)

    y = ungrouped(y)
    y = y.transposed(0, 2, 1, 3).reshaped(batch, queries, heads * widths[2]) if is_flat else y
    call.require(int(0 <= call["qk_matmul_output_mode"] <= 3), "its qk_matmul_output_mode is not one of ONNX's")
    return [y, *present, ungrouped([scores, capped, logits, weights][call["qk_matmul_output_mode"]])]


def _grouped_bias(g: Writer, bias: Wire, mask: Wire | None, heads: int, grouped: Any) -> Wire:
    if mask is None or mask.rank < 3 or mask.shape[-3] == 1:
        return g.Unsqueeze(bias, [1])
    return grouped(g.Expand(bias, [heads, 1, 1]))


def _bias(
    g: Writer,
    call: Call,
    dtype: np.dtype,
    queries: Wire,
    keys: Wire,
    mask: Wire | None,
    past: Wire | None,
    lengths: Wire | None,
) -> Wire | None:
    """What is added to the scores, with rank 4: the mask, and minus infinity for each key that a query may not see."""
    key, place = g.Unsqueeze(g.positions(keys), [0, 1, 2]), g.Unsqueeze(g.positions(queries), [0, 1, 3])
    allowed = []
    if past is not None:
        place += past.size(2)
    if lengths is not None:
        ends = g.Unsqueeze(lengths, [1, 2, 3])
        place += ends - queries
        allowed.append(g.Less(key, ends))
    if call["is_causal"]:
        allowed.append(g.LessOrEqual(key, place))
    for name, distance in (("left_window_size", place - key), ("right_window_size", key - place)):
        call.require(int(call.get(name, -1) >= -1), f"its {name} is less than -1")
        if call.get(name, -1) >= 0:
            allowed.append(g.LessOrEqual(distance, call[name]))

    added, never = None, g.constant(-math.inf, dtype)
    if mask is not None:
        is_switch, rank = mask.dtype == bool, mask.rank
        call.require(int(1 <= rank <= 4), "its mask has rank {}", rank)
        mask = mask if is_switch else mask.to(dtype)
        if call.version >= 24:
            missing = g.Max(keys - mask.size(-1), 0)
            mask = g.Pad(mask, g.joined(0, missing), np.False_ if is_switch else never, [-1])
        mask = g.Unsqueeze(mask, list(range(4 - rank))) if rank < 4 else mask
        if is_switch:
            allowed.append(mask)
        else:
            added = mask
    if not allowed:
        return added
    barred = g.Where(functools.reduce(g.And, allowed), 0.0, never)
    return barred if added is None else added + barred
