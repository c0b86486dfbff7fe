"""Lowerings of convolution and pooling. A convolution wants its channels adjacent, and leaves them so."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from inferloom.backends.lowering.base import Formula, Kind, Site, floats_only, lowers
from inferloom.backends.lowering.launches import Product
from inferloom.backends.lowering.movement import padded
from inferloom.backends.lowering.terms import (
    Given,
    Load,
    Position,
    Reduce,
    SizeOf,
    Term,
    all_of,
    apply,
    load,
    where,
    working_type,
)
from inferloom.backends.lowering.views import View
from inferloom.graph import sizes
from inferloom.ops.base import Call, lowest
from inferloom.ops.windows import Slide, slides

# A kernel keeps the address of every tap for each of the rows that it is working on.
MOST_TAPS = 1024
# With fewer channels than this, one tap is too short a run for a matrix product.
_FEW_CHANNELS = 16


def _taps(x: View, window: Sequence[Slide]) -> dict[int, int]:
    return {len(x.shape) + axis: slide.taps for axis, slide in enumerate(window)}


def _tap(x: View, window: Sequence[Slide], follows_channel: bool = True) -> Load:
    """The element of `x` under one tap of the window at one position of the result. Its guard excludes padding."""
    strides = {0: x.strides[0], 1: x.strides[1] if follows_channel else 0}
    offset, inside = x.offset, []
    for axis, (tap, slide) in enumerate(zip(_taps(x, window), window, strict=True), 2):
        strides[axis], strides[tap] = x.strides[axis] * slide.stride, x.strides[axis] * slide.dilation
        offset -= x.strides[axis] * slide.before
        if not slide.is_inside:
            place = Position(axis) * slide.stride + Position(tap) * slide.dilation - SizeOf(slide.before)
            inside.append((place >= 0) & (place < SizeOf(x.shape[axis])))
    return Load(x.buffer, offset, strides, guard=all_of(inside))


def _channels_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def _convolution_refusal(call: Call, x: Any, weights: Any, bias: Any = None) -> str | None:
    if not all(isinstance(size, int) and size > 0 for size in weights.shape):
        return "its weights are empty, or their shape depends on the request"
    if math.prod(weights.shape[2:]) > MOST_TAPS:
        return f"its window has more than {MOST_TAPS} taps"
    return floats_only(call, x)


@lowers(Kind.HEAVY, "Conv", refusal=_convolution_refusal)
def _convolution(site: Site) -> Formula:
    x, weights, groups = site.view(0), site.view(1), site.call["group"]
    filters, depth, *kernel = site.inputs[1].shape
    window, rank, dtype = slides(site.call, x, kernel), len(x.shape), site.operand_type
    product = None
    if depth == 1 and filters == groups > 1:
        y = _depthwise(site, site.adjacent(x, 1, x.dtype), weights, window)
    else:
        if groups == 1 and depth < _FEW_CHANNELS and window[-1].dilation == 1 and window[-1].taps > 1:
            # In a padded copy, the taps of the last axis and their channels make one run.
            shape = (x.shape[0], depth, *(slide.reach for slide in window))
            margins = {axis: slide.before for axis, slide in enumerate(window, 2) if not slide.is_inside}
            x = site.store(View.dense(dtype, shape, _channels_last(rank)), padded(x, margins, 0), "pad")
            window = [slide._replace(before=0, after=0) for slide in window]
            depth *= window[-1].taps
            window[-1] = window[-1]._replace(taps=1)
        else:
            x = site.adjacent(x, 1, dtype)
        matrices = weights.split(0, groups, filters // groups).transposed([0, *range(3, rank + 1), 2, 1])
        y = Given(working_type(site.dtype), axes=range(rank))
        product = Product(y, _tap(x, window, follows_channel=False), _taps(x, window), depth, matrices, 0, 1)
    return Formula(y + load(site.view(2), [1]) if site.has(2) else y, _channels_last(rank), product)


def _depthwise(site: Site, x: View, weights: View, window: Sequence[Slide]) -> Term:
    if weights.buffer.constant is None or not weights.is_static:
        weights = site.adjacent(weights, 0, weights.dtype)
    else:
        weights = View.of(np.asfortranarray(weights.array()), None)
    taps = _taps(x, window)
    return Reduce("add", 0, taps, _tap(x, window) * load(weights, [1, None, *taps]))


@lowers(Kind.HEAVY, "MaxPool")
def _max_pool(site: Site) -> Formula:
    x = site.view(0)
    window = slides(site.call, x, site.call["kernel_shape"])
    element = _tap(x, window)
    least = lowest(element.dtype)
    return Formula(Reduce("maximum", least, _taps(x, window), where(element.guard, element, least)), x.order)


@lowers(Kind.HEAVY, "AveragePool")
def _average_pool(site: Site) -> Formula:
    x = site.view(0)
    window = slides(site.call, x, site.call["kernel_shape"])
    element = _tap(x, window)
    count: Term = SizeOf(math.prod(slide.taps for slide in window if slide.is_inside))
    for axis, slide in enumerate(window, 2):
        if not slide.is_inside:
            low, high = slide.before, slide.before + x.shape[axis]
            if site.call["count_include_pad"]:
                low, high = 0, high + slide.after
            count *= _taps_before(high, axis, slide) - _taps_before(low, axis, slide)
    return Formula(Reduce("add", 0, _taps(x, window), element) / count.to(element.dtype), x.order)


def _taps_before(limit: sizes.Size, axis: int, slide: Slide) -> Term:
    """How many taps of a window fall before `limit`, which counts from the start of the padding."""
    room = apply("maximum", SizeOf(limit) - Position(axis) * slide.stride, 0)
    return apply("minimum", (room + (slide.dilation - 1)) / slide.dilation, slide.taps)
