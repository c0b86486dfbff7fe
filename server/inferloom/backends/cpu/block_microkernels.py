"""The microkernels for block-quantised weights. Each takes some rows through one panel of lowering/blocks.py.

In floating point, a weight is made as code * scale - zero * scale, and a result is one chain of multiply-adds in the
order of the depth. So a few rows, for which weights are made in registers, get the bits that many rows get from
`unpack` and the ordinary microkernels.

With 8-bit activations a row is, for each block, its bytes, their scale, and what the zero point takes off their sum.
The sums over a block are exact integers.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from inferloom.backends.cpu.builder import BYTE, F32, I32, I64, POINTER, Function, Integer, Module, Type, Value
from inferloom.backends.cpu.functions import stored_type, unpacked
from inferloom.backends.cpu.microkernels import LINE_BYTES, dot_bytes, multiply_bytes, multiply_shorts
from inferloom.backends.cpu.target import Target
from inferloom.backends.cpu.tiles import Tiles
from inferloom.backends.lowering.launches import PANEL

_U32, _I16 = Type("u", 32), Type("i", 16)
# Products of four bits by eight can be summed in 16 bits over this much depth.
_SHORT_RUN = 32
_AHEAD_BYTES = 4096


class Panel(NamedTuple):
    """Where a panel's weights start, or those of some of its lines from some block on."""

    codes: Value
    scales: Value
    zeros: Value


class BlockTiles(NamedTuple):
    target: Target
    bits: int
    block: int
    scales: np.dtype
    # The type of the zero points, or else the one that all share.
    zeros: np.dtype | None
    zero: float
    codebook: tuple[float, ...]
    rounds_activations: bool

    @property
    def rows(self) -> int:
        return 8 if self.rounds_activations and self.target.vector_bits == 512 else 4

    @property
    def words(self) -> int:
        """In one block."""
        return self.block * self.bits // 32

    @property
    def unpacked_width(self) -> int:
        return self.target.lanes() * self.target.tile_vectors

    def moved(self, panel: Panel, block: Integer, line: Integer = 0) -> Panel:
        place = block * PANEL + line
        zeros = panel.zeros if self.zeros is None else panel.zeros.at(place, stored_type(self.zeros))
        codes = panel.codes.at(block * (self.words * PANEL) + line, _U32)
        return Panel(codes, panel.scales.at(place, stored_type(self.scales)), zeros)

    def names(self) -> list[str]:
        return [*(f"tile_{rows + 1}" for rows in range(self.rows)), *["unpack"] * (not self.rounds_activations)]

    def source(self) -> str:
        module = Module()
        for rows, name in enumerate(self.names(), 1):
            tile = _Tile(self, module.function(name, *[POINTER] * 5, I64), rows)
            (tile.unpack if rows > self.rows else tile.in_bytes if self.rounds_activations else tile.in_floats)()
        return str(module)

    def multiply(self, table: Value, height: Value, rows: Value, panel: Panel, blocks: Integer, sums: Value) -> None:
        """`rows` are pointers, and `sums` become [height, 64]."""
        table.function.call(table.at(height - 1).load(POINTER), None, *panel, rows, sums, blocks)

    def unpack(self, table: Value, panel: Panel, blocks: Integer, weights: Value) -> None:
        """`weights` become [depth, unpacked width]."""
        table.function.call(table.at(self.rows).load(POINTER), None, *panel, weights, weights, blocks)


# A library of microkernels, which every network shares.
Microkernels = Tiles | BlockTiles


