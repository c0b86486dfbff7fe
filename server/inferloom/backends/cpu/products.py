"""The kernel for matrix products and convolutions.

    for each block of rows                      blocks by panels are shared out between tasks
        find every row's taps
        for each panel of B
            for each slab of the depth          sized to stay in the second-level cache
                for each tile of rows
                    multiply, prefetching the next slab
                    after the last slab: the launch's term, and the store

Where B is the same for all, the rows of a whole batch make one tall matrix. Otherwise a block stays inside one matrix
of one request.
"""

import math
from collections.abc import Iterator
from typing import cast

from inferloom.backends.cpu.abi import Generator, Kernel, Request
from inferloom.backends.cpu.builder import BYTE, I64, POINTER, Integer, Value, divide_up
from inferloom.backends.cpu.elements import Place
from inferloom.backends.cpu.functions import stored_type, type_of
from inferloom.backends.cpu.tiles import LINE_BYTES, ROWS, Operands, Tiles, row_tiles
from inferloom.backends.lowering.binding import Address
from inferloom.backends.lowering.launches import Launch, Product
from inferloom.backends.lowering.terms import INDEX, load, merged
from inferloom.backends.lowering.views import View
from inferloom.graph import sizes

_SLAB_DEPTH = 768
# Large weights are read once per block, so blocks are tall. With small ones, a low block keeps its rows in the cache.
_TALL_BLOCK, _LOW_BLOCK, _SMALL_WEIGHTS = 40 * ROWS, 8 * ROWS, 2**16
# With fewer rows than this, the time goes to reading the weights.
_FEWEST_ROWS = 8


def product_kernel(launch: Launch, panels: View, tiles: Tiles, table: Address, zeros: Address) -> Kernel:
    """`panels` is B as [*batch, group, panel, *summed, width], and `zeros` are as many as `a` has channels."""
    return _Product(launch, panels, tiles, table, zeros).write()


