"""From a request's sizes to the table of numbers that its kernels read.

Which intermediates share memory is settled once per plan. A binding holds what follows from one set of sizes, with
addresses still relative, so that it serves any request of those sizes wherever its buffers are.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from inferloom.backends.lowering.program import Program
from inferloom.backends.lowering.views import Buffer
from inferloom.errors import ResourceExhaustedError
from inferloom.graph import sizes
from inferloom.graph.liveness import share_slots
from inferloom.graph.sizes import Known, Size

_REMEMBERED = 256
# No machine has this many bytes or the time for this much work, and kernels may multiply such counts a little.
_UNREACHABLE = 2**52


class Address(NamedTuple):
    buffer: Buffer
    # In elements.
    offset: Size = 0


class Count(NamedTuple):
    """A number of things to do. Unlike a stride, it may not wrap round."""

    size: Size


Argument = Size | Address | Count


@dataclass(frozen=True, eq=False)
class Binding:
    values: np.ndarray
    # The bytes that each slot of the arena needs, and the shape of each output.
    slots: tuple[int, ...]
    shapes: tuple[tuple[int, ...], ...]
    total_bytes: int


class Binder:
    """`rows` are the arguments of each launch, and lie end to end in a table."""

    def __init__(self, program: Program, rows: Sequence[Sequence[Argument]]) -> None:
        slots = _share_slots(program, rows)
        self._slots = [{_bytes(buffer) for buffer in slot} for slot in slots]
        self._shapes = [shape for _, shape in program.outputs.values()]
        outputs = [buffer for buffer, _ in program.outputs.values()]
        self._output_bytes = [_bytes(buffer) for buffer in outputs]
        homes = [[], *([buffer] for buffer in (*program.inputs.values(), *outputs)), *slots]
        home_of = {buffer: number for number, home in enumerate(homes) for buffer in home}

        arguments = [argument for row in rows for argument in row]
        self._counts = {each.size for each in arguments if isinstance(each, Count)}
        self._homes = np.array([home_of[each.buffer] if isinstance(each, Address) else 0 for each in arguments], int)
        entries = [_relative(argument) for argument in arguments]
        self._fixed = _words([entry if isinstance(entry, int) else 0 for entry in entries])
        self._places = np.array([place for place, entry in enumerate(entries) if not isinstance(entry, int)], int)
        varying = {entries[place]: None for place in self._places}
        numbers = {entry: number for number, entry in enumerate(varying)}
        self._varying, self._picks = list(varying), np.array([numbers[entries[place]] for place in self._places], int)
        everything = [*varying, *(size for each in (*self._slots, *self._shapes, self._output_bytes) for size in each)]
        self._symbols = tuple(sizes.symbols_of(everything))
        self._remembered = functools.lru_cache(_REMEMBERED)(self._bind)

    def bind(self, known: Known) -> Binding:
        return self._remembered(*[known[symbol] for symbol in self._symbols])

    def table(self, binding: Binding, addresses: Sequence[int]) -> np.ndarray:
        """The table for a request whose inputs, outputs and slots are at `addresses`, in that order."""
        return binding.values + np.array([0, *addresses], np.int64).take(self._homes)

    def spread(self, addresses: np.ndarray) -> np.ndarray:
        """What `table` adds to the values, for many requests, each with a row of `addresses`."""
        return np.concatenate([np.zeros((len(addresses), 1), np.int64), addresses], 1).take(self._homes, 1)

    @property
    def is_address(self) -> np.ndarray:
        """Which words of a table move with the request's buffers."""
        return self._homes > 0

    def _bind(self, *values: int) -> Binding:
        size = functools.partial(sizes.evaluate, known=dict(zip(self._symbols, values, strict=True)))
        slots = tuple(max(map(size, slot)) for slot in self._slots)
        total = sum(slots) + sum(map(size, self._output_bytes))
        if max([total, *map(size, self._counts)]) >= _UNREACHABLE:
            raise ResourceExhaustedError("these shapes need more memory or time than any machine has")
        table = self._fixed.copy()
        table[self._places] = _words([size(entry) for entry in self._varying])[self._picks]
        return Binding(table, slots, tuple(tuple(map(size, shape)) for shape in self._shapes), total)


def _bytes(buffer: Buffer) -> Size:
    return buffer.count * buffer.dtype.itemsize


def _relative(argument: Argument) -> Size:
    if isinstance(argument, Address):
        return argument.offset * argument.buffer.dtype.itemsize
    return argument.size if isinstance(argument, Count) else argument


def _words(values: list[int]) -> np.ndarray:
    """A stride may overflow along an axis of one element, where it is never used."""
    return np.array([value % 2**64 for value in values], np.uint64).view(np.int64)


def _share_slots(program: Program, rows: Sequence[Sequence[Argument]]) -> list[list[Buffer]]:
    """The intermediates, in sets whose members are never alive together."""
    outside = {*program.inputs.values(), *(buffer for buffer, _ in program.outputs.values())}
    used = [[each.buffer for each in row if isinstance(each, Address) and each.buffer not in outside] for row in rows]
    typical = functools.cache(sizes.typical)
    return share_slots(used, lambda buffer: typical(_bytes(buffer)))
