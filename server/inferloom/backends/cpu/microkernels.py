"""The microkernels of every matrix product, convolution and attention: each holds a tile of results in registers.

                    B: `vectors` wide
                    +---------------+
                    |  one row per  |  depth
                    |  step         |
                    +---------------+
    A: pointers     +---------------+
    row 0 ------->  | accumulators  |  up to 3, 5, 6, 8 or 10; see tiles.py
    row 5 ------->  +---------------+

A is read where it lies, through one pointer per row and tap, so rows may come from any request and a convolution needs
no unfolded copy. Each result is one chain of operations in the order of the depth, whatever the tile's size.
"""

from __future__ import annotations

import enum
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from inferloom.backends.cpu.builder import BYTE, I32, I64, POINTER, Function, Integer, Type, Value
from inferloom.backends.cpu.functions import stored_type, type_of, unpacked

if TYPE_CHECKING:
    from inferloom.backends.cpu.tiles import Tiles

LINE_BYTES = 64
# How far ahead in B a tall tile fetches into the first-level cache.
_NEAR_BYTES = 1152
WORD = np.dtype(np.uint32)
# An entry in a list of steps.
STEP = Type("u", 16)
_MULTIPLY_INT8 = {512: "avx512.pmaddubs.w.512", 256: "avx2.pmadd.ub.sw", 128: "ssse3.pmadd.ub.sw.128"}
_MULTIPLY_INT16 = {512: "avx512.pmaddw.d.512", 256: "avx2.pmadd.wd", 128: "sse2.pmadd.wd"}


class Method(enum.Enum):
    PLAIN = enum.auto()
    # Two steps of the depth in every three or four for one multiplication; see pairing.py.
    PAIRED = enum.auto()
    # Only the steps in a list; see sparse.py.
    SPARSE = enum.auto()
    # A step is a 32-bit word of A by a word of B, which hold four bytes, two 16-bit integers or two bfloat16.
    INT8 = enum.auto()
    INT16 = enum.auto()
    BF16 = enum.auto()


class Operands(NamedTuple):
    """A tile's arguments. Steps count elements."""

    # The pointer for row r and tap t is rows[t * tap_step + r], and `skip` elements are added to it.
    rows: Value
    tap_step: Integer
    taps: Integer
    skip: Integer
    depth: Integer
    b: Value
    b_step: Integer
    c: Value
    c_step: Integer
    # Whether to go on from what is in `c` rather than from zero.
    resumes: Integer
    # Memory that will be needed soon, and by how many bytes to advance through it at each prefetch.
    ahead: Value
    ahead_step: Integer
    # For a sparse tile: a list of `depth` steps to take, of one tap. With none, it takes them all.
    steps: Value | None = None


def write_microkernel(tiles: Tiles, code: Function, rows: int, vectors: int) -> None:
    kinds = {Method.PAIRED: _StaggeredTile if tiles.is_staggered else _PairedTile, Method.SPARSE: _SparseTile}
    kinds.get(tiles.method, _Tile)(tiles, code, rows, vectors).write()


