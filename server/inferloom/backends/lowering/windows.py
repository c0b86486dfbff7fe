"""Lowerings of convolution and pooling. A convolution wants its channels adjacent, and leaves them so."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from inferloom.backends.lowering.base import Formula, Kind, Site, floats_only, lowers
from inferloom.backends.lowering.contractions import multiplied
from inferloom.backends.lowering.launches import Depthwise, Product
from inferloom.backends.lowering.movement import padded
from inferloom.backends.lowering.reductions import lp_norm
from inferloom.backends.lowering.terms import (
    FLOAT32,
    INT32,
    Accumulator,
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
    working_type,
)
from inferloom.backends.lowering.views import View
from inferloom.graph import sizes
from inferloom.ops.base import Call, lowest
from inferloom.ops.views import Cut
from inferloom.ops.windows import Slide, index_strides, slides, spreads

# A kernel keeps the address of every tap for each of the rows that it is working on.
MOST_TAPS = 1024
# With fewer channels than this, one tap is too short a run for a matrix product.
_FEW_CHANNELS = 16
# So few filters would leave most of a product's lanes idle, so the lanes go along the channels instead.
_FEW_FILTERS = 2
# From this dilation and depth on, a window of few taps is worth a launch for each, which skips the padding.
_WIDE_DILATION, _DEEP_TAP, _FEW_TAPS = 6, 64, 9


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


def convolution_refusal(weights: Any) -> str | None:
    if not all(isinstance(size, int) and size > 0 for size in weights.shape):
        return "its weights are empty, or their shape depends on the request"
    return f"its window has more than {MOST_TAPS} taps" if math.prod(weights.shape[2:]) > MOST_TAPS else None


def _convolution_refusal(call: Call, x: Any, weights: Any, bias: Any = None) -> str | None:
    return convolution_refusal(weights) or floats_only(call, x)


@lowers(Kind.HEAVY, "Conv", refusal=_convolution_refusal)
def _convolution(site: Site) -> Formula:
    x, weights = site.view(0), site.view(1)
    window = slides(site.call, x, site.inputs[1].shape[2:])
    if _is_mostly_margin(site.call, weights, window):
        formula = _tap_by_tap(site, site.adjacent(x, 1, site.operand_type), weights, window)
    else:
        formula = convolved(site, x, weights, site.operand_type)
    return formula._replace(term=formula.term + load(site.view(2), [1])) if site.has(2) else formula


def _is_mostly_margin(call: Call, weights: View, window: Sequence[Slide]) -> bool:
    """Whether it is so dilated that many taps fall in the padding, as in a pyramid of atrous convolutions."""
    depth, *kernel = map(sizes.typical, weights.shape[1:])
    is_centred = all(
        each.stride == 1 and each.taps % 2 and each.before == each.after == each.taps // 2 * each.dilation
        for each in window
    )
    is_wide = len(window) > 1 and min(each.dilation for each in window) >= _WIDE_DILATION
    is_heavy = call["group"] == 1 and depth >= _DEEP_TAP and 1 < math.prod(kernel) <= _FEW_TAPS
    # Padding makes a NaN of a weight that is not finite, which leaving it out would not.
    is_weights = weights.buffer.constant is not None and weights.is_static
    return is_centred and is_wide and is_heavy and is_weights and bool(np.isfinite(weights.array()).all())


def _tap_by_tap(site: Site, x: View, weights: View, window: Sequence[Slide]) -> Formula:
    """Each tap is a product over the part of the result where it falls in the image. The middle one comes last."""
    rank, dtype = len(x.shape), working_type(site.dtype)
    total = site.store(View.dense(dtype, site.shape, _channels_last(rank)), Constant(0, dtype), "clear")

    def product(tap: Sequence[int]) -> tuple[View, Term, Product]:
        reaches = [index * slide.dilation - slide.before for index, slide in zip(tap, window, strict=True)]

        def part(view: View, sign: int) -> View:
            spans = zip(view.shape[2:], map(sizes.typical, reaches), strict=True)
            cuts = [Cut(max(sign * reach, 0), sizes.maximum(size - abs(reach), 0)) for size, reach in spans]
            return view.cut([Cut(0, view.shape[0]), Cut(0, view.shape[1]), *cuts])

        matrix = weights.cut([*(Cut(0, size) for size in weights.shape[:2]), *(Cut(index, 1) for index in tap)])
        b = View(matrix.buffer, (1, *matrix.shape[1::-1]), (0, *matrix.strides[1::-1]), matrix.offset)
        y, target = Accumulator(dtype, axes=range(rank)), part(total, -1)
        a = load(part(x, 1), [0, None, *range(2, rank)])
        return target, y + load(target), Product(y, a, {}, b.shape[1], b, 0, 1)

    middle = tuple(slide.taps // 2 for slide in window)
    for tap in itertools.product(*(range(slide.taps) for slide in window)):
        if tap != middle:
            target, term, core = product(tap)
            site.store(target, term, "Conv (one tap)", core)
    _, term, core = product(middle)
    return Formula(term, _channels_last(rank), core)


def convolved(
    site: Site, x: View, weights: View, dtype: np.dtype, zero_points: tuple[Term, View] | None = None
) -> Formula:
    """`dtype` is the type in which `x` is multiplied. Integers come with the zero points of `x` and of each weight."""
    shape: Any = weights.shape
    (filters, depth, *kernel), groups, rank = shape, site.call["group"], len(x.shape)
    window = slides(site.call, x, kernel)
    if depth == 1 and filters == groups > 1:
        if zero_points and _are_exact_in_float(weights, zero_points[1]):
            return Formula(_depthwise_bytes(site, x, weights, window, *zero_points), _channels_last(rank))
        return Formula(
            _depthwise(site, site.adjacent(x, 1, x.dtype), weights, window, zero_points), _channels_last(rank)
        )
    if groups == 1 and depth < _FEW_CHANNELS and window[-1].dilation == 1 and window[-1].taps > 1:
        # In a padded copy, the taps of the last axis and their channels make one run.
        margins = {axis: slide.before for axis, slide in enumerate(window, 2) if not slide.is_inside}
        room = [slide.reach for slide in window]
        elements = site.alignment // dtype.itemsize
        if elements > 1 and weights.buffer.constant is not None and weights.is_static and not zero_points:
            # With channels of zeros, and room at the end of each line, every run starts at an aligned address.
            wide = _rounded_up(depth, elements // math.gcd(elements, window[-1].stride))
            # Elements of 16 bits are multiplied in pairs.
            wide += wide * window[-1].taps % 2 * (dtype.itemsize == 2)
            room[-1] = _rounded_up(room[-1], elements // math.gcd(elements, wide))
            weights = View.of(np.pad(weights.array(), [(0, 0), (0, wide - depth), *[(0, 0)] * len(kernel)]), None)
            depth, margins = wide, {1: 0, rank - 1: 0} | margins
        copy = View.dense(dtype, (x.shape[0], depth, *room), _channels_last(rank))
        x = site.store(copy, padded(x, margins, zero_points[0].to(dtype) if zero_points else 0), "pad")
        window = [slide._replace(before=0, after=0) for slide in window]
        depth *= window[-1].taps
        window[-1] = window[-1]._replace(taps=1)
    else:
        x = site.adjacent(x, 1, dtype)

    if groups == 1 and filters <= _FEW_FILTERS and depth >= _FEW_CHANNELS and not zero_points:
        taps, a = _taps(x, window), _tap(x, window, follows_channel=False)
        runs = site.reshaped(site.arranged(weights.transposed(_channels_last(rank))), (filters, *taps.values(), depth))
        run = Load(a.buffer, a.offset, a.strides | {2 * rank: 1}, guard=a.guard)
        total = Reduce("add", 0, taps | {2 * rank: depth}, run * load(runs, [1, *taps, 2 * rank]))
        return Formula(total, _channels_last(rank))

    def matrices(view: View) -> View:
        return view.split(0, groups, filters // groups).transposed([0, *range(3, rank + 1), 2, 1])

    y = Accumulator(INT32 if zero_points else working_type(site.dtype), axes=range(rank))
    a, zeros = _tap(x, window, follows_channel=False), zero_points and (zero_points[0], matrices(zero_points[1]))
    product = Product(y, a, _taps(x, window), depth, matrices(weights), 0, 1, zeros, (x, window))
    return Formula(y, _channels_last(rank), product)


def _rounded_up(size: Any, step: int) -> Any:
    return sizes.ceiling_divide(size, step) * step


def _depthwise(
    site: Site, x: View, weights: View, window: Sequence[Slide], zero_points: tuple[Term, View] | None
) -> Term:
    taps, element = _taps(x, window), _tap(x, window)
    weights = site.arranged(weights, [*range(1, len(weights.shape)), 0])
    weight = load(weights, [1, None, *taps])
    if zero_points is None:
        return Depthwise(taps, element * weight, x, window, weights)
    centred = where(element.guard, element.to(INT32) - zero_points[0], 0)
    return Reduce("add", 0, taps, centred * (weight.to(INT32) - load(zero_points[1], [1, None, *taps]).to(INT32)))


def _are_exact_in_float(weights: View, zeros: View) -> bool:
    is_fixed = all(each.buffer.constant is not None and each.is_static for each in (weights, zeros))
    return is_fixed and sizes.typical(sizes.product(weights.shape[1:])) * 255 * 255 < 2**24


def _depthwise_bytes(site: Site, x: View, weights: View, window: Sequence[Slide], x_zero: Term, zeros: View) -> Term:
    """In float32, which multiplies faster. With a margin of the zero point, that comes off once for all the taps."""
    if margins := {axis: slide.before for axis, slide in enumerate(window, 2) if not slide.is_inside}:
        copy = View.dense(x.dtype, (*x.shape[:2], *(slide.reach for slide in window)), _channels_last(len(x.shape)))
        x = site.store(copy, padded(x, margins, x_zero.to(x.dtype)), "pad")
        window = [slide._replace(before=0, after=0) for slide in window]
    x, taps = site.adjacent(x, 1, x.dtype), _taps(x, window)
    centred = np.moveaxis(weights.array().astype(INT32) - zeros.array(), 0, -1)[0]
    factors = load(View.of(centred.astype(FLOAT32, order="C"), None), [*taps, 1])
    totals = load(View.of(centred.reshape(-1, centred.shape[-1]).sum(0, INT32), None), [1])
    return Reduce("add", 0, taps, _tap(x, window).to(FLOAT32) * factors).to(INT32) - x_zero * totals


@lowers(Kind.HEAVY, "ConvTranspose", refusal=_convolution_refusal)
def _transposed_convolution(site: Site) -> Formula:
    """A product gives every element's share for every tap, and each result adds up the shares that land on it."""
    x, weights, groups = site.view(0), site.view(1), site.call["group"]
    channels, filters, *kernel = site.inputs[1].shape
    rank, depth = len(x.shape), channels // groups
    taps: dict[int, sizes.Size] = {}
    places, used, inside = [], [], []
    for axis, slide in enumerate(spreads(site.call, x, kernel), 2):
        place, turn = Position(axis) + SizeOf(slide.before), Position(rank + axis)
        tap: Term
        if slide.dilation == 1:
            # Only every stride-th tap can land here.
            taps[rank + axis] = -(-slide.taps // slide.stride)
            source = place / slide.stride - turn
            tap = place - source * slide.stride
            lands = tap < slide.taps
        else:
            taps[rank + axis], tap = slide.taps, turn
            source = (place - tap * slide.dilation) / slide.stride
            lands = (source * slide.stride + tap * slide.dilation).equals(place)
        inside.append(lands & (source >= 0) & (source < SizeOf(x.shape[axis])))
        places.append(source)
        used.append(tap)

    def element(view: View, axes: list[int | None], indices: list[Term], *shifts: Term) -> Term:
        steps = [index * SizeOf(stride) for index, stride in zip(indices, view.strides[len(axes) :], strict=False)]
        return load(
            view,
            [*axes, *[None] * (len(view.shape) - len(axes))],
            functools.reduce(operator.add, [*steps, *shifts]),
            all_of(inside),
        )

    if depth == filters == 1:
        weights = site.arranged(weights, [*range(1, rank), 0])
        share = element(site.adjacent(x, 1, x.dtype), [0, 1], places) * element(weights, [1, None], used)
    else:
        by_tap = weights.split(0, groups, depth).transposed([0, 1, *range(3, rank + 1), 2])
        matrices = site.reshaped(by_tap, (groups, depth, math.prod(kernel) * filters))
        shares = multiplied(site, x.transposed(_channels_last(rank)), matrices, working_type(site.dtype))
        shares = site.reshaped(shares, (*shares.shape[:-1], groups, *kernel, filters))
        shares = shares.transposed([0, 2 * rank - 2, *range(1, rank - 1), *range(rank, 2 * rank - 2), rank - 1])
        later_groups = [Position(1) / filters * ((math.prod(kernel) - 1) * filters)] if groups > 1 else []
        shares = replace(
            shares,
            shape=(shares.shape[0], site.shape[1], *shares.shape[2:]),
            strides=(shares.strides[0], 1, *shares.strides[2:]),
        )
        share = element(shares, [0, 1], places + used, *later_groups)
    y = Reduce("add", 0, taps, share)
    return Formula(y + load(site.view(2), [1]) if site.has(2) else y, _channels_last(rank))


@lowers(Kind.HEAVY, "LpPool")
def _lp_pool(site: Site) -> Formula:
    x = site.view(0)
    window = slides(site.call, x, site.call["kernel_shape"])
    return Formula(
        lp_norm(functools.partial(Reduce, "add", 0, _taps(x, window)), _tap(x, window), site.call["p"]), x.order
    )


@lowers(Kind.HEAVY, "MaxPool")
def _max_pool(site: Site) -> list[Formula]:
    x = site.view(0)
    window = slides(site.call, x, site.call["kernel_shape"])
    element = _tap(x, window)
    least = lowest(element.dtype)
    taps = _taps(x, window)
    best = Reduce("maximum", least, taps, where(element.guard, element, least))

    # The index is that of the first tap that holds the maximum.
    is_best = all_of(filter(None, [element.guard, element.equals(best) | ~element.equals(element)]))
    count = math.prod(taps.values())
    paces = [math.prod(list(taps.values())[axis + 1 :]) for axis in range(len(taps))]
    number = functools.reduce(operator.add, map(operator.mul, map(Position, taps), paces))
    first = Reduce("minimum", count, taps, where(is_best, number, count))
    places: list[Term] = [Position(0), Position(1)]
    for axis, (slide, pace) in enumerate(zip(window, paces, strict=True), 2):
        tap = first / pace - first / (pace * slide.taps) * slide.taps
        places.append(Position(axis) * slide.stride + tap * slide.dilation - SizeOf(slide.before))
    index = functools.reduce(operator.add, map(operator.mul, places, map(SizeOf, index_strides(site.call, x))))
    return [Formula(best, x.order), Formula(where(first < count, index, -1), x.order)]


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
