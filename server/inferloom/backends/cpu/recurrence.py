"""The kernel for a sweep that multiplies its state by weights at every step. A unit is a tile of rows.

for each block of rows that share their weights
    for each step
        for each store
            a product: for each panel of weights, the microkernel on each tile of rows
            any other: row by row

A lone row would wait on its two or four sums, so it takes several panels abreast. It also goes through them backwards
on every other step, and so starts on what is still in the cache. Each sum has the same bits either way.
"""

from collections.abc import Callable, Iterator
from typing import Any

from inferloom.backends.cpu.abi import Generator, Kernel
from inferloom.backends.cpu.builder import Value, divide_up
from inferloom.backends.cpu.elements import Place
from inferloom.backends.cpu.functions import stored_type, type_of, unpacked
from inferloom.backends.cpu.loops import sweep_work, write_store
from inferloom.backends.cpu.memory import Weights
from inferloom.backends.cpu.microkernels import WORD, Method, Operands, multiply_shorts
from inferloom.backends.cpu.packing import in_words, packed_weights
from inferloom.backends.cpu.target import Target
from inferloom.backends.cpu.tiles import Tiles, row_tiles
from inferloom.backends.lowering.binding import Address
from inferloom.backends.lowering.launches import Store, Sweep
from inferloom.backends.lowering.terms import INDEX, load
from inferloom.graph import sizes

_BLOCK_TILES = 8
# Two multiply-adds start in a cycle, and each takes four.
_SUMS_ABREAST = 8


def has_tiles(store: Store, target: Target) -> bool:
    """Only x86 multiplies 16-bit integers in pairs."""
    return store.product is not None and (store.product.result.dtype.kind == "f" or target.architecture == "x86_64")


def recurrent_kernel(sweep: Sweep, target: Target, weights: Weights, table: Callable[[Tiles], Address]) -> Kernel:
    generator, batch = Generator(target), dict(sweep.lines)
    code, (row_axis, rows), (step_axis,) = generator.code, batch.popitem(), sweep.steps
    products = {
        number: _Multiplier(generator, store, row_axis, weights, table)
        for number, store in enumerate(sweep.stores)
        if has_tiles(store, target)
    }
    height = next(iter(products.values())).tiles.rows
    units = sizes.ceiling_divide(rows, height)
    for request, first, stop in generator.spans(*generator.share(generator.units)):
        for matrix, low, high in generator.runs(first, stop, request.size(units)):
            line, end = Place(code, request, target.lanes()).located(matrix, batch), request.size(rows)
            for tile in code.range(low, high, _BLOCK_TILES):
                top, bottom = tile * height, code.minimum(code.minimum(tile + _BLOCK_TILES, high) * height, end)
                for product in products.values():
                    product.begin(line, top, bottom)
                for step in line.nest(sweep.steps, unrolls=False):
                    for number, store in enumerate(sweep.stores):
                        if number in products:
                            products[number].multiply(step.at({row_axis: top}), bottom - top, step.position[step_axis])
                            continue
                        for row in code.range(top, bottom):
                            write_store(step.at({row_axis: row}), store, target)
    return generator.finish(sweep.name, sizes.product(batch.values()) * units, sweep_work(sweep))


class _Multiplier:
    def __init__(
        self, generator: Generator, store: Store, row_axis: int, weights: Weights, table: Callable[[Tiles], Address]
    ) -> None:
        product: Any = store.product
        self._is_in_words = product.b.dtype.kind == "i"
        form = (WORD, Method.INT16) if self._is_in_words else (product.b.dtype, Method.PLAIN)
        self.tiles = tiles = Tiles.streaming(generator.target, *form)
        self._code, self._table, self._row_axis = generator.code, table(tiles), row_axis
        self._a, self._sums, self._columns = product.a, store.target, product.b.shape[-1]
        self._depth = -(-product.depth // 2) if self._is_in_words else product.depth
        matrices = (lambda: in_words(product.b.array())) if self._is_in_words else product.b.array
        panels = packed_weights(weights, product, tiles, self._depth, matrices)
        self._b = load(panels, [*range(product.batch_rank), *[None] * 4])
        self._width, self._stored, self._sum = (
            tiles.panel_width(self._columns),
            stored_type(tiles.storage),
            type_of(tiles.dtype),
        )
        self._pointers = generator.scratch(_BLOCK_TILES * tiles.rows, INDEX)

    def begin(self, line: Place, top: Value, bottom: Value) -> None:
        for row in self._code.range(top, bottom):
            self._pointers.at(row - top).store(line.at({self._row_axis: row}).address(self._a))

    def multiply(self, first: Place, count: Value, step: Any) -> None:
        code, tiles, width, request = self._code, self.tiles, self._width, first.request
        b, sums = first.address(self._b), first.address(self._sums)
        with code.when(count.equals(1)):
            for column, columns in self._groups(step):
                slab = b.at(column * self._depth, self._stored)
                self._lone_row(first.address(self._a), slab, sums.at(column, self._sum), columns)
        with code.when(count > 1):
            row_step = request.size(self._sums.strides.get(self._row_axis, 0))
            for column in code.range(0, self._columns, width):
                slab = b.at(column * self._depth, self._stored)
                vectors = divide_up(code.minimum(self._columns - column, width), tiles.lanes)
                for row, height in row_tiles(tiles, count):
                    a, c = (self._pointers.at(row), 1, 1, 0, self._depth), sums.at(row * row_step + column, self._sum)
                    operands = Operands(*a, slab, width, c, row_step, 0, slab, 0)
                    tiles.call(request.pointer(self._table), height, vectors, operands)

    def _groups(self, step: Value) -> Iterator[tuple[Any, int]]:
        """The first column and the width of each group of panels."""
        span = divide_up(_SUMS_ABREAST * self.tiles.lanes, self._width) * self._width
        whole, rest = divmod(self._columns, span)
        for group in self._code.range(0, whole) if whole else ():
            yield self._code.select((step & 1).equals(0), group, whole - 1 - group) * span, span
        if rest:
            yield whole * span, rest

    def _lone_row(self, a: Value, b: Value, sums: Value, columns: int) -> None:
        code, lanes, width = self._code, self.tiles.lanes, self._width
        totals = {column: code.variable(0, self._sum.by(lanes)) for column in range(0, columns, lanes)}
        for k in code.range(0, self._depth):
            factor, row = a.at(k, self._sum).load(self._sum), b.at(k * width, self._stored)
            for column, total in totals.items():
                within = column % width
                bits = row.at((column - within) * self._depth + within, self._stored).load(self._stored.by(lanes))
                if self._is_in_words:
                    total.value += multiply_shorts(factor.splat(lanes), bits)
                else:
                    total.value = code.multiply_add(factor, unpacked(bits, self.tiles.storage), total.value)
        for column, total in totals.items():
            sums.at(column, self._sum).store(total.value)
