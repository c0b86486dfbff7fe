"""The kernel for a product with block-quantised weights.

for each block of rows                      blocks by panels are shared out between tasks
    round each row to 8 bits, if the file allows it
    for each panel of 64 columns
        8-bit rows, or a few rows:  for each tile of rows, a microkernel that reads the packed weights
        more rows:                  for each slab, unpack it into the first-level cache, and run the ordinary tiles
        the epilogue, and the store
"""

from collections.abc import Callable

import numpy as np

from inferloom.backends.cpu.abi import Kernel, Request
from inferloom.backends.cpu.block_microkernels import BlockTiles, Microkernels, Panel
from inferloom.backends.cpu.blocks import Blocked, Multiplication
from inferloom.backends.cpu.builder import BYTE, F32, I32, I64, Type, Value, divide_up
from inferloom.backends.cpu.elements import Place
from inferloom.backends.cpu.functions import FUNCTIONS, across
from inferloom.backends.cpu.microkernels import Operands
from inferloom.backends.cpu.target import Target
from inferloom.backends.cpu.tiles import Tiles, row_tiles
from inferloom.backends.lowering.binding import Address
from inferloom.backends.lowering.launches import PANEL, Launch, Product
from inferloom.backends.lowering.terms import FLOAT32, INDEX, load, merged
from inferloom.graph import sizes

_SLAB_DEPTH, _FLOAT_BLOCK, _BYTE_BLOCK = 256, 240, 96
# A block of rounded rows lies in a worker's own memory.
_MOST_ROUNDED_BYTES = 3 * 2**20
# Reading a weight takes as long as this many rows' multiplications by it.
_READING_ROWS = 2


def block_product_kernel(launch: Launch, target: Target, table: Callable[[Microkernels], Address]) -> Kernel:
    return _BlockProduct(launch, target, table).write()


