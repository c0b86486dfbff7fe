"""Lowerings of the operators between real numbers and their quantised form."""

from typing import Any

import numpy as np

from inferloom.backends.lowering.base import Formula, Kind, Site, lowers
from inferloom.backends.lowering.movement import scalar
from inferloom.backends.lowering.reductions import Along, partial_ranges
from inferloom.backends.lowering.terms import (
    FLOAT32,
    FLOAT64,
    INDEX,
    INT32,
    Convert,
    Lookup,
    Position,
    SizeOf,
    Term,
    apply,
    load,
    where,
)
from inferloom.backends.lowering.views import View
from inferloom.graph import sizes
from inferloom.ops.base import INTERNAL, Call
from inferloom.ops.quantisation import named_type, scale_axis
from inferloom.ops.reductions import reduced_axes

_BYTE = np.dtype(np.uint8)


def _parameter(site: Site, slot: int) -> Term:
    """The scale or zero point of each element."""
    view, axis = site.view(slot), scale_axis(site.call, *site.inputs[:2])
    if axis is None:
        return scalar(view)
    if not (block := site.call["block_size"]):
        return load(view, [axis])
    axes = [None if each == axis else each for each in range(len(view.shape))]
    return load(view, axes, Position(axis) / block * SizeOf(view.strides[axis]))


def saturated(x: Term, dtype: np.dtype) -> Term:
    """Still as a real number. NaN gives the lowest value."""
    limits = np.iinfo(dtype)
    x = where(x > limits.min, x, limits.min)
    return where(x < limits.max, x, limits.max)


class _Whole(Convert):
    """Of a real number that is whole and in range, so that converting back would give that number again."""


def quantised(steps: Term, zero: Term | None, dtype: np.dtype) -> Term:
    """`steps` is the real number over the scale."""
    y = apply("round", steps)
    return _Whole(saturated(y + zero.to(y.dtype) if zero else y, dtype), dtype)


def _dequantised(x: Term, scale: Term, zero: Term | None) -> Term:
    y = (x.parts[0] if isinstance(x, _Whole) else x).to(FLOAT32)
    return (y - zero.to(FLOAT32) if zero else y) * scale


def _quantise_refusal(call: Call, x: Any, scale: Any, zero: Any = None) -> str | None:
    return "its scale is an integer" if scale.dtype.kind == "i" else None


@lowers(Kind.LIGHT, "QuantizeLinear", refusal=_quantise_refusal)
def _quantise(site: Site) -> Formula:
    x, precision = site.view(0), named_type(site.call, "precision", site.inputs[1].dtype)
    steps = (load(x).to(precision) / _parameter(site, 1).to(precision)).to(precision)
    return Formula(quantised(steps, _parameter(site, 2) if site.has(2) else None, site.dtype), x.order)


@lowers(Kind.LIGHT, "DequantizeLinear")
def _dequantise(site: Site) -> Formula:
    x = site.view(0)
    return Formula(_dequantised(load(x), _parameter(site, 1), _parameter(site, 2) if site.has(2) else None), x.order)


@lowers(Kind.POINTWISE, f"{INTERNAL}.QuantizeLinear")
def _quantise_pointwise(call: Call, x: Term, scale: Term, zero: Term) -> Term:
    return quantised(x / scale, zero, zero.dtype)


@lowers(Kind.POINTWISE, f"{INTERNAL}.DequantizeLinear")
def _dequantise_pointwise(call: Call, x: Term, scale: Term, zero: Term) -> Term:
    return _dequantised(x, scale, zero)


@lowers(Kind.POINTWISE, f"{INTERNAL}.Lookup")
def _look_up(call: Call, x: Term) -> Term:
    table, index = call["table"], (x.parts[0] if isinstance(x, _Whole) else x).to(INT32)
    y = Lookup(table.astype(FLOAT32), int(np.iinfo(x.dtype).min), index)
    return y if table.dtype == FLOAT32 else _Whole(y, table.dtype)


@lowers(Kind.HEAVY, f"{INTERNAL}.IntegerMean")
def _integer_mean(site: Site) -> Formula:
    x = site.view(0)
    axes = reduced_axes(site.call, x)
    along, count = Along(x, axes, site.call["keepdims"]), sizes.product(x.shape[axis] for axis in axes)
    fits = sizes.bounds(count)[1] * 256**x.dtype.itemsize < 2**31
    total = along.sum(along.element.to(INT32 if fits else INDEX))
    return Formula((total.to(FLOAT64) / SizeOf(count).to(FLOAT64)).to(FLOAT32), along.order)


@lowers(Kind.WHOLE, "DynamicQuantizeLinear")
def _quantise_dynamically(site: Site) -> list[View]:
    x = site.view(0)
    flat = site.reshaped(x.transposed(x.order), (sizes.product(x.shape),))
    lows, highs = (Along(each, [0], False) for each in partial_ranges(site, flat))
    low, high = apply("minimum", lows.minimum(lows.element), 0), apply("maximum", highs.maximum(highs.element), 0)
    step = where(low.equals(high), 1, (high - low) / 255)
    scale = site.store(View.dense(FLOAT32, ()), step, "scale")
    zero = site.store(
        View.dense(_BYTE, ()), apply("round", saturated(-low / load(scale), _BYTE)).to(_BYTE), "zero point"
    )
    y = quantised(load(x) / load(scale), load(zero), _BYTE)
    return [site.store(View.dense(_BYTE, x.shape, x.order), y, "DynamicQuantizeLinear"), scale, zero]
