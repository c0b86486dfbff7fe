"""Flash attention. Scores exist only for a few queries and one block of keys at a time.

for each block of one head's queries            bands of queries are shared out between tasks
    for each block of keys that some of them see
        pack the keys, transposed, and the values unless they lie one after another already
        for each band of queries that sees some of those
            scores = queries . keys, scaled and masked
            weights = exp(scores - the row's largest score so far)
            sums = sums, rescaled if that grew, + weights . values
    the epilogue on sums / total weight, and the store

The maxima and totals of a band's queries come from one reduction that transposes as it goes, and not from a slow one
across the lanes for each query. Heads that share their keys count as one, with the queries of them all. Blocks of keys
start at fixed places, so a query has the same bits whichever others are computed with it.
"""

import math
from collections.abc import Callable
from typing import Any

from inferloom.backends.cpu.abi import Generator, Kernel, Request
from inferloom.backends.cpu.builder import BYTE, F32, I64, Value, divide_up
from inferloom.backends.cpu.elements import Place
from inferloom.backends.cpu.functions import exp_of_negative, stored_type, unpacked
from inferloom.backends.cpu.microkernels import LINE_BYTES, WORD, Method, Operands
from inferloom.backends.cpu.target import Target
from inferloom.backends.cpu.tiles import Tiles, row_tiles
from inferloom.backends.cpu.transposing import transposed
from inferloom.backends.lowering.binding import Address
from inferloom.backends.lowering.launches import Attention, Launch
from inferloom.backends.lowering.terms import FLOAT32, INDEX, Load, load
from inferloom.graph import sizes
from inferloom.ops.caches import PAGE_TOKENS

_QUERIES, _KEYS, _BAND = 384, 256, 16
# A band's rows of scores lie this far apart, so that they do not meet in the same sets of the cache.
_SCORE_STEP = _KEYS + 16
_KEYS_AHEAD = 16
# What a score costs beyond its two products, as multiply-adds.
_SOFTMAX_WORK = 32


def attention_kernel(launch: Launch, target: Target, table: Callable[[Tiles], Address]) -> Kernel:
    return _Attention(launch, target, table).write()


