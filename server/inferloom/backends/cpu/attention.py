"""The attention kernel. Scores exist only for one tile of queries and one block of keys at a time.

for each block of one head's queries            tiles of queries are shared out between tasks
    for each block of keys
        pack the keys, transposed, and the values
        for each tile of queries
            scores = queries . keys, scaled and masked
            weights = exp(scores - the row's largest score so far)
            sums = sums, rescaled if that grew, + weights . values
    the launch's term of sums / total weight, and the store
"""

import math
from typing import Any

from inferloom.backends.cpu.abi import Generator, Kernel, Request
from inferloom.backends.cpu.builder import F32, I64, Value, divide_up
from inferloom.backends.cpu.elements import Place
from inferloom.backends.cpu.functions import across, exp2_of_negative
from inferloom.backends.cpu.tiles import ROWS, Operands, Tiles, row_tiles
from inferloom.backends.lowering.binding import Address
from inferloom.backends.lowering.launches import Attention, Launch
from inferloom.backends.lowering.terms import FLOAT32, INDEX, load
from inferloom.graph import sizes

_QUERIES, _KEYS = 64 * ROWS, 256
# What a score costs beyond its two products, as multiply-adds.
_SOFTMAX_WORK = 32


def attention_kernel(launch: Launch, tiles: Tiles, table: Address) -> Kernel:
    return _Attention(launch, tiles, table).write()


