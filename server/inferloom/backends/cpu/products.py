"""The kernel for matrix products and convolutions.

    for each block of rows                      blocks by panels are shared out between tasks
        find every row's taps
        for each panel of B
            for each slab of the depth          sized to stay in the second-level cache
                for each tile of rows           the microkernel, prefetching the next slab
                    after the last slab: the epilogue, and the store

Small weights stay in the cache anyway. Then a tile of rows goes through all the panels, prefetching its results' place,
and each row is stored whole.

Where B is the same for all, the rows of a whole batch make one tall matrix. Otherwise a block stays inside one matrix
of one request.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from inferloom.backends.cpu.abi import Kernel, Request
from inferloom.backends.cpu.blocks import Blocked, Multiplication
from inferloom.backends.cpu.builder import BYTE, I64, Integer, Value, divide_up
from inferloom.backends.cpu.elements import Place
from inferloom.backends.cpu.functions import stored_type, type_of
from inferloom.backends.cpu.microkernels import LINE_BYTES, Operands
from inferloom.backends.cpu.tiles import prefetching_tiles, row_tiles
from inferloom.backends.lowering.binding import Address
from inferloom.backends.lowering.launches import Product
from inferloom.backends.lowering.terms import INDEX, load, merged
from inferloom.graph import sizes

# The depth of a slab and the rows of a tall block, by whether the tiles are tall. Blocks hold whole tiles.
_SLAB_DEPTH, _TALL_BLOCK = {False: 768, True: 384}, {False: 240, True: 104}
# Rows that are one stream lose their prefetching at the end of each slab, so theirs are deeper.
_STREAMED_DEPTH = 1536
# A narrow panel does not repay fetching its rows from beyond the second-level cache, so its blocks are lower.
_NARROW_PANEL, _NARROW_BLOCK = 16, 144
# Large weights are read once per block, so blocks are tall. With small ones, a low block keeps its rows in the cache.
_LOW_BLOCK, _SMALL_WEIGHTS = 48, 2**16
_LONGEST_WHOLE_ROW = 2048
# With fewer rows than this, the time goes to reading the weights.
_FEWEST_ROWS = 8


class Blocking(NamedTuple):
    rows: int
    # A slab is some whole taps, or a part of one.
    taps: int
    depth: int
    # If the weights are small, all their columns.
    whole_row: int = 0

    @staticmethod
    def of(given: Multiplication) -> "Blocking":
        product, tiles, depth = given.launch.core, given.tiles, given.depth
        assert isinstance(product, Product)
        groups, panels, *_, width = given.panels.shape[product.batch_rank :]
        taps, weights = math.prod(product.taps.values()), _weights(given)
        slab_taps, slab_depth = 1, (most := _STREAMED_DEPTH if tiles.is_staggered else _SLAB_DEPTH[tiles.is_tall])
        if isinstance(depth, int):
            slab_depth = evenly(divide_up(max(depth, 1), tiles.stretch), most // tiles.stretch) * tiles.stretch
            slab_taps = evenly(taps, most // slab_depth) if slab_depth >= depth else 1
        is_small = sizes.typical(weights) <= _SMALL_WEIGHTS
        tall = _NARROW_BLOCK if tiles.widest <= _NARROW_PANEL else _TALL_BLOCK[tiles.is_tall]
        rows = _LOW_BLOCK if is_small else tall
        is_whole = is_small and isinstance(weights, int) and weights > 0 and groups == 1
        if is_whole and sizes.typical(panels * width) <= _LONGEST_WHOLE_ROW:
            return Blocking(rows, taps, slab_depth, sizes.typical(panels * width))
        return Blocking(rows, slab_taps, slab_depth)


class Tile(NamedTuple):
    """Some rows of a block, and where their slab starts."""

    top: Value
    height: Value
    tap: Integer = 0
    k: Integer = 0


class ProductGenerator(Blocked):
    def __init__(self, given: Multiplication, table: Address, blocking: Blocking | None = None) -> None:
        launch, panels, product = given.launch, given.panels, given.launch.core
        assert isinstance(product, Product)
        shape, batch = launch.target.shape, product.batch_rank
        self._is_shared = panels.buffer.constant is not None and not batch
        rest = panels.shape[batch:]
        self._b = load(panels.broadcast((*shape[:batch], *rest)), [*range(batch), *[None] * len(rest)])
        self._groups, self._group_panels, self._panel_step = *rest[:2], sizes.product(rest[2:])
        self._taps, self._blocking = math.prod(product.taps.values()), blocking or Blocking.of(given)
        rows = {axis: size for axis, size in enumerate(shape) if axis != product.column}
        self._matrix_rows = sizes.product(size for axis, size in rows.items() if axis >= batch)
        self._matrices = sizes.product(shape[:batch])
        block = self._blocking.rows - self._blocking.rows % given.tiles.rows
        super().__init__(given, table, merged(rows, [launch.term, load(launch.target), product.a, self._b]), block)
        self._pointers, self._step = self.scratch(block * self._taps, INDEX), self._blocking.whole_row or self._width
        held = given.tiles.rows if self._blocking.whole_row else block
        self._sums = self.scratch(held * self._step, given.tiles.dtype)

    def write(self) -> Kernel:
        for request, count, b, first, last in self._shared_blocks() if self._is_shared else self._own_blocks():
            if self._blocking.whole_row:
                self._multiply_small(request, count, b, first, last)
            else:
                for panel in self.code.range(first, last):
                    self._multiply(request, count, b, panel)
        rows, panels = self._matrices * self._matrix_rows, self._groups * self._group_panels
        blocks = self._matrices * sizes.ceiling_divide(self._matrix_rows, self._block)
        work = (rows + _FEWEST_ROWS) * _weights(self._given) + rows * self._groups * self._columns
        return self.finish(self._launch.name, rows if self._is_shared else blocks * panels, work)

    def _shared_blocks(self) -> Iterator[tuple[Request, Value, Value, Value, Value]]:
        anyone = self.any_request()
        for count, first, last in self._batch_blocks(anyone.size(self._groups * self._group_panels)):
            yield anyone, count, Place(self.code, anyone, 1).address(self._b), first, last

    def _own_blocks(self) -> Iterator[tuple[Request, Value, Value, Value, Value]]:
        """A unit is one panel of one block."""
        code = self.code
        for request, low, high in self.spans(*self.share(self.units)):
            rows = request.size(self._matrix_rows)
            blocks = divide_up(rows, self._block)
            for block, first, last in self.runs(low, high, request.size(self._groups * self._group_panels)):
                within = block % blocks * self._block
                start, count = block // blocks * rows + within, code.minimum(rows - within, self._block)
                for row in code.range(0, count):
                    self._find(request, start + row, row)
                yield request, count, Place(code, request, 1).located(start, self._rows).address(self._b), first, last

    def _begin_row(self, place: Place, slot: Value) -> None:
        code, a = self.code, self._product.a
        pointer = code.variable(self._pointers.at(slot))
        for tap in place.nest(self._product.taps):
            address = tap.address(a)
            if a.guard:
                address = code.select(tap.value(a.guard), address, place.request.pointer(self._given.padding))
            pointer.value.store(address)
            pointer.value = pointer.value.at(self._block)

    def _moved(self, request: Request, b: Value, panels: Integer) -> Value:
        """The same place in a later panel."""
        return b.at(panels * request.size(self._panel_step), stored_type(self._tiles.storage))

    def _multiply_small(self, request: Request, count: Value, b: Value, first: Value, last: Value) -> None:
        code, tiles, width, scalar = self.code, self._tiles, self._width, type_of(self._tiles.dtype)
        depth, columns, step = request.size(self._given.depth), request.size(self._columns), self._step
        panel_bytes = tiles.rows * width * self._launch.target.dtype.itemsize
        prefetches = self._taps * tiles.prefetches(width // tiles.lanes, depth)
        pace = min(divide_up(panel_bytes, max(prefetches, 1)), LINE_BYTES)
        for top, height in row_tiles(tiles, count):
            results = self._recall(top).address(self._destination)
            for panel in code.range(first, last):
                a = (self._pointers.at(top), self._block, self._taps, 0, depth)
                sums, ahead = self._sums.at((panel - first) * width, scalar), results.at(panel * panel_bytes, BYTE)
                vectors = divide_up(code.minimum(columns - panel * width, width), tiles.lanes)
                operands = Operands(*a, self._moved(request, b, panel), width, sums, step, 0, ahead, pace)
                self._call(request, Tile(top, height), vectors, operands)
            used = code.minimum(last * width, columns) - first * width
            for row in code.range(0, height):
                self._store_row(self._recall(top + row), self._sums.at(row * step, scalar), first * width, used, 0)

    def _multiply(self, request: Request, count: Value, b: Value, panel: Value) -> None:
        code, tiles, width, slabs = self.code, self._tiles, self._width, self._blocking
        depth, columns, scalar = request.size(self._given.depth), request.size(self._columns), type_of(tiles.dtype)
        group: Integer = 0
        within, stored, b = panel, stored_type(tiles.storage), self._moved(request, b, panel)
        if self._groups != 1:
            group, within = panel // request.size(self._group_panels), panel % request.size(self._group_panels)
        used, first_column = code.minimum(columns - within * width, width), group * columns + within * width
        vectors = divide_up(used, tiles.lanes)
        self._prefetch_columns(request, first_column)
        # A narrow tile's epilogue is too short to repay fetching its operands again, so a block's come together.
        is_late = tiles.widest <= _NARROW_PANEL
        # Sums that are stored at once take the same place for every tile.
        are_brief = not is_late and slabs.taps == self._taps and isinstance(depth, int) and depth <= slabs.depth

        def store(top: Integer, height: Value, sums: Value) -> None:
            for row in code.range(0, height):
                self._store_row(self._recall(top + row), sums.at(row * width, scalar), first_column, used, width)

        for tap in code.range(0, self._taps, slabs.taps):
            for k in code.range(0, code.maximum(depth, 1), slabs.depth):
                taps, length = code.minimum(self._taps - tap, slabs.taps), code.minimum(depth - k, slabs.depth)
                is_last = (tap + taps).equals(self._taps) & (k + length).equals(depth)
                slab = b.at((tap * depth + k) * width, stored)
                later = code.select(is_last, self._moved(request, b, 1), slab.at(taps * length * width, stored))
                for top, height, ahead, pace in prefetching_tiles(tiles, count, vectors, taps, length, later, width):
                    sums = self._sums.at(0 if are_brief else top * width, scalar)
                    a = (self._pointers.at(tap * self._block + top), self._block, taps, group * depth + k, length)
                    c = (sums, width, (tap + k > 0).to(I64))
                    self._call(request, Tile(top, height, tap, k), vectors, Operands(*a, slab, width, *c, ahead, pace))
                    if not is_late:
                        with code.when(is_last):
                            store(top, height, sums)
        if is_late:
            store(0, count, self._sums)

    def _call(self, request: Request, tile: Tile, vectors: Value, operands: Operands) -> None:
        self._tiles.call(request.pointer(self._table), tile.height, vectors, operands)


def _weights(given: Multiplication) -> sizes.Size:
    product = given.launch.core
    assert isinstance(product, Product)
    return given.panels.shape[product.batch_rank] * product.b.shape[-1] * math.prod(product.taps.values()) * given.depth


def evenly(total: int, most: int) -> int:
    """The size of the fewest equal parts of `total` that are no larger than `most`."""
    return int(divide_up(total, divide_up(total, most)))
