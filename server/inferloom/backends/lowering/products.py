"""Lowerings of matrix products and attention."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from inferloom.backends.lowering.base import Formula, Kind, Site, floats_only, lowers
from inferloom.backends.lowering.launches import Attention, Product
from inferloom.backends.lowering.terms import (
    FLOAT32,
    INDEX,
    INT32,
    Accumulator,
    Constant,
    Load,
    Position,
    SizeOf,
    Term,
    apply,
    load,
    where,
    working_type,
)
from inferloom.backends.lowering.views import View
from inferloom.graph.sizes import Size
from inferloom.ops.base import INTERNAL, Call
from inferloom.ops.products import gemm_order


def _inserted(view: View, axis: int) -> View:
    """`view` with a new axis of one element."""
    shape, strides = ((*each[:axis], 1, *each[axis:]) for each in (view.shape, view.strides))
    return View(view.buffer, shape, strides, view.offset)


def _product(site: Site, a: View, b: View) -> Product:
    return matrix_product(
        site, a, b, site.operand_type, Accumulator(working_type(site.dtype), axes=range(len(site.shape)))
    )


def matrix_product(site: Site, a: View, b: View, operand_type: np.dtype, result: Accumulator) -> Product:
    # A vector on the right leaves the result with no axis for its one column.
    column = len(site.shape) - (len(b.shape) > 1)
    b = b if len(b.shape) > 1 else _inserted(b, 1)
    depth = b.shape[-2] if isinstance(b.shape[-2], int) else a.shape[-1]
    batch_rank = 0 if all(size == 1 for size in b.shape[:-2]) else column - (len(a.shape) > 1)
    batch = ((1,) * batch_rank + b.shape[:-2])[-batch_rank:] if batch_rank else ()
    matrices = View(
        b.buffer, (*batch, depth, b.shape[-1]), ((0,) * batch_rank + b.strides)[-batch_rank - 2 :], b.offset
    )
    rows = site.adjacent(a, -1, operand_type).broadcast((*site.shape[:column], a.shape[-1]))
    return Product(
        result, load(rows, [*range(column), None]), {}, depth, _inserted(matrices, batch_rank), batch_rank, column
    )


@lowers(Kind.HEAVY, "MatMul", refusal=floats_only)
def _matmul(site: Site) -> Formula:
    product = _product(site, site.view(0), site.view(1))
    return Formula(product.result, range(len(site.shape)), product)


@lowers(Kind.HEAVY, "Gemm", refusal=floats_only)
def _gemm(site: Site) -> Formula:
    call = site.call
    a = site.view(0).transposed(gemm_order(call, site.inputs[0]))
    b = site.view(1).transposed((1, 0) if call["transB"] else (0, 1))
    product = _product(site, a, b)
    y: Term = product.result if call["alpha"] == 1 else product.result * call["alpha"]
    if site.has(2) and call["beta"] != 0:
        y += site.spread(2) if call["beta"] == 1 else site.spread(2) * call["beta"]
    return Formula(y, range(len(site.shape)), product)


def _attention_refusal(call: Call, q: Any, *others: Any) -> str | None:
    return None if working_type(q.dtype) == FLOAT32 else f"attention is not compiled for {q.dtype}"


@lowers(Kind.HEAVY, f"{INTERNAL}.Attention", refusal=_attention_refusal)
def _attention(site: Site) -> Formula:
    *outer, _, keys = site.inputs[1].shape
    transposed = site.view(1).transposed([*range(len(outer)), len(outer) + 1, len(outer)])
    *batch, _, _ = site.shape
    k, v = (
        load(
            site.adjacent(view, -1, site.operand_type).broadcast((*batch, *view.shape[-2:])),
            [*range(len(batch)), len(site.shape), None],
        )
        for view in (transposed, site.view(2))
    )
    return attention(site, k, v, keys)


def attention(site: Site, k: Load, v: Load, keys: Size) -> Formula:
    """The rows of `k` and `v` follow the axis after the result's last."""
    *batch, queries, _ = site.shape
    query, key, depth = len(batch), len(site.shape), site.inputs[0].shape[-1]
    q = site.adjacent(site.view(0), -1, k.buffer.dtype).broadcast((*batch, queries, depth))
    call, product = site.call, Accumulator(FLOAT32, axes=range(key + 1))
    score: Term = product * call["scale"]
    score = apply("tanh", score / call["softcap"]) * call["softcap"] if call.get("softcap", 0) > 0 else score
    if site.has(3):
        score += load(site.view(3).broadcast((*batch, queries, keys)), [*range(query + 1), key])
    limits: list[Term] = [Constant(0, INDEX), SizeOf(keys)]
    for slot in filter(site.has, (4, 5)):
        limit, place = load(site.view(slot).broadcast((*batch, queries, 1))), Position(key).to(INT32)
        score = where(place >= limit if slot == 4 else place < limit, score, -math.inf)
        limits[slot - 4] = apply("minimum", apply("maximum", limit.to(INDEX), 0), SizeOf(keys))
    result, bounds = Accumulator(FLOAT32, axes=range(key)), (limits[0], limits[1])
    core = Attention(result, load(q, [*range(query + 1), None]), k, v, product, score, key, keys, depth)
    core = replace(core, zero_nan=bool(call["zero_nan"]), zero_empty=bool(call["zero_empty"]))
    core = replace(core, bounds=bounds) if site.has(4) or site.has(5) else core
    # Laid out like the queries, the heads usually join again with no copy.
    return Formula(result, [*(axis for axis in q.order if axis != key - 1), key - 1], core)
