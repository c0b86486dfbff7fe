"""The lowering of Resize and Upsample: each result is a weighted sum of the elements round its place."""

import functools
import operator
from typing import Any

from inferloom.backends.lowering.base import Formula, Kind, Site, floats_only, lowers
from inferloom.backends.lowering.terms import AS_NUMPY, FLOAT32, INDEX, Constant, Position, SizeOf, Term, apply, load
from inferloom.backends.lowering.views import View
from inferloom.ops.base import Call
from inferloom.ops.resampling import Stretch, samples, stretches

# The loads of one launch multiply with each axis that it interpolates.
_AXES_AT_ONCE = 2


def _refusal(call: Call, x: Any, *arguments: Any) -> str | None:
    return None if call["mode"] == "nearest" else floats_only(call, x)


@lowers(Kind.HEAVY, "Resize", "Upsample", refusal=_refusal)
def _resize(site: Site) -> Formula:
    x, call = site.view(0), site.call
    order, changed = x.order, list(stretches(call, *site.inputs).items())
    while call["mode"] != "nearest" and len(changed) > _AXES_AT_ONCE:
        first, changed = dict(changed[:_AXES_AT_ONCE]), changed[_AXES_AT_ONCE:]
        shape = tuple(first[axis].length if axis in first else size for axis, size in enumerate(x.shape))
        term = _resampled(call, x, first)
        x = site.store(View.dense(term.dtype, shape, order), term, call.name)
    return Formula(_resampled(call, x, dict(changed)), order)


def _resampled(call: Call, x: View, changed: dict[int, Stretch]) -> Term:
    axes = [None if axis in changed else axis for axis in range(len(x.shape))]
    choices = []
    for axis, (length, scale) in changed.items():
        old, new = SizeOf(x.shape[axis]).to(FLOAT32), SizeOf(length).to(FLOAT32)
        factor = new / old if scale is None else Constant(scale, FLOAT32)
        last, stride = SizeOf(x.shape[axis] - 1), SizeOf(x.strides[axis])
        found = samples(call, AS_NUMPY, Position(axis).to(FLOAT32), old, new, factor)
        choices.append([(apply("minimum", apply("maximum", at.to(INDEX), 0), last) * stride, by) for at, by in found])

    def blend(remaining: list[Any], shift: Term | None) -> Term:
        if not remaining:
            return load(x, axes, shift)
        parts = [(blend(remaining[1:], shift + step if shift else step), weight) for step, weight in remaining[0]]
        return functools.reduce(
            operator.add, (part * weight.to(part.dtype) if weight else part for part, weight in parts)
        )

    return blend(choices, None)
