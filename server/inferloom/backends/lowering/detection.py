"""Lowerings of RoiAlign and of the two halves of NonMaxSuppression."""

import functools
from typing import Any, NamedTuple

import numpy as np

from inferloom.backends.lowering.base import Kind, Site, lowers
from inferloom.backends.lowering.launches import Ranking, Store
from inferloom.backends.lowering.movement import scalar
from inferloom.backends.lowering.selection import rank_by_pairs, total_up
from inferloom.backends.lowering.terms import (
    FLOAT32,
    INDEX,
    INT32,
    Check,
    Constant,
    Load,
    Position,
    Reduce,
    SizeOf,
    Term,
    all_of,
    apply,
    load,
    where,
)
from inferloom.backends.lowering.views import View
from inferloom.graph import sizes
from inferloom.graph.sizes import Size
from inferloom.ops.base import INTERNAL, Call
from inferloom.ops.sampling import BAD_IMAGE, MOST_SAMPLES, TOO_LARGE

_IMAGE, _CLASS, _STEP, _OTHER, _AXIS, _END = range(6)
_MOST, _OVERLAP, _LEAST = range(2, 5)
# A bin takes the square of its sampling ratio in samples.
_HIGHEST_RATIO = 64


def _limits_refusal(call: Call, boxes: Any, scores: Any, *limits: Any) -> str | None:
    is_known = all(each is None or isinstance(sizes.product(each.shape), int) for each in limits)
    return None if is_known else "whether one of its limits is empty depends on the request"


def _limit(site: Site, slot: int) -> Term | None:
    return scalar(site.view(slot)) if site.has(slot) and 0 not in site.inputs[slot].shape else None


@lowers(Kind.WHOLE, f"{INTERNAL}.SuppressBoxes", refusal=_limits_refusal)
def _suppress(site: Site) -> list[View]:
    """Each class takes its boxes best first, and compares each with all that it has kept."""
    images, classes, count = site.shape
    lines, scores, least = {_IMAGE: images, _CLASS: classes}, site.view(1), _limit(site, _LEAST)

    def key(axis: int) -> Term:
        score = load(scores, [_IMAGE, _CLASS, axis])
        return where(score.equals(score), score, -np.inf)

    # The boxes that are kept move to the front.
    order = View.dense(INDEX, site.shape)
    rank_by_pairs(site, Ranking(key(_OTHER), _OTHER, count, least, order), key(_STEP))
    candidates: Term = SizeOf(count)
    if least is not None:
        passing = Reduce("add", 0, {_OTHER: count}, (load(scores, [_IMAGE, _CLASS, _OTHER]) > least).to(INDEX))
        candidates = load(site.store(View.dense(INDEX, (images, classes)), passing, "candidates"))

    counts = site.store(View.dense(INDEX, (images, classes)), Constant(0, INDEX), "clear")
    most, room = _limit(site, _MOST) or Constant(0, INDEX), count
    if site.has(_MOST) and site.inputs[_MOST].constant is not None:
        room = sizes.minimum(count, int(site.inputs[_MOST].constant.max(initial=0)))
    corners = View.dense(FLOAT32, (images, classes, 2, 2, room))
    kept, box = load(counts), apply("minimum", apply("maximum", load(order), 0), SizeOf(count - 1))

    def corner(end: int, axis: int, along: int | None) -> Term:
        skip = SizeOf(end * corners.strides[2] + axis * corners.strides[3])
        return load(corners, [_IMAGE, _CLASS, None, None, along], skip if along else skip + kept)

    new, old = (_Box(*(corner(end, axis, along) for end in (0, 1) for axis in (0, 1))) for along in (None, _OTHER))
    overlaps = new.overlap(old) > (_limit(site, _OVERLAP) or 0)
    site.sweep(
        "NonMaxSuppression",
        lines,
        {_STEP: count},
        Store(load(corners, [_IMAGE, _CLASS, _END, _AXIS, None], kept), _corner(site, box), {_END: 2, _AXIS: 2}),
        Store(load(order, [_IMAGE, _CLASS, None], kept), box, {}),
        Store(kept, kept + Reduce("add", 0, {_OTHER: room}, overlaps.to(INT32), kept).equals(0).to(INDEX), {}),
        goes_on=(Position(_STEP) < candidates) & (kept < most),
    )
    starts = View.dense(INDEX, (images * classes + 1,))
    return [order, starts, total_up(site, Load(counts.buffer, -1, {0: 1}, guard=Position(0) > 0), starts)]


def _corner(site: Site, box: Term) -> Term:
    """The low or high end of a box, along one axis."""
    boxes, is_low = site.view(0), Position(_END).equals(0)
    first, second = (
        load(boxes, [_IMAGE, None, _AXIS], box * SizeOf(boxes.strides[1]) + SizeOf(skip * boxes.strides[2]))
        for skip in (0, 2)
    )
    if site.call["center_point_box"]:
        return where(is_low, first - second / 2, first + second / 2)
    return where(is_low, apply("minimum", first, second), apply("maximum", first, second))


