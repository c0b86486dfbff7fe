"""Lowerings of the operators between real numbers and their quantised form."""

from typing import Any

import numpy as np

from inferloom.backends.lowering.base import Formula, Kind, Site, lowers
from inferloom.backends.lowering.movement import scalar
from inferloom.backends.lowering.reductions import Along, partial_ranges
from inferloom.backends.lowering.terms import FLOAT32, Position, SizeOf, Term, apply, load, where
from inferloom.backends.lowering.views import View
from inferloom.graph import sizes
from inferloom.ops.base import Call
from inferloom.ops.quantisation import named_type, scale_axis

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


def _quantise_refusal(call: Call, x: Any, scale: Any, zero: Any = None) -> str | None:
    return "its scale is an integer" if scale.dtype.kind == "i" else None


@lowers(Kind.LIGHT, "QuantizeLinear", refusal=_quantise_refusal)
def _quantise(site: Site) -> Formula:
    x, precision = site.view(0), named_type(site.call, "precision", site.inputs[1].dtype)
    y = apply("round", (load(x).to(precision) / _parameter(site, 1).to(precision)).to(precision))
    y = y + _parameter(site, 2).to(y.dtype) if site.has(2) else y
    return Formula(saturated(y, site.dtype).to(site.dtype), x.order)


@lowers(Kind.LIGHT, "DequantizeLinear")
def _dequantise(site: Site) -> Formula:
    x = site.view(0)
    y = load(x).to(FLOAT32)
    y = y - _parameter(site, 2).to(FLOAT32) if site.has(2) else y
    return Formula(y * _parameter(site, 1), x.order)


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
    y = saturated(apply("round", load(x) / load(scale)) + load(zero).to(FLOAT32), _BYTE).to(_BYTE)
    return [site.store(View.dense(_BYTE, x.shape, x.order), y, "DynamicQuantizeLinear"), scale, zero]
