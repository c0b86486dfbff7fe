"""Operators that show the same elements in another arrangement."""

from typing import Any, NamedTuple

import numpy as np

from inferloom.graph import sizes
from inferloom.graph.sizes import Shape, Size
from inferloom.ops.base import Call, DependsOnDataError, Tensor, define, moving_sizes

# Exporters write "to the end" as the largest 64-bit number or one near it.
_FAR = 2**62


def _view(name: str, compute: Any, shapes: Any, **traits: Any) -> None:
    define(name, compute, shapes, moving_sizes(compute), **traits)


def _reshaping(name: str, shapes: Any) -> None:
    _view(name, lambda call, x, *arguments: x.reshape(shapes(call, x, *arguments)), shapes)


def _reshape(call: Call, x: Tensor, shape: Tensor) -> Shape:
    asked = call.sizes(shape)
    problem = ("shape {} cannot be reshaped to {}", x.shape, asked)
    resolved: list[Size] = []
    is_free: list[Size] = []
    for axis, size in enumerate(asked):
        copies_zero = not call.get("allowzero")
        original = x.shape[axis] if axis < len(x.shape) else -2
        if isinstance(size, int) or (
            sizes.bounds(size)[0] < 0 and any(each.low < 0 for each in sizes.symbols_of([size]))
        ):
            size = sizes.choose(sizes.equal(size, 0), original, size) if copies_zero else size
            call.require(sizes.at_most(-1, size), *problem)
            is_free.append(sizes.equal(size, -1))
        else:
            # A size worked out from dimensions is meant as a size, not as one of the two special values.
            is_plain = sizes.either(sizes.less(0, size), sizes.equal(size, original))
            call.assume(is_plain if copies_zero else sizes.at_most(0, size))
            is_free.append(0)
        resolved.append(size)
    call.require(sizes.at_most(sum(is_free), 1), *problem)

    total = sizes.product(x.shape)
    others = [sizes.choose(free, 1, size) for free, size in zip(is_free, resolved, strict=True)]
    given = sizes.product(others)
    if given == 0:
        # An empty batch keeps the size that any other batch would give the free dimension.
        rest = sizes.floor_divide(*(sizes.product(size for size in each if size != 0) for each in (x.shape, others)))
    else:
        rest = sizes.floor_divide(total, given)
        if any(free != 0 for free in is_free) and sizes.exact_quotient(total, given) is None:
            call.assume(sizes.either(sizes.less(0, given), sizes.equal(sum(is_free), 0)))
    result = tuple(sizes.choose(free, rest, size) for free, size in zip(is_free, resolved, strict=True))
    call.require(sizes.equal(sizes.product(result), total), *problem)
    return result


def _flatten(call: Call, x: Tensor) -> Shape:
    rank = len(x.shape)
    axis = rank if call["axis"] == rank else call.axis(call["axis"], rank)
    return sizes.product(x.shape[:axis]), sizes.product(x.shape[axis:])


def _squeeze(call: Call, x: Tensor, axes: Tensor = None) -> Shape:
    listed = call.integers(axes, "axes")
    if not listed:
        if not all(isinstance(size, int) for size in x.shape):
            raise DependsOnDataError("the rank of its result depends on the request")
        return tuple(size for size in x.shape if size != 1)
    dropped = call.axes(listed, len(x.shape))
    for axis in dropped:
        call.require(sizes.equal(x.shape[axis], 1), "axis {} of shape {} is not 1", axis, x.shape)
    return tuple(size for axis, size in enumerate(x.shape) if axis not in dropped)


def _unsqueeze(call: Call, x: Tensor, axes: Tensor = None) -> Shape:
    listed = call.integers(axes, "axes")
    rank = len(x.shape) + len(listed)
    added, rest = call.axes(listed, rank), iter(x.shape)
    return tuple(1 if axis in added else next(rest) for axis in range(rank))


def permutation(call: Call, x: Tensor) -> list[int]:
    rank = len(x.shape)
    order = call.axes(call.get("perm", range(rank - 1, -1, -1)), rank)
    call.require(int(len(order) == rank), "the permutation {} does not fit rank {}", order, rank)
    return order


class Cut(NamedTuple):
    """The part of one axis that a slice keeps."""

    start: Size
    length: Size
    step: int = 1


