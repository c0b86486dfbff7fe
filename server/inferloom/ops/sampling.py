"""Operators that read a tensor at places which another tensor gives."""

import functools
import itertools
import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from inferloom.graph.sizes import Shape
from inferloom.ops.base import Call, Tensor, define, widened
from inferloom.ops.composing import Wire, Writer, composes

_CUBIC = -0.75
BAD_IMAGE, TOO_LARGE, MOST_SAMPLES = "there is no image {} among {}", "a region is too large", 2**24


class _Tap(NamedTuple):
    place: Wire
    weight: Wire | None
    is_inside: Wire | None


def _weights(g: Writer, mode: str, place: Wire) -> list[tuple[Wire, Wire | None]]:
    """The whole positions that are read for a place, and their weights."""
    if mode == "nearest":
        return [(g.Round(place), None)]
    below = g.Floor(place)
    past = place - below
    if mode == "linear":
        return [(below, 1.0 - past), (below + 1.0, past)]

    def near(distance: Wire) -> Wire:
        return (distance * (_CUBIC + 2) - (_CUBIC + 3)) * distance * distance + 1.0

    def far(distance: Wire) -> Wire:
        return (((distance - 5.0) * distance + 8.0) * distance - 4.0) * _CUBIC

    weights = (far(past + 1.0), near(past), near(1.0 - past), far(2.0 - past))
    return [(below + float(step), weight) for step, weight in enumerate(weights, -1)]


def _taps(g: Writer, call: Call, mode: str, normalised: Wire, size: Wire) -> list[_Tap]:
    length, aligned = g.CastLike(size, normalised), call["align_corners"]
    place = (normalised + 1.0) / 2.0 * (length - 1.0) if aligned else ((normalised + 1.0) * length - 1.0) / 2.0
    taps = []
    for position, weight in _weights(g, mode, place):
        if call["padding_mode"] == "reflection":
            period = g.Max((length - 1.0 if aligned else length) * 2.0, 1.0)
            position = position - g.Floor(position / period) * period
            position = g.Min(position, (period if aligned else period - 1.0) - position)
        nearest = g.Where(g.Greater(position, 0.0), g.Min(position, length - 1.0), 0.0)
        taps.append(
            _Tap(nearest.to(np.int64), weight, g.Equal(nearest, position) if call["padding_mode"] == "zeros" else None)
        )
    return taps


@composes("GridSample")
def _grid_sample(g: Writer, call: Call, x: Wire, grid: Wire) -> Wire | None:
    mode, axes, dtype = call["mode"].removeprefix("bi"), range(2, x.rank), x.dtype
    if widened(np.empty(0, dtype)).dtype.kind != "f" or len(axes) > 3:
        return None
    is_known = mode in ("nearest", "linear", "cubic") and call["padding_mode"] in ("zeros", "border", "reflection")
    call.require(int(is_known), "its mode or padding_mode is not one of ONNX's")
    call.require(int(grid.rank == x.rank > 2), "a grid of shape {} does not fit shape {}", grid.shape, x.shape)
    working, points = np.float64 if dtype == np.float64 else np.float32, g.Shape(grid, start=1, end=-1)
    listed = grid.to(working).reshaped(x.size(0), 1, _count(grid, range(1, x.rank - 1)), len(axes))
    # The grid names the last axis first.
    lines = [_taps(g, call, mode, g.Gather(listed, x.rank - 1 - axis, axis=3), x.size(axis)) for axis in axes]
    flat, terms = x.to(working).reshaped(g.Shape(x, end=2), _count(x, axes)), []
    for taps in itertools.product(*lines):
        index = taps[0].place
        for axis, tap in zip(axes[1:], taps[1:], strict=True):
            index = index * x.size(axis) + tap.place
        term = g.GatherElements(flat, g.Expand(index, g.joined(x.size(1), 1)), axis=2)
        if taps[0].is_inside is not None:
            term = g.Where(functools.reduce(g.And, (tap.is_inside for tap in taps)), term, 0.0)
        terms.append(term if mode == "nearest" else term * functools.reduce(g.Mul, (tap.weight for tap in taps)))
    return functools.reduce(operator.add, terms).to(dtype).reshaped(g.Shape(x, end=2), points)


def _count(x: Wire, axes: range) -> Wire:
    return functools.reduce(operator.mul, map(x.size, axes))


@composes("ReverseSequence")
def _reverse(g: Writer, call: Call, x: Wire, lengths: Wire) -> Wire:
    time, rest = call["time_axis"], [1] * (x.rank - 2)
    call.require(
        int({time, call["batch_axis"]} == {0, 1} and x.rank > 1), "its time and batch axes must be the first two"
    )
    steps, ends = g.Unsqueeze(g.positions(x.size(time)), [1 - time]), g.Unsqueeze(lengths, [time])
    sources = g.Where(g.Less(steps, ends), ends - steps - 1, steps).reshaped(g.Shape(x, end=2), *rest)
    return g.GatherElements(x, g.Expand(sources, g.Shape(x)), axis=time)


