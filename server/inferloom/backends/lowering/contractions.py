"""Lowerings of Einsum and the short-time Fourier transform, as matrix products."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from inferloom.backends.lowering.base import Kind, Site, lowers
from inferloom.backends.lowering.launches import Product
from inferloom.backends.lowering.terms import Accumulator, Reduce, Term, load, working_type
from inferloom.backends.lowering.views import View
from inferloom.graph import sizes
from inferloom.graph.sizes import Size
from inferloom.ops.base import Call
from inferloom.ops.contractions import equation, framing, parts_of

# The matrix of a transform grows with the square of this.
_LONGEST_FRAME = 2048


def multiplied(site: Site, a: View, b: View, dtype: np.dtype) -> View:
    """[*batch, *rows, groups * depth] by [*batch, groups, depth, columns], as [*batch, *rows, groups * columns]."""
    *batch, groups, depth, columns = b.shape
    column = len(a.shape) - 1
    result = Accumulator(working_type(b.dtype), axes=range(column + 1))
    rows = load(site.adjacent(a, -1, site.operand_type), [*range(column), None])
    product = Product(result, rows, {}, depth, b, len(batch), column)
    return site.store(View.dense(dtype, (*a.shape[:-1], groups * columns)), result, site.call.name, product)


class _Operand(NamedTuple):
    """A tensor whose axes have distinct labels."""

    view: View
    labels: list[int]

    def along(self, labels: Sequence[int]) -> View:
        return self.view.transposed([self.labels.index(label) for label in labels])


def _operand(view: View, labels: list[int], extents: dict[int, Size]) -> _Operand:
    strides: dict[int, Size] = {}
    for label, stride in zip(labels, view.broadcast(tuple(extents[label] for label in labels)).strides, strict=True):
        strides[label] = strides.get(label, 0) + stride
    return _Operand(
        View(view.buffer, tuple(extents[label] for label in strides), tuple(strides.values()), view.offset), [*strides]
    )


def _by_loops(site: Site, operands: Sequence[_Operand], kept: list[int], extents: dict[int, Size]) -> _Operand:
    labels = list(dict.fromkeys([*kept, *(label for each in operands for label in each.labels)]))
    factors: list[Term] = [load(each.view, [labels.index(label) for label in each.labels]) for each in operands]
    term = functools.reduce(operator.mul, factors)
    if summed := {axis: extents[label] for axis, label in enumerate(labels) if axis >= len(kept)}:
        term = Reduce("add", 0, summed, term)
    return _Operand(site.store(View.dense(site.dtype, tuple(extents[label] for label in kept)), term, "Einsum"), kept)


def _contracted(site: Site, a: _Operand, b: _Operand, needed: list[int], extents: dict[int, Size]) -> _Operand:
    shared = [label for label in a.labels if label in b.labels]
    batch, summed = ([label for label in shared if (label in needed) == stays] for stays in (True, False))
    rows, columns = ([label for label in each.labels if label not in shared] for each in (a, b))
    if not summed or not (rows and columns) or site.dtype.kind in "iu":
        return _by_loops(site, [a, b], [label for label in needed if label in a.labels + b.labels], extents)
    outer, shape = ([extents[label] for label in labels] for labels in (batch, batch + rows))
    depth, width = (sizes.product(extents[label] for label in labels) for labels in (summed, columns))
    left = site.reshaped(a.along(batch + rows + summed), (*shape, depth))
    right = site.reshaped(b.along(batch + summed + columns), (*outer, 1, depth, width))
    result = site.reshaped(multiplied(site, left, right, site.dtype), (*shape, *(extents[label] for label in columns)))
    return _Operand(result, batch + rows + columns)


@lowers(Kind.WHOLE, "Einsum")
def _einsum(site: Site) -> View:
    labels, result, extents = equation(site.call, *site.inputs)
    operands = [_operand(site.view(slot), each, extents) for slot, each in enumerate(labels)]
    for slot, operand in enumerate(operands):
        elsewhere = {*result, *(label for other in labels[:slot] + labels[slot + 1 :] for label in other)}
        if not elsewhere.issuperset(operand.labels):
            operands[slot] = _by_loops(
                site, [operand], [label for label in operand.labels if label in elsewhere], extents
            )
    total, *rest = operands
    while rest:
        operand = rest.pop(0)
        needed = list(dict.fromkeys([*result, *(label for each in rest for label in each.labels)]))
        total = _contracted(site, total, operand, needed, extents)
    y = total.along(result)
    return y if y.dtype == site.dtype else site.copy(y, None, site.dtype)


def _transform_refusal(call: Call, signal: Any, *arguments: Any) -> str | None:
    span = framing(call, signal, *arguments)[1]
    if not isinstance(span, int) or not isinstance(parts_of(signal), int):
        return "the length of its frames, or whether they are complex, depends on the request"
    return f"its frames are longer than {_LONGEST_FRAME}" if span > _LONGEST_FRAME else None


@lowers(Kind.WHOLE, "STFT", refusal=_transform_refusal)
def _transform(site: Site) -> View:
    signal, (hop, span), dtype = site.view(0), framing(site.call, *site.inputs), working_type(site.dtype)
    batch, count, bins, _ = site.shape
    parts = parts_of(signal)
    first, second, third = (*signal.strides, 1)[:3]
    frames = View(signal.buffer, (batch, count, span, parts), (first, second * hop, second, third), signal.offset)
    if site.has(2):
        frames = site.store(View.dense(dtype, frames.shape), load(frames) * load(site.view(2), [2]), "window")
    waves = np.fft.fft(np.eye(span))[:, None, : sizes.typical(bins)] * np.array([[1], [1j]])[:parts]
    matrix = np.stack([waves.real, waves.imag], -1).astype(dtype).reshape(1, span * parts, -1)
    rows = site.reshaped(frames, (batch, count, span * parts))
    return site.reshaped(
        multiplied(site, rows, View.of(matrix, ("Fourier", site.dtype.name, parts)), site.dtype), site.shape
    )
