"""The lowering of Resize and Upsample: each result is a weighted sum of the elements round its place."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

from inferloom.backends.lowering.base import Formula, Kind, Site, floats_only, lowers
from inferloom.backends.lowering.launches import Store
from inferloom.backends.lowering.quantisation import quantised
from inferloom.backends.lowering.terms import AS_NUMPY, FLOAT32, INDEX, Position, SizeOf, Term, apply, load
from inferloom.backends.lowering.views import View
from inferloom.graph import sizes
from inferloom.ops.base import Call
from inferloom.ops.resampling import Stretch, place_type, samples, stretches

# The loads of one launch multiply with each axis that it interpolates.
_AXES_AT_ONCE = 2


def _refusal(call: Call, x: Any, *arguments: Any) -> str | None:
    is_quantised = x.dtype.kind in "iu" and x.dtype.itemsize == 1
    return None if call["mode"] == "nearest" or is_quantised else floats_only(call, x)


@lowers(Kind.HEAVY, "Resize", "Upsample", refusal=_refusal)
def _resize(site: Site) -> Formula:
    x, call = site.view(0), site.call
    order = range(len(x.shape)) if site.is_leaving else x.order
    *earlier, last = _passes(call, x, order, stretches(call, *site.inputs))
    for changed in earlier:
        shape = tuple(changed[axis].length if axis in changed else size for axis, size in enumerate(x.shape))
        term = _resampled(site, x, order, changed)
        x = site.store(View.dense(x.dtype if call["mode"] == "nearest" else term.dtype, shape, order), term, call.name)
    y = _resampled(site, x, order, last)
    return Formula(quantised(y, None, site.dtype) if y.dtype.kind == "f" and site.dtype.kind in "iu" else y, order)


def _fastest(x: View, order: Sequence[int], changed: dict[int, Stretch]) -> int | None:
    return next((axis for axis in reversed(order) if axis in changed or x.shape[axis] != 1), None)


def _passes(call: Call, x: View, order: Sequence[int], changed: dict[int, Stretch]) -> list[dict[int, Stretch]]:
    """Along the result's fastest axis each element has places of its own, so that axis is done where the fewest are."""
    fastest = _fastest(x, order, changed)
    others = [(axis, stretch) for axis, stretch in changed.items() if axis != fastest]
    most = max(len(others), 1) if call["mode"] == "nearest" else _AXES_AT_ONCE
    passes = [dict(others[start : start + most]) for start in range(0, len(others), most)]
    if fastest in changed:
        growth = sizes.typical(sizes.product(each.length for _, each in others))
        shrinks = growth < sizes.typical(sizes.product(x.shape[axis] for axis, _ in others))
        passes.insert(len(passes) if shrinks else 0, {fastest: changed[fastest]})
    return passes or [{}]


def _resampled(site: Site, x: View, order: Sequence[int], changed: dict[int, Stretch]) -> Term:
    axes = [None if axis in changed else axis for axis in range(len(x.shape))]
    choices = []
    for axis, stretch in changed.items():
        is_listed = axis == _fastest(x, order, changed)
        choices.append(_listed(site, x, axis, stretch) if is_listed else _taps(site.call, x, axis, stretch, axis))

    def blend(remaining: list[Any], shift: Term | None) -> Term:
        if not remaining:
            element = load(x, axes, shift)
            return element.to(FLOAT32) if site.call["mode"] != "nearest" and element.dtype.kind in "iu" else element
        parts = [(blend(remaining[1:], shift + step if shift else step), weight) for step, weight in remaining[0]]
        return functools.reduce(
            operator.add, (part * weight.to(part.dtype) if weight else part for part, weight in parts)
        )

    return blend(choices, None)


def _taps(call: Call, x: View, axis: int, stretch: Stretch, along: int) -> list[tuple[Term, Any]]:
    """The offset and the weight of each element that a result is made of, at a position `along` a loop."""
    given = Position(along), SizeOf(x.shape[axis]), SizeOf(stretch.length)
    position, old, new = (each.to(place_type(call, stretch)) for each in given)
    last, stride = SizeOf(x.shape[axis] - 1), SizeOf(x.strides[axis])
    found = samples(call, AS_NUMPY, position, old, new, stretch)
    return [(apply("minimum", apply("maximum", at.to(INDEX), 0), last) * stride, by) for at, by in found]


def _listed(site: Site, x: View, axis: int, stretch: Stretch) -> list[tuple[Term, Any]]:
    """Like `_taps`, but worked out once for all the lines."""
    stores: list[Store] = []

    def kept(term: Term) -> Term:
        table = View.dense(term.dtype, (stretch.length,))
        stores.append(Store(load(table), term, {0: stretch.length}))
        return load(table, [axis])

    taps = [(kept(offset), weight and kept(weight)) for offset, weight in _taps(site.call, x, axis, stretch, 0)]
    site.sweep("places", {}, {}, *stores)
    return taps
