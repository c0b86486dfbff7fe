"""Computes a plugin's loop description with NumPy, so that it needs no second definition for the reference back end."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from inferloom.backends.lowering import terms
from inferloom.backends.lowering.terms import Term
from inferloom.ops.pointwise import erf

# A reduction is taken in pieces of about this many elements.
_PIECE = 2**22


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "divide": _divide,
    "negate": np.negative,
    "at_most": np.less_equal,
    "both": np.logical_and,
    "either": np.logical_or,
    "pow": np.power,
    "erf": erf,
}


def evaluate(term: Term, shape: tuple[int, ...]) -> np.ndarray:
    """`term` at every position of `shape`. Its sizes are numbers, and its buffers hold dense arrays in C order."""
    if 0 in shape:
        return np.empty(shape, term.dtype)
    positions = dict(enumerate(np.indices(shape, sparse=True)))
    return np.broadcast_to(_Place(positions, shape, {}).value(term), shape).copy()


class _Place:
    """All the positions of some loops at once. Each reduction puts an axis in front of those that there are."""

    def __init__(self, positions: Mapping[int, np.ndarray], shape: tuple[int, ...], known: dict[Term, Any]) -> None:
        self._positions, self._rank, self._known = positions, len(shape), known
        self._shape = shape

    def value(self, term: Term) -> np.ndarray:
        if term not in self._known:
            self._known[term] = np.asarray(self._compute(term)).astype(term.dtype, copy=False)
        return self._known[term]

    def _compute(self, term: Term) -> Any:
        match term:
            case terms.Constant():
                return term.value
            case terms.SizeOf():
                return term.size
            case terms.Position():
                return self._positions[term.axis]
            case terms.Load():
                return self._load(term)
            case terms.Reduce():
                return self._reduce(term)
        parts = [self.value(part) for part in term.parts]
        if isinstance(term, terms.Convert):
            return parts[0].astype(term.target)
        if isinstance(term, terms.Check):
            holds, *details = np.broadcast_arrays(*parts)
            if not holds.all():
                raise ValueError(term.message.format(*(each[~holds][0] for each in details)))
            return parts[0]
        assert isinstance(term, terms.Apply)
        return (_FUNCTIONS.get(term.function) or getattr(np, term.function))(*parts)

    def _load(self, term: terms.Load) -> Any:
        this: Any = term
        place = this.offset + sum(self._positions[axis] * stride for axis, stride in this.strides.items())
        place = place + (0 if term.shift is None else self.value(term.shift))
        inside = True if term.guard is None else self.value(term.guard)
        flat = this.buffer.constant.reshape(-1)
        return np.where(inside, flat[np.where(inside, place, 0)].astype(term.dtype), 0) if flat.size else 0

    def _reduce(self, term: terms.Reduce) -> Any:
        ((axis, count),) = term.extents.items()
        assert isinstance(count, int)
        combine, total = getattr(np, term.function), self.value(term.start)
        step = max(1, _PIECE // math.prod(self._positions[each].size for each in term.axes))
        for start in range(0, count, step):
            piece = np.arange(start, min(start + step, count)).reshape(-1, *[1] * self._rank)
            inner = _Place({**self._positions, axis: piece}, (len(piece), *self._shape), dict(self._known))
            values, _ = np.broadcast_arrays(inner.value(term.body), piece)
            total = combine(total, combine.reduce(values, 0, np.float64 if term.dtype.kind == "f" else term.dtype))
        return total
