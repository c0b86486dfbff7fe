"""What the kernels for matrix products and for Winograd's convolution share: blocks of rows by panels of columns."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple, cast

from inferloom.backends.cpu.abi import Generator, Request
from inferloom.backends.cpu.builder import POINTER, Integer, Value, divide_up
from inferloom.backends.cpu.elements import Place
from inferloom.backends.cpu.functions import stored_type, type_of
from inferloom.backends.cpu.microkernels import LINE_BYTES
from inferloom.backends.cpu.tiles import Tiles
from inferloom.backends.lowering.binding import Address
from inferloom.backends.lowering.launches import Launch, Product
from inferloom.backends.lowering.terms import INDEX, Load, load, walk
from inferloom.backends.lowering.views import View
from inferloom.graph.sizes import Size

# A block of fewer rows spends much of its time waiting for B.
_LOWEST_BLOCK = 48


class Multiplication(NamedTuple):
    """A launch round a product, made ready for one kind of tile."""

    launch: Launch
    tiles: Tiles
    # B as [*batch, group, panel, *summed, width], and the depth of one tap, both in the tile's elements.
    panels: View
    depth: Size
    # What a tap reads where the guard of A is false: as many elements as A has channels.
    padding: Address


class Blocked(Generator):
    """A kernel that works on up to `block` rows at a time, and remembers for each its request and its position."""

    def __init__(self, given: Multiplication, table: Address, rows: Mapping[int, Size], block: int) -> None:
        super().__init__(given.tiles.target)
        assert isinstance(given.launch.core, Product)
        self._given, self._launch, self._product, self._tiles = given, given.launch, given.launch.core, given.tiles
        self._table, self._rows, self._block = table, rows, block
        self._width, self._columns = cast(int, given.panels.shape[-1]), self._product.b.shape[-1]
        self._destination = load(self._launch.target)
        self._records = self.scratch(block * (1 + len(rows)), INDEX)

    def _begin_row(self, place: Place, slot: Value) -> None:
        """Get ready the row of A at `place`, as the block's row number `slot`."""
        raise NotImplementedError

    def _begin_block(self, count: Value) -> None:
        """Once its rows are ready."""

    def _batch_blocks(self, panels: Integer) -> Iterator[tuple[Value, Value, Value]]:
        """This task's share of the rows of the whole batch, a unit each, as (row count, first panel, last panel)."""
        code, total, rows = self.code, self.units, self._tiles.rows
        # Every block reads all of B, so rows are cut finely only if the panels are too few to go round.
        most = code.maximum(total // _LOWEST_BLOCK, divide_up(self.workers * 2, panels))
        enough = code.minimum(code.minimum(divide_up(self.tasks, panels), most), divide_up(total, rows))
        height = divide_up(divide_up(total, code.maximum(divide_up(total, self._block), enough)), rows) * rows
        for block, first, last in self.runs(*self.share(divide_up(total, height) * panels), panels):
            # This worker's last task may have left the block ready.
            with code.when(~self.note.load().equals(block)):
                self.note.store(block)
                slot = code.variable(0)
                for request, low, high in self.spans(block * height, (block + 1) * height):
                    for row in code.range(low, high):
                        self._find(request, row, slot.value)
                        slot.value += 1
                self._begin_block(slot.value)
            yield code.minimum(total - block * height, height), first, last

    def _find(self, request: Request, row: Value, slot: Value) -> None:
        place = Place(self.code, request, self._tiles.lanes).located(row, self._rows)
        record = self._records.at(slot * (1 + len(self._rows)))
        for number, word in enumerate([request.table, *(place.position[axis] for axis in self._rows)]):
            record.at(number).store(word)
        self._begin_row(place, slot)

    def _recall(self, slot: Value) -> Place:
        record = self._records.at(slot * (1 + len(self._rows)))
        position = {axis: record.at(1 + number).load() for number, axis in enumerate(self._rows)}
        return Place(self.code, self.request(record.load(POINTER)), self._tiles.lanes).at(position)

    def _prefetch_columns(self, request: Request, first_column: Value) -> None:
        """Sends for the likes of a bias, which a short run would otherwise wait for in every panel."""
        place = Place(self.code, request, 1).at({self._product.column: first_column})
        for stream in self._streams():
            if len(stream.axes) == 1 and stream.buffer.constant is not None:
                _prefetch(place, stream, 0, self._width)

    def _store_row(self, row: Place, sums: Value, first_column: Value, used: Value, ahead: int) -> None:
        """The launch's term for part of one row. Unless `ahead` is 0, what lies so many columns on is sent for."""
        # An epilogue is a chain of steps that wait for each other, so two registers run abreast.
        lanes = 2 * self._tiles.lanes
        if isinstance(self._columns, int) and math.gcd(ahead or self._width, self._columns) % lanes == 0:
            row.lanes = lanes
        product, vector = self._product, type_of(self._tiles.dtype).by(row.lanes)
        row.hoist(self._launch.term, [product.column])
        for piece in row.vectors(product.column, 0, used, self._columns):
            index = piece.position[product.column]
            place = piece.at(
                {product.column: first_column + index}, {product.result: sums.at(index, vector).load(vector)}
            )
            for stream in self._streams() if ahead else ():
                if len(stream.axes) > 1:
                    _prefetch(place, stream, ahead, row.lanes)
            place.store(self._destination, self._launch.term)

    def _streams(self) -> list[Load]:
        """What the epilogue reads or writes along a row."""
        terms = walk(self._destination, self._launch.term)
        loads = [term for term in terms if isinstance(term, Load) and not term.parts]
        return [each for each in loads if each.strides.get(self._product.column) == 1]


def _prefetch(place: Place, stream: Load, first: int, count: int) -> None:
    dtype = stream.buffer.dtype
    for column in range(first, first + count, LINE_BYTES // dtype.itemsize):
        place.address(stream).at(column, stored_type(dtype)).prefetch(2)
