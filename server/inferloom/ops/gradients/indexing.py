"""Gradients of the operators that pick, join, surround or resample elements."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from inferloom.graph import sizes
from inferloom.graph.sizes import Size
from inferloom.ops.emit import INDEX, Expression
from inferloom.ops.gradients.base import Gradients, Site, differentiates, others
from inferloom.ops.indexing import margins

_RESAMPLING = (
    "antialias",
    "coordinate_transformation_mode",
    "cubic_coeff_a",
    "exclude_outside",
    "mode",
    "nearest_mode",
)


def scatter_along(g: Expression, shape: Sequence[Size], axis: int, places: Expression, length: Size) -> Expression:
    """Undo a Gather by a vector: adds each slice of `g`, which has `shape`, at its place on an axis of `length`."""
    out = g.out
    spread = places.reshape([size if each == axis else 1 for each, size in enumerate(shape)]).expand(shape)
    zeros = out.constant(0, g.dtype).expand([*shape[:axis], length, *shape[axis + 1 :]])
    return out.ScatterElements(zeros, spread, g, axis=axis, reduction="add")


@differentiates("Gather")
def _gather(site: Site, g: Expression, x: Expression, indices: Expression) -> Gradients:
    axis = site.call.axis(site.call["axis"], x.rank)
    shape = (*x.shape[:axis], sizes.product(indices.shape), *x.shape[axis + 1 :])
    yield scatter_along(g.reshape(shape), shape, axis, indices, x.shape[axis])


@differentiates("GatherElements")
def _gather_elements(site: Site, g: Expression, x: Expression, indices: Expression) -> Gradients:
    yield site.out.ScatterElements(site.out.filled(x, 0), indices, g, axis=site.call["axis"], reduction="add")


@differentiates("GatherND")
def _gather_nd(site: Site, g: Expression, x: Expression, indices: Expression) -> Gradients:
    out, outer = site.out, (*indices.shape[:-1], 1)
    batch = [
        out.positions(outer[axis]).reshape([-1, *[1] * (len(outer) - axis - 1)]).expand(outer)
        for axis in range(site.call.get("batch_dims", 0))
    ]
    yield out.ScatterND(out.filled(x, 0), out.Concat(*batch, indices, axis=-1), g, reduction="add")


@differentiates("TopK")
def _top(site: Site, g: Expression, x: Expression, *count: Any) -> Gradients:
    yield site.out.ScatterElements(site.out.filled(x, 0), site.results[1], g, axis=site.call["axis"])


@differentiates("Concat")
def _concat(site: Site, g: Expression, *parts: Expression) -> Gradients:
    axis, start = site.call["axis"], 0
    for part in parts:
        yield g.cut([axis], [start], [start + part.shape[axis]])
        start += part.shape[axis]


@differentiates("Pad")
def _pad(site: Site, g: Expression, x: Expression, *arguments: Any) -> Gradients:
    out, mode, shape = site.out, site.call["mode"], list(site.y.shape)
    amounts = margins(site.call, *site.facts)
    if mode == "constant":
        gradient = g.pad([(-before, -after) for before, after in amounts])
        yield gradient
        yield None
        if len(arguments) > 1 and arguments[1]:
            yield (g - gradient.pad(amounts)).sum(range(x.rank)).reshape(arguments[1].shape)
        return
    for axis, pair in enumerate(amounts):
        if pair != (0, 0):
            places = out.Pad(out.positions(x.shape[axis]), out.sizes(pair), mode=mode)
            g, shape[axis] = scatter_along(g, shape, axis, places, x.shape[axis]), x.shape[axis]
    yield g


@differentiates("Resize")
def _resize(
    site: Site, g: Expression, x: Expression, roi: Any = None, scales: Any = None, shape: Any = None
) -> Gradients:
    """Resizing is a matrix product along each axis, and resizing the identity gives that matrix."""
    call, out = site.call, site.out
    mode = call["coordinate_transformation_mode"]
    if call.version < 11 or mode.startswith("tf_") or call.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise ValueError("its gradient needs operator set 11, and covers neither cropping nor keeping the aspect ratio")
    attributes = {name: call[name] for name in _RESAMPLING if call[name] is not None}
    by_scales = scales is not None and scales.fact.shape != (0,)
    for place, axis in enumerate(call.axes(call["axes"] or range(x.rank), x.rank)):
        size, known = x.shape[axis], scales.fact.constant if by_scales else None
        if known[place] == 1 if known is not None else not by_scales and size == site.y.shape[axis]:
            continue
        places = out.positions(size)
        identity = out.Equal(places.reshape([-1, 1]), places).to(g.dtype)
        amount = (scales if by_scales else shape).cut([0], [place], [place + 1])
        first = out.constant([1], np.dtype(np.float32)) if by_scales else out.sizes([size]).to(INDEX)
        both = out.Concat(first, amount, axis=0)
        matrix = out.Resize(identity, None, *([both] if by_scales else [None, both]), **attributes)
        order = [*others(x.rank, [axis]), axis]
        g = out.MatMul(g.transpose(order), matrix.transpose((1, 0))).transpose(np.argsort(order).tolist())
    yield g