class _Tile:
    def __init__(self, tiles: BlockTiles, code: Function, rows: int) -> None:
        self._tiles, self._code, self._rows, self._lanes = tiles, code, rows, tiles.target.lanes()
        self._panel, (self._pointers, self._result, self._blocks) = Panel(*code.parameters[:3]), code.parameters[3:]
        self._vector = F32.by(self._lanes)

    def unpack(self) -> None:
        width, target = self._tiles.unpacked_width, self._code.variable(self._result)
        for _, weights in self._weights(self._panel, width // self._lanes):
            for number, weight in enumerate(weights):
                target.value.at(number * self._lanes, F32).store(weight)
            target.value = target.value.at(width, F32)

    def in_floats(self) -> None:
        code, vectors = self._code, min(4 if self._rows == 1 else self._tiles.target.tile_vectors, PANEL // self._lanes)
        rows = [self._pointers.at(row).load(POINTER) for row in range(self._rows)]
        for line in code.range(0, PANEL, vectors * self._lanes):
            totals = [[code.variable(0, self._vector) for _ in range(vectors)] for _ in rows]
            for k, weights in self._weights(self._tiles.moved(self._panel, 0, line), vectors):
                for row, own in zip(rows, totals, strict=True):
                    factor = row.at(k, F32).load(F32)
                    for weight, total in zip(weights, own, strict=True):
                        total.value = code.multiply_add(factor, weight, total.value)
            for number, own in enumerate(totals):
                for vector, total in enumerate(own):
                    self._home(number, line, vector).store(total.value)

    def in_bytes(self) -> None:
        code, tiles, lanes = self._code, self._tiles, self._lanes
        # Without VNNI a code of eight bits is taken as two of four, whose products cannot overflow.
        planes = 2 if tiles.bits == 8 and not tiles.target.multiplies_bytes else 1
        most = max(2 * tiles.rows // (self._rows * planes), 1)
        vectors, run = min(1 << most.bit_length() - 1, PANEL // lanes), math.gcd(tiles.block, _SHORT_RUN)
        cells = [(row, vector) for row in range(self._rows) for vector in range(vectors)]
        rows = [self._pointers.at(row).load(POINTER) for row in range(self._rows)]
        for line in code.range(0, PANEL, vectors * lanes):
            for row, vector in cells:
                self._home(row, line, vector).store(code.value(0, self._vector))
            for block in code.range(0, self._blocks):
                panel = tiles.moved(self._panel, block, line)
                records = [row.at(block * (tiles.block + 8), BYTE) for row in rows]
                sums = {cell: code.variable(0, I32.by(lanes)) for cell in cells}
                for start in [0] if run == tiles.block else code.range(0, tiles.block, run):
                    codes = panel.codes.at(start * tiles.bits // 32 * PANEL, _U32)
                    found = self._run([each.at(start, BYTE) for each in records], codes, run, vectors, planes)
                    for cell, total in sums.items():
                        total.value += found[cell]
                scales, zeros = self._parameters(panel, vectors)
                for row, vector in cells:
                    scale, taken = (records[row].at(tiles.block + at, BYTE).load(F32) for at in (0, 4))
                    exact = sums[row, vector].value.to(F32)
                    exact = exact + taken if tiles.zeros is None else code.multiply_add(zeros[vector], taken, exact)
                    home = self._home(row, line, vector)
                    home.store(code.multiply_add(exact * scales[vector], scale, home.load(self._vector)))

    def _run(
        self, rows: list[Value], codes: Value, depth: int, vectors: int, planes: int
    ) -> dict[tuple[int, int], Value]:
        """The exact sums over a short stretch of the depth."""
        code, tiles, lanes = self._code, self._tiles, self._lanes
        has_vnni, steps_in_word = tiles.target.multiplies_bytes, 8 // tiles.bits
        zero = code.value(0, I32.by(lanes) if has_vnni else _I16.by(2 * lanes))
        sums = {(r, v, p): zero for r in range(len(rows)) for v in range(vectors) for p in range(planes)}
        for step in range(depth // 4):
            if step % steps_in_word == 0:
                words = self._words(codes, step // steps_in_word, vectors)
            if tiles.bits == 4:
                operands = [[_half(word, step % 2)] for word in words]
            else:
                operands = [[word] if has_vnni else [_half(word, 0), _half(word, 1)] for word in words]
            factors = (row.at(step, I32).load(I32).splat(lanes) for row in rows)
            for r, factor in enumerate(factors):
                for v, p in np.ndindex(vectors, planes):
                    total, operand = sums[r, v, p], operands[v][p]
                    sums[r, v, p] = (
                        dot_bytes(total, operand, factor)
                        if has_vnni
                        else _settled(total + multiply_bytes(operand, factor))
                    )
        if not has_vnni:
            sums = {cell: multiply_shorts(each, code.value(16 ** cell[2], each.type)) for cell, each in sums.items()}
        return {(r, v): each + sums[r, v, 1] if planes > 1 else each for (r, v, p), each in sums.items() if p == 0}

    def _weights(self, first: Panel, vectors: int) -> Iterator[tuple[Value, list[Value]]]:
        """Each place along the depth, with its weights."""
        code, tiles, per_word = self._code, self._tiles, 32 // self._tiles.bits
        for block in code.range(0, self._blocks):
            panel = tiles.moved(first, block)
            scales, zeros = self._parameters(panel, vectors)
            offsets = [-(zero * scale) for zero, scale in zip(zeros, scales, strict=True)]
            for number in code.range(0, tiles.words):
                words = self._words(panel.codes, number, vectors)
                for place in range(per_word):
                    if place % 4 == 0:
                        quads = [_half(word, place // 4) for word in words] if tiles.bits == 4 else words
                    codes = [_byte(quad, place % 4) for quad in quads]
                    if tiles.codebook:
                        weights = [self._looked_up(each) * scale for each, scale in zip(codes, scales, strict=True)]
                    else:
                        weights = list(map(code.multiply_add, (each.to(F32) for each in codes), scales, offsets))
                    yield block * tiles.block + number * per_word + place, weights

    def _words(self, codes: Value, number: Integer, vectors: int) -> list[Value]:
        row = codes.at(number * PANEL, _U32)
        for start in range(0, vectors * self._lanes * 4, LINE_BYTES):
            row.at(_AHEAD_BYTES + start, BYTE).prefetch(1)
        return [row.at(vector * self._lanes, _U32).load(_U32.by(self._lanes)) for vector in range(vectors)]

    def _parameters(self, panel: Panel, vectors: int) -> tuple[list[Value], list[Value]]:
        def read(start: Value, dtype: np.dtype) -> list[Value]:
            stored = stored_type(dtype).by(self._lanes)
            for at in range(0, vectors * self._lanes * dtype.itemsize, LINE_BYTES):
                start.at(_AHEAD_BYTES // 4 + at, BYTE).prefetch(1)
            return [unpacked(start.at(v * self._lanes, stored).load(stored), dtype).to(F32) for v in range(vectors)]

        tiles = self._tiles
        zeros = (
            [self._code.value(tiles.zero, self._vector)] * vectors
            if tiles.zeros is None
            else read(panel.zeros, tiles.zeros)
        )
        return read(panel.scales, tiles.scales), zeros

    def _looked_up(self, codes: Value) -> Value:
        code, numbers, lanes = self._code, list(self._tiles.codebook), self._lanes
        if lanes == 16:
            found: Value = code.call("llvm.x86.avx512.permvar.sf.512", self._vector, code.value(numbers, F32), codes)
            return found
        if lanes == 8:
            low, high = (
                code.call("llvm.x86.avx2.permps", self._vector, code.value(numbers[at : at + 8], F32), codes)
                for at in (0, 8)
            )
            return code.select(codes << 28 < 0, high, low)
        found = code.value(0, self._vector)
        for lane in range(lanes):
            found = found.with_lane(lane, code.value(numbers, F32).lane(codes.lane(lane)))
        return found

    def _home(self, row: int, line: Value, vector: int) -> Value:
        return self._result.at(line + (row * PANEL + vector * self._lanes), F32)


def _half(words: Value, which: int) -> Value:
    return (words >> 4 if which else words) & 0x0F0F0F0F


def _byte(words: Value, which: int) -> Value:
    count = 4 * words.type.lanes
    picks = [place + which if place % 4 == 0 else count for place in range(count)]
    return words.viewed(BYTE).shuffled(picks, words.function.value(0, BYTE.by(count))).viewed(I32)


def _settled(x: Value) -> Value:
    """The same value. Left to itself, LLVM would put off a chain of additions, and spill all their terms."""
    return x.function.emit(x.type, f'call {x.type} asm sideeffect "", "=v,0"({x})')
