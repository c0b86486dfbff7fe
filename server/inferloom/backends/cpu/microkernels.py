"""The microkernels of every matrix product, convolution and attention: each holds a tile of results in registers.

                    B: `vectors` wide
                    +---------------+
                    |  one row per  |  depth
                    |  step         |
                    +---------------+
    A: pointers     +---------------+
    row 0 ------->  | accumulators  |  up to 6, or 8 in a tall tile
    row 5 ------->  +---------------+

A is read where it lies, through one pointer per row and tap, so rows may come from any request and a convolution needs
no unfolded copy. Each result is one chain of operations in the order of the depth, whatever the tile's size.
"""

import enum
from collections.abc import Iterator
from typing import NamedTuple, Protocol, cast

import numpy as np

from inferloom.backends.cpu.builder import BYTE, I32, I64, POINTER, Function, Integer, Module, Type, Value, divide_up
from inferloom.backends.cpu.functions import stored_type, type_of, unpacked
from inferloom.backends.cpu.target import Target
from inferloom.backends.lowering.terms import FLOAT32, INT32, working_type

LINE_BYTES = 64
# How far ahead in B a tall tile fetches into the first-level cache.
_NEAR_BYTES = 1152
WORD = np.dtype(np.uint32)
_MULTIPLY_INT8 = {512: "avx512.pmaddubs.w.512", 256: "avx2.pmadd.ub.sw", 128: "ssse3.pmadd.ub.sw.128"}
_MULTIPLY_INT16 = {512: "avx512.pmaddw.d.512", 256: "avx2.pmadd.wd", 128: "sse2.pmadd.wd"}


class Method(enum.Enum):
    PLAIN = enum.auto()
    # Three steps of the depth for two multiplications; see pairing.py.
    PAIRED = enum.auto()
    # A step is a 32-bit word of A by a word of B, which hold four bytes, two 16-bit integers or two bfloat16.
    INT8 = enum.auto()
    INT16 = enum.auto()
    BF16 = enum.auto()


class Operands(NamedTuple):
    """A tile's arguments. Steps count elements."""

    # The pointer for row r and tap t is rows[r * row_step + t], and `skip` elements are added to it.
    rows: Value
    row_step: Integer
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