class _Box(NamedTuple):
    top: Term
    left: Term
    bottom: Term
    right: Term

    @property
    def area(self) -> Term:
        return (self.bottom - self.top) * (self.right - self.left)

    def overlap(self, other: "_Box") -> Term:
        """Intersection over union. A NaN reaches it through the areas, so the comparisons need not pass one on."""

        def common(axis: int) -> Term:
            (low, high), (other_low, other_high) = self[axis::2], other[axis::2]
            length = where(high < other_high, high, other_high) - where(low > other_low, low, other_low)
            return where(length > 0, length, 0)

        shared = common(0) * common(1)
        return shared / (self.area + other.area - shared)


@lowers(Kind.WHOLE, f"{INTERNAL}.ListBoxes")
def _list_boxes(site: Site) -> View:
    y, order, starts = View.dense(INDEX, site.shape), site.view(0), site.view(1)
    images, classes, count = order.shape
    start, end = (Load(starts.buffer, starts.offset + skip, {_IMAGE: classes, _CLASS: 1}) for skip in (0, 1))
    row, column = start + Position(_STEP), Position(_AXIS)
    index = where(column.equals(0), Position(_IMAGE), where(column.equals(1), Position(_CLASS), load(order)))
    store = Store(load(y, [None, _AXIS], row * 3), index, {_AXIS: 3})
    site.sweep("NonMaxSuppression", {_IMAGE: images, _CLASS: classes}, {_STEP: count}, store, goes_on=row < end)
    return y


def _align_refusal(call: Call, *inputs: Any) -> str | None:
    return f"its sampling ratio is over {_HIGHEST_RATIO}" if call["sampling_ratio"] > _HIGHEST_RATIO else None


class _Samples(NamedTuple):
    """Those of one bin along one axis."""

    per_bin: Term
    extent: Size
    limit: Term | None
    # Whether a sample counts, and the offset and weight of the element on each side of it.
    is_inside: Term
    taps: list[tuple[Term, Term]]


@lowers(Kind.WHOLE, "RoiAlign", refusal=_align_refusal)
def _align(site: Site) -> View:
    """A line is one bin of one region, with its channels adjacent."""
    x, image = site.adjacent(site.view(0), 1, site.dtype), load(site.view(2), [0])
    images = SizeOf(x.shape[0])
    exists = Check((image >= 0) & (image < images), site.call.label, BAD_IMAGE, image, images)
    down, across = (_samples(site, x, axis) for axis in (2, 3))
    start, guard = image * SizeOf(x.strides[0]), exists & down.is_inside & across.is_inside
    parts = [
        load(x, [None, 1, None, None], start + row + column, guard) * (tall * wide)
        for row, tall in down.taps
        for column, wide in across.taps
    ]
    function, first = ("add", 0) if site.call["mode"] == "avg" else ("maximum", -np.inf)
    total = functools.reduce(functools.partial(apply, function), parts)
    for axis, samples in ((5, across), (4, down)):
        total = Reduce(function, first, {axis: samples.extent}, total, samples.limit)
    if function == "add":
        total = total * (1 / (down.per_bin * across.per_bin))
    has_samples = all_of([exists, *(each.limit > 0 for each in (down, across) if each.limit)])
    y, lines = View.dense(site.dtype, site.shape, (0, 2, 3, 1)), {axis: site.shape[axis] for axis in (0, 2, 3)}
    site.sweep("RoiAlign", lines, {}, Store(load(y), where(has_samples, total, 0), {1: site.shape[1]}))
    return y


def _samples(site: Site, x: View, axis: int) -> _Samples:
    call, regions, bins, size = site.call, site.view(1), site.shape[axis], SizeOf(x.shape[axis])
    is_centred = call["coordinate_transformation_mode"] == "half_pixel"
    start, end = (
        load(regions, [0, None], SizeOf(column * regions.strides[1])) * call["spatial_scale"] - 0.5 * is_centred
        for column in (3 - axis, 5 - axis)
    )
    dtype = start.dtype
    length = (end - start if is_centred else apply("maximum", end - start, 1)) / bins
    start, number, far = start + Position(axis).to(dtype) * length, Position(axis + 2).to(dtype) + 0.5, size.to(dtype)
    count: Term = Constant(call["sampling_ratio"], dtype)
    extent, limit = call["sampling_ratio"], None
    if extent <= 0:
        # Several samples are over half an element apart. Only those that may fall in the image are visited.
        count = apply("maximum", apply("ceil", length), 0)
        count = where(Check(count * bins < MOST_SAMPLES, call.label, TOO_LARGE), count, 0)
        skipped = apply("floor", (-1 - start) * count / length) - 1
        skipped = where((count > 1) & (skipped > 0), apply("minimum", skipped, count), 0)
        number, extent, limit = number + skipped, 2 * x.shape[axis] + 8, (count - skipped).to(INDEX)
    place = start + number * (length / count)
    inner = where(place > 0, where(place < far - 1, place, far - 1), 0)
    below = apply("floor", inner)
    offsets = [apply("minimum", below.to(INDEX) + step, size - 1) * SizeOf(x.strides[axis]) for step in (0, 1)]
    taps = list(zip(offsets, (1 - (inner - below), inner - below), strict=True))
    return _Samples(count, extent, limit, (place >= -1) & (place <= far) & (size > 0), taps)
