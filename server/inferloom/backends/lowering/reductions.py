"""Lowerings of reductions, softmax and the normalisations."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from inferloom.backends.lowering.base import Formula, Kind, Site, floats_only, lowers
from inferloom.backends.lowering.terms import FLOAT64, Reduce, SizeOf, Term, apply, load, working_type
from inferloom.backends.lowering.views import View
from inferloom.graph import sizes
from inferloom.ops.base import highest, lowest
from inferloom.ops.normalisation import layer_axes, softmax_axes
from inferloom.ops.reductions import reduced_axes


class Along:
    """The elements of `x` along some of its axes, as seen from each position of a result."""

    def __init__(self, x: View, axes: Sequence[int], keeps_axes: bool = True) -> None:
        rank = len(x.shape)
        kept = [axis for axis in range(rank) if keeps_axes or axis not in axes]
        self.element: Term = load(x, [rank + axis if axis in axes else kept.index(axis) for axis in range(rank)])
        self.order = [kept.index(axis) for axis in x.order if axis in kept]
        self._extents = {rank + axis: x.shape[axis] for axis in x.order if axis in axes}

    def sum(self, term: Term) -> Term:
        return Reduce("add", 0, self._extents, term)

    def product(self, term: Term) -> Term:
        return Reduce("multiply", 1, self._extents, term)

    def mean(self, term: Term) -> Term:
        return self.sum(term) / SizeOf(sizes.product(self._extents.values())).to(term.dtype)

    def maximum(self, term: Term) -> Term:
        return Reduce("maximum", lowest(term.dtype), self._extents, term)

    def minimum(self, term: Term) -> Term:
        return Reduce("minimum", highest(term.dtype), self._extents, term)


def _reduction(name: str, function: Callable[[Along, Term], Term], rounds: bool = True, **traits: Any) -> None:
    @lowers(Kind.HEAVY, name, **traits)
    def lowering(site: Site) -> Formula:
        along = Along(site.view(0), reduced_axes(site.call, *site.inputs), site.call.get("keepdims", 1))
        # A sum may have any number of terms, and float32 stops counting at 2**24.
        x = along.element.to(FLOAT64) if rounds and along.element.dtype.kind == "f" else along.element
        return Formula(function(along, x).to(working_type(site.dtype)), along.order)


_reduction("ReduceSum", Along.sum)
_reduction("ReduceProd", Along.product)
_reduction("ReduceMean", Along.mean, refusal=floats_only)
_reduction("ReduceMax", Along.maximum, rounds=False)
_reduction("ReduceMin", Along.minimum, rounds=False)
_reduction("ReduceL1", lambda along, x: along.sum(abs(x)))
_reduction("ReduceL2", lambda along, x: apply("sqrt", along.sum(x * x)), refusal=floats_only)
_reduction("ReduceSumSquare", lambda along, x: along.sum(x * x))
_reduction("GlobalAveragePool", Along.mean)
_reduction("GlobalMaxPool", Along.maximum, rounds=False)


@lowers(Kind.HEAVY, "Softmax", "LogSoftmax")
def _softmax(site: Site) -> Formula:
    x = site.view(0)
    along = Along(x, softmax_axes(site.call, x))
    top = along.maximum(along.element)
    total = along.sum(apply("exp", along.element - top).to(FLOAT64))
    if site.call.name == "LogSoftmax":
        return Formula(load(x) - top - apply("log", total).to(top.dtype), along.order)
    return Formula(apply("exp", load(x) - top) * (1 / total).to(top.dtype), along.order)


@lowers(Kind.HEAVY, "LayerNormalization")
def _layer_normalisation(site: Site) -> list[Formula]:
    x = site.view(0)
    along = Along(x, layer_axes(site.call, x))
    mean = along.mean(along.element)
    centred = along.element - mean
    inverse = 1 / apply("sqrt", along.mean(centred * centred) + site.call["epsilon"])
    y = (load(x) - mean) * inverse
    y = y * site.spread(1) if site.has(1) else y
    y = y + site.spread(2) if site.has(2) else y
    return [Formula(term, along.order) for term in (y, mean, inverse)]


@lowers(Kind.LIGHT, "BatchNormalization")
def _batch_normalisation(site: Site) -> Formula:
    x = load(site.view(0))
    views = [site.view(slot) for slot in range(1, 5)]
    channel = [1 if len(site.shape) > 1 else None]
    scale, bias, mean, variance = (load(view, channel).to(x.dtype) for view in views)
    factor = scale / apply("sqrt", variance + site.call["epsilon"])
    if all(each.constant is not None for each in site.inputs[1:]):
        with np.errstate(all="ignore"):
            array = views[0].array().astype(float) / np.sqrt(views[3].array().astype(float) + site.call["epsilon"])
        factor = load(View.of(array.astype(x.dtype), None), channel)
    return Formula((x - mean) * factor + bias, site.view(0).order)
