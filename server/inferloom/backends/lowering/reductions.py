"""Lowerings of reductions and softmax."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from inferloom.backends.lowering.base import Formula, Kind, Site, floats_only, lowers
from inferloom.backends.lowering.terms import (
    FLOAT64,
    INDEX,
    Position,
    Reduce,
    SizeOf,
    Term,
    apply,
    load,
    where,
    working_type,
)
from inferloom.backends.lowering.views import View
from inferloom.graph import sizes
from inferloom.ops.base import highest, lowest
from inferloom.ops.normalisation import softmax_axes
from inferloom.ops.reductions import reduced_axes

_LONG_RUN, _SHORT_RUN = 4096, 32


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
_reduction("ReduceLogSum", lambda along, x: apply("log", along.sum(x)), refusal=floats_only)
_reduction("GlobalAveragePool", Along.mean)
_reduction("GlobalMaxPool", Along.maximum, rounds=False)


@lowers(Kind.HEAVY, "Softmax", "LogSoftmax")
def _softmax(site: Site) -> Formula:
    x = site.view(0)
    along = Along(x, softmax_axes(site.call, x))
    top = along.maximum(along.element)
    shifted = along.element - top
    term = apply("exp", shifted).to(FLOAT64)
    if site.call.name == "LogSoftmax":
        ties = along.sum(shifted.equals(0).to(FLOAT64)) - 1
        others = along.sum(where(shifted.equals(0), 0, term)) + ties
        return Formula(load(x) - top - apply("log1p", others).to(top.dtype), along.order)
    total = along.sum(term)
    return Formula(apply("exp", load(x) - top) * (1 / total).to(top.dtype), along.order)


@lowers(Kind.HEAVY, "ReduceLogSumExp", refusal=floats_only)
def _log_sum_exp(site: Site) -> Formula:
    along = Along(site.view(0), reduced_axes(site.call, *site.inputs), site.call["keepdims"])
    top = along.maximum(along.element)
    top = where(abs(top) < np.inf, top, 0)
    total = along.sum(apply("exp", along.element - top).to(FLOAT64))
    return Formula(apply("log", total).to(top.dtype) + top, along.order)


def lp_norm(total: Callable[[Term], Term], x: Term, p: int) -> Term:
    if p <= 2:
        return total(abs(x)) if p == 1 else apply("sqrt", total(x * x))
    return apply("pow", total(apply("pow", abs(x), p)), 1 / p)


@lowers(Kind.HEAVY, "GlobalLpPool")
def _global_lp_pool(site: Site) -> Formula:
    along = Along(site.view(0), reduced_axes(site.call, *site.inputs))
    return Formula(lp_norm(along.sum, along.element.to(FLOAT64), site.call["p"]).to(along.element.dtype), along.order)


@lowers(Kind.HEAVY, "ArgMax", "ArgMin")
def _extreme(site: Site) -> Formula:
    x, call = site.view(0), site.call
    axis = call.axis(call["axis"], len(x.shape))
    along = Along(x, [axis], call["keepdims"])
    element, position = along.element, Position(len(x.shape) + axis)
    best = along.maximum(element) if call.name == "ArgMax" else along.minimum(element)
    is_best = element.equals(best) | ~element.equals(element)
    if call["select_last_index"]:
        return Formula(along.maximum(where(is_best, position, 0)), along.order)
    return Formula(along.minimum(where(is_best, position, highest(INDEX))), along.order)


def partial_totals(
    site: Site, x: View, axis: int, function: str, element: Callable[[Term], Term] = lambda x: x
) -> View:
    """`element` of `x` combined over short runs of `axis`, by a function that starts from 0.

    Runs can be shared out, and are read in the order of memory even if `axis` is not the fastest.
    """
    rank, size = len(x.shape), x.shape[axis]
    count = sizes.ceiling_divide(size, _LONG_RUN if x.order[-1] == axis else _SHORT_RUN)
    length = sizes.ceiling_divide(size, sizes.maximum(count, 1))
    exists = None if count * length == size else Position(axis) * SizeOf(length) + Position(rank) < SizeOf(size)
    term = element(load(x.split(axis, count, length), [*range(axis + 1), rank, *range(axis + 1, rank)], guard=exists))
    target = View.dense(term.dtype, (*x.shape[:axis], count, *x.shape[axis + 1 :]), x.order)
    return site.store(target, Reduce(function, 0, {rank: length}, where(exists, term, 0)), "partial totals")


def partial_ranges(site: Site, x: View) -> tuple[View, View]:
    """The lowest and the highest of 0 and each short run of a vector, from one pass over memory."""
    (size,), (stride,) = x.shape, x.strides
    count, length = sizes.ceiling_divide(size, _LONG_RUN), sizes.minimum(size, _LONG_RUN)
    # The last run overlaps the one before, which changes no extreme and needs no guard.
    start = apply("minimum", Position(0) * _LONG_RUN, SizeOf(size - length))
    runs, total = load(x, [2], start * SizeOf(stride)), {2: length}
    both = where(Position(1).equals(0), Reduce("minimum", 0, total, runs), Reduce("maximum", 0, total, runs))
    pairs = site.store(View.dense(runs.dtype, (count, 2)), both, "partial ranges")
    return View(pairs.buffer, (count,), (2,), 0), View(pairs.buffer, (count,), (2,), 1)
