"""Gradients of convolution and pooling."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from inferloom.graph import sizes
from inferloom.graph.sizes import Size
from inferloom.ops.emit import BOOL, INDEX, Expression
from inferloom.ops.gradients.base import Gradients, Site, differentiates, others
from inferloom.ops.windows import Slide, slides, spreads

_NONE = [(0, 0), (0, 0)]
_TAP = np.dtype(np.int32)
_BEFORE_FIRST = -(2**63)


def _margins(window: Sequence[Slide], spatial: Sequence[Size]) -> list[tuple[Size, Size]]:
    """What makes the input exactly as long as the windows reach."""
    return [(each.before, each.reach - each.before - size) for each, size in zip(window, spatial, strict=True)]


def _taps(x: Expression, spatial: Sequence[Size], window: Sequence[Slide], fill: Any = None) -> Iterator[Expression]:
    """For each place in the window, the element that every result reads there."""
    padded = x.pad([*_NONE, *_margins(window, spatial)], fill)
    for place in itertools.product(*(range(each.taps) for each in window)):
        starts = [tap * each.dilation for tap, each in zip(place, window, strict=True)]
        ends = [start + (each.length - 1) * each.stride + 1 for start, each in zip(starts, window, strict=True)]
        yield padded.cut(range(2, 2 + len(window)), starts, ends, [each.stride for each in window])


def _steps(window: Sequence[Slide]) -> dict[str, list[int]]:
    return {"strides": [each.stride for each in window], "dilations": [each.dilation for each in window]}


def _input_gradient(g: Expression, x: Expression, weights: Expression, window: list[Slide], groups: int) -> Expression:
    out, rank = g.out, len(window)
    crops: list[Any] = _margins(window, x.shape[2:])
    is_static = all(isinstance(size, int) for pair in crops for size in pair)
    if is_static and all(each.stride == 1 for each in window):
        pads = [
            (each.taps - 1) * each.dilation - pair[side]
            for side in (0, 1)
            for each, pair in zip(window, crops, strict=True)
        ]
        if min(pads) >= 0:
            # A plain convolution, with the window mirrored and each group's filters and channels exchanged.
            filters, depth, *kernel = weights.shape
            each_group = sizes.floor_divide(filters, groups)
            turned = weights.reshape((groups, each_group, depth, *kernel)).transpose([0, 2, 1, *range(3, 3 + rank)])
            turned = turned.reshape((groups * depth, each_group, *kernel))
            turned = turned.cut(range(2, 2 + rank), [-1] * rank, [_BEFORE_FIRST] * rank, [-1] * rank)
            return out.Conv(g, turned, group=groups, pads=pads, **_steps(window))
    if is_static and all(-after < each.stride for each, (_, after) in zip(window, crops, strict=True)):
        pads = [max(pair[side], 0) for side in (0, 1) for pair in crops]
        extra = [max(-after, 0) for _, after in crops]
        return out.ConvTranspose(g, weights, group=groups, pads=pads, output_padding=extra, **_steps(window))
    whole = out.ConvTranspose(g, weights, group=groups, **_steps(window))
    return whole.pad([*_NONE, *((-before, -after) for before, after in crops)])


def _weight_gradient(
    coarse: Expression, fine: Expression, shape: Sequence[Size], weights: Expression, window: list[Slide], groups: int
) -> Expression:
    """`coarse` has a channel for each filter, and `fine`, which has `shape`, is what the window slides over."""
    out, (filters, depth, *kernel) = coarse.out, weights.shape
    batch, places = shape[0], sizes.product(each.length for each in window)
    taps = [tap.reshape((batch, groups, depth, 1, places)) for tap in _taps(fine, shape[2:], window)]
    patches = out.Concat(*taps, axis=3).transpose((1, 0, 4, 2, 3))
    rows = coarse.reshape((batch, groups, each_group := sizes.floor_divide(filters, groups), places)).transpose(
        (1, 2, 0, 3)
    )
    patches = patches.reshape((groups, batch * places, depth * math.prod(kernel)))
    return out.MatMul(rows.reshape((groups, each_group, batch * places)), patches).reshape(weights.shape)


@differentiates("Conv")
def _convolution(site: Site, g: Expression, x: Expression, weights: Expression, bias: Any = None) -> Gradients:
    window, groups = slides(site.call, x, weights.shape[2:]), site.call["group"]
    yield _input_gradient(g, x, weights, window, groups)
    yield _weight_gradient(g, x, x.shape, weights, window, groups)
    yield g.sum(others(x.rank, [1]), keep=False)


@differentiates("ConvTranspose")
def _transposed(site: Site, g: Expression, x: Expression, weights: Expression, bias: Any = None) -> Gradients:
    # The convolution that slides over the result, and gives one element for each of the input's.
    call, pairs = site.call, zip(spreads(site.call, x, weights.shape[2:]), x.shape[2:], strict=True)
    window = [each._replace(length=size) for each, size in pairs]
    yield site.out.Conv(
        g.pad([*_NONE, *_margins(window, site.y.shape[2:])]), weights, group=call["group"], **_steps(window)
    )
    yield _weight_gradient(x, g, site.y.shape, weights, window, call["group"])
    yield g.sum(others(x.rank, [1]), keep=False)


def _spread(x: Expression, window: list[Slide], share: Callable[[Any, np.ndarray], Expression]) -> Expression:
    """Hands each window's gradient back to the elements under it.

    The input is seen as blocks of one stride, channels last: [batch, block, place in block, ..., channel]. Window i
    covers parts of the blocks i, i + 1, ... For each such shift, `share` is given a function that moves a tensor of
    the result's shape onto the blocks, and a table of the tap that falls on each place in a block, or -1.
    """
    rank, (batch, channels) = len(window), x.shape[:2]
    most = [(each.taps - 1) * each.dilation // each.stride for each in window]
    blocks = [each.length + extra for each, extra in zip(window, most, strict=True)]
    tables: dict[tuple[int, ...], np.ndarray] = {}
    for number, place in enumerate(itertools.product(*(range(each.taps) for each in window))):
        pairs = [divmod(tap * each.dilation, each.stride) for tap, each in zip(place, window, strict=True)]
        shift, inside = zip(*pairs, strict=True)
        tables.setdefault(shift, np.full([each.stride for each in window], -1))[inside] = number

    def moved(shift: tuple[int, ...], y: Expression) -> Expression:
        margins = [(0, 0), *((by, extra - by) for by, extra in zip(shift, most, strict=True)), (0, 0)]
        padded = y.transpose([0, *range(2, rank + 2), 1]).pad(margins)
        return padded.reshape([batch, *(size for count in blocks for size in (count, 1)), channels])

    shape = [*(size for each in window for size in (1, each.stride)), 1]
    total = functools.reduce(
        operator.add, (share(functools.partial(moved, shift), table.reshape(shape)) for shift, table in tables.items())
    )
    lengths = [count * each.stride for count, each in zip(blocks, window, strict=True)]
    crops = [
        (-each.before, size + each.before - length)
        for each, size, length in zip(window, x.shape[2:], lengths, strict=True)
    ]
    return (
        total.reshape([batch, *lengths, channels]).transpose([0, rank + 1, *range(1, rank + 1)]).pad([*_NONE, *crops])
    )


@differentiates("MaxPool")
def _max_pool(site: Site, g: Expression, x: Expression) -> Gradients:
    """The first of a window's equal elements gets the gradient."""
    out, window = site.out, slides(site.call, x, site.call["kernel_shape"])
    winner = out.filled(site.y, 0, _TAP)
    for number, tap in reversed(list(enumerate(_taps(x, x.shape[2:], window, -np.inf)))):
        winner = out.Where(out.Equal(tap, site.y), number, winner)
    yield _spread(x, window, lambda moved, table: out.Where(out.Equal(moved(winner), table), moved(g), 0))


@differentiates("AveragePool")
def _average_pool(site: Site, g: Expression, x: Expression) -> Gradients:
    out, window = site.out, slides(site.call, x, site.call["kernel_shape"])
    for axis, (each, size) in enumerate(zip(window, x.shape[2:], strict=True)):
        low, high = (
            (0, each.before + size + each.after)
            if site.call["count_include_pad"]
            else (each.before, each.before + size)
        )
        places = out.positions(each.length).reshape([-1, 1]) * each.stride + np.arange(each.taps) * each.dilation
        counted = (places >= out.number(low, INDEX)) & (places < out.number(high, INDEX))
        g = g / counted.to(g.dtype).sum([1]).reshape([-1, *[1] * (len(window) - axis - 1)])
    yield _spread(x, window, lambda moved, table: out.Where(out.constant(table >= 0, BOOL), moved(g), 0))
