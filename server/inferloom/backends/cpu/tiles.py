"""The sizes of the microkernels' tiles for each method and processor, and how rows are cut into them."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from inferloom.backends.cpu.builder import BYTE, I64, POINTER, Integer, Module, Value, divide_up
from inferloom.backends.cpu.microkernels import LINE_BYTES, Method, Operands, write_microkernel
from inferloom.backends.cpu.target import Target
from inferloom.backends.lowering.terms import FLOAT32, INT32, working_type

# In rows and vectors. Fewer rows have more zeros in common, and pairing holds three rows of B at once.
_OWN_SHAPES = {Method.SPARSE: (3, 4), Method.PAIRED: (10, 2)}
_STAGGERED_ROWS = 5
# With 16 registers a step is short, and a loop's own instructions count whenever another thread shares the core.
_LONG_TURN = 8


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
    def is_staggered(self) -> bool:
        """With 16 registers two vectors take turns at pairing, so that its sums can overwrite the elements of A."""
        return self.method is Method.PAIRED and self.target.tile_vectors == 2

    @property
    def period(self) -> int:
        """The steps in which each vector has one pair."""
        return 4 if self.is_staggered else 3

    @property
    def interleaved(self) -> int:
        """So many rows of A take turns in memory, a vector each, since one stream is fetched better than five."""
        return self.rows if self.is_staggered else 1

    @property
    def rows(self) -> int:
        if self.is_staggered:
            return _STAGGERED_ROWS
        if self.method in _OWN_SHAPES:
            return _OWN_SHAPES[self.method][0]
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
        if self.method in _OWN_SHAPES:
            return self.lanes * _OWN_SHAPES[self.method][1]
        return self.lanes * (self.target.tile_vectors - self.is_tall)

    @property
    def stretch(self) -> int:
        """The steps in one turn of the loop. With pairing, every depth must be a multiple of it."""
        if self.method is Method.PAIRED:
            return 2 * self.period
        return _LONG_TURN if self.method is Method.PLAIN and self.target.tile_vectors == 2 else 4

    def panel_width(self, columns: int) -> int:
        """The narrowest whole number of vectors that covers `columns` with the fewest panels."""
        # A sparse tile has no instruction to spare for a step through B that is not always the same.
        if self.method is Method.SPARSE:
            return self.widest
        return divide_up(divide_up(max(columns, 1), divide_up(max(columns, 1), self.widest)), self.lanes) * self.lanes

    def turn_prefetches(self, vectors: Any) -> Any:
        """Enough for two tiles to fetch as much of B as one of them reads, or for more that have less time to spare."""
        turn_bytes = vectors * (self.lanes * self.storage.itemsize * self.stretch)
        tiles = 8 if self.method is Method.SPARSE else 3 if self.stretch == _LONG_TURN else 2
        return divide_up(turn_bytes, tiles * LINE_BYTES)

    def prefetches(self, vectors: Integer, depth: Integer) -> Any:
        return depth // self.stretch * self.turn_prefetches(vectors)

    def names(self) -> list[str]:
        return [f"tile_{rows}_{vectors}" for rows, vectors in self._sizes()]

    def source(self) -> str:
        module = Module()
        types = [POINTER if name in ("rows", "b", "c", "ahead", "steps") else I64 for name in Operands._fields]
        for name, (rows, vectors) in zip(self.names(), self._sizes(), strict=True):
            write_microkernel(self, module.function(name, *types), rows, vectors)
        return str(module)

    def call(self, table: Value, rows: Integer, vectors: Integer, operands: Operands) -> None:
        """Call through `table`, which holds the addresses of `names`."""
        code, tile = table.function, table.at((vectors - 1) * self.rows + (rows - 1)).load(POINTER)
        code.call(tile, None, *operands[:-1], code.value(0, POINTER) if operands.steps is None else operands.steps)

    def _sizes(self) -> list[tuple[int, int]]:
        return [(rows + 1, vectors + 1) for vectors in range(self.widest // self.lanes) for rows in range(self.rows)]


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
    tiles: Tiles, count: Value, vectors: Integer, taps: Integer, depth: Integer, following: Value, width: int
) -> Iterator[tuple[Value, Value, Value, Value]]:
    """`row_tiles`, each with its `ahead` and `ahead_step`, so that between them they fetch the `following` slab."""
    code = count.function
    slab_bytes = taps * depth * (width * tiles.storage.itemsize)
    prefetches = taps * tiles.prefetches(vectors, depth)
    pace = code.minimum(divide_up(slab_bytes, prefetches * divide_up(count, tiles.rows) + 1), LINE_BYTES)
    ahead = code.variable(following)
    for row, height in row_tiles(tiles, count):
        yield row, height, ahead.value, pace
        ahead.value = ahead.value.at(pace * prefetches, BYTE)