@composes("Compress")
def _compress(g: Writer, call: Call, x: Wire, condition: Wire) -> Wire:
    kept = g.Squeeze(g.NonZero(condition), [0])
    return g.Gather(g.Reshape(x, [-1]), kept) if call["axis"] is None else g.Gather(x, kept, axis=call["axis"])


def _regions_shape(call: Call, x: Tensor, regions: Tensor, images: Tensor = None) -> Shape:
    problem = ("regions of shape {} do not fit shape {}", regions.shape, x.shape)
    call.require(int(len(x.shape) == 4 and len(regions.shape) == 2), *problem)
    call.same(regions.shape, (regions.shape[0], 5) if images is None else (*images.shape, 4), *problem)
    bins = call["pooled_shape"] or [call["output_height"], call["output_width"]]
    call.require(int(len(bins) == 2 and min(bins) > 0), "it is to give {} bins", bins)
    return regions.shape[0], x.shape[1], *bins


def _image(call: Call, x: np.ndarray, number: Any) -> np.ndarray:
    call.require(int(0 <= number < len(x)), BAD_IMAGE, int(number), len(x))
    return x[int(number)]


def _sample_places(call: Call, start: float, length: float, bins: int) -> np.ndarray:
    """Along one axis of a region, as [bin, sample]."""
    samples = call["sampling_ratio"] if call["sampling_ratio"] > 0 else max(math.ceil(length / bins), 0)
    call.require(int(bins * samples < MOST_SAMPLES), TOO_LARGE)
    places: np.ndarray = start + (np.arange(bins * samples) + 0.5) * (length / bins / max(samples, 1))
    return places.reshape(bins, samples)


def _neighbours(places: np.ndarray, size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The position on each side of the places, and its weight, which is 0 for a place outside the image."""
    counts, inner = (places >= -1) & (places <= size), np.nan_to_num(places).clip(0, size - 1)
    below = inner.astype(np.int64)
    yield below, (1 - (inner - below)) * counts
    yield np.minimum(below + 1, size - 1), (inner - below) * counts


def _mean_of_bins(image: np.ndarray, places: list[np.ndarray]) -> np.ndarray:
    for axis, each in enumerate(places, 1):
        weights = np.zeros((len(each), image.shape[axis]))
        for positions, weight in _neighbours(each, image.shape[axis]):
            np.add.at(weights, (np.arange(len(each))[:, None], positions), weight / each.shape[1])
        used = np.flatnonzero(weights.any(0))
        image = np.moveaxis(np.tensordot(weights[:, used], image.take(used, axis), (1, axis)), 0, axis)
    return image


def _maximum_of_bins(image: np.ndarray, places: list[np.ndarray]) -> np.ndarray | float:
    """As ONNX's own implementations have it: the largest weighted neighbour of any sample, not the largest sample."""
    if not all(each.size for each in places):
        return 0.0
    for axis, each in enumerate(places, 1):
        sides = _neighbours(each, image.shape[axis])
        spread = (..., *[None] * (2 - axis))
        image = np.maximum(*((image.take(at, axis) * weight[spread]).max(axis + 1) for at, weight in sides))
    return image


def _align(call: Call, x: np.ndarray, regions: np.ndarray, images: np.ndarray) -> np.ndarray:
    shape: Any = _regions_shape(call, x, regions, images)
    y, wide = np.zeros(shape, x.dtype), widened(x)
    is_centred = call["coordinate_transformation_mode"] == "half_pixel"
    for target, corners, number in zip(
        y, widened(regions) * call["spatial_scale"] - 0.5 * is_centred, images, strict=True
    ):
        starts, lengths = corners[1::-1], corners[:1:-1] - corners[1::-1]
        lengths = lengths if is_centred else np.maximum(lengths, 1)
        places = [_sample_places(call, *each) for each in zip(starts, lengths, shape[2:], strict=True)]
        if (image := _image(call, wide, number)).size:
            target[...] = (_mean_of_bins if call["mode"] == "avg" else _maximum_of_bins)(image, places)
    return y


def _region_pool(call: Call, x: np.ndarray, regions: np.ndarray) -> np.ndarray:
    shape: Any = _regions_shape(call, x, regions)
    y = np.zeros(shape, x.dtype)

    def bins(first: int, last: int, count: int) -> list[slice]:
        edges = np.arange(count + 1, dtype=np.float32) * (np.float32(max(last - first + 1, 1)) / count)
        return [
            slice(max(first + math.floor(a), 0), max(first + math.ceil(b), 0)) for a, b in itertools.pairwise(edges)
        ]

    for target, (number, *corners) in zip(y, widened(regions), strict=True):
        scaled = (float(each * call["spatial_scale"]) for each in corners)
        left, top, right, bottom = (int(each + math.copysign(0.5, each)) for each in scaled)
        places = itertools.product(enumerate(bins(top, bottom, shape[2])), enumerate(bins(left, right, shape[3])))
        for (row, rows), (column, columns) in places:
            if (part := _image(call, x, number)[:, rows, columns]).size:
                target[:, row, column] = part.max((1, 2))
    return y


define("RoiAlign", _align, _regions_shape, covers=lambda call: call["mode"] in ("avg", "max"))
define("MaxRoiPool", _region_pool, _regions_shape)
