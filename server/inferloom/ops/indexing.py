"""Operators that pick, join or surround elements."""

from typing import Any

import numpy as np

from inferloom.graph import sizes
from inferloom.graph.facts import Fact
from inferloom.graph.sizes import Shape, Size
from inferloom.ops.base import Call, DependsOnDataError, Tensor, define, elements, moving_sizes

BAD_INDEX = "index {} is out of range for an axis of {} elements"


def _checked(call: Call, indices: np.ndarray, size: int) -> np.ndarray:
    bad = indices[(indices < -size) | (indices >= size)]
    if bad.size:
        call.require(0, BAD_INDEX, int(bad[0]), size)
    return indices


def _gather_shape(call: Call, x: Tensor, indices: Tensor) -> Shape:
    axis = call.axis(call["axis"], len(x.shape))
    return (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])


def _gather(call: Call, x: np.ndarray, indices: np.ndarray) -> np.ndarray:
    shape: Any = _gather_shape(call, x, indices)
    if 0 in shape:
        return np.empty(shape, x.dtype)
    axis = call["axis"]
    return np.take(x, _checked(call, indices.ravel(), x.shape[axis]), axis).reshape(shape)


def _gather_elements_shape(call: Call, x: Tensor, indices: Tensor) -> Shape:
    problem = ("indices of shape {} do not fit data of shape {}", indices.shape, x.shape)
    call.require(int(len(x.shape) == len(indices.shape)), *problem)
    axis = call.axis(call["axis"], len(x.shape))
    for each, (asked, size) in enumerate(zip(indices.shape, x.shape, strict=True)):
        call.require(1 if each == axis else sizes.at_most(asked, size), *problem)
    return indices.shape


def _gather_elements(call: Call, x: np.ndarray, indices: np.ndarray) -> np.ndarray:
    _gather_elements_shape(call, x, indices)
    positions: list[Any] = list(np.indices(indices.shape, sparse=True))
    positions[call["axis"]] = _checked(call, indices, x.shape[call["axis"]])
    return x[tuple(positions)]


def _gather_nd_shape(call: Call, x: Tensor, indices: Tensor) -> Shape:
    batch = call.get("batch_dims", 0)
    problem = ("indices of shape {} do not fit data of shape {}", indices.shape, x.shape)
    call.require(int(0 <= batch < len(indices.shape)), *problem)
    if not isinstance(depth := indices.shape[-1], int):
        raise DependsOnDataError("the rank of its result depends on the request")
    call.require(int(1 <= depth <= len(x.shape) - batch), *problem)
    call.same(indices.shape[:batch], x.shape[:batch], *problem)
    return (*indices.shape[:-1], *x.shape[batch + depth :])


def _gather_nd(call: Call, x: Tensor, indices: np.ndarray) -> np.ndarray:
    _gather_nd_shape(call, x, indices)
    batch = call.get("batch_dims", 0)
    picked = [_checked(call, indices[..., each], x.shape[batch + each]) for each in range(indices.shape[-1])]
    return x[(*np.indices(indices.shape[:-1], sparse=True)[:batch], *picked, ...)]


def _concat_shape(call: Call, *parts: Tensor) -> Shape:
    first = parts[0].shape
    axis = call.axis(call["axis"], len(first))
    for part in parts[1:]:
        problem = ("shapes {} and {} cannot be joined along axis {}", first, part.shape, axis)
        call.require(int(len(part.shape) == len(first)), *problem)
        call.same((*part.shape[:axis], *part.shape[axis + 1 :]), (*first[:axis], *first[axis + 1 :]), *problem)
    result = [most_known(*each) for each in zip(*(part.shape for part in parts), strict=True)]
    result[axis] = sum(part.shape[axis] for part in parts)
    return tuple(result)


def most_known(*equals: Size) -> Size:
    """Of sizes that must be equal, a static one if there is any."""
    return next((size for size in equals if isinstance(size, int)), equals[0])


def _concat(call: Call, *parts: np.ndarray) -> np.ndarray:
    _concat_shape(call, *parts)
    return np.concatenate(parts, call["axis"])


def _concat_sizes(call: Call, *parts: Fact) -> np.ndarray | None:
    known: list[Any] = [elements(part) for part in parts]
    return None if any(each is None for each in known) else _concat(call, *known)


def margins(
    call: Call, x: Tensor, pads: Tensor = None, value: Tensor = None, axes: Tensor = None
) -> list[tuple[Any, Any]]:
    """How much Pad adds before and after each axis. A negative amount removes elements."""
    amounts, rank = call.sizes(pads, "pads"), len(x.shape)
    listed = call.axes(range(rank) if axes is None else call.integers(axes, "axes"), rank)
    call.require(int(len(amounts) == 2 * len(listed)), "the pads {} do not fit {} axes", amounts, len(listed))
    if value is not None:
        call.require(sizes.equal(sizes.product(value.shape), 1), "its fill value has shape {}", value.shape)
    result: list[tuple[Size, Size]] = [(0, 0)] * rank
    for position, axis in enumerate(listed):
        result[axis] = (amounts[position], amounts[position + len(listed)])
    return result


def _pad_shape(call: Call, x: Tensor, *arguments: Tensor) -> Shape:
    return tuple(size + sum(pair) for size, pair in zip(x.shape, margins(call, x, *arguments), strict=True))


def _pad(call: Call, x: np.ndarray, pads: Any = None, value: Any = None, axes: Any = None) -> np.ndarray:
    amounts = margins(call, x, pads, value, axes)
    shape = _pad_shape(call, x, pads, value, axes)
    call.require(int(min(shape, default=0) >= 0), "its result would have the shape {}", shape)  # type: ignore[operator,type-var]
    grow = [(max(before, 0), max(after, 0)) for before, after in amounts]

    def crop(array: Tensor) -> np.ndarray:
        pairs = zip(array.shape, amounts, strict=True)
        return array[(*(slice(max(-before, 0), size - max(-after, 0)) for size, (before, after) in pairs), ...)]

    if call["mode"] != "constant":
        return np.pad(crop(x), grow, call["mode"])
    fill = value.reshape(()) if value is not None else "" if x.dtype.hasobject else call.get("value", 0)
    grown: Tensor = np.full([size + sum(pair) for size, pair in zip(x.shape, grow, strict=True)], fill, x.dtype)
    grown[(*(slice(before, before + size) for size, (before, _) in zip(x.shape, grow, strict=True)), ...)] = x
    return crop(grown)


define("Gather", _gather, _gather_shape, moving_sizes(_gather))
define("GatherElements", _gather_elements, _gather_elements_shape)
define("GatherND", _gather_nd, _gather_nd_shape)
define("Concat", _concat, _concat_shape, _concat_sizes)
define("Pad", _pad, _pad_shape, covers=lambda call: call["mode"] in ("constant", "edge", "reflect", "wrap"))
