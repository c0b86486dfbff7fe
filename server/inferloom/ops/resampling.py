"""Resize and Upsample. Coordinates are worked out in float32, as the runtimes that files are checked against do.

The formulas take `numpy` or the loop description's stand-in for it.
"""

from typing import Any, NamedTuple

import numpy as np
import onnx

from inferloom.graph import sizes
from inferloom.graph.facts import Fact
from inferloom.graph.sizes import Shape, Size
from inferloom.ops.base import Call, DependsOnDataError, Tensor, define, widened

_COORDINATES = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel"),
    *("align_corners", "asymmetric", "tf_half_pixel_for_nn"),
)
_ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")


class Stretch(NamedTuple):
    length: Size
    # None where it is the new length over the old one.
    scale: float | None


def _is_given(tensor: Tensor) -> bool:
    return tensor is not None and 0 not in tensor.shape


def stretches(call: Call, x: Tensor, *arguments: Tensor) -> dict[int, Stretch]:
    """The axes that may change."""
    scales, lengths = (*arguments[call.version >= 11 :], None, None)[:2]
    axes = call.axes(call["axes"] or range(len(x.shape)), len(x.shape))
    if _is_given(lengths):
        call.require(int(not _is_given(scales)), "it has both scales and sizes")
        asked = call.sizes(lengths)
        call.require(int(len(asked) == len(axes)), "the sizes {} do not fit shape {}", asked, x.shape)
        found = [Stretch(length, None) for length in asked]
        if (policy := call.get("keep_aspect_ratio_policy", "stretch")) != "stretch":
            if sizes.symbols_of([*asked, *(x.shape[axis] for axis in axes)]):
                raise DependsOnDataError("the aspect ratio that it keeps depends on the request")
            ratios = [length / max(x.shape[axis], 1) for axis, length in zip(axes, asked, strict=True)]
            ratio = min(ratios) if policy == "not_larger" else max(ratios)
            found = [Stretch(int(ratio * x.shape[axis] + 0.5), ratio) for axis in axes]
    else:
        factors = call["scales"] if scales is None else scales.constant if isinstance(scales, Fact) else scales
        if factors is None and scales is not None:
            raise DependsOnDataError("its scales are only known at run time")
        factors = np.ravel([] if factors is None else factors).tolist()
        call.require(int(len(factors) == len(axes)), "{} scales do not fit shape {}", len(factors), x.shape)
        call.require(int(all(0 < factor < 2**31 for factor in factors)), "a scale is out of range")
        found = [Stretch(sizes.scaled(x.shape[axis], by), by) for axis, by in zip(axes, factors, strict=True)]
    changed = {}
    for axis, (length, scale) in zip(axes, found, strict=True):
        if length != x.shape[axis] or scale not in (None, 1):
            is_possible = sizes.either(sizes.less(0, x.shape[axis]), sizes.equal(length, 0))
            call.require(
                sizes.both(is_possible, sizes.at_most(0, length)),
                "axis {} of shape {} cannot be resized to {}",
                axis,
                x.shape,
                length,
            )
            changed[axis] = Stretch(length, scale)
    return changed


def samples(call: Call, numpy: Any, position: Any, old: Any, new: Any, scale: Any) -> list[tuple[Any, Any]]:
    """The places inside an axis that a result at `position` is made of, each with its weight. All are float32."""
    mode = call.get("coordinate_transformation_mode", "asymmetric")
    if mode == "asymmetric":
        source = position / scale
    elif mode == "align_corners":
        source = position * (old - 1) / numpy.maximum(new - 1, 1)
    else:
        source = (position + 0.5) / scale - (0 if mode == "tf_half_pixel_for_nn" else 0.5)
        if mode == "half_pixel_symmetric":
            source = source + old / 2 * (1 - new / (scale * old))
        elif mode == "pytorch_half_pixel":
            source = numpy.where(new > 1, source, 0)
    source = numpy.where(abs(scale - 1) > 0, source, position)

    below = numpy.floor(source)
    part = source - below
    found: list[tuple[Any, Any]]
    if call["mode"] == "nearest":
        # The first versions round down when they enlarge, and up when they shrink.
        rounding = call.get("nearest_mode", "floor" if call.name == "Upsample" else "")
        goes_up = {
            "round_prefer_floor": part > 0.5,
            "round_prefer_ceil": part >= 0.5,
            "floor": part >= 1,
            "ceil": part > 0,
        }
        found = [(numpy.where(goes_up.get(rounding, (part > 0) & (scale < 1)), below + 1, below), None)]
    elif call["mode"] == "linear":
        found = [(below, 1 - part), (below + 1, part)]
    else:
        a = call["cubic_coeff_a"]
        near = [((a + 2) * far - (a + 3)) * far * far + 1 for far in (part, 1 - part)]
        outer = [((a * far - 5 * a) * far + 8 * a) * far - 4 * a for far in (1 + part, 2 - part)]
        found = [(below + step, weight) for step, weight in enumerate([outer[0], *near, outer[1]], -1)]
        if call["exclude_outside"]:
            found = [(place, numpy.where((place >= 0) & (place < old), weight, 0)) for place, weight in found]
            total = sum(weight for _, weight in found)
            found = [(place, weight / total) for place, weight in found]
    return found


def _resize(call: Call, x: np.ndarray, *arguments: Any) -> np.ndarray:
    y = x if call["mode"] == "nearest" else x.astype(np.float64)
    for axis, stretch in stretches(call, x, *arguments).items():
        length: Any = stretch.length
        old, new = np.float32(x.shape[axis]), np.float32(length)
        scale = new / old if stretch.scale is None else np.float32(stretch.scale)
        position = np.arange(length, dtype=np.float32)
        parts = []
        for place, weight in samples(call, np, position, old, new, scale):
            picked = y.take(np.clip(place.astype(np.int64), 0, x.shape[axis] - 1), axis)
            parts.append(picked if weight is None else picked * weight.reshape(-1, *[1] * (x.ndim - 1 - axis)))
        y = sum(parts[1:], parts[0])
    return (
        y.astype(x.dtype, copy=False)
        if y.dtype == x.dtype or widened(x).dtype.kind == "f"
        else onnx.numpy_helper.saturate_cast(y, x.dtype)
    )


def _resized_shape(call: Call, x: Tensor, *arguments: Tensor) -> Shape:
    changed = stretches(call, x, *arguments)
    return tuple(changed[axis].length if axis in changed else size for axis, size in enumerate(x.shape))


def _covers(call: Call) -> bool:
    return (
        call["mode"] in ("nearest", "linear", "cubic")[: 3 if call.version >= 11 else 2]
        and call.get("coordinate_transformation_mode", "asymmetric") in _COORDINATES
        and call.get("nearest_mode", "floor") in _ROUNDINGS
        and call.get("keep_aspect_ratio_policy", "stretch") in ("stretch", "not_larger", "not_smaller")
        and not call["antialias"]
    )


define("Resize", _resize, _resized_shape, covers=_covers)
define("Upsample", _resize, _resized_shape, covers=_covers)