def cuts(
    call: Call, x: Tensor, starts: Tensor = None, ends: Tensor = None, axes: Tensor = None, steps: Tensor = None
) -> list[Cut]:
    """One cut per axis of `x`. Each lies inside its axis whatever the arguments are."""
    starts, ends = call.sizes(starts, "starts"), call.sizes(ends, "ends")
    axes = call.axes(call.integers(axes, "axes") or range(len(starts)), len(x.shape))
    steps = call.integers(steps, "steps") or [1] * len(starts)
    call.require(
        int(len(starts) == len(ends) == len(axes) == len(steps)), "starts, ends, axes and steps differ in length"
    )
    call.require(int(all(steps)), "a step is 0")

    def clamp(position: Size, size: Size, low: Size, high: Size) -> Size:
        if isinstance(position, int) and abs(position) >= _FAR:
            return high if position > 0 else sizes.minimum(low, high)
        position = sizes.choose(sizes.less(position, 0), position + size, position)
        return high if position == high else sizes.minimum(sizes.maximum(position, low), high)

    result = [Cut(0, size) for size in x.shape]
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = x.shape[axis]
        if step > 0:
            first = 0 if start == 0 else clamp(start, size, 0, size)
            span = clamp(end, size, 0, size) - first
        else:
            first = clamp(start, size, 0, size - 1)
            span = first - clamp(end, size, -1, size - 1)
        if abs(step) >= _FAR:
            result[axis] = Cut(first, sizes.less(0, span))
        else:
            result[axis] = Cut(
                first, sizes.ceiling_divide(span if span == size else sizes.maximum(span, 0), abs(step)), step
            )
    return result


def _take(x: np.ndarray, parts: list[Any]) -> np.ndarray:
    for axis, part in enumerate(parts):
        before = (slice(None),) * axis
        x = x[(*before, slice(part.start, None, part.step))][(*before, slice(part.length))]
    return x


def pieces(call: Call, x: Tensor, split: Tensor = None) -> list[list[Cut]]:
    """The cuts of each of Split's results."""
    axis, count = call.axis(call["axis"], len(x.shape)), call.output_count
    whole = x.shape[axis]
    lengths = call.sizes(split, "split")
    if not lengths:
        each = sizes.ceiling_divide(whole, count)
        lengths = [each] * (count - 1) + [whole - each * (count - 1) if call.version >= 18 else each]
    fits = sizes.equal(sum(lengths), whole) if len(lengths) == count else 0
    for length in lengths:
        fits = sizes.both(fits, sizes.at_most(0, length))
    call.require(fits, "{} elements cannot be split into {} parts of {}", whole, count, lengths)
    return [
        [Cut(sum(lengths[:part]), length) if each == axis else Cut(0, size) for each, size in enumerate(x.shape)]
        for part, length in enumerate(lengths)
    ]


def _expand(call: Call, x: Tensor, shape: Tensor) -> Shape:
    asked = tuple(call.sizes(shape))
    for size in asked:
        call.require(sizes.at_most(0, size), "the shape {} has a negative size", asked)
    return call.broadcast(x.shape, asked)


def _dropout(call: Call, x: np.ndarray, ratio: Any = None, training: Any = None) -> list[np.ndarray]:
    if training is None or not training.any():
        return [x, np.ones(x.shape, bool if call.version >= 10 else x.dtype)][: call.output_count]
    dropped = 0.5 if ratio is None else float(ratio.item())
    call.require(int(0 <= dropped < 1), "its ratio must be at least 0 and less than 1")
    mask = np.asarray(call.generator.random(x.shape) >= dropped)
    return [np.asarray(x.astype(np.float64) * mask / (1 - dropped)).astype(x.dtype), mask][: call.output_count]


def _lengths(parts: list[Cut]) -> Shape:
    return tuple(part.length for part in parts)


_reshaping("Reshape", _reshape)
_reshaping("Flatten", _flatten)
_reshaping("Squeeze", _squeeze)
_reshaping("Unsqueeze", _unsqueeze)
_view("Identity", lambda call, x: x, lambda call, x: x.shape, facts=lambda call, x: [x] if x.contents else None)
_view(
    "Transpose",
    lambda call, x: x.transpose(permutation(call, x)),
    lambda call, x: tuple(x.shape[axis] for axis in permutation(call, x)),
)
_view("Slice", lambda call, x, *rest: _take(x, cuts(call, x, *rest)), lambda *inputs: _lengths(cuts(*inputs)))
_view(
    "Split",
    lambda call, x, *rest: [_take(x, piece) for piece in pieces(call, x, *rest)],
    lambda *inputs: [_lengths(piece) for piece in pieces(*inputs)],
)
_view("Expand", lambda call, x, shape: np.broadcast_to(x, _expand(call, x, shape)), _expand)  # type: ignore[arg-type]
define("Dropout", _dropout, lambda call, x, *rest: [x.shape] * call.output_count)