class _Attention(Generator):
    def __init__(self, launch: Launch, tiles: Tiles, table: Address) -> None:
        super().__init__(tiles.target)
        assert isinstance(launch.core, Attention)
        self._launch, self._core, self._tiles, self._table = launch, launch.core, tiles, table
        shape: Any = launch.target.shape
        *self._batch, self._queries, self._channels = shape
        self._query, self._lanes, self._vector = len(self._batch), tiles.lanes, F32.by(tiles.lanes)
        self._depth = divide_up(launch.core.depth, self._lanes) * self._lanes
        self._width = divide_up(self._channels, self._lanes) * self._lanes
        self._keys = self.scratch(_KEYS * self._depth, FLOAT32)
        self._values = self.scratch(_KEYS * self._width, FLOAT32)
        self._scores = self.scratch(ROWS * _KEYS, FLOAT32)
        self._sums = self.scratch(_QUERIES * self._width, FLOAT32)
        self._largest, self._totals = self.scratch(_QUERIES, FLOAT32), self.scratch(_QUERIES, FLOAT32)
        self._query_rows, self._score_rows = self.scratch(_QUERIES, INDEX), self.scratch(ROWS, INDEX)

    def write(self) -> Kernel:
        code, core = self.code, self._core
        for row in range(ROWS):
            self._score_rows.at(row).store(self._scores.at(row * _KEYS, F32))
        for request, low, high in self.spans(*self.share(self.units)):
            queries = request.size(self._queries)
            for head, first, last in self.runs(low, high, divide_up(queries, ROWS)):
                place = Place(code, request, self._lanes).located(head, dict(enumerate(self._batch)))
                stop = code.minimum(last * ROWS, queries)
                for start in code.range(first * ROWS, stop, _QUERIES):
                    self._attend(request, place, start, code.minimum(stop - start, _QUERIES))
        heads = sizes.product(self._batch)
        work = heads * self._queries * (core.keys + 1) * (core.depth + self._channels + _SOFTMAX_WORK)
        return self.finish(self._launch.name, heads * sizes.ceiling_divide(self._queries, ROWS), work)

    def _attend(self, request: Request, head: Place, start: Value, count: Value) -> None:
        code, core, keys = self.code, self._core, self.code.value(request.size(self._core.keys))
        for row in code.range(0, count):
            self._query_rows.at(row).store(head.at({self._query: start + row}).address(core.q))
            self._largest.at(row, F32).store(code.value(-math.inf, F32))
            self._totals.at(row, F32).store(code.value(0, F32))
        for first_key in code.range(0, keys, _KEYS):
            length = code.minimum(keys - first_key, _KEYS)
            self._pack_keys(head, first_key, length)
            self._pack_values(head, first_key, length)
            for row, height in row_tiles(code, count):
                self._score(request, row, height, length)
                for each in code.range(0, height):
                    self._weigh(head.at({self._query: start + row + each}), row + each, each, first_key, length)
                self._gather(request, row, height, length, first_key > 0)

        channel, destination = self._query + 1, load(self._launch.target)
        for row in code.range(0, count):
            total = self._totals.at(row, F32).load(F32)
            is_zero = ~(total > 0.0) if core.zero_nan else keys.equals(0)
            inverse = 1.0 / total
            for piece in head.at({self._query: start + row}).vectors(channel, 0, self._channels, self._channels):
                sums = self._sums.at(row * self._width + piece.position[channel], F32).load(self._vector)
                piece.at({}, {core.result: code.select(is_zero, 0.0, sums * inverse)}).store(
                    destination, self._launch.term
                )

    def _pack_keys(self, head: Place, first: Value, length: Value) -> None:
        """Into panels of [depth, widest]. Lanes past the last key repeat it."""
        code, core, lanes, widest = self.code, self._core, self._lanes, self._tiles.widest
        for key in code.range(0, length, lanes):
            rows = [
                head.at({core.key: first + code.minimum(key + lane, length - 1)}).address(core.k)
                for lane in range(lanes)
            ]
            column = self._keys.at((key - key % widest) * self._depth + key % widest, F32)
            for piece in head.vectors(-1, 0, core.depth, core.depth):
                k = piece.position[-1]
                square = [row.at(k, F32).load(self._vector, piece.mask) for row in rows]
                for lane, line in enumerate(_transposed(square)):
                    column.at((k + lane) * widest, F32).store(line)

    def _pack_values(self, head: Place, first: Value, length: Value) -> None:
        for key in self.code.range(0, length):
            row = head.at({self._core.key: first + key}).address(self._core.v)
            for piece in head.vectors(-1, 0, self._channels, self._channels):
                channel = piece.position[-1]
                self._values.at(key * self._width + channel, F32).store(
                    row.at(channel, F32).load(self._vector, piece.mask)
                )

    def _score(self, request: Request, row: Value, height: Value, length: Value) -> None:
        widest = self._tiles.widest
        for key in self.code.range(0, length, widest):
            panel, scores = self._keys.at(key * self._depth, F32), self._scores.at(key, F32)
            operands = Operands(
                self._query_rows.at(row), 1, 1, 0, self._core.depth, panel, widest, scores, _KEYS, 0, panel, 0
            )
            vectors = divide_up(self.code.minimum(length - key, widest), self._lanes)
            self._tiles.call(request.pointer(self._table), height, vectors, operands)

    def _weigh(self, query: Place, row: Value, row_of_tile: Value, first_key: Value, length: Value) -> None:
        code, core, vector = self.code, self._core, self._vector
        scores = self._scores.at(row_of_tile * _KEYS, F32)
        before = self._largest.at(row, F32).load(F32)
        top = code.variable(before.splat(self._lanes))
        for piece in query.vectors(core.key, 0, length, core.keys):
            key = piece.position[core.key]
            score = scores.at(key, F32).load(vector) * core.scale
            score = score + piece.at({core.key: first_key + key}).value(core.mask) if core.mask else score
            score = score if piece.mask is None else code.select(piece.mask, score, -math.inf)
            scores.at(key, F32).store(score)
            top.value = code.maximum(top.value, score)
        largest = across(top.value, code.maximum)
        self._largest.at(row, F32).store(largest)
        # While every key so far is masked, all the weights are 0.
        base = code.select(largest.equals(-math.inf), 0.0, largest)
        weights = code.variable(0, vector)
        for key in code.range(0, length, self._lanes):
            weight = exp2_of_negative((scores.at(key, F32).load(vector) - base) * math.log2(math.e))
            scores.at(key, F32).store(weight)
            weights.value += weight
        total = self._totals.at(row, F32)
        with code.when(first_key > 0):
            factor = exp2_of_negative((before - base) * math.log2(math.e))
            total.store(total.load(F32) * factor)
            for channel in code.range(0, self._width, self._lanes):
                sums = self._sums.at(row * self._width + channel, F32)
                sums.store(sums.load(vector) * factor)
        total.store(total.load(F32) + across(weights.value, Value.__add__))

    def _gather(self, request: Request, row: Value, height: Value, length: Value, resumes: Value) -> None:
        width, step = self._width, self._tiles.panel_width(self._channels)
        for channel in self.code.range(0, width, step):
            values, sums = self._values.at(channel, F32), self._sums.at(row * width + channel, F32)
            operands = Operands(
                self._score_rows, 1, 1, 0, length, values, width, sums, width, resumes.to(I64), values, 0
            )
            vectors = self.code.minimum(width - channel, step) // self._lanes
            self._tiles.call(request.pointer(self._table), height, vectors, operands)


def _transposed(rows: list[Value]) -> list[Value]:
    """A square of vectors, by swapping the off-diagonal blocks of ever smaller squares."""
    lanes = len(rows)
    size = lanes // 2
    while size:
        upper = [lane + lanes - size if lane & size else lane for lane in range(lanes)]
        lower = [lane + lanes if lane & size else lane + size for lane in range(lanes)]
        rows = [
            rows[row - size].shuffled(lower, rows[row]) if row & size else rows[row].shuffled(upper, rows[row + size])
            for row in range(lanes)
        ]
        size //= 2
    return rows