class _Attention(Generator):
    def __init__(self, launch: Launch, target: Target, table: Callable[[Tiles], Address]) -> None:
        super().__init__(target)
        assert isinstance(launch.core, Attention)
        self._launch, self._core, self._table = launch, launch.core, table
        shape: Any = launch.target.shape
        *self._batch, self._queries, self._channels = shape
        self._tiles = Tiles(target, FLOAT32)
        self._query, self._lanes, self._vector = len(self._batch), self._tiles.lanes, F32.by(self._tiles.lanes)
        self._heads, self._rows = dict(enumerate(self._batch)), {self._query: self._queries}
        if self._batch and self._query - 1 not in self._core.k.axes | self._core.v.axes:
            self._rows |= [self._heads.popitem()]
            self._queries = sizes.product(self._rows.values())
        # With bounds, any number of keys may be left.
        self._extent = sizes.symbol() if self._core.bounds else self._core.keys
        # Pairs of bfloat16 are moved and multiplied as words.
        self._in_words = self._core.q.buffer.dtype != FLOAT32 and self._core.depth % 2 == 0
        self._score_tiles = Tiles(target, WORD, Method.BF16) if self._in_words else self._tiles
        self._steps = self._core.depth // (1 + self._in_words)
        self._depth, self._width = (
            divide_up(each, self._lanes) * self._lanes for each in (self._steps, self._channels)
        )
        is_plain = self._core.v.buffer.dtype == FLOAT32 and self._channels == self._width
        self._packs_values = not (is_plain and self._is_dense(self._core.v, self._channels))
        self._keys, self._values = (
            self.scratch(_KEYS * self._depth, FLOAT32),
            self.scratch(_KEYS * self._width, FLOAT32),
        )
        self._packed, self._sums = (self.scratch(_QUERIES * each, FLOAT32) for each in (self._depth, self._width))
        self._scores, self._partial = (
            self.scratch(_BAND * _SCORE_STEP, FLOAT32),
            self.scratch(_BAND * self._lanes, FLOAT32),
        )
        self._largest, self._totals, self._bases, self._factors = (self.scratch(_QUERIES, FLOAT32) for _ in range(4))
        self._query_rows, self._score_rows = self.scratch(_QUERIES, INDEX), self.scratch(_BAND, INDEX)
        self._firsts, self._ends = (self.scratch(_QUERIES // _BAND, INDEX) for _ in range(2))

    def write(self) -> Kernel:
        code, core = self.code, self._core
        for row in code.range(0, _BAND):
            self._score_rows.at(row).store(self._scores.at(row * _SCORE_STEP, F32))
            self._partial.at(row * self._lanes, F32).store(code.value(0, self._vector))
        for request, low, high in self.spans(*self.share(self.units)):
            queries = request.size(self._queries)
            for head, first, last in self.runs(low, high, divide_up(queries, _BAND)):
                place = Place(code, request, self._lanes).located(head, self._heads)
                stop = code.minimum(last * _BAND, queries)
                for start in code.range(first * _BAND, stop, _QUERIES):
                    self._attend(request, place, start, code.minimum(stop - start, _QUERIES))
        heads = sizes.product(self._heads.values())
        work = (
            heads * (self._queries + _BAND) * (core.keys + self._lanes) * (core.depth + self._channels + _SOFTMAX_WORK)
        )
        return self.finish(self._launch.name, heads * sizes.ceiling_divide(self._queries, _BAND), work)

    def _attend(self, request: Request, head: Place, start: Value, count: Value) -> None:
        code, core, keys = self.code, self._core, self.code.value(request.size(self._core.keys))
        for row in code.range(0, count):
            self._query_rows.at(row).store(packed := self._packed.at(row * self._depth, F32))
            self._copy(head.located(start + row, self._rows), core.q, self._steps, self._in_words, packed)
        for row in code.range(0, count, self._lanes):
            self._largest.at(row, F32).store(code.value(-math.inf, self._vector))
            self._totals.at(row, F32).store(code.value(0, self._vector))
        low, high = self._bounds(head, start, count) if core.bounds else (code.value(0), keys)
        for first_key in code.range(low - low % _KEYS, high, _KEYS):
            length = code.minimum(high - first_key, _KEYS)
            self._pack_keys(head, first_key, length)
            for key in code.range(0, length) if self._packs_values else ():
                values = self._values.at(key * self._width, F32)
                self._copy(head.at({core.key: first_key + key}), core.v, self._channels, False, values)
            for row in code.range(0, count, _BAND):
                height, seen = code.minimum(count - row, _BAND), length
                if core.bounds:
                    first, end = (each.at(row // _BAND).load() - first_key for each in (self._firsts, self._ends))
                    seen = code.select(first < length, code.minimum(end, length), 0)
                with code.when(seen > 0):
                    self._score(request, row, height, seen)
                    self._weigh(head, start, row, height, first_key, seen)
                    self._gather(request, head, row, height, first_key, seen)

        channel, destination = self._query + 1, load(self._launch.target)
        for row in code.range(0, count):
            total = self._totals.at(row, F32).load(F32)
            is_zero = ~(total > 0.0) if core.zero_nan else total.equals(0.0) if core.zero_empty else keys.equals(0)
            inverse = 1.0 / total
            for piece in head.located(start + row, self._rows).vectors(channel, 0, self._channels, self._channels):
                sums = self._sums.at(row * self._width + piece.position[channel], F32).load(self._vector)
                result = code.select(is_zero, 0.0, sums * inverse)
                piece.at({}, {core.result: result}).store(destination, self._launch.term)

    def _bounds(self, head: Place, start: Value, count: Value) -> tuple[Value, Value]:
        """Of the keys that any of the queries sees. Each band's are noted, and its sums cleared."""
        code, bounds = self.code, self._core.bounds or ()
        low, high = code.variable(2**62), code.variable(0)
        for band in code.range(0, count, _BAND):
            first, end = code.variable(2**62), code.variable(0)
            for row in code.range(band, code.minimum(band + _BAND, count)):
                own_first, own_end = map(head.located(start + row, self._rows).value, bounds)
                first.value, end.value = code.minimum(first.value, own_first), code.maximum(end.value, own_end)
            self._firsts.at(band // _BAND).store(first.value)
            self._ends.at(band // _BAND).store(end.value)
            low.value, high.value = code.minimum(low.value, first.value), code.maximum(high.value, end.value)
        for index in code.range(0, count * self._width, self._lanes):
            self._sums.at(index, F32).store(code.value(0, self._vector))
        return low.value, high.value

    def _is_dense(self, rows: Load, width: int) -> bool:
        """Whether each key's row follows the last one's, as in a cache. In pages it does up to the end of each."""
        return rows.shift is not None or rows.strides.get(self._core.key) == width

    def _read(self, row: Value, access: Load, piece: Place, in_words: bool) -> Value:
        """One vector of a row. What is sent for is the same part of a later key, or else of the next head."""
        dtype = FLOAT32 if in_words else access.buffer.dtype
        stored = stored_type(dtype).by(self._lanes)
        address, rows = (
            row.at(piece.position[-1], stored),
            _KEYS_AHEAD if self._is_dense(access, self._core.depth) else 1,
        )
        address.at(rows * max(self._core.depth * access.buffer.dtype.itemsize, LINE_BYTES), BYTE).prefetch(2)
        return unpacked(address.load(stored, piece.mask), dtype)

    def _copy(self, place: Place, access: Load, count: int, in_words: bool, destination: Value) -> None:
        row = _row(place, access)
        for piece in place.vectors(-1, 0, count, count):
            destination.at(piece.position[-1], F32).store(self._read(row, access, piece, in_words))

    def _pack_keys(self, head: Place, first: Value, length: Value) -> None:
        """Into panels of [depth, widest]. Lanes past the last key repeat it."""
        code, core, lanes, widest = self.code, self._core, self._lanes, self._tiles.widest
        for key in code.range(0, length, lanes):
            keys = (first + code.minimum(key + lane, length - 1) for lane in range(lanes))
            rows = [_row(head.at({core.key: each}), core.k) for each in keys]
            if not self._packs_values:
                values = _row(head.at({core.key: first + key}), core.v)
                for line in code.range(0, lanes * self._channels * FLOAT32.itemsize, LINE_BYTES):
                    values.at(line, BYTE).prefetch(2)
            column = self._keys.at((key - key % widest) * self._depth + key % widest, F32)
            for piece in head.vectors(-1, 0, self._steps, self._steps):
                square = [self._read(row, core.k, piece, self._in_words) for row in rows]
                for lane, line in enumerate(transposed(square)):
                    column.at((piece.position[-1] + lane) * widest, F32).store(line)

    def _score(self, request: Request, row: Value, height: Value, length: Value) -> None:
        tiles = self._score_tiles
        for key in self.code.range(0, length, tiles.widest):
            panel = self._keys.at(key * self._depth, F32)
            vectors = divide_up(self.code.minimum(length - key, tiles.widest), self._lanes)
            for first, rows in row_tiles(tiles, height):
                a, scores = (
                    (self._query_rows.at(row + first), 1, 1, 0, self._steps),
                    self._scores.at(first * _SCORE_STEP + key, F32),
                )
                operands = Operands(*a, panel, tiles.widest, scores, _SCORE_STEP, 0, panel, 0)
                tiles.call(request.pointer(self._table(tiles)), rows, vectors, operands)

    def _weigh(self, head: Place, start: Value, row: Value, height: Value, first_key: Value, length: Value) -> None:
        code, core, vector, lanes = self.code, self._core, self._vector, self._lanes
        for each in code.range(0, height):
            top = code.variable(-math.inf, vector)
            query = head.located(start + row + each, self._rows)
            query.hoist(core.score, [core.key])
            for piece in query.vectors(core.key, 0, length, self._extent):
                key = piece.position[core.key]
                product = (home := self._scores.at(each * _SCORE_STEP + key, F32)).load(vector)
                score = piece.at({core.key: first_key + key}, {core.product: product}).value(core.score)
                score = score if piece.mask is None else code.select(piece.mask, score, -math.inf)
                home.store(score)
                top.value = code.maximum(top.value, score)
            self._partial.at(each * lanes, F32).store(top.value)
        for part in code.range(0, height, lanes):
            before = self._largest.at(row + part, F32).load(vector)
            largest = code.maximum(before, self._by_row(part, code.maximum))
            self._largest.at(row + part, F32).store(largest)
            # While every key so far is masked, all the weights are 0.
            self._bases.at(part, F32).store(base := code.select(largest.equals(-math.inf), 0.0, largest))
            self._factors.at(part, F32).store(exp_of_negative(before - base))

        for each in code.range(0, height):
            base, weights = self._bases.at(each, F32).load(F32), code.variable(0, vector)
            for key in code.range(0, length, lanes):
                home = self._scores.at(each * _SCORE_STEP + key, F32)
                home.store(weight := exp_of_negative(home.load(vector) - base))
                weights.value += weight
            self._partial.at(each * lanes, F32).store(weights.value)
            with code.when(first_key > 0):
                for channel in code.range(0, self._width, lanes):
                    sums = self._sums.at((row + each) * self._width + channel, F32)
                    sums.store(sums.load(vector) * self._factors.at(each, F32).load(F32))
        for part in code.range(0, height, lanes):
            totals, factors = self._totals.at(row + part, F32), self._factors.at(part, F32).load(vector)
            totals.store(code.multiply_add(totals.load(vector), factors, self._by_row(part, Value.__add__)))

    def _by_row(self, first: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """In each lane, all the lanes of one row's partial result combined. Every row's are combined in one order."""
        lanes = self._lanes
        rows = [self._partial.at((first + row) * lanes, F32).load(self._vector) for row in range(lanes)]
        while len(rows) > 1:
            pairs = zip(rows[::2], rows[1::2], strict=True)
            rows = [
                combine(a.shuffled(range(0, 2 * lanes, 2), b), a.shuffled(range(1, 2 * lanes, 2), b)) for a, b in pairs
            ]
        return rows[0]

    def _gather(
        self, request: Request, head: Place, row: Value, height: Value, first_key: Value, length: Value
    ) -> None:
        code, core, tiles, width = self.code, self._core, self._tiles, self._width
        step, run = tiles.panel_width(self._channels), _KEYS if self._packs_values or not core.v.shift else PAGE_TOKENS
        for key in code.range(0, length, run):
            start = self._values if self._packs_values else _row(head.at({core.key: first_key + key}), core.v)
            for channel in code.range(0, width, step):
                values, vectors = start.at(channel, F32), code.minimum(width - channel, step) // self._lanes
                for first, rows in row_tiles(tiles, height):
                    sums, resumes = self._sums.at((row + first) * width + channel, F32), (first_key + key > 0).to(I64)
                    a = (self._score_rows.at(first), 1, 1, key, code.minimum(length - key, run))
                    operands = Operands(*a, values, width, sums, width, resumes, values, 0)
                    tiles.call(request.pointer(self._table(tiles)), rows, vectors, operands)


def _row(place: Place, access: Load) -> Value:
    """A shift finds a key in its page."""
    shift = 0 if access.shift is None else place.value(access.shift)
    return place.address(access).at(shift, stored_type(access.buffer.dtype))
