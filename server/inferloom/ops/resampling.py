"""Resize and Upsample.

Where the nearest element hangs on a tie, its place comes from one division of whole numbers in float64, which decides
the tie exactly. Other places are worked out in float32, the type of a file's scales.

The formulas take `numpy` or the loop description's stand-in for it.
"""

from fractions import Fraction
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
_LARGEST_DENOMINATOR = 1000


class Stretch(NamedTuple):
    length: Size
    # None where it is the new length over the old one.
    scale: Fraction | None
    # Whether the scale is a ratio of sizes, and not a number that was rounded to float32.
    is_exact: bool = True


def _is_given(tensor: Tensor) -> bool:
    return tensor is not None and 0 not in tensor.shape


def _meant(scale: float) -> Fraction:
    """The simple fraction that a float32 stands for, such as 3/10, if there is one."""
    simple = Fraction(scale).limit_denominator(_LARGEST_DENOMINATOR)
    return simple if np.float32(simple) == scale else Fraction(scale)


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
            ratios = [Fraction(length, max(x.shape[axis], 1)) for axis, length in zip(axes, asked, strict=True)]
            ratio = min(ratios) if policy == "not_larger" else max(ratios)
            found = [Stretch(int(ratio * x.shape[axis] + Fraction(1, 2)), ratio) for axis in axes]
    else:
        factors = call["scales"] if scales is None else scales.constant if isinstance(scales, Fact) else scales
        if factors is None and scales is not None:
            raise DependsOnDataError("its scales are only known at run time")
        factors = np.ravel([] if factors is None else factors).tolist()
        call.require(int(len(factors) == len(axes)), "{} scales do not fit shape {}", len(factors), x.shape)
        call.require(int(all(0 < factor < 2**31 for factor in factors)), "a scale is out of range")
        found = [
            Stretch(sizes.scaled(x.shape[axis], by), _meant(by), is_exact=False)
            for axis, by in zip(axes, factors, strict=True)
        ]
    changed = {}
    for axis, stretch in zip(axes, found, strict=True):
        if (length := stretch.length) != x.shape[axis] or stretch.scale not in (None, 1):
            is_possible = sizes.either(sizes.less(0, x.shape[axis]), sizes.equal(length, 0))
            call.require(
                sizes.both(is_possible, sizes.at_most(0, length)),
                "axis {} of shape {} cannot be resized to {}",
                axis,
                x.shape,
                length,
            )
            changed[axis] = stretch
    return changed


def place_type(call: Call, stretch: Stretch) -> np.dtype:
    """Rounding down or up after dividing by a given scale has no tie but the one that float32 makes of it."""
    has_ties = call["mode"] == "nearest" and (stretch.is_exact or call.get("nearest_mode", "").startswith("round"))
    return np.dtype(np.float64 if has_ties else np.float32)


def samples(call: Call, numpy: Any, position: Any, old: Any, new: Any, stretch: Stretch) -> list[tuple[Any, Any]]:
    """The places inside an axis that a result at `position` is made of, each with its weight, in the `place_type`."""
    mode, one = call.get("coordinate_transformation_mode", "asymmetric"), old * 0 + 1
    # The scale is over / under.
    if place_type(call, stretch) == np.float32:
        over, under = new / old if stretch.scale is None else one * float(stretch.scale), 1.0
    elif stretch.scale is None:
        over, under = new, old
    else:
        over, under = one * float(stretch.scale.numerator), float(stretch.scale.denominator)
    if mode == "asymmetric":
        source = position * under / over
    elif mode == "align_corners":
        source = position * (old - 1) / numpy.maximum(new - 1, 1)
    else:
        centre = (position + 0.5) * under
        if mode == "half_pixel_symmetric":
            centre = centre + (old * over - new * under) / 2
        source = centre / over - (0 if mode == "tf_half_pixel_for_nn" else 0.5)
        if mode == "pytorch_half_pixel":
            source = numpy.where(new > 1, source, 0)
    source = numpy.where(abs(over - under) > 0, source, position)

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
        found = [(numpy.where(goes_up.get(rounding, (part > 0) & (over < under)), below + 1, below), None)]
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
        dtype = place_type(call, stretch)
        position, old, new = np.arange(length, dtype=dtype), dtype.type(x.shape[axis]), dtype.type(length)
        parts = []
        for place, weight in samples(call, np, position, old, new, stretch):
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
