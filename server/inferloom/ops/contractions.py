"""Operators that come down to matrix products: Einsum and the short-time Fourier transform."""

import re
from typing import Any, NamedTuple

import numpy as np

from inferloom.graph import sizes
from inferloom.graph.sizes import Shape, Size
from inferloom.ops.base import Call, Tensor, define, widened
from inferloom.ops.indexing import single

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class Equation(NamedTuple):
    """Every axis has a label. Those of an ellipsis count down to -1, and the others are the codes of their letters."""

    operands: list[list[int]]
    result: list[int]
    extents: dict[int, Size]


def equation(call: Call, *inputs: Tensor) -> Equation:
    problem: Any = ("its equation does not fit the shapes" + " {}" * len(inputs), *(each.shape for each in inputs))
    left, arrow, right = call["equation"].replace(" ", "").partition("->")

    def labels(text: str, rank: int | None, spare: int = 0) -> list[int]:
        match: Any = _TERM.fullmatch(text)
        call.require(int(match is not None), *problem)
        spare = spare if rank is None else rank - len(match[1] + match[3])
        call.require(int(rank is None or spare == 0 or (spare > 0 and bool(match[2]))), *problem)
        return [*map(ord, match[1]), *range(-spare if match[2] else 0, 0), *map(ord, match[3])]

    call.require(int(left.count(",") + 1 == len(inputs)), *problem)
    operands = [labels(text, len(each.shape)) for text, each in zip(left.split(","), inputs, strict=True)]
    extents: dict[int, Size] = {}
    for listed, each in zip(operands, inputs, strict=True):
        own = dict(zip(listed, each.shape, strict=True))
        call.same([own[label] for label in listed], each.shape, *problem)
        for label, size in own.items():
            (extents[label],) = call.broadcast((extents.get(label, 1),), (size,))
    used = [label for listed in operands for label in listed]
    result = sorted(label for label in extents if label < 0 or used.count(label) == 1)
    if arrow:
        result = labels(right, None, sum(label < 0 for label in extents))
        call.require(int(len(set(result)) == len(result) and set(result) <= extents.keys()), *problem)
    return Equation(operands, result, extents)


def _einsum_shape(call: Call, *inputs: Tensor) -> Shape:
    _, result, extents = equation(call, *inputs)
    return tuple(extents[label] for label in result)


def _einsum(call: Call, *inputs: np.ndarray) -> np.ndarray:
    operands, result, extents = equation(call, *inputs)
    number = list(extents).index
    arguments: list[Any] = []
    for array, labels in zip(inputs, operands, strict=True):
        shape: Any = [extents[label] for label in labels]
        arguments += [np.broadcast_to(widened(array), shape), list(map(number, labels))]
    return np.asarray(np.einsum(*arguments, list(map(number, result)), optimize=True)).astype(inputs[0].dtype)


def parts_of(signal: Tensor) -> Any:
    """How many numbers make one sample. PyTorch's exporter leaves that axis out for a real signal."""
    return (*signal.shape, 1)[2] if len(signal.shape) in (2, 3) else 0


def framing(call: Call, signal: Tensor, step: Tensor, window: Tensor = None, length: Tensor = None) -> tuple[Any, Any]:
    """The distance between the frames of a transform, and their length."""
    is_signal = sizes.either(sizes.equal(parts_of(signal), 1), sizes.equal(parts_of(signal), 2))
    call.require(is_signal, "its signal has shape {}; expected [batch, samples, 1 or 2]", signal.shape)
    single(call, step, "frame step")
    single(call, length, "frame length")
    (hop,) = call.sizes(step)
    span = (
        call.sizes(length)[0]
        if length is not None
        else signal.shape[1]
        if window is None
        else sizes.product(window.shape)
    )
    if window is not None:
        call.same(window.shape, (span,), "a window of shape {} does not fit frames of {}", window.shape, span)
    fits = sizes.both(sizes.both(sizes.less(0, hop), sizes.less(0, span)), sizes.at_most(span, signal.shape[1]))
    call.require(fits, "frames of {} in steps of {} do not fit shape {}", span, hop, signal.shape)
    return hop, span


def _transform_shape(call: Call, signal: Tensor, *arguments: Tensor) -> Shape:
    hop, span = framing(call, signal, *arguments)
    bins = sizes.floor_divide(span, 2) + 1 if call["onesided"] else span
    return signal.shape[0], sizes.floor_divide(signal.shape[1] - span, hop) + 1, bins, 2


def _transform(call: Call, signal: np.ndarray, step: np.ndarray, window: Any = None, length: Any = None) -> np.ndarray:
    hop, span = framing(call, signal, step, window, length)
    bins: Any = _transform_shape(call, signal, step, window, length)[2]
    samples = np.atleast_3d(signal).astype(np.float64) @ np.array([1, 1j])[: parts_of(signal)]
    frames = np.lib.stride_tricks.sliding_window_view(samples, span, 1)[:, ::hop]
    spectrum = np.fft.fft(frames if window is None else frames * window.astype(np.float64))[..., :bins]
    return np.stack([spectrum.real, spectrum.imag], -1).astype(signal.dtype)


define("Einsum", _einsum, _einsum_shape)
define("STFT", _transform, _transform_shape)
