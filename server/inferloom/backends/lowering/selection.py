"""Lowerings of TopK and of the two halves of NonZero."""

from typing import Any

import numpy as np

from inferloom.backends.lowering.base import Formula, Kind, Site, lowers
from inferloom.backends.lowering.launches import Ranking, Store
from inferloom.backends.lowering.sweeps import previous
from inferloom.backends.lowering.terms import INDEX, INT32, Constant, Load, Position, Reduce, SizeOf, Term, load, where
from inferloom.backends.lowering.views import View
from inferloom.graph import sizes
from inferloom.ops.base import INTERNAL, highest, lowest
from inferloom.ops.counting import RUN
from inferloom.ops.views import Cut

# Passes that read so few keys in all take less time than a sort. Beyond so many passes, all pairs are compared at once.
_FEW_READS, _MOST_PASSES = 256, 2048


@lowers(Kind.HEAVY, "TopK")
def _top(site: Site) -> list[Formula | View]:
    rank = len(site.shape)
    axis = site.call.axis(site.call["axis"], rank)
    x, order = site.adjacent(site.view(0), axis, site.dtype), [*range(axis), *range(axis + 1, rank), axis]

    def key(along: int) -> Term:
        term: Term = load(x.transposed(order), [*range(rank - 1), along])
        term = where(term.equals(term), term, np.inf) if term.dtype.kind == "f" else term
        if site.call.get("largest", 1):
            return term
        return -term if term.dtype.kind == "f" else (-1 if term.dtype.kind == "i" else highest(term.dtype)) - term

    places = View.dense(INDEX, tuple(site.shape[each] for each in order))
    ranking = Ranking(key(rank), rank, x.shape[axis], None, places)
    if sizes.typical(site.shape[axis]) <= _MOST_PASSES:
        _rank_by_passes(site, ranking)
    else:
        rank_by_pairs(site, ranking, key(rank - 1))
    indices = places.transposed(np.argsort(order).tolist())
    axes = [None if each == axis else each for each in range(rank)]
    return [Formula(load(x, axes, load(indices) * SizeOf(x.strides[axis]))), indices]


def _rank_by_passes(site: Site, ranking: Ranking) -> None:
    """Each step finds the best of the keys that rank after the last one found."""
    key, places, position = ranking.key, ranking.places, Position(ranking.axis)
    *lines, count = places.shape
    step, keys, everywhere = len(lines), View.dense(key.dtype, places.shape), {ranking.axis: ranking.size}
    last = previous(keys, step)
    is_left = Position(step).equals(0) | (key < last) | (key.equals(last) & (position > previous(places, step)))
    best = Reduce("maximum", lowest(key.dtype), everywhere, where(is_left, key, lowest(key.dtype)))
    found = where(is_left & key.equals(load(keys)), position, SizeOf(ranking.size - 1))
    stores = Store(load(keys), best, {}), Store(load(places), Reduce("minimum", highest(INDEX), everywhere, found), {})
    sorts = None if sizes.bounds(count * ranking.size)[1] <= _FEW_READS else ranking
    site.sweep(site.call.name, dict(enumerate(lines)), {step: count}, *stores, ranking=sorts)


def rank_by_pairs(site: Site, ranking: Ranking, own: Term) -> None:
    """Each key counts those that beat it. `own` is the key along the axis that follows the lines'."""
    key, (*lines, count) = ranking.key, ranking.places.shape
    position = Position(len(lines))
    beats = (key > own) | (key.equals(own) & (Position(ranking.axis) < position))
    competes = Constant(True, beats.dtype) if ranking.least is None else own > ranking.least
    place = Reduce("add", 0, {ranking.axis: ranking.size}, beats.to(INDEX), where(competes, SizeOf(ranking.size), 0))
    target = load(ranking.places, [*range(len(lines)), None], place, competes & (place < SizeOf(count)))
    site.sweep("sort", dict(enumerate([*lines, ranking.size])), {}, Store(target, position, {}), ranking=ranking)


def total_up(site: Site, counts: Term, totals: View) -> View:
    """Store the running total of `counts` along axis 0, of which there is at least one, and give the last."""
    last = View.dense(INDEX, ())
    stores = Store(load(totals), previous(totals, 0) + counts, {}), Store(load(last), load(totals), {})
    site.sweep("running total", {}, {0: totals.shape[0]}, *stores)
    return last


def _in_runs(site: Site) -> tuple[Load, Term]:
    """An element of the first input, by its run and its place in that; and how many elements are left at the run."""
    flat = site.reshaped(site.view(0), (count := sizes.product(site.inputs[0].shape),))
    strides = {0: RUN * flat.strides[0], 1: flat.strides[0]}
    left = SizeOf(count) - Position(0) * RUN
    return Load(flat.buffer, flat.offset, strides), left


@lowers(Kind.WHOLE, f"{INTERNAL}.CountNonZero")
def _count_non_zero(site: Site) -> list[View]:
    (element, left), totals = _in_runs(site), View.dense(INDEX, site.shape)
    count = Reduce("add", 0, {1: RUN}, (~element.equals(0)).to(INT32), left)
    site.sweep("NonZero", {0: site.shape[0]}, {}, Store(load(totals), count.to(INDEX), {}))
    return [totals, total_up(site, load(totals), totals)]


@lowers(Kind.WHOLE, f"{INTERNAL}.ListNonZero")
def _list_non_zero(site: Site) -> View:
    """A run fills its own part of the result, and ends when that is full."""
    y, totals, (element, left) = View.dense(INDEX, site.shape), site.view(1), _in_runs(site)
    position, is_set = Position(0) * RUN + Position(1), ~element.equals(0)
    shape: Any = site.inputs[0].shape
    cursors = View.dense(INDEX, totals.shape)
    cursor = where(Position(1).equals(0), previous(totals, 0), load(cursors))
    stores = []
    for axis in range(len(shape)):
        outer = position / SizeOf(sizes.product(shape[axis + 1 :]))
        index = outer - outer / SizeOf(shape[axis]) * SizeOf(shape[axis]) if axis else outer
        row = y.cut([Cut(axis, 1), Cut(0, site.shape[1])])
        # What is stored for an element that is zero is overwritten, which costs less than a branch but not a division.
        stores.append(Store(load(row, [None, None], cursor, is_set if len(shape) > 1 else None), index, {}))
    stores.append(Store(load(cursors), cursor + is_set.to(INDEX), {}))
    site.sweep(
        "NonZero", {0: totals.shape[0]}, {1: RUN}, *stores, goes_on=(cursor < load(totals)) & (Position(1) < left)
    )
    return y
