"""Operators that pick, join or surround elements."""

from typing import Any

import numpy as np

from inferloom.graph import sizes
from inferloom.graph.facts import Fact
from inferloom.graph.sizes import Shape, Size
from inferloom.ops.base import Call, DependsOnDataError, Tensor, define, elements, moving_sizes

BAD_INDEX = "index {} is out of range for an axis of {} elements"


def checked(call: Call, indices: np.ndarray, size: int) -> np.ndarray:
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
    return np.take(x, checked(call, indices.ravel(), x.shape[axis]), axis).reshape(shape)


def gather_elements_shape(call: Call, x: Tensor, indices: Tensor) -> Shape:
    problem = ("indices of shape {} do not fit data of shape {}", indices.shape, x.shape)
    call.require(int(len(x.shape) == len(indices.shape)), *problem)
    axis = call.axis(call["axis"], len(x.shape))
    for each, (asked, size) in enumerate(zip(indices.shape, x.shape, strict=True)):
        call.require(1 if each == axis else sizes.at_most(asked, size), *problem)
    return indices.shape


def _gather_elements(call: Call, x: np.ndarray, indices: np.ndarray) -> np.ndarray:
    gather_elements_shape(call, x, indices)
    positions: list[Any] = list(np.indices(indices.shape, sparse=True))
    positions[call["axis"]] = checked(call, indices, x.shape[call["axis"]])
    return x[tuple(positions)]


def gather_nd_shape(call: Call, x: Tensor, indices: Tensor) -> Shape:
    batch = call.get("batch_dims", 0)
    problem = ("indices of shape {} do not fit data of shape {}", indices.shape, x.shape)
    call.require(int(0 <= batch < len(indices.shape)), *problem)
    if not isinstance(depth := indices.shape[-1], int):
        raise DependsOnDataError("the rank of its result depends on the request")
    call.require(int(1 <= depth <= len(x.shape) - batch), *problem)
    call.same(indices.shape[:batch], x.shape[:batch], *problem)
    return (*indices.shape[:-1], *x.shape[batch + depth :])


def _gather_nd(call: Call, x: Tensor, indices: np.ndarray) -> np.ndarray:
    gather_nd_shape(call, x, indices)
    batch = call.get("batch_dims", 0)
    picked = [checked(call, indices[..., each], x.shape[batch + each]) for each in range(indices.shape[-1])]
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
    if all(each is None for each in known):
        return None
    shapes: list[Any] = [part.shape for part in parts]
    if sizes.symbols_of(size for shape in shapes for size in shape):
        return None
    return _concat(
        call, *(np.full(shape, None) if each is None else each for each, shape in zip(known, shapes, strict=True))
    )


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


def repeats(call: Call, x: Tensor, counts: Tensor) -> list[Size]:
    listed: list[Size] = call.sizes(counts)
    problem = ("the repeats {} do not fit shape {}", listed, x.shape)
    call.require(int(len(listed) == len(x.shape)), *problem)
    for count in listed:
        call.require(sizes.at_most(0, count), *problem)
    return listed


def _tile_shape(call: Call, x: Tensor, counts: Tensor) -> Shape:
    return tuple(size * count for size, count in zip(x.shape, repeats(call, x, counts), strict=True))


def _tile(call: Call, x: np.ndarray, counts: np.ndarray) -> np.ndarray:
    listed: Any = repeats(call, x, counts)
    return np.tile(x, listed)


def single(call: Call, tensor: Tensor, what: str) -> None:
    if tensor is not None:
        call.require(sizes.equal(sizes.product(tensor.shape), 1), f"its {what} has shape {{}}", tensor.shape)


def _triangle_shape(call: Call, x: Tensor, k: Tensor = None) -> Shape:
    call.require(int(len(x.shape) >= 2), "shape {} holds no matrix", x.shape)
    single(call, k, "diagonal")
    return x.shape


def _triangle(call: Call, x: np.ndarray, k: Any = None) -> np.ndarray:
    _triangle_shape(call, x, k)
    rows, columns = np.arange(x.shape[-2])[:, None], np.arange(x.shape[-1])
    diagonal = 0 if k is None else k.item()
    keep = columns - rows >= diagonal if call["upper"] else columns - rows <= diagonal
    return np.where(keep, x, np.array("" if x.dtype.hasobject else 0, x.dtype))


def _one_hot_shape(call: Call, indices: Tensor, depth: Tensor, values: Tensor) -> Shape:
    single(call, depth, "depth")
    call.same(values.shape, (2,), "its values have shape {}, not [2]", values.shape)
    axis = call.axis(call["axis"], len(indices.shape) + 1)
    call.require(sizes.at_most(0, count := call.sizes(depth)[0]), "its depth is {}", count)
    return (*indices.shape[:axis], count, *indices.shape[axis:])


def _one_hot(call: Call, indices: np.ndarray, depth: np.ndarray, values: np.ndarray) -> np.ndarray:
    shape: Any = _one_hot_shape(call, indices, depth, values)
    axis = call["axis"]
    whole = np.expand_dims(indices.astype(np.int64), axis)
    is_hot = np.where(whole < 0, whole + shape[axis], whole) == np.indices(shape, sparse=True)[axis]
    return values[is_hot.astype(np.intp)]


def blocks(call: Call, x: Tensor) -> tuple[Shape, Shape, Shape, list[int]]:
    """For DepthToSpace and its inverse: the deep shape, the wide one, the first in six axes, and how those move."""
    side = call["blocksize"]
    problem = ("shape {} does not divide into blocks of {}", x.shape, side)
    call.require(int(len(x.shape) == 4 and side > 0), *problem)
    call.require(int(call.get("mode", "DCR") in ("DCR", "CRD")), "its mode is not one of ONNX's")
    batch, channels, height, width = x.shape
    if call.name == "DepthToSpace":
        channels = sizes.floor_divide(channels, side * side)
    else:
        height, width = sizes.floor_divide(height, side), sizes.floor_divide(width, side)
    deep, wide = (batch, channels * side * side, height, width), (batch, channels, height * side, width * side)
    call.same(x.shape, deep if call.name == "DepthToSpace" else wide, *problem)
    if call["mode"] == "CRD":
        return deep, wide, (batch, channels, side, side, height, width), [0, 1, 4, 2, 5, 3]
    return deep, wide, (batch, side, side, channels, height, width), [0, 3, 4, 1, 5, 2]


def _depth_to_space(call: Call, x: Tensor) -> np.ndarray:
    _, wide, parts, order = blocks(call, x)
    return x.reshape(parts).transpose(order).reshape(wide)


def _space_to_depth(call: Call, x: Tensor) -> np.ndarray:
    deep, _, parts, order = blocks(call, x)
    return x.reshape([parts[axis] for axis in order]).transpose(np.argsort(order)).reshape(deep)


define("Tile", _tile, _tile_shape, moving_sizes(_tile))
define("Trilu", _triangle, _triangle_shape)
define("OneHot", _one_hot, _one_hot_shape)
define("DepthToSpace", _depth_to_space, lambda call, x: blocks(call, x)[1])
define("SpaceToDepth", _space_to_depth, lambda call, x: blocks(call, x)[0])
define("Gather", _gather, _gather_shape, moving_sizes(_gather))
define("GatherElements", _gather_elements, gather_elements_shape)
define("GatherND", _gather_nd, gather_nd_shape)
define("Concat", _concat, _concat_shape, _concat_sizes)
define("Pad", _pad, _pad_shape, covers=lambda call: call["mode"] in ("constant", "edge", "reflect", "wrap"))
