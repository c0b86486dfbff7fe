"""Gradients of matrix products."""

import string
from typing import Any

from inferloom.graph.sizes import product
from inferloom.ops.contractions import equation
from inferloom.ops.emit import Expression
from inferloom.ops.gradients.base import Gradients, Site, differentiates, sum_to, unbroadcast


def _flipped(x: Expression, rank: int) -> Expression:
    return x.transpose([*range(rank - 2), rank - 1, rank - 2])


@differentiates("MatMul")
def _matmul(site: Site, g: Expression, a: Expression, b: Expression) -> Gradients:
    out = site.out
    left = a.shape if a.rank > 1 else (1, *a.shape)
    right = b.shape if b.rank > 1 else (*b.shape, 1)
    batch = site.y.shape[: site.y.rank - (a.rank > 1) - (b.rank > 1)]
    rows, columns = (a if a.rank > 1 else a.reshape(left)), (b if b.rank > 1 else b.reshape(right))
    g = g if min(a.rank, b.rank) > 1 else g.reshape((*batch, left[-2], right[-1]))

    yield sum_to(out.MatMul(g, _flipped(columns, len(right))), (*batch, *left[-2:]), a.shape)
    if len(right) == 2:
        # One tall product, and not one for each member of the batch.
        tall = product(left[:-1])
        gradient = out.Gemm(rows.reshape((tall, left[-1])), g.reshape((tall, right[-1])), transA=1)
    else:
        gradient = sum_to(out.MatMul(_flipped(rows, len(left)), g), (*batch, *right[-2:]), right)
    yield gradient if b.rank > 1 else gradient.reshape(b.shape)


@differentiates("Gemm")
def _gemm(site: Site, g: Expression, a: Expression, b: Expression, c: Any = None) -> Gradients:
    out, alpha = site.out, float(site.call["alpha"])
    flips_a, flips_b = int(bool(site.call["transA"])), int(bool(site.call["transB"]))
    if flips_a:
        yield out.Gemm(b, g, alpha=alpha, transA=flips_b, transB=1)
    else:
        yield out.Gemm(g, b, alpha=alpha, transB=1 - flips_b)
    if flips_b:
        yield out.Gemm(g, a, alpha=alpha, transA=1, transB=flips_a)
    else:
        yield out.Gemm(a, g, alpha=alpha, transA=1 - flips_a)
    yield c and unbroadcast(g * site.call["beta"], site.y, c)


@differentiates("Einsum")
def _einsum(site: Site, g: Expression, *inputs: Expression) -> Gradients:
    operands, result, extents = equation(site.call, *site.facts)
    letter = dict(zip(extents, string.ascii_letters, strict=False))
    for slot, (x, labels) in enumerate(zip(inputs, operands, strict=True)):
        if len(set(labels)) < len(labels):
            raise ValueError("its equation takes a diagonal")
        rest = [each for other, each in enumerate(inputs) if other != slot]
        terms = [result, *(each for other, each in enumerate(operands) if other != slot)]
        # A label that only this operand has was summed away, and the gradient is the same all along it.
        kept = [label for label in labels if any(label in term for term in terms)]
        *given, wanted = ("".join(letter[label] for label in term) for term in (*terms, kept))
        gradient = site.out.Einsum(g, *rest, equation=f"{','.join(given)}->{wanted}")
        for axis, label in enumerate(labels):
            gradient = gradient if label in kept else site.out.Unsqueeze(gradient, site.out.sizes([axis]))
        whole = [extents[label] for label in labels]
        yield sum_to(gradient.expand(whole), whole, x.shape)
