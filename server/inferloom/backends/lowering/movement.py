"""Lowerings of the operators that rearrange, pick or make elements. Most rearrangements cost nothing."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

from inferloom.backends.lowering.base import Formula, Kind, Site, lowers
from inferloom.backends.lowering.terms import (
    INDEX,
    Check,
    Constant,
    Load,
    Position,
    SizeOf,
    Term,
    all_of,
    apply,
    load,
    where,
)
from inferloom.backends.lowering.views import View
from inferloom.graph import sizes
from inferloom.ops.base import Call
from inferloom.ops.creation import fill_value
from inferloom.ops.indexing import BAD_INDEX, blocks, margins, repeats
from inferloom.ops.scattering import BAD_START
from inferloom.ops.views import Cut, cuts, permutation, pieces


def _dropout_refusal(call: Call, *inputs: Any) -> str | None:
    return "it may be training" if call.is_random else "its mask is used" if any(call.wanted[1:]) else None


@lowers(Kind.WHOLE, "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity")
@lowers(Kind.WHOLE, "Dropout", refusal=_dropout_refusal)
def _reshape(site: Site) -> View:
    return site.reshaped(site.view(0), site.shape)


@lowers(Kind.WHOLE, "Transpose")
def _transpose(site: Site) -> View:
    return site.view(0).transposed(permutation(site.call, *site.inputs))


@lowers(Kind.WHOLE, "Slice")
def _slice(site: Site) -> View:
    return site.view(0).cut(cuts(site.call, *site.inputs))


@lowers(Kind.WHOLE, "Split")
def _split(site: Site) -> list[View]:
    return [site.view(0).cut(piece) for piece in pieces(site.call, *site.inputs)]


@lowers(Kind.WHOLE, "Expand")
def _expand(site: Site) -> View:
    return site.view(0).broadcast(site.shape)


@lowers(Kind.WHOLE, "Concat")
def _concat(site: Site) -> View:
    parts = [site.view(slot) for slot in range(len(site.inputs))]
    axis = site.call.axis(site.call["axis"], len(site.shape))
    largest = max(parts, key=lambda part: sizes.typical(part.shape[axis]))
    whole = View.dense(site.stored_type, site.shape, largest.order if largest.shape[axis] != 1 else None)
    lengths = [part.shape[axis] for part in parts]
    if appended := site.appended():
        whole, lengths[0] = appended
    window = [Cut(0, size) for size in site.shape]
    start: sizes.Size = 0
    for part, length in zip(parts, lengths, strict=True):
        window[axis] = Cut(start, length)
        start += part.shape[axis]
        site.store(whole.cut(window), load(part), "Concat")
    return whole


def picked(call: Call, x: View, axes: Sequence[int | None], indices: dict[int, Term]) -> Load:
    """An element of `x`, whose axes follow `axes` or the checked `indices`."""
    checks, shifts = [], []
    for axis, given in indices.items():
        index, size = given.to(INDEX), SizeOf(x.shape[axis])
        checks.append(Check((-size <= index) & (index < size), call.label, BAD_INDEX, index, size))
        shifts.append(where(index < 0, index + size, index) * SizeOf(x.strides[axis]))
    return load(x, axes, functools.reduce(operator.add, shifts), all_of(checks))


@lowers(Kind.LIGHT, "Gather")
def _gather(site: Site) -> Formula:
    x, indices = site.view(0), site.view(1)
    axis = site.call.axis(site.call["axis"], len(x.shape))
    after = axis + len(indices.shape)
    index = load(indices, range(axis, after))
    return Formula(picked(site.call, x, [*range(axis), None, *range(after, len(site.shape))], {axis: index}))


@lowers(Kind.LIGHT, "GatherElements")
def _gather_elements(site: Site) -> Formula:
    axis = site.call.axis(site.call["axis"], len(site.shape))
    axes = [None if each == axis else each for each in range(len(site.shape))]
    return Formula(picked(site.call, site.view(0), axes, {axis: load(site.view(1))}))


@lowers(Kind.LIGHT, "GatherND")
def _gather_nd(site: Site) -> Formula:
    x, indices, batch = site.view(0), site.view(1), site.call.get("batch_dims", 0)
    return Formula(picked_by_rows(site.call, x, indices, batch))


def picked_by_rows(call: Call, x: View, indices: View, batch: int = 0) -> Load:
    """An element of `x` whose first indices, after `batch` shared axes, are a row of `indices`."""
    *outer, depth = indices.shape
    assert isinstance(depth, int)
    whole = [Cut(0, size) for size in outer]
    picks: dict[int, Term] = {batch + each: load(indices.cut([*whole, Cut(each, 1)])) for each in range(depth)}
    rest = range(len(outer), len(outer) + len(x.shape) - batch - depth)
    return picked(call, x, [*range(batch), *[None] * depth, *rest], picks)


def scalar(view: View) -> Load:
    """The element of a tensor that has only one."""
    return load(view, [None] * len(view.shape))


@lowers(Kind.WHOLE, "Tile")
def _tile(site: Site) -> View:
    x = site.view(0)
    whole = target = View.dense(site.dtype, site.shape, x.order)
    for axis, count in reversed(list(enumerate(repeats(site.call, *site.inputs)))):
        target = target.split(axis, count, x.shape[axis])
    site.store(target, load(x, range(1, len(target.shape), 2)), "Tile")
    return whole


@lowers(Kind.WHOLE, "DepthToSpace", "SpaceToDepth")
def _move_blocks(site: Site) -> View:
    x, side = site.view(0), site.call["blocksize"]
    _, _, parts, order = blocks(site.call, x)
    y = View.dense(site.dtype, site.shape, x.order)
    deep, wide = (x, y) if site.call.name == "DepthToSpace" else (y, x)
    deep = deep.split(1, parts[1], parts[2] * parts[3]).split(2, parts[2], parts[3]).transposed(order)
    wide = wide.split(3, parts[5], side).split(2, parts[4], side)
    source, target = (deep, wide) if site.call.name == "DepthToSpace" else (wide, deep)
    site.store(target, load(source), site.call.name)
    return y


@lowers(Kind.LIGHT, "Trilu")
def _triangle(site: Site) -> Formula:
    above = Position(len(site.shape) - 1) - Position(len(site.shape) - 2)
    diagonal = scalar(site.view(1)) if site.has(1) else 0
    return Formula(load(site.view(0), guard=above >= diagonal if site.call["upper"] else above <= diagonal))


@lowers(Kind.LIGHT, "OneHot")
def _one_hot(site: Site) -> Formula:
    rank, values = len(site.shape), site.view(2)
    axis = site.call.axis(site.call["axis"], rank)
    index = load(site.view(0), [each for each in range(rank) if each != axis]).to(INDEX)
    is_hot = where(index < 0, index + SizeOf(site.shape[axis]), index).equals(Position(axis))
    return Formula(where(is_hot, *(scalar(values.cut([Cut(place, 1)])) for place in (1, 0))))


@lowers(Kind.LIGHT, "TensorScatter")
def _tensor_scatter(site: Site) -> Formula:
    cache, update, call = site.view(0), site.view(1), site.call
    axis = call.axis(call["axis"], len(site.shape))
    room, length = SizeOf(cache.shape[axis]), SizeOf(update.shape[axis])
    start: Term = load(site.view(2), [0]) if site.has(2) else Constant(0, INDEX)
    fits = start >= 0 if call["mode"] == "circular" else (start >= 0) & (start <= room - length)
    place = Position(axis) - (start - start / room * room)
    place = where(place < 0, place + room, place)
    is_new = Check(fits, call.label, BAD_START, start, room) & (place < length)
    axes = [None if each == axis else each for each in range(len(site.shape))]
    return Formula(where(is_new, load(update, axes, place * SizeOf(update.strides[axis]), is_new), load(cache)))


def _pad_refusal(call: Call, *inputs: Any) -> str | None:
    if call["mode"] == "constant" or all(
        sizes.bounds(each)[0] >= 0 for pair in margins(call, *inputs) for each in pair
    ):
        return None
    return f"its pads may be negative, in the mode {call['mode']}"


@lowers(Kind.LIGHT, "Pad", refusal=_pad_refusal)
def _pad(site: Site) -> Formula:
    x, call = site.view(0), site.call
    amounts = {axis: pair[0] for axis, pair in enumerate(margins(call, *site.inputs)) if pair != (0, 0)}
    if call["mode"] == "constant":
        fill = scalar(site.view(2)) if site.has(2) else call.get("value", 0)
        return Formula(padded(x, amounts, fill), x.order)
    shift: Term = Constant(0, INDEX)
    checks = []
    for axis, before in amounts.items():
        size, place = SizeOf(x.shape[axis]), Position(axis) - SizeOf(before)
        checks.append(Check(size > 0, call.label, "an empty axis cannot be extended"))
        if call["mode"] == "edge":
            place = apply("minimum", apply("maximum", place, 0), size - 1)
        else:
            period = apply("maximum", 2 * size - 2 if call["mode"] == "reflect" else size, 1)
            place = place - place / period * period
            place = where(place < 0, place + period, place)
            place = where(place < size, place, period - place)
        shift += place * SizeOf(x.strides[axis])
    axes = [None if axis in amounts else axis for axis in range(len(x.shape))]
    return Formula(load(x, axes, shift, all_of(checks)), x.order)


def padded(x: View, before: dict[int, Any], fill: Any) -> Term:
    """`x` moved along some axes by the amounts in `before`, with `fill` all round it."""
    places = {axis: Position(axis) - SizeOf(amount) for axis, amount in before.items()}
    inside = all_of((place >= 0) & (place < SizeOf(x.shape[axis])) for axis, place in places.items())
    offset = x.offset - sum(amount * x.strides[axis] for axis, amount in before.items())
    return where(inside, Load(x.buffer, offset, dict(enumerate(x.strides)), guard=inside), fill)


@lowers(Kind.LIGHT, "ConstantOfShape")
def _constant_of_shape(site: Site) -> Formula:
    return Formula(Constant(fill_value(site.call), site.dtype))


@lowers(Kind.LIGHT, "Range")
def _range(site: Site) -> Formula:
    (first,), (step,) = site.call.sizes(site.inputs[0]), site.call.sizes(site.inputs[2])
    return Formula((SizeOf(first) + Position(0) * SizeOf(step)).to(site.dtype))
