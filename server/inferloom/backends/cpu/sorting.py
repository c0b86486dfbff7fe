"""The kernel for a ranking. A unit is a line.

until every key has been seen
    collect the keys that are above the bar, until the room for them is full
    sort them: a byte at a time from the lowest, or if they are few by counting those that come before each
    keep the best; if there are enough of them, the last sets the bar
"""

from typing import NamedTuple

import numpy as np

from inferloom.backends.cpu.abi import Generator, Kernel
from inferloom.backends.cpu.builder import BOOL, I32, I64, Function, Type, Value
from inferloom.backends.cpu.elements import Place
from inferloom.backends.cpu.functions import type_of
from inferloom.backends.cpu.target import Target
from inferloom.backends.lowering.launches import Ranking
from inferloom.backends.lowering.terms import INDEX, load
from inferloom.backends.lowering.views import View
from inferloom.graph import sizes

_DIGITS = 256
# Up to this many keys, comparing every pair is quicker than going through the digits.
_FEW_KEYS = 96
# How many more than twice the count are collected between sorts, and how many vectors are passed over at once.
_SPARE_ROOM, _STRIDE = 24, 4
# What sorting costs for each key, and for each line, as multiply-adds.
_KEY_WORK, _LINE_WORK = 256, 20_000


class _Keys(NamedTuple):
    """As unsigned numbers that rise as keys fall, and where each came from."""

    codes: Value
    positions: Value


