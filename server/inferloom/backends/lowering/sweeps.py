"""Lowerings of the operators whose elements are written in order: scatters and running totals."""

from collections.abc import Iterable
from typing import Any

from inferloom.backends.lowering.base import Kind, Site, lowers
from inferloom.backends.lowering.launches import Store
from inferloom.backends.lowering.movement import picked, picked_by_rows
from inferloom.backends.lowering.terms import (
    Constant,
    Load,
    Position,
    Term,
    apply,
    load,
    where,
    working_type,
)
from inferloom.backends.lowering.views import View
from inferloom.graph import sizes
from inferloom.graph.sizes import Size
from inferloom.ops.base import Call
from inferloom.ops.reductions import running_axis
from inferloom.ops.scattering import COMBINERS
from inferloom.ops.views import Cut


def _extents(view: View, axes: Iterable[int]) -> dict[int, Size]:
    return {axis: view.shape[axis] for axis in axes}


def previous(view: View, axis: int) -> Load:
    """The element one step back along `axis`. Its guard is false at the first."""
    return Load(view.buffer, view.offset - view.strides[axis], dict(enumerate(view.strides)), guard=Position(axis) > 0)


def _update(site: Site, place: Load, extents: dict[int, Size]) -> Store:
    update: Term = load(site.view(2))
    if combiner := COMBINERS[site.call.get("reduction", "none")]:
        update = apply(combiner, place, update)
    return Store(place, update, extents)


def _scatter_refusal(call: Call, x: Any, *others: Any) -> str | None:
    return "it does not combine booleans" if x.dtype.kind == "b" and call.get("reduction", "none") != "none" else None


@lowers(Kind.WHOLE, "Scatter", "ScatterElements", refusal=_scatter_refusal)
def _scatter_elements(site: Site) -> View:
    y, indices = site.copy(site.view(0), site.view(0).order, site.dtype), site.view(1)
    axis = site.call.axis(site.call["axis"], len(y.shape))
    axes = [None if each == axis else each for each in range(len(y.shape))]
    store = _update(
        site, picked(site.call, y, axes, {axis: load(indices)}), _extents(indices, range(axis + 1, len(axes)))
    )
    site.sweep(site.call.name, _extents(indices, range(axis)), _extents(indices, [axis]), store)
    return y


@lowers(Kind.WHOLE, "ScatterND", refusal=_scatter_refusal)
def _scatter_nd(site: Site) -> View:
    y, indices, updates = site.copy(site.view(0), None, site.dtype), site.view(1), site.view(2)
    rows = len(indices.shape) - 1
    store = _update(site, picked_by_rows(site.call, y, indices), _extents(updates, range(rows, len(updates.shape))))
    site.sweep("ScatterND", {}, _extents(indices, range(rows)), store)
    return y


@lowers(Kind.WHOLE, "MaxUnpool")
def _unpool(site: Site) -> View:
    x, y = (
        site.view(0),
        site.store(View.dense(site.dtype, (sizes.product(site.shape),)), Constant(0, site.dtype), "clear"),
    )
    store = Store(picked(site.call, y, [None], {0: load(site.view(1))}), load(x), {})
    site.sweep("MaxUnpool", {}, dict(enumerate(x.shape)), store)
    return site.reshaped(y, site.shape)


@lowers(Kind.WHOLE, "CumSum", "CumProd")
def _running(site: Site) -> View:
    x, call = site.view(0), site.call
    axis, order = running_axis(call, *site.inputs), x.order
    whole = y = View.dense(working_type(site.dtype), site.shape, order)
    if call["reverse"]:
        turn = [Cut(size - 1, size, -1) if each == axis else Cut(0, size) for each, size in enumerate(x.shape)]
        x, y = x.cut(turn), y.cut(turn)
    function, start = ("add", 0) if call.name == "CumSum" else ("multiply", 1)
    before = previous(y, axis)
    if call["exclusive"]:
        total = where(before.guard, apply(function, before, previous(x, axis)), start)
    else:
        total = where(before.guard, apply(function, before, load(x)), load(x))
    place = order.index(axis)
    store = Store(load(y), total, _extents(x, order[place + 1 :]))
    site.sweep(call.name, _extents(x, order[:place]), _extents(x, [axis]), store)
    return whole if whole.dtype == site.dtype else site.copy(whole, order, site.dtype)
