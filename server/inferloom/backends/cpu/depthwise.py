"""The kernel for a depthwise convolution. Neighbouring results share their inputs, which are loaded once for all.

for each strip of results along the last axis       a unit
    find the pixels under its windows
    for each chunk of channels
        for each vector of those
            for each line of the window: hold its weights, and add each pixel to the results that read it
        for each result of the strip: the epilogue, and the store
"""

import functools
import math
import operator

import numpy as np

from inferloom.backends.cpu.abi import Generator, Kernel
from inferloom.backends.cpu.builder import F32, POINTER, Type, Value, divide_up
from inferloom.backends.cpu.elements import Place
from inferloom.backends.cpu.target import Target
from inferloom.backends.lowering.binding import Address
from inferloom.backends.lowering.launches import Depthwise, Launch
from inferloom.backends.lowering.terms import FLOAT32, INDEX, Accumulator, Reduce, load, substituted, walk
from inferloom.backends.lowering.views import View
from inferloom.graph import sizes

# The results of a strip, the weights that are held and one pixel fill 16 registers.
_STRIP, _HELD_TAPS = 8, 7
_CHUNK = 256
# A line of the window is written out in full.
_LONGEST_LINE = 32
# What one of its multiply-adds costs, as those of a matrix product.
_TAP_WORK = 4
_UNSIGNED = Type("u", 64)


def depthwise_kernel(launch: Launch, target: Target) -> Kernel | None:
    reductions = [each for each in walk(launch.term) if isinstance(each, Reduce)]
    if len(reductions) != 1 or not isinstance(core := reductions[0], Depthwise):
        return None
    shape, last = (*core.image.shape[:2], *(each.length for each in core.window)), core.window[-1]
    is_float = core.image.dtype == core.weights.dtype == FLOAT32
    if not is_float or launch.target.shape != shape or not 1 < last.taps <= _LONGEST_LINE or last.length == 1:
        return None
    return _Depthwise(launch, core, target).write()


class _Depthwise(Generator):
    def __init__(self, launch: Launch, core: Depthwise, target: Target) -> None:
        super().__init__(target)
        self._launch, self._core, self._last = launch, core, len(launch.target.shape) - 1
        self._channels, self._vector = sizes.typical(launch.target.shape[1]), F32.by(target.lanes())
        *outer, self._slide = core.window
        self._lines = {axis: slide.taps for axis, slide in enumerate(outer, 2)}
        # For each pixel of a line that a strip reads, by its distance from the first: the results and their taps.
        self._readers: dict[int, list[tuple[int, int]]] = {}
        for result, tap in np.ndindex(_STRIP, self._slide.taps):
            self._readers.setdefault(result * self._slide.stride + tap * self._slide.dilation, []).append((result, tap))
        self._readers = dict(sorted(self._readers.items()))
        self._pixels = self.scratch(math.prod(self._lines.values()) * len(self._readers), INDEX)
        self._sums = self.scratch(_STRIP * _CHUNK, FLOAT32)
        self._padding = Address(View.of(np.zeros(self._channels, FLOAT32), None).buffer)

    def write(self) -> Kernel:
        code, shape, last = self.code, self._launch.target.shape, self._last
        outer = {axis: size for axis, size in enumerate(shape) if axis not in (1, last)}
        for request, first, stop in self.spans(*self.share(self.units)):
            width = code.value(request.size(shape[last]))
            for line, low, high in self.runs(first, stop, divide_up(width, _STRIP)):
                for left in code.range(low * _STRIP, high * _STRIP, _STRIP):
                    strip = Place(code, request, self._vector.lanes).located(line, outer).at({last: left})
                    self._find_pixels(strip)
                    for start in code.range(0, self._channels, _CHUNK):
                        end = code.minimum(start + _CHUNK, self._channels)
                        for piece in strip.vectors(1, start, end, self._channels):
                            self._convolve(piece, self._sums.at(piece.position[1] - start, F32))
                        self._store(strip, code.minimum(width - left, _STRIP), start, end)
        units = sizes.product(outer.values()) * sizes.ceiling_divide(shape[last], _STRIP)
        work = sizes.product(shape) * (math.prod(self._core.extents.values()) * _TAP_WORK)
        return self.finish(f"{self._launch.name} (depthwise)", units, work)

    def _find_pixels(self, strip: Place) -> None:
        code, request, x, pointer = self.code, strip.request, self._core.image, self.code.variable(self._pixels)
        window = dict(enumerate(self._core.window, 2))
        corner = {
            axis: strip.position[axis] * each.stride - code.value(request.size(each.before))
            for axis, each in window.items()
        }
        for taps in strip.nest(self._lines, unrolls=False):
            line = {axis: corner[axis] + taps.position[axis] * window[axis].dilation for axis in self._lines}
            for distance in self._readers:
                at = line | {self._last: corner[self._last] + distance}
                # Without a sign, a place before the first is far beyond the last.
                inside = (at[axis].to(_UNSIGNED) < code.value(request.size(x.shape[axis])).to(_UNSIGNED) for axis in at)
                pixel = strip.at(at).address(load(x, [0, None, *at]))
                pointer.value.store(
                    code.select(functools.reduce(operator.and_, inside), pixel, request.pointer(self._padding))
                )
                pointer.value = pointer.value.at(1)

    def _convolve(self, piece: Place, sums: Value) -> None:
        code, channel, taps = self.code, piece.position[1], self._slide.taps
        totals = [code.variable(0, self._vector) for _ in range(_STRIP)]
        weights = piece.address(load(self._core.weights, [1, *[None] * self._last]))

        for line in code.range(0, math.prod(self._lines.values())):
            pixels = self._pixels.at(line * len(self._readers))
            for first in range(0, taps, _HELD_TAPS):
                held = {
                    tap: weights.at((line * taps + tap) * self._channels, F32).load(self._vector, piece.mask)
                    for tap in range(first, min(first + _HELD_TAPS, taps))
                }
                for number, readers in enumerate(self._readers.values()):
                    x = pixels.at(number).load(POINTER).at(channel, F32).load(self._vector, piece.mask)
                    for result, tap in (each for each in readers if each[1] in held):
                        totals[result].value = code.multiply_add(x, held[tap], totals[result].value)
        for result, total in enumerate(totals):
            sums.at(result * _CHUNK, F32).store(total.value)

    def _store(self, strip: Place, count: Value, start: Value, end: Value) -> None:
        result = Accumulator(FLOAT32, axes=range(self._last + 1))
        term = substituted(self._launch.term, self._core, result)
        for number in self.code.range(0, count):
            pixel = strip.at({self._last: strip.position[self._last] + number})
            pixel.hoist(term, [1])
            for piece in pixel.vectors(1, start, end, self._channels):
                sums = self._sums.at(number * _CHUNK + piece.position[1] - start, F32).load(self._vector)
                piece.at({}, {result: sums}).store(load(self._launch.target), term)
