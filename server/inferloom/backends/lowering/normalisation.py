"""Lowerings of the normalisations."""

from collections.abc import Callable, Sequence

from inferloom.backends.lowering.base import Formula, Kind, Site, lowers
from inferloom.backends.lowering.reductions import Along, lp_norm, partial_totals
from inferloom.backends.lowering.terms import (
    FLOAT64,
    Load,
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
from inferloom.ops.base import INTERNAL
from inferloom.ops.normalisation import channel_groups, layer_axes


def _moments(site: Site, x: View, axes: Sequence[int]) -> tuple[View, View]:
    """The mean over `axes` and the inverse of the deviation, by launches that read `x` in the order of memory."""
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    count, dtype = SizeOf(sizes.product(x.shape[axis] for axis in axes)).to(FLOAT64), working_type(x.dtype)
    longest = max(
        reversed([axis for axis in x.order if axis in axes]), key=lambda axis: min(sizes.typical(x.shape[axis]), 48)
    )

    def mean_of(element: Callable[[Term], Term]) -> Term:
        along = Along(partial_totals(site, x, longest, "add", element), axes)
        return along.sum(along.element.to(FLOAT64)) / count

    mean = site.store(View.dense(dtype, shape), mean_of(lambda each: each).to(dtype), "mean")
    variance = mean_of(lambda each: (centred := each - load(mean)) * centred)
    inverse = 1 / apply("sqrt", variance + site.call["epsilon"])
    return mean, site.store(View.dense(dtype, shape), inverse.to(dtype), "deviation")


@lowers(Kind.HEAVY, "LayerNormalization", f"{INTERNAL}.LayerNormalization")
def _layer_normalisation(site: Site) -> list[Formula]:
    x = site.view(0)
    axes = layer_axes(site.call, x)
    along = Along(x, axes)
    mean: Term
    inverse: Term
    if x.order[-1] in axes:
        mean = along.mean(along.element)
        centred = along.element - mean
        inverse = 1 / apply("sqrt", along.mean(centred * centred) + site.call["epsilon"])
    else:
        mean, inverse = map(load, _moments(site, x, axes))
    y = (load(x) - mean) * inverse
    y = y * site.spread(1) if site.has(1) else y
    y = y + site.spread(2) if site.has(2) else y
    return [Formula(term, along.order) for term in (y, mean, inverse)]


@lowers(Kind.HEAVY, "InstanceNormalization", "GroupNormalization")
def _group_normalisation(site: Site) -> Formula:
    x = site.view(0)
    batch, channels = x.shape[:2]
    groups = channel_groups(site.call, *site.inputs)
    members = 1 if groups == channels else sizes.floor_divide(channels, groups)
    statistics = _moments(site, x.split(1, groups, members), range(2, len(x.shape) + 1))

    def by_channel(view: View, rows: sizes.Size) -> Term:
        """`view` is [row, group]."""
        return load(site.reshaped(view.split(1, groups, 1).broadcast((rows, groups, members)), (rows, channels)))

    mean, inverse = (by_channel(site.reshaped(each, (batch, groups)), batch) for each in statistics)
    scale, bias = (
        load(view, [1]) if site.call.version >= 21 else by_channel(view.split(0, 1, groups), 1)
        for view in (site.view(1), site.view(2))
    )
    return Formula((load(x) - mean) * inverse * scale + bias, x.order)


@lowers(Kind.HEAVY, "RMSNormalization", f"{INTERNAL}.RMSNormalization")
def _root_mean_square(site: Site) -> Formula:
    x = site.view(0)
    along = Along(x, layer_axes(site.call, x))
    inverse = 1 / apply("sqrt", along.mean(along.element * along.element) + site.call["epsilon"])
    y, scale = load(x) * inverse, site.spread(1) if site.has(1) else None
    return Formula(y.to(scale.dtype) * scale if scale else y, along.order)


@lowers(Kind.HEAVY, "LpNormalization")
def _unit_length(site: Site) -> Formula:
    x = site.view(0)
    along = Along(x, [site.call.axis(site.call["axis"], len(x.shape))])
    norm = lp_norm(along.sum, along.element.to(FLOAT64), site.call["p"])
    return Formula((load(x).to(FLOAT64) * where(norm.equals(0), 0, 1 / norm)).to(along.element.dtype), along.order)


@lowers(Kind.HEAVY, "LRN")
def _local_response(site: Site) -> Formula:
    x, call, tap = site.view(0), site.call, len(site.shape)
    before = (call["size"] - 1) // 2
    channel = Position(1) + Position(tap) - before
    strides = dict(enumerate((*x.strides, x.strides[1])))
    near = Load(
        x.buffer, x.offset - before * x.strides[1], strides, guard=(channel >= 0) & (channel < SizeOf(x.shape[1]))
    )
    level = Reduce("add", 0, {tap: call["size"]}, near * near) * (call["alpha"] / call["size"]) + call["bias"]
    if call["bias"] > 0 and call["alpha"] >= 0:
        return Formula(load(x) * apply("exp", apply("log", level) * -call["beta"]), x.order)
    return Formula(load(x) / apply("pow", level, call["beta"]), x.order)


@lowers(Kind.LIGHT, "BatchNormalization")
def _batch_normalisation(site: Site) -> Formula:
    x = load(site.view(0))
    views = [site.view(slot) for slot in range(1, 5)]
    channel = [1 if len(site.shape) > 1 else None]
    scale, bias, mean, variance = (load(view, channel).to(x.dtype) for view in views)
    factor = scale / apply("sqrt", variance + site.call["epsilon"])
    return Formula((x - mean) * factor + bias, site.view(0).order)
