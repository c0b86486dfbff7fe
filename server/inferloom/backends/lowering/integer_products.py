"""Lowerings of matrix products and convolutions of quantised numbers."""

from dataclasses import replace
from typing import Any

import numpy as np

from inferloom.backends.lowering.base import Formula, Kind, Site, lowers
from inferloom.backends.lowering.movement import scalar
from inferloom.backends.lowering.products import matrix_product
from inferloom.backends.lowering.quantisation import quantised
from inferloom.backends.lowering.terms import FLOAT32, INT32, Accumulator, Constant, Term, load
from inferloom.backends.lowering.views import View
from inferloom.backends.lowering.windows import convolution_refusal, convolved
from inferloom.ops.base import Call
from inferloom.ops.integer_products import is_single

_NO_ZERO = View.of(np.zeros((), np.int8), "no zero point")


def _operand(site: Site, slot: int) -> View:
    """Kernels may convert all the buffer of the left operand, so that is never a weight, which may have gaps."""
    view = site.view(slot)
    return view if view.buffer.constant is None else site.copy(view)


def _left_zero(site: Site, slot: int) -> Term:
    return scalar(site.view(slot)).to(INT32) if site.has(slot) else Constant(0, INT32)


def _per_column(site: Site, slot: int, count: Any) -> View:
    view = site.view(slot) if site.has(slot) else _NO_ZERO
    is_one = view is _NO_ZERO or is_single(view)
    return View(view.buffer, (count,), (0 if is_one else view.strides[-1],), view.offset)


def _matmul(site: Site, a: int, b: int, a_zero: int, b_zero: int) -> Formula:
    left = _operand(site, a)
    product = matrix_product(site, left, site.view(b), left.dtype, Accumulator(INT32, axes=range(len(site.shape))))
    zeros = _left_zero(site, a_zero), _per_column(site, b_zero, product.b.shape[-1]).broadcast(product.b.shape)
    return Formula(product.result, range(len(site.shape)), replace(product, zero_points=zeros))


def _convolution(site: Site, x: int, weights: int, x_zero: int, w_zero: int) -> Formula:
    image, filters = _operand(site, x), site.view(weights)
    by_filter = _per_column(site, w_zero, filters.shape[0])
    zeros = replace(by_filter, shape=filters.shape, strides=(*by_filter.strides, *[0] * (len(filters.shape) - 1)))
    return convolved(site, image, filters, image.dtype, (_left_zero(site, x_zero), zeros))


def _requantised(site: Site, formula: Formula, sums: Term, column: int) -> Formula:
    count = site.shape[column] if column < len(site.shape) else 1
    a, b, y = site.view(1), _per_column(site, 4, count), site.view(6)
    if all(each.buffer.constant is not None and each.is_static for each in (a, b, y)):
        a_scale, b_scales, y_scale = (each.array().astype(FLOAT32).ravel() for each in (a, b, y))
        with np.errstate(all="ignore"):
            factor: Term = load(View.of(a_scale * b_scales / y_scale, None), [column])
    else:
        factor = scalar(a).to(FLOAT32) * load(b, [column]).to(FLOAT32) / scalar(y).to(FLOAT32)
    steps = sums.to(FLOAT32) * factor
    return formula._replace(term=quantised(steps, scalar(site.view(7)), site.dtype))


def _matmul_refusal(by_row: list[Any], by_column: list[Any]) -> str | None:
    if all(map(is_single, by_row)) and all(is_single(each) or len(each.shape) == 1 for each in by_column):
        return None
    return "its scales or zero points differ between rows or between matrices"


@lowers(Kind.HEAVY, "MatMulInteger", refusal=lambda call, a, b, *zeros: _matmul_refusal([*zeros[:1]], [*zeros[1:]]))
def _matmul_integer(site: Site) -> Formula:
    return _matmul(site, 0, 1, 2, 3)


@lowers(Kind.HEAVY, "QLinearMatMul", refusal=lambda call, *inputs: _matmul_refusal([*inputs[1:3]], [*inputs[4:6]]))
def _linear_matmul(site: Site) -> Formula:
    formula = _matmul(site, 0, 3, 2, 5)
    return _requantised(site, formula, formula.term, len(site.shape) - (len(site.inputs[3].shape) > 1))


def _refusal(call: Call, *inputs: Any) -> str | None:
    return convolution_refusal(inputs[1 if call.name == "ConvInteger" else 3])


@lowers(Kind.HEAVY, "ConvInteger", refusal=_refusal)
def _convolution_integer(site: Site) -> Formula:
    return _convolution(site, 0, 1, 2, 3)


@lowers(Kind.HEAVY, "QLinearConv", refusal=_refusal)
def _linear_convolution(site: Site) -> Formula:
    formula = _convolution(site, 0, 3, 2, 5)
    return _requantised(site, formula, formula.term + load(site.view(8), [1]) if site.has(8) else formula.term, 1)
