"""Between stages: learn sizes from the tensors that now exist, and check every guard that those sizes decide."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from inferloom.backends.base import Frame
from inferloom.backends.resident import Resident, on_host
from inferloom.errors import Error, InvalidArgumentError
from inferloom.graph import sizes
from inferloom.graph.facts import Fact, Guard, explain
from inferloom.graph.sizes import Atom, Known

_REMEMBERED = 1024


class UncoveredError(Error):
    """The request may be valid, but an optimised plan assumed something that does not hold for it."""


class ShapeGuard:
    """Takes from `waiting` the guards that it can decide, and adds to `defined` the symbols that it learns."""

    def __init__(self, tensors: Sequence[tuple[str, Fact]], defined: set[Atom], waiting: list[Guard]) -> None:
        self._tensors = [(name, known) for name, known in tensors if known.dtype is not None]
        for _, known in self._tensors:
            defined |= sizes.symbols_of(known.shape or ())
            if known.is_read and known.sizes is not None:
                defined |= sizes.symbols_of(known.sizes.flat)
        guards: dict[sizes.Size, Guard] = {}
        later = []
        for guard in waiting:
            if sizes.symbols_of([guard.condition]) <= defined:
                guards.setdefault(guard.condition, guard)
            else:
                later.append(guard)
        waiting[:] = later
        self._symbols = tuple(sizes.symbols_of(guards))
        self._guards = list(guards.values())
        self._learnt: dict[object, Known] = {}

    @functools.cached_property
    def _broken(self) -> Callable[..., Guard | None]:
        return functools.lru_cache(_REMEMBERED)(functools.partial(_first_broken, self._guards, self._symbols))

    def apply_first(self, frames: Sequence[Frame]) -> None:
        """For the guard of a plan's inputs. A frame that has the form of an earlier one takes that one's sizes."""
        for frame in frames:
            if (known := self._learnt.get(frame.form)) is not None:
                frame.sizes = known.copy()
                continue
            self.apply(frame)
            if frame.error is None and frame.form is not None and not any(each.is_read for _, each in self._tensors):
                if len(self._learnt) >= _REMEMBERED:
                    self._learnt.clear()
                self._learnt[frame.form] = frame.sizes.copy()

    def apply(self, frame: Frame) -> None:
        known = frame.sizes
        try:
            if not all(learn(expected, frame.tensors[name], known) for name, expected in self._tensors):
                frame.error = UncoveredError()
            elif self._symbols and (guard := self._broken(*[known[symbol] for symbol in self._symbols])):
                frame.error = _error(guard, known)
        except (Error, MemoryError) as error:  # Elements could not be fetched from their device.
            frame.fail(error)


def learn(expected: Fact, array: object, known: Known) -> bool:
    """Adds its sizes to `known`, and says whether `array` is what the plan was built for."""
    if not isinstance(array, np.ndarray | Resident) or array.dtype != expected.dtype:
        return False
    if expected.shape is None:
        return True
    if array.ndim != len(expected.shape):
        return False
    pairs = list(zip(expected.shape, array.shape, strict=True))
    if expected.is_read and expected.sizes is not None and array.size == expected.sizes.size:
        pairs += zip(expected.sizes.flat, on_host(array).ravel().tolist(), strict=True)
    for size, actual in pairs:
        symbol = None if isinstance(size, int) else sizes.as_symbol(size)
        if (known.setdefault(symbol, actual) if symbol else sizes.evaluate(size, known)) != actual:
            return False
    return True


def _first_broken(guards: list[Guard], symbols: tuple[Atom, ...], *values: int) -> Guard | None:
    known = dict(zip(symbols, values, strict=True))
    return next((guard for guard in guards if not sizes.evaluate(guard.condition, known)), None)


def _error(guard: Guard, known: Known) -> Error:
    if not guard.message:
        return UncoveredError()
    return InvalidArgumentError(f"{guard.layer}: {explain(guard.message, guard.details, known)}")