def sorting_kernel(name: str, ranking: Ranking, target: Target) -> Kernel:
    generator, lanes = Generator(target), target.lanes()
    code, key, (*shape, count) = generator.code, ranking.key, ranking.places.shape
    lines, line_axes = dict(enumerate(shape)), [*range(len(shape)), None]
    code_type = Type("u", max(8 * key.dtype.itemsize, 32))
    full = sizes.minimum(ranking.size, 2 * count + _SPARE_ROOM)
    # A vector of keys is collected whole, so it may pass the mark, and the last is then read whole.
    rooms = [View.dense(each, (*shape, full + 2 * lanes)) for each in (np.dtype(f"u{code_type.bits // 8}"), INDEX) * 2]
    tallies = generator.scratch(_DIGITS * code_type.bits // 8, INDEX)

    for request, first, stop in generator.spans(*generator.share(generator.units)):
        size, wanted = request.size(ranking.size), request.size(count)
        for index in code.range(first, stop):
            line = Place(code, request, lanes).located(index, lines)
            line.hoist(key, [ranking.axis])
            addresses = [line.address(load(room, line_axes)) for room in rooms]
            held, spare = _Keys(*addresses[:2]), _Keys(*addresses[2:])
            seen, filled, is_open = code.variable(0), code.variable(0), code.variable(ranking.least is None, BOOL)
            bar = code.variable(0 if ranking.least is None else line.value(ranking.least), type_of(key.dtype))
            with code.loop() as rounds:
                rounds.leave_unless(seen.value < size)
                with code.loop() as collecting:
                    with code.when(~is_open.value):
                        seen.value = _passed_over(line, ranking, seen.value, bar.value)
                    collecting.leave_unless(((start := seen.value) < size) & (filled.value < request.size(full)))
                    exists = line.first_lanes(code.minimum(size - start, lanes))
                    keys = line.vector(ranking.axis, start, exists).value(key).splat(lanes)
                    passes = ((keys > bar.value) | is_open.value) & exists
                    with code.when(code.any(passes)):
                        codes = _coded(keys, code_type)
                        for lane in range(lanes):
                            held.codes.at(filled.value, code_type).store(codes.lane(lane))
                            held.positions.at(filled.value).store(start + lane)
                            filled.value += passes.lane(lane).to(I64)
                    seen.value = start + lanes
                with code.when(filled.value <= _FEW_KEYS):
                    _sort_few(line, held, spare, filled.value, code_type)
                with code.when(filled.value > _FEW_KEYS):
                    _sort(code, held, spare, filled.value, code_type, tallies)
                with code.when(filled.value >= wanted):
                    filled.value, is_open.value = wanted, False
                    bar.value = line.at({ranking.axis: held.positions.at(wanted - 1).load()}).value(key)
            places = line.address(load(ranking.places, line_axes))
            for place in code.range(0, filled.value):
                places.at(place).store(held.positions.at(place).load())
    units = sizes.product(shape) * sizes.minimum(count, 1)
    return generator.finish(name, units, units * (ranking.size * _KEY_WORK + _LINE_WORK))


def _passed_over(line: Place, ranking: Ranking, start: Value, bar: Value) -> Value:
    """Where the keys from `start` on come near the end, or near one that is above the bar."""
    code, wide = line.code, line.at({})
    wide.lanes *= _STRIDE
    seen = code.variable(start)
    with code.loop() as loop:
        loop.leave_unless(seen.value + wide.lanes <= line.request.size(ranking.size))
        loop.leave_unless(~code.any(wide.vector(ranking.axis, seen.value, None).value(ranking.key) > bar))
        seen.value += wide.lanes
    return seen.value


def _coded(keys: Value, code_type: Type) -> Value:
    if keys.type.kind != "f":
        return ~keys.to(code_type) ^ (keys.type.kind == "i") << code_type.bits - 1
    # Adding zero makes the two zeros one.
    bits = (keys + 0.0).viewed(Type("i", code_type.bits))
    return keys.function.select(bits < 0, bits, bits ^ 2 ** (code_type.bits - 1) - 1).to(code_type)


def _sort_few(line: Place, held: _Keys, spare: _Keys, count: Value, code_type: Type) -> None:
    code, lanes = line.code, line.lanes
    for start in code.range(0, count, lanes):
        own, before = held.codes.at(start, code_type).load(code_type.by(lanes)), code.variable(0, I32.by(lanes))
        numbers = code.value(list(range(lanes)), I32) + start.to(I32)
        for index in code.range(0, count):
            other = held.codes.at(index, code_type).load(code_type)
            before.value += ((other < own) | (other.equals(own) & (index.to(I32) < numbers))).to(I32)
        for index in code.range(start, code.minimum(start + lanes, count)):
            _move(held, index, spare, before.value.lane(index - start).to(I64), code_type)
    for index in code.range(0, count):
        _move(spare, index, held, index, code_type)


def _move(source: _Keys, index: Value, target: _Keys, place: Value, code_type: Type) -> None:
    target.codes.at(place, code_type).store(source.codes.at(index, code_type).load(code_type))
    target.positions.at(place).store(source.positions.at(index).load())


def _sort(code: Function, held: _Keys, spare: _Keys, count: Value, code_type: Type, tallies: Value) -> None:
    """The passes go to and fro, and being even in number they end in `held`."""
    passes = range(code_type.bits // 8)

    def tally(number: Value, byte: int) -> Value:
        return tallies.at(((number >> 8 * byte) & 255).to(I64) + byte * _DIGITS)

    for digit in code.range(0, len(passes) * _DIGITS):
        tallies.at(digit).store(0)
    for index in code.range(0, count):
        number = held.codes.at(index, code_type).load(code_type)
        for cell in (tally(number, byte) for byte in passes):
            cell.store(cell.load() + 1)
    totals = [code.variable(0) for _ in passes]
    for digit in code.range(0, _DIGITS):
        for byte, total in enumerate(totals):
            cell = tallies.at(digit + byte * _DIGITS)
            before, total.value = total.value, total.value + cell.load()
            cell.store(before)
    for byte in passes:
        for index in code.range(0, count):
            cell = tally(held.codes.at(index, code_type).load(code_type), byte)
            cell.store((place := cell.load()) + 1)
            _move(held, index, spare, place, code_type)
        held, spare = spare, held
