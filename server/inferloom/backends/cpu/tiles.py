"""The innermost loop of every matrix product, convolution and attention: a block of results held in registers.

                    B: `vectors` wide
                    +---------------+
                    |  one row per  |  depth
                    |  step         |
                    +---------------+
    A: pointers     +---------------+
    row 0 ------->  | accumulators  |  up to ROWS
    row 5 ------->  +---------------+

A is read where it lies, through one pointer per row and tap, so rows may come from any request and a convolution needs
no unfolded copy. Each result is one chain of multiply-adds in the order of the depth, whatever the tile's size.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from inferloom.backends.cpu.builder import BYTE, I64, POINTER, Function, Integer, Module, Value, divide_up
from inferloom.backends.cpu.functions import stored_type, type_of, unpacked
from inferloom.backends.cpu.target import Target
from inferloom.backends.lowering.terms import working_type

ROWS = 6
LINE_BYTES = 64
_UNROLLED = 4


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
    """The tiles of every size for weights stored in one type. A and the results have its working type."""

    target: Target
    storage: np.dtype

    @property
    def dtype(self) -> np.dtype:
        return working_type(self.storage)

    @property
    def lanes(self) -> int:
        return self.target.lanes(8 * self.dtype.itemsize)

    @property
    def widest(self) -> int:
        return self.lanes * self.target.tile_vectors

    def panel_width(self, columns: int) -> int:
        """The narrowest whole number of vectors that covers `columns` with the fewest panels."""
        return divide_up(divide_up(max(columns, 1), divide_up(max(columns, 1), self.widest)), self.lanes) * self.lanes

    def prefetches(self, vectors: Integer, depth: Integer) -> Integer:
        """How many a tile issues: enough for two tiles to fetch as much of B as one of them reads."""
        return (
            depth // _UNROLLED * divide_up(vectors * (self.lanes * self.storage.itemsize * _UNROLLED), 2 * LINE_BYTES)
        )

    def names(self) -> list[str]:
        return [f"tile_{rows}_{vectors}" for rows, vectors in self._sizes()]

    def source(self) -> str:
        module = Module()
        types = [POINTER if name in ("rows", "b", "c", "ahead") else I64 for name in Operands._fields]
        for name, (rows, vectors) in zip(self.names(), self._sizes(), strict=True):
            self._write(module.function(name, *types), rows, vectors)
        return str(module)

    def call(self, table: Value, rows: Integer, vectors: Integer, operands: Operands) -> None:
        """Call through `table`, which holds the addresses of `names`."""
        table.function.call(table.at((vectors - 1) * ROWS + (rows - 1)).load(POINTER), None, *operands)

    def _sizes(self) -> list[tuple[int, int]]:
        return [(rows + 1, vectors + 1) for vectors in range(self.target.tile_vectors) for rows in range(ROWS)]

    def _write(self, code: Function, rows: int, vectors: int) -> None:
        given = Operands(*code.parameters)
        scalar, stored, lanes = type_of(self.dtype), stored_type(self.storage), self.lanes
        homes = {(r, v): given.c.at(given.c_step * r + v * lanes, scalar) for r in range(rows) for v in range(vectors)}
        totals = {cell: code.variable(0, scalar.by(lanes)) for cell in homes}
        with code.when(code.value(given.resumes) > 0):
            for cell, home in homes.items():
                totals[cell].value = home.load(scalar.by(lanes))
        b, ahead = code.variable(given.b), code.variable(given.ahead)

        def step(a: list[Value], k: Value) -> None:
            row = b.value
            weights = [unpacked(row.at(v * lanes, stored).load(stored.by(lanes)), self.storage) for v in range(vectors)]
            b.value = row.at(given.b_step, stored)
            for r in range(rows):
                factor = a[r].at(k, scalar).load(scalar).splat(lanes)
                for v in range(vectors):
                    totals[r, v].value = code.multiply_add(factor, weights[v], totals[r, v].value)

        prefetches = int(self.prefetches(vectors, _UNROLLED))  # type: ignore[arg-type]
        for tap in code.range(0, given.taps):
            a = [given.rows.at(given.row_step * r + tap).load(POINTER).at(given.skip, scalar) for r in range(rows)]
            whole = given.depth - given.depth % _UNROLLED
            for k in code.range(0, whole, _UNROLLED):
                for unrolled in range(_UNROLLED):
                    for _ in range(unrolled, prefetches, _UNROLLED):
                        ahead.value.prefetch(2)
                        ahead.value = ahead.value.at(given.ahead_step, BYTE)
                    step(a, k + unrolled)
            for k in code.range(whole, given.depth):
                step(a, k)
        # Worked out again, the addresses do not occupy registers during the loop.
        for r in range(rows):
            for v in range(vectors):
                given.c.at(given.c_step * r + v * lanes, scalar).store(totals[r, v].value)


def row_tiles(code: Function, count: Value) -> Iterator[tuple[Value, Value]]:
    """`count` > 0 rows as (first, height) of the fewest tiles, as equal as can be, since a low tile is slow."""
    tiles = divide_up(count, ROWS)
    low, taller = count // tiles, count % tiles
    for tile in code.range(0, tiles):
        yield tile * low + code.minimum(tile, taller), low + (tile < taller).to(I64)
