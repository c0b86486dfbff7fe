"""Products of 8-bit integers, put so that tensor cores multiply the bytes as they are. Every step is exact.

With B packed as int8 by taking `shift` from it, and sums over the elements of A that are on its tensor:

    sum (a - a0)(b - b0)  =  sum a (b - shift)  -  a0 * sum (b - shift)  -  (b0 - shift) * sum (a - a0)
                             tensor cores          by column and tap        by row

Weights mostly fit with `b0` itself as the shift, and the last term then falls away.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from inferloom.backends.cuda.products import first_element, left_operand, packed
from inferloom.backends.lowering.launches import Launch, Product
from inferloom.backends.lowering.terms import INT32, Constant, Load, Reduce, Term, load, substituted, where
from inferloom.backends.lowering.views import View

_INT8 = np.dtype(np.int8)


class InBytes(NamedTuple):
    # Loops that must run first.
    before: list[Launch]
    launch: Launch
    product: Product
    b: View


def in_bytes(launch: Launch, product: Product) -> InBytes | None:
    """None for groups of weights that do not fit int8, since each group would need its own sums by row."""
    assert product.zero_points
    a_zero, b_zero = product.zero_points
    fits, shift = _fits(product.b, b_zero), 128 * (product.b.dtype.kind == "u")
    if not fits and product.b.shape[product.batch_rank] != 1:
        return None
    shifts = b_zero if fits else View.of(np.array(shift, product.b.dtype), None).broadcast(product.b.shape)
    b, packing = packed(launch, replace(product, zero_points=(a_zero, shifts)), _INT8)
    before = [packing] if packing else []
    result: Term = product.result
    if not (isinstance(a_zero, Constant) and a_zero.value == 0):
        result -= a_zero * _column_sums(launch, product, b, before)
    if not fits:
        rest = Load(b_zero.buffer, b_zero.offset, {product.column: b_zero.strides[-1]}).to(INT32) - shift
        result -= rest * _row_sums(launch, product, b, before)
    core = replace(product, zero_points=None)
    return InBytes(before, replace(launch, term=substituted(launch.term, product.result, result), core=core), core, b)


def _fits(b: View, zeros: View) -> bool:
    if not all(each.buffer.constant is not None and each.is_static for each in (b, zeros)):
        return False
    centred = b.array().astype(np.int16) - zeros.array()
    return bool(centred.min(initial=0) >= -128 and centred.max(initial=0) <= 127)


def _column_sums(launch: Launch, product: Product, b: View, before: list[Launch]) -> Term:
    """Over the taps that are inside, where some may not be."""
    guard, rank = product.a.guard, len(b.shape)
    summed = {rank - 1: product.depth} if guard else {rank - 2: b.shape[-2], rank - 1: product.depth}
    if b.buffer.constant is None:
        sums = View.dense(INT32, (*b.shape[:-2], b.shape[-2] if guard else 1, 1))
        if 0 not in sums.shape:
            before.append(Launch(launch.layers, "column sums", sums, Reduce("add", 0, summed, load(b).to(INT32))))
    else:
        sums = View.of(b.buffer.constant.sum(tuple(summed), INT32, keepdims=True), None)
    strides = {**first_element(launch, product, sums).strides, product.column: sums.shape[-2]}
    if not guard:
        return Load(sums.buffer, 0, strides)
    strides |= zip(product.taps, View.dense(INT32, tuple(product.taps.values())).strides, strict=True)
    return Reduce("add", 0, product.taps, where(guard, Load(sums.buffer, 0, strides), 0))


def _row_sums(launch: Launch, product: Product, b: View, before: list[Launch]) -> Term:
    shape = tuple(1 if axis == product.column else size for axis, size in enumerate(launch.target.shape))
    sums = View.dense(INT32, shape)
    before.append(Launch(launch.layers, "row sums", sums, Reduce("add", 0, *left_operand(launch, product, b))))
    return load(sums)