class _Product(Generator):
    def __init__(self, launch: Launch, panels: View, tiles: Tiles, table: Address, zeros: Address) -> None:
        super().__init__(tiles.target)
        assert isinstance(launch.core, Product)
        self._launch, self._product, self._tiles, self._table, self._zeros = launch, launch.core, tiles, table, zeros
        product, shape = launch.core, launch.target.shape
        batch = product.batch_rank
        self._is_shared = panels.buffer.constant is not None and not batch
        self._b = load(
            panels.broadcast((*shape[:batch], *panels.shape[batch:])),
            [*range(batch), *[None] * (len(panels.shape) - batch)],
        )
        self._groups, self._group_panels = panels.shape[batch : batch + 2]
        self._width = cast(int, panels.shape[-1])
        self._columns, self._taps = product.b.shape[-1], math.prod(product.taps.values())
        self._destination = load(launch.target)
        rows = {axis: size for axis, size in enumerate(shape) if axis != product.column}
        self._matrix_rows = sizes.product(size for axis, size in rows.items() if axis >= batch)
        self._matrices = sizes.product(shape[:batch])
        self._rows = merged(rows, [launch.term, self._destination, product.a, self._b])
        self._weights = self._groups * self._columns * self._taps * product.depth
        self._block = _LOW_BLOCK if sizes.typical(self._weights) <= _SMALL_WEIGHTS else _TALL_BLOCK
        # For each row of a block: its request's table and its position, its taps, and its sums for one panel.
        self._records = self.scratch(self._block * (1 + len(self._rows)), INDEX)
        self._pointers = self.scratch(self._block * self._taps, INDEX)
        self._sums = self.scratch(self._block * self._width, tiles.dtype)

    def write(self) -> Kernel:
        panels = self._groups * self._group_panels
        for request, count, b, first, last in self._shared_blocks() if self._is_shared else self._own_blocks():
            for panel in self.code.range(first, last):
                self._multiply(request, count, b, panel)
        rows = self._matrices * self._matrix_rows
        units = (
            rows if self._is_shared else self._matrices * sizes.ceiling_divide(self._matrix_rows, self._block) * panels
        )
        work = (rows + _FEWEST_ROWS) * self._weights + rows * self._groups * self._columns
        return self.finish(self._launch.name, units, work)

    def _shared_blocks(self) -> Iterator[tuple[Request, Value, Value, Value, Value]]:
        """A unit is a row."""
        code, total, anyone = self.code, self.units, self.any_request()
        panels = anyone.size(self._groups * self._group_panels)
        enough = code.minimum(divide_up(self.tasks, panels), divide_up(total, ROWS))
        height = divide_up(divide_up(total, code.maximum(divide_up(total, self._block), enough)), ROWS) * ROWS
        for block, first, last in self.runs(*self.share(divide_up(total, height) * panels), panels):
            count = code.variable(0)
            for request, low, high in self.spans(block * height, (block + 1) * height):
                for row in code.range(low, high):
                    self._find(request, row, count.value)
                    count.value += 1
            yield anyone, count.value, Place(code, anyone, 1).address(self._b), first, last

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

    def _find(self, request: Request, row: Value, slot: Value) -> None:
        code, a = self.code, self._product.a
        place = Place(code, request, 1).located(row, self._rows)
        record = self._records.at(slot * (1 + len(self._rows)))
        for number, word in enumerate([request.table, *(place.position[axis] for axis in self._rows)]):
            record.at(number).store(word)
        pointer = code.variable(self._pointers.at(slot * self._taps))
        for tap in place.nest(self._product.taps):
            address = tap.address(a)
            pointer.value.store(
                code.select(tap.value(a.guard), address, request.pointer(self._zeros)) if a.guard else address
            )
            pointer.value = pointer.value.at(1)

    def _multiply(self, request: Request, count: Value, b: Value, panel: Value) -> None:
        code, tiles, width = self.code, self._tiles, self._width
        depth, columns, stored = (
            request.size(self._product.depth),
            request.size(self._columns),
            stored_type(tiles.storage),
        )
        group: Integer = 0
        within = panel
        if self._groups != 1:
            group, within = panel // request.size(self._group_panels), panel % request.size(self._group_panels)
        used = code.minimum(columns - within * width, width)
        vectors, table = divide_up(used, tiles.lanes), request.pointer(self._table)

        # A slab is some whole taps, or a part of one.
        slab_taps, slab_depth = 1, _SLAB_DEPTH
        if isinstance(depth, int):
            slab_depth = _evenly(max(depth, 1), _SLAB_DEPTH)
            slab_taps = _evenly(self._taps, _SLAB_DEPTH // slab_depth) if slab_depth == depth else 1
        is_one_slab = slab_taps == self._taps and isinstance(depth, int) and depth <= slab_depth
        for tap in code.range(0, self._taps, slab_taps):
            for k in code.range(0, code.maximum(depth, 1), slab_depth):
                taps, length = code.minimum(self._taps - tap, slab_taps), code.minimum(depth - k, slab_depth)
                slab = b.at(((panel * self._taps + tap) * depth + k) * width, stored)
                slab_bytes = taps * length * (width * tiles.storage.itemsize)
                prefetches = taps * tiles.prefetches(vectors, length)
                pace = code.minimum(divide_up(slab_bytes, prefetches * divide_up(count, ROWS) + 1), LINE_BYTES)
                ahead = code.variable(slab.at(slab_bytes, BYTE))
                for row, height in row_tiles(code, count):
                    sums = self._sums.at(0 if is_one_slab else row * width, type_of(tiles.dtype))
                    pointers = self._pointers.at(row * self._taps + tap)
                    resumes = (tap + k > 0).to(I64)
                    operands = (
                        pointers,
                        self._taps,
                        taps,
                        group * depth + k,
                        length,
                        slab,
                        width,
                        sums,
                        width,
                        resumes,
                    )
                    tiles.call(table, height, vectors, Operands(*operands, ahead.value, pace))
                    ahead.value = ahead.value.at(pace * prefetches, BYTE)
                    with code.when((tap + taps).equals(self._taps) & (k + length).equals(depth)):
                        self._finish(row, height, sums, group * columns + within * width, used)

    def _finish(self, first_row: Value, height: Value, sums: Value, first_column: Value, used: Value) -> None:
        code, product, lanes = self.code, self._product, self._tiles.lanes
        scalar = type_of(self._tiles.dtype)
        for row in code.range(0, height):
            record = self._records.at((first_row + row) * (1 + len(self._rows)))
            position = {axis: record.at(1 + number).load() for number, axis in enumerate(self._rows)}
            start = Place(code, self.request(record.load(POINTER)), lanes).at(position)
            for piece in start.vectors(product.column, 0, used, self._columns):
                index = piece.position[product.column]
                total = sums.at(row * self._width + index, scalar).load(scalar.by(lanes))
                piece.at({product.column: first_column + index}, {product.result: total}).store(
                    self._destination, self._launch.term
                )


def _evenly(total: int, most: int) -> int:
    """The size of the fewest equal parts of `total` that are no larger than `most`."""
    return int(divide_up(total, divide_up(total, most)))