class Tiles(NamedTuple):
    """The tiles of every size for one method and one type of B. A has the type of the sums, or is words like B."""

    target: Target
    storage: np.dtype
    method: Method = Method.PLAIN
    # Two rows higher and a vector narrower, which reads a quarter less of B for the same work.
    is_tall: bool = False

    @staticmethod
    def streaming(target: Target, storage: np.dtype, method: Method = Method.PLAIN) -> "Tiles":
        """For a B that does not fit the first-level cache."""
        return Tiles(target, storage, method, target.wants_tall_tiles)

    @property
    def rows(self) -> int:
        return 8 if self.is_tall else 6

    @property
    def dtype(self) -> np.dtype:
        """The type of the sums."""
        if self.method is Method.BF16:
            return FLOAT32
        return INT32 if self.storage.kind in "iu" else working_type(self.storage)

    @property
    def lanes(self) -> int:
        return self.target.lanes(8 * self.dtype.itemsize)

    @property
    def widest(self) -> int:
        # Pairing holds two rows of B at once.
        return self.lanes * (self.target.tile_vectors - (self.is_tall or self.method is Method.PAIRED))

    @property
    def stretch(self) -> int:
        """The steps in one turn of the loop. With pairing, every depth must be a multiple of it."""
        return 6 if self.method is Method.PAIRED else 4

    def panel_width(self, columns: int) -> int:
        """The narrowest whole number of vectors that covers `columns` with the fewest panels."""
        return divide_up(divide_up(max(columns, 1), divide_up(max(columns, 1), self.widest)), self.lanes) * self.lanes

    def prefetches(self, vectors: Integer, depth: Integer) -> Integer:
        """How many a tile issues: enough for two tiles to fetch as much of B as one of them reads."""
        turn_bytes = vectors * (self.lanes * self.storage.itemsize * self.stretch)
        return depth // self.stretch * divide_up(turn_bytes, 2 * LINE_BYTES)

    def names(self) -> list[str]:
        return [f"tile_{rows}_{vectors}" for rows, vectors in self._sizes()]

    def source(self) -> str:
        module = Module()
        types = [POINTER if name in ("rows", "b", "c", "ahead") else I64 for name in Operands._fields]
        for name, (rows, vectors) in zip(self.names(), self._sizes(), strict=True):
            _Tile(self, module.function(name, *types), rows, vectors).write()
        return str(module)

    def call(self, table: Value, rows: Integer, vectors: Integer, operands: Operands) -> None:
        """Call through `table`, which holds the addresses of `names`."""
        table.function.call(table.at((vectors - 1) * self.rows + (rows - 1)).load(POINTER), None, *operands)

    def _sizes(self) -> list[tuple[int, int]]:
        return [(rows + 1, vectors + 1) for vectors in range(self.widest // self.lanes) for rows in range(self.rows)]


class _Tile:
    def __init__(self, tiles: Tiles, code: Function, rows: int, vectors: int) -> None:
        self._tiles, self._code, self._rows, self._vectors = tiles, code, rows, vectors
        self._given = Operands(*code.parameters)
        self._sum = type_of(tiles.dtype).by(tiles.lanes)
        self._factor = I32 if tiles.storage == WORD else type_of(tiles.dtype)
        self._totals = {(r, v): code.variable(0, self._sum) for r in range(rows) for v in range(vectors)}
        self._b, self._ahead = code.variable(self._given.b), code.variable(self._given.ahead)

    def write(self) -> None:
        code, given, tiles = self._code, self._given, self._tiles
        with code.when(code.value(given.resumes) > 0):
            for cell, total in self._totals.items():
                total.value = self._home(*cell).load(self._sum)
        is_paired = tiles.method is Method.PAIRED
        pieces = 2 if is_paired else tiles.stretch
        for tap in code.range(0, given.taps):
            rows = (given.rows.at(given.row_step * r + tap).load(POINTER) for r in range(self._rows))
            a = [row.at(given.skip, self._factor) for row in rows]
            whole = given.depth if is_paired else given.depth - given.depth % tiles.stretch
            for k in code.range(0, whole, tiles.stretch):
                for piece in range(pieces):
                    for _ in range(piece, tiles.prefetches(self._vectors, tiles.stretch), pieces):  # type: ignore[arg-type]
                        self._ahead.value.prefetch(2)
                        self._ahead.value = self._ahead.value.at(given.ahead_step, BYTE)
                    if is_paired:
                        self._pair(a, k + 3 * piece)
                    self._step(a, k + (3 * piece + 2 if is_paired else piece))
            for k in () if is_paired else code.range(whole, given.depth):
                self._step(a, k)
        for cell, total in self._totals.items():
            self._home(*cell).store(total.value)

    def _home(self, row: int, vector: int) -> Value:
        return self._given.c.at(self._given.c_step * row + vector * self._tiles.lanes, self._sum)

    def _next_row(self) -> list[Value]:
        storage, row = self._tiles.storage, self._b.value
        stored = stored_type(storage).by(self._tiles.lanes)
        self._b.value = row.at(self._given.b_step, stored)
        for start in range(0, self._vectors * stored.lanes * storage.itemsize * self._tiles.is_tall, LINE_BYTES):
            row.at(_NEAR_BYTES + start, BYTE).prefetch(1)
        loaded = (row.at(v * stored.lanes, stored).load(stored) for v in range(self._vectors))
        return [unpacked(bits, storage).to(self._factor) for bits in loaded]

    def _element(self, row: Value, k: Value) -> Value:
        return row.at(k, self._factor).load(self._factor).splat(self._tiles.lanes)

    def _step(self, a: list[Value], k: Value) -> None:
        weights = self._next_row()
        for r, row in enumerate(a):
            factor = self._element(row, k)
            for v, weight in enumerate(weights):
                self._totals[r, v].value = self._accumulate(self._totals[r, v].value, factor, weight)

    def _pair(self, a: list[Value], k: Value) -> None:
        first, second = self._next_row(), self._next_row()
        for r, row in enumerate(a):
            x, y = self._element(row, k), self._element(row, k + 1)
            for v in range(self._vectors):
                self._totals[r, v].value = self._code.multiply_add(
                    x + second[v], y + first[v], self._totals[r, v].value
                )

    def _accumulate(self, total: Value, a: Value, b: Value) -> Value:
        code, method, bits = self._code, self._tiles.method, self._tiles.target.vector_bits
        result: Value
        if method is Method.INT8 and not self._tiles.target.multiplies_bytes:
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


class _HasRows(Protocol):
    @property
    def rows(self) -> int: ...


def row_tiles(kind: _HasRows, count: Value) -> Iterator[tuple[Value, Value]]:
    """`count` > 0 rows as (first, height) of the fewest tiles, as equal as can be, since a low tile is slow."""
    code, tiles = count.function, divide_up(count, kind.rows)
    low, taller = count // tiles, count % tiles
    for tile in code.range(0, tiles):
        yield tile * low + code.minimum(tile, taller), low + (tile < taller).to(I64)


def prefetching_tiles(
    tiles: Tiles, count: Value, vectors: Integer, taps: Integer, depth: Integer, slab: Value, width: int
) -> Iterator[tuple[Value, Value, Value, Value]]:
    """`row_tiles`, each with its `ahead` and `ahead_step`, so that between them they fetch what follows `slab`."""
    code = count.function
    slab_bytes = taps * depth * (width * tiles.storage.itemsize)
    prefetches = taps * tiles.prefetches(vectors, depth)
    pace = code.minimum(divide_up(slab_bytes, prefetches * divide_up(count, tiles.rows) + 1), LINE_BYTES)
    ahead = code.variable(slab.at(slab_bytes, BYTE))
    for row, height in row_tiles(tiles, count):
        yield row, height, ahead.value, pace
        ahead.value = ahead.value.at(pace * prefetches, BYTE)
