"""Softmax(Q @ K * scale + mask) @ V   ->   Attention(Q, K, V, mask), which never stores the scores.

The scale may be on the scores or on Q and K, the mask may be missing, and the softmax may be followed by
Where(IsNaN(p), 0, p), which is how PyTorch treats a row that is masked whole.
"""

import onnx_ir as ir

from inferloom.graph import sizes
from inferloom.graph.facts import fact, shape_of
from inferloom.ops.base import INTERNAL, Call
from inferloom.ops.normalisation import softmax_axes
from inferloom.ops.products import LARGEST_HEAD
from inferloom.passes.base import Context, fusing_rule, replace
from inferloom.passes.matching import made_by, number, operands, unscale


@fusing_rule("MatMul")
def recognise_attention(last: ir.Node, context: Context) -> str | None:
    weights, v = operands(last)
    zeroing = []
    if (where := made_by(weights, "Where")) and (test := made_by(where.inputs[0], "IsNaN")):
        _, zero, kept = operands(where)
        if test.inputs[0] is kept and number(zero, kept) == 0:
            weights, zeroing = kept, [test, where]
    if not (softmax := made_by(weights, "Softmax")):
        return None
    logits = operands(softmax)[0]
    if softmax_axes(Call(softmax), fact(logits)) != (len(shape_of(logits)) - 1,):
        return "the softmax is not over the last axis"

    spellings: list[tuple[ir.Value, list[ir.Value], list[ir.Node]]] = [(logits, [], [])]
    if add := made_by(logits, "Add"):
        a, b = operands(add)
        spellings = [(a, [b], [add]), (b, [a], [add])]
    for product, mask, masking in spellings:
        scores = unscale(product)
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
        covered = [*q.nodes, *k.nodes, first, *scores.nodes, *masking, softmax, *zeroing]
        replace(last.outputs[0], "Attention", [q.value, k.value, v, *mask], attributes, covered, INTERNAL)
        return None
    return "the scores are not a scaled product with at most one mask added"