class _Tile:
    def __init__(self, tiles: Tiles, code: Function, rows: int, vectors: int) -> None:
        self._tiles, self._code, self._rows, self._vectors = tiles, code, rows, vectors
        self._given = Operands(*code.parameters)
        self._sum = type_of(tiles.dtype).by(tiles.lanes)
        self._factor = I32 if tiles.storage == WORD else type_of(tiles.dtype)
        self._totals = {(r, v): code.variable(0, self._sum) for r in range(rows) for v in range(vectors)}
        # The widest tiles have no instruction to spare, so their long turns are for a B whose rows follow each other.
        self._is_fixed = vectors * tiles.lanes == tiles.widest or tiles.method is Method.SPARSE
        self._b_step = tiles.widest if self._is_fixed else self._given.b_step
        self._b, self._ahead = code.variable(self._given.b), code.variable(self._given.ahead)

    def write(self) -> None:
        with self._code.when(self._code.value(self._given.resumes) > 0):
            for cell, total in self._totals.items():
                total.value = self._home(*cell).load(self._sum)
        self._multiply()
        for cell, total in self._totals.items():
            self._home(*cell).store(total.value)

    def _multiply(self) -> None:
        code, given, stretch = self._code, self._given, self._tiles.stretch
        whole = code.select(code.value(given.b_step).equals(self._b_step), given.depth - given.depth % stretch, 0)
        for tap in code.range(0, given.taps):
            a = self._rows_of(tap)
            for k in code.range(0, whole, stretch):
                for piece in range(stretch):
                    self._prefetch(piece, stretch)
                    self._step(a, k + piece, self._b_step)
            for k in code.range(whole, given.depth):
                self._step(a, k, given.b_step)

    def _rows_of(self, tap: Integer) -> list[Value]:
        rows = (self._given.rows.at(self._given.tap_step * tap + r).load(POINTER) for r in range(self._rows))
        return [row.at(self._given.skip * self._tiles.interleaved, self._factor) for row in rows]

    def _prefetch(self, piece: int, pieces: int) -> None:
        """One piece's share of those in a turn of the loop."""
        count = self._tiles.turn_prefetches(self._vectors)
        for _ in range(piece * count // pieces, (piece + 1) * count // pieces):
            self._ahead.value.prefetch(2)
            self._ahead.value = self._ahead.value.at(self._given.ahead_step, BYTE)

    def _home(self, row: int, vector: int) -> Value:
        return self._given.c.at(self._given.c_step * row + vector * self._tiles.lanes, self._sum)

    def _next_row(self, b_step: Integer) -> list[Value]:
        storage, row = self._tiles.storage, self._b.value
        stored = stored_type(storage).by(self._tiles.lanes)
        self._b.value = row.at(b_step, stored)
        for start in range(0, self._vectors * stored.lanes * storage.itemsize * self._tiles.is_tall, LINE_BYTES):
            row.at(_NEAR_BYTES + start, BYTE).prefetch(1)
        loaded = (row.at(v * stored.lanes, stored).load(stored) for v in range(self._vectors))
        return [unpacked(bits, storage).to(self._factor) for bits in loaded]

    def _element(self, row: Value, k: Value) -> Value:
        return row.at(k, self._factor).load(self._factor).splat(self._tiles.lanes)

    def _step(self, a: list[Value], k: Value, b_step: Integer) -> None:
        weights = self._next_row(b_step)
        for r, row in enumerate(a):
            factor = self._element(row, k)
            for v, weight in enumerate(weights):
                self._totals[r, v].value = self._accumulate(self._totals[r, v].value, factor, weight)

    def _accumulate(self, total: Value, a: Value, b: Value) -> Value:
        code, method, bits = self._code, self._tiles.method, self._tiles.target.vector_bits
        result: Value
        is_bytewise = method is Method.INT8 and not self._tiles.target.multiplies_bytes
        if bits == 256 and (is_bytewise or method is Method.INT16):
            result = _add_products(total, a, b, is_bytewise)
        elif is_bytewise:
            pairs = multiply_bytes(a, b)
            result = total + multiply_shorts(pairs, code.value(1, pairs.type))
        elif method is Method.INT8:
            result = dot_bytes(total, a, b)
        elif method is Method.BF16:
            result = code.call(f"llvm.x86.avx512bf16.dpbf16ps.{bits}", total.type, total, a, b)
        elif method is Method.INT16:
            result = total + multiply_shorts(a, b)
        else:
            result = code.multiply_add(a, b, total) if total.type.kind == "f" else total + a * b
        return result

    def _add_in_place(self, row: int, vector: int, a: Value, b: Value) -> None:
        """In the order written. Left to choose, LLVM moves sums between registers until it must spill some."""
        total, instruction = self._totals[row, vector], 'asm sideeffect "vfmadd231ps $2, $1, $0", "=v,v,v,0"'
        total.value = self._code.emit(self._sum, f"call {self._sum} {instruction}({a}, {b}, {total.value})")


class _PairedTile(_Tile):
    def _multiply(self) -> None:
        a, stretch = self._rows_of(0), self._tiles.stretch
        for k in self._code.range(0, self._given.depth, stretch):
            for piece in range(stretch // 3):
                first, second, third = (self._next_row(self._b_step) for _ in range(3))
                for r, row in enumerate(a):
                    self._prefetch(piece * len(a) + r, stretch // 3 * len(a))
                    x, y, z = (self._element(row, k + (3 * piece + step)) for step in range(3))
                    # Plain and paired steps take turns, so that the adders and the multipliers always have work.
                    for v in range(self._vectors):
                        self._add_in_place(r, v, z, third[v])
                        self._add_in_place(r, v, x + second[v], y + first[v])


class _StaggeredTile(_Tile):
    """The first vector pairs the first two steps of every four, and the second vector the other two."""

    def _multiply(self) -> None:
        a, tiles = self._rows_of(0), self._tiles
        assert tiles.stretch == tiles.lanes
        for k in self._code.range(0, self._given.depth * tiles.interleaved, tiles.stretch * tiles.interleaved):
            for piece in range(tiles.stretch // 2):
                self._prefetch(piece, tiles.stretch // 2)
                first, second = (self._next_row(self._b_step) for _ in range(2))
                paired, plain = piece % 2, 1 - piece % 2
                for r, row in enumerate(a):
                    x, y = (self._element(row, k + (2 * piece + step)) for step in range(2))
                    if plain < self._vectors:
                        self._add_in_place(r, plain, x, first[plain])
                        self._add_in_place(r, plain, y, second[plain])
                    if paired < self._vectors:
                        self._add_in_place(r, paired, x + second[paired], y + first[paired])


class _SparseTile(_Tile):
    def _multiply(self) -> None:
        code = self._code
        is_listed = ~code.value(self._given.steps).equals(0)
        with code.when(is_listed):
            self._take_listed_steps()
        with code.when(~is_listed):
            super()._multiply()
        # A sum that has underflowed to -0 would stay so only if no product of zero followed.
        for total in self._totals.values():
            total.value += 0.0

    def _take_listed_steps(self) -> None:
        code, given, stretch = self._code, self._given, self._tiles.stretch
        a, steps, done = self._rows_of(0), code.value(given.steps), code.variable(0)
        for count in (stretch, 1):
            with code.loop() as loop:
                loop.leave_unless(done.value + count <= given.depth)
                for number in range(count):
                    k = steps.at(done.value + number, STEP).load(STEP).to(I64)
                    self._b.value = given.b.at(k * self._b_step, self._factor)
                    self._step(a, k, 0)
                    # A list holds about half of the steps, so it prefetches twice as often.
                    if count == stretch:
                        self._prefetch(number % 2, 2)
                done.value += count

    def _step(self, a: list[Value], k: Value, b_step: Integer) -> None:
        """The registers hold the elements of A, and one vector of B at a time."""
        factors, row = [self._element(each, k) for each in a], self._b.value
        self._b.value = row.at(b_step, self._factor)
        for v in range(self._vectors):
            weight = row.at(v * self._tiles.lanes, self._factor).load(self._sum)
            for r, factor in enumerate(factors):
                self._add_in_place(r, v, factor, weight)


def _add_products(total: Value, a: Value, b: Value, are_bytes: bool) -> Value:
    """For AVX2, with one spare register. Left to choose, LLVM regroups integer sums until it must spill them."""
    code, ones = total.function, "[16 x i16]"
    code.module.declarations["ones"] = f"@ones = private constant {ones} [{', '.join(['i16 1'] * 16)}], align 32"
    multiply = "vpmaddubsw $4, $3, $1; vpmaddwd $5, $1, $1" if are_bytes else "vpmaddwd $4, $3, $1"
    instructions = f'asm sideeffect "{multiply}; vpaddd $1, $0, $0", "=x,=&x,0,x,x,*m"'
    both = f"{{{total.type}, {total.type}}}"
    pair = code.emit(total.type, f"call {both} {instructions}({total}, {a}, {b}, ptr elementtype({ones}) @ones)")
    return code.emit(total.type, f"extractvalue {both} {pair.name}, 0")


def multiply_bytes(unsigned: Value, signed: Value) -> Value:
    """The sums of neighbouring products, saturated to 16 bits. This and the next two are x86's."""
    bits = signed.type.bits * signed.type.lanes
    name, shorts = f"llvm.x86.{_MULTIPLY_INT8[bits]}", Type("i", 16, bits // 16)
    return cast(Value, signed.function.call(name, shorts, unsigned.viewed(BYTE), signed.viewed(BYTE)))


def multiply_shorts(a: Value, b: Value) -> Value:
    bits, halves = a.type.bits * a.type.lanes, [each.viewed(Type("i", 16)) for each in (a, b)]
    return cast(Value, a.function.call(f"llvm.x86.{_MULTIPLY_INT16[bits]}", I32.by(bits // 32), *halves))


def dot_bytes(total: Value, unsigned: Value, signed: Value) -> Value:
    """VNNI: adds four products to each lane."""
    name = f"llvm.x86.avx512.vpdpbusd.{32 * total.type.lanes}"
    return cast(Value, total.function.call(name, total.type, total, unsigned.viewed(BYTE), signed.viewed(BYTE)))