class _BlockProduct(Blocked):
    def __init__(self, launch: Launch, target: Target, table: Callable[[Microkernels], Address]) -> None:
        product = launch.core
        assert isinstance(product, Product) and product.blocks and isinstance(product.depth, int)
        self._weights, self._depth, self._table_of = (weights := product.blocks), product.depth, table
        self._line_blocks = divide_up(product.depth, weights.block)
        self._row_bytes = self._line_blocks * (weights.block + 8)
        fitting = min(_MOST_ROUNDED_BYTES // self._row_bytes // 6 * 6, _BYTE_BLOCK)
        rounds = weights.may_round_activations and target.architecture == "x86_64" and fitting > 0
        rounds &= weights.block >= target.lanes() and not weights.codebook
        self._kind = BlockTiles(
            target,
            weights.bits,
            weights.block,
            weights.scales.dtype,
            weights.zeros.dtype if weights.zeros else None,
            weights.zero,
            tuple(weights.codebook.array().tolist()) if weights.codebook else (),
            rounds,
        )
        rows = {axis: size for axis, size in enumerate(launch.target.shape) if axis != product.column}
        own, block = table(self._kind), fitting if rounds else _FLOAT_BLOCK
        given = Multiplication(launch, Tiles(target, FLOAT32), weights.codes, product.depth, own)
        super().__init__(given, own, merged(rows, [launch.term, load(launch.target), product.a]), block)
        self._pointers, self._sums = self.scratch(block, INDEX), self.scratch(block * PANEL, FLOAT32)
        self._rounded = self.scratch(block * self._row_bytes * rounds, np.dtype(np.uint8))
        self._slab = self.scratch(_SLAB_DEPTH * self._kind.unpacked_width, FLOAT32)

    def write(self) -> Kernel:
        code, kind, weights, anyone = self.code, self._kind, self._weights, self.any_request()
        views = weights.codes, weights.scales, weights.zeros or weights.scales
        start = Panel(*(anyone.pointer(Address(view.buffer)) for view in views))
        for count, first, last in self._batch_blocks(anyone.size(weights.codes.shape[0])):
            for number in code.range(first, last):
                panel = kind.moved(start, number * self._line_blocks)
                if kind.rounds_activations:
                    for top, height in row_tiles(kind, count):
                        self._multiply(anyone, panel, top, height)
                else:
                    # A microkernel reads a row to the end of its last block.
                    is_few = count <= (0 if self._depth % kind.block else kind.rows)
                    with code.when(is_few):
                        self._multiply(anyone, panel, code.value(0), count)
                    with code.when(~is_few):
                        self._multiply_unpacked(anyone, panel, count)
                used = code.minimum(anyone.size(self._columns) - number * PANEL, PANEL)
                for row in code.range(0, count):
                    self._store_row(self._recall(row), self._sums.at(row * PANEL, F32), number * PANEL, used, PANEL)
        rows = sizes.product(self._rows.values())
        work = (rows + _READING_ROWS) * (
            sizes.evaluate(self._columns, {}) * self._depth // (1 + kind.rounds_activations)
        )
        return self.finish(self._launch.name, rows, work)

    def _multiply(self, request: Request, panel: Panel, top: Value, height: Value) -> None:
        rows, sums = self._pointers.at(top), self._sums.at(top * PANEL, F32)
        self._kind.multiply(request.pointer(self._table), height, rows, panel, self._line_blocks, sums)

    def _multiply_unpacked(self, request: Request, panel: Panel, count: Value) -> None:
        code, kind, tiles, width = self.code, self._kind, self._tiles, self._kind.unpacked_width
        ordinary = request.pointer(self._table_of(tiles))
        for k in code.range(0, self._depth, _SLAB_DEPTH):
            length = code.minimum(self._depth - k, _SLAB_DEPTH)
            for line in code.range(0, PANEL, width):
                part = kind.moved(panel, k // kind.block, line)
                kind.unpack(request.pointer(self._table), part, divide_up(length, kind.block), self._slab)
                for top, height in row_tiles(tiles, count):
                    a, sums = (self._pointers.at(top), 1, 1, k, length), self._sums.at(line + top * PANEL, F32)
                    operands = Operands(*a, self._slab, width, sums, PANEL, (k > 0).to(I64), self._slab, 0)
                    tiles.call(ordinary, height, width // tiles.lanes, operands)

    def _begin_row(self, place: Place, slot: Value) -> None:
        row = place.address(self._product.a)
        if self._kind.rounds_activations:
            rounded = self._rounded.at(slot * self._row_bytes, BYTE)
            whole, rest = divmod(self._depth, self._kind.block)
            for block in self.code.range(0, whole):
                self._round(place, row, rounded, block, self._kind.block)
            if rest:
                self._round(place, row, rounded, self.code.value(whole), rest)
            row = rounded
        self._pointers.at(slot).store(row)

    def _round(self, place: Place, row: Value, rounded: Value, block: Value, length: int) -> None:
        """One block, to multiples of its largest magnitude over 127. One that is not finite makes its scale NaN."""
        code, kind, lanes = self.code, self._kind, self._tiles.lanes
        vector, source = F32.by(lanes), row.at(block * kind.block, F32)
        record = rounded.at(block * (kind.block + 8), BYTE)

        def read(index: Value) -> Value:
            return source.at(index, F32).load(
                vector, None if length == kind.block else place.first_lanes(length - index)
            )

        # As integers, magnitudes keep their order, and NaN is the largest.
        top, total = code.variable(0, I32.by(lanes)), code.variable(0, I32.by(lanes))
        for index in code.range(0, kind.block, lanes):
            top.value = code.maximum(top.value, read(index).viewed(I32) & 0x7FFFFFFF)
        largest = across(top.value, code.maximum).viewed(F32)
        inverse = code.select(largest > 1e-30, 127.0 / largest, 0.0)
        for index in code.range(0, kind.block, lanes):
            integers = FUNCTIONS["round"](read(index) * inverse).to(I32)
            record.at(index, BYTE).store(integers.to(Type("i", 8)))
            total.value += integers
        taken = across(total.value, Value.__add__).to(F32) * (-kind.zero if kind.zeros is None else -1.0)
        record.at(kind.block, BYTE).store(largest / 127.0 + largest * 0.0)
        record.at(kind.block + 4, BYTE).store(taken)
