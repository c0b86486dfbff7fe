"""Softmax(Q @ K * scale + mask) @ V   ->   Attention(Q, K, V, mask), which never stores the scores.

The scale may be on the scores or on Q and K, the scores may be capped by c * Tanh(x / c), the mask may be missing, and
the softmax may be followed by Where(IsNaN(p), 0, p), which is how PyTorch treats a row that is masked whole.

In a plan for generation there may be several masks, and a Where that puts a huge negative number in place of a score
counts as adding it. That is the same only if scores are finite and each query sees a key, as a decoder's does.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from inferloom.graph import sizes
from inferloom.graph.facts import Fact, fact, shape_of
from inferloom.ops.base import INTERNAL, Call
from inferloom.ops.normalisation import softmax_axes
from inferloom.ops.products import LARGEST_HEAD
from inferloom.passes.base import Context, Draft, fusing_rule, replace
from inferloom.passes.matching import Scaled, made_by, number, operands, unscale
from inferloom.passes.page_cache import PAGING

_MOST_MASKS = 3
# The lowest number of every floating type is below this.
_HUGE_NEGATIVE = -6e4


class _Masking(NamedTuple):
    """An Add or a Where, and which of its inputs has the scores."""

    node: ir.Node
    slot: int


@fusing_rule("MatMul")
def recognise_attention(last: ir.Node, context: Context) -> str | None:
    weights, v = operands(last)
    weights, zeroing = _uncast(weights), []
    if (where := made_by(weights, "Where")) and (test := made_by(where.inputs[0], "IsNaN")):
        _, zero, kept = operands(where)
        if test.inputs[0] is kept and number(zero, kept) == 0:
            weights, zeroing = kept, [test, where]
    if not (softmax := made_by(weights, "Softmax")):
        return None
    logits = _uncast(operands(softmax)[0])
    if softmax_axes(Call(softmax), fact(logits)) != (len(shape_of(logits)) - 1,):
        return "the softmax is not over the last axis"

    is_decoder = last.graph is not None and PAGING in last.graph.meta
    for product, maskings in _unmasked(logits, _MOST_MASKS if is_decoder else 1, is_decoder):
        scores, cap = _uncapped(product)
        if not (first := made_by(scores.value, "MatMul")):
            continue
        q, k = (unscale(value) for value in operands(first))
        if any(len(shape_of(each)) < 2 for each in (q.value, k.value, v)):
            return "the queries, keys or values are vectors"
        if not all(
            isinstance(size, int) and 0 < size <= LARGEST_HEAD for size in (shape_of(k.value)[-2], shape_of(v)[-1])
        ):
            return f"the size of a head is not a fixed number up to {LARGEST_HEAD}"
        # The mask may be shared between rows or columns of the scores, but not the other way round.
        same = sizes.both(*map(sizes.equal, shape_of(product)[-2:], shape_of(logits)[-2:]))
        if same == 0:
            return "the mask is larger than the scores"
        Call(last, context.guards).assume(same)
        attributes = {"scale": scores.factor * q.factor * k.factor, "zero_nan": int(bool(zeroing))}
        attributes |= {"softcap": cap} if cap else {}
        covered = [*q.nodes, *k.nodes, first, *scores.nodes, *(each.node for each in maskings), softmax, *zeroing]
        mask = _as_one_mask(maskings, last, context)
        replace(last.outputs[0], "Attention", [q.value, k.value, v, *mask], attributes, covered, INTERNAL)
        return None
    return "the scores are not a scaled product with at most one mask added"


def _uncast(value: ir.Value) -> ir.Value:
    """Models ask for their softmax in float32, and the exporter writes those Casts even if they change nothing."""
    while (cast := made_by(value, "Cast")) and fact(operands(cast)[0]).dtype == fact(value).dtype:
        value = operands(cast)[0]
    return value


def _unmasked(logits: ir.Value, most: int, may_select: bool) -> Iterator[tuple[ir.Value, list[_Masking]]]:
    """Each tensor that might be the scores, and how it is then masked, in order."""
    yield logits, []
    if not most or not (node := made_by(logits, "Add", "Where")):
        return
    inputs, slots = operands(node), [0, 1]
    if node.op_type == "Where":
        slots = [slot for slot in (1, 2) if may_select and (number(inputs[3 - slot], logits) or 0) < _HUGE_NEGATIVE]
    for slot in slots:
        for scores, maskings in _unmasked(inputs[slot], most - 1, may_select):
            yield scores, [*maskings, _Masking(node, slot)]


def _uncapped(value: ir.Value) -> tuple[Scaled, float]:
    """The scaled product, and its soft cap or else 0."""
    outer = unscale(value)
    if outer.factor < 0 or not (tanh := made_by(outer.value, "Tanh")):
        return outer, 0
    inner = unscale(operands(tanh)[0])
    return Scaled(inner.factor * outer.factor, inner.value, [*inner.nodes, tanh, *outer.nodes]), outer.factor


def _as_one_mask(maskings: list[_Masking], last: ir.Node, context: Context) -> list[ir.Value]:
    """What the maskings would make of scores of zero, if there are any."""
    draft, mask = Draft(last, before=True), None
    for node, slot in maskings:
        inputs, dtype = operands(node), fact(node.outputs[0]).dtype
        if mask is None and node.op_type == "Add":
            mask = inputs[1 - slot]
        else:
            inputs[slot] = mask or draft.constant(np.zeros((), dtype))
            shape = Call(node, context.guards).broadcast(*map(shape_of, inputs))
            mask = draft.add(node.op_type, inputs, Fact(dtype, shape))
    return [mask] if mask else []
