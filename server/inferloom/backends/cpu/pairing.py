"""Float32 products with fewer multiplications, for processors whose adders work beside their multipliers.

    a0 b0 + a1 b1  =  (a0 + b1) (a1 + b0)  -  a0 a1  -  b0 b1                    (Winograd, 1968)

The last two terms belong to one row and to one column, so they are summed once and taken off at the end. A tile does
two steps in every three or four this way and the others in the usual way, which keeps adders and multipliers busy.

Sums such as a0 + b1 lose nothing only if both sides are of one size. So every row and column of B is scaled to a root
mean square of 1, A takes the inverse along the depth, and then every row of A is scaled likewise, into a worker's own
memory. The error of a result is then a small multiple of the usual one for dense weights. It does not vanish where a
weight is zero, so sparse weights are multiplied in the usual way, and so are whole numbers. An infinity in a row of A
gives NaN.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from inferloom.backends.cpu.abi import Kernel
from inferloom.backends.cpu.blocks import Multiplication
from inferloom.backends.cpu.builder import BOOL, F32, F64, Value
from inferloom.backends.cpu.elements import Place
from inferloom.backends.cpu.functions import across
from inferloom.backends.cpu.memory import Weights
from inferloom.backends.cpu.microkernels import Method
from inferloom.backends.cpu.packing import is_weights, is_whole, key_of, packed_weights, sample
from inferloom.backends.cpu.products import Blocking, ProductGenerator
from inferloom.backends.cpu.target import Target
from inferloom.backends.cpu.tiles import Tiles
from inferloom.backends.lowering.binding import Address
from inferloom.backends.lowering.launches import Launch, Product
from inferloom.backends.lowering.terms import FLOAT32
from inferloom.backends.lowering.views import View
from inferloom.graph import sizes

# Below these, preparing A costs more than pairing saves.
_LEAST_DEPTH, _FEWEST_COLUMNS, _FEWEST_ROWS = 96, 192, 12
# A block of scaled rows lies in a worker's own memory, and must hold a few tiles.
_MOST_ROWS, _BLOCK_ELEMENTS, _MOST_DEPTH = 150, 3 * 2**18, 2**14
# Weights are dense if, once scaled, no more than this share of any row or column is smaller than `_SMALL`.
_MOST_SMALL, _SMALL = 0.3, 0.01
# Scales stay far from where their squares would leave the range of float32.
_TAMEST = 1e-12
# So many vectors are summed abreast, since each addition waits for the last.
_ABREAST = 4


def paired_kernel(
    launch: Launch, target: Target, weights: Weights, table: Callable[[Tiles], Address], padding: Address
) -> Kernel | None:
    """None if pairing does not suit this product."""
    product = launch.core
    assert isinstance(product, Product)
    b: Any = product.b
    if not (target.pairs and b.dtype == product.a.buffer.dtype == FLOAT32 and is_weights(b)):
        return None
    count = sizes.product(size for axis, size in enumerate(launch.target.shape) if axis != product.column)
    depth, columns = math.prod(b.shape[1:-1]), b.shape[-1]
    if (
        (product.batch_rank, b.shape[0]) != (0, 1)
        or not _LEAST_DEPTH <= depth <= _MOST_DEPTH
        or columns < _FEWEST_COLUMNS
        or (isinstance(count, int) and count < _FEWEST_ROWS)
        or is_whole(b.array())
    ):
        return None

    tiles = Tiles(target, FLOAT32, Method.PAIRED)
    padded, key, room = depth + -depth % tiles.stretch, (key_of(b), tiles, "factors"), depth + _ABREAST * tiles.lanes
    by_depth = weights.get(key, [room], FLOAT32, lambda array: _measure(b.array()[0], tiles, array[:depth]))
    if not (_TAMEST < np.abs(by_depth).max() < 1 / _TAMEST and _is_dense(b.array()[0], by_depth[:depth])):
        return None
    panels = packed_weights(
        weights, product, tiles, padded + 2, lambda: _balanced(b.array()[0], by_depth[:depth], tiles, padded)
    )
    flat = replace(launch, name=f"{launch.name} (paired)", core=replace(product, taps={}))
    given = Multiplication(flat, tiles, panels, padded, padding)
    return _Paired(given, table(tiles), product.taps, Address(View.of(by_depth, key).buffer)).write()


def _is_dense(b: np.ndarray, by_depth: np.ndarray) -> bool:
    """This tells trained matrices from structured or pruned ones. Rows and columns of zeros do no harm."""
    rows, columns = sample(len(by_depth)), sample(b.shape[-1])
    some_rows = np.abs(b[np.unravel_index(rows, b.shape[:-1])] * _inverse(by_depth[rows])[:, None])
    by_column = _inverse(np.sqrt(np.mean(some_rows**2, 0)))
    some_columns = np.abs(b[..., columns].reshape(len(by_depth), -1) * _inverse(by_depth)[:, None])

    def small_share(part: np.ndarray, depth_factors: np.ndarray, column_factors: np.ndarray, axis: int) -> float:
        is_small = (part * column_factors < _SMALL)[depth_factors != 0][:, column_factors != 0]
        return float(is_small.mean(axis).max()) if is_small.size else 1

    in_a_column = small_share(some_rows, by_depth[rows], by_column, 0)
    return max(in_a_column, small_share(some_columns, by_depth, by_column[columns], 1)) <= _MOST_SMALL


def _measure(b: np.ndarray, tiles: Tiles, factors: np.ndarray) -> None:
    """Fill in the factor of each row of B."""
    with np.errstate(all="ignore"):
        factors[:] = np.sqrt(np.einsum("...n,...n->...", b, b) / b.shape[-1]).ravel()
    (tiny,) = np.nonzero(factors < _TAMEST**1.5)
    factors[tiny] = b[np.unravel_index(tiny, b.shape[:-1])].any(1) * _TAMEST**1.5
    # Without this, the pairs of an A that is all positive would add up to a large sum that has to cancel.
    for start in set(tiles.pair_starts):
        factors[start :: 2 * tiles.period] *= -1


def _balanced(b: np.ndarray, by_depth: np.ndarray, tiles: Tiles, padded: int) -> np.ndarray:
    """The scaled matrix, rows of zeros up to `padded`, the factors of its columns, and their sums of pairs."""
    depth, columns = (matrix := b.reshape(-1, b.shape[-1])).shape
    # In the order of the weights, since transposing is left to their packing.
    whole = np.zeros_like(matrix, shape=(padded + 2, columns))
    scaled, by_column, pairs = whole[:padded], whole[padded], whole[padded + 1]
    np.multiply(matrix, _inverse(by_depth)[:, None], out=scaled[:depth])
    by_column[:] = np.sqrt(np.einsum("kn,kn->n", scaled, scaled) / depth)
    scaled *= _inverse(by_column)
    starts = np.take(tiles.pair_starts, np.arange(columns) % tiles.panel_width(columns) // tiles.lanes)
    for start in set(tiles.pair_starts):
        sums = np.einsum("kn,kn->n", scaled[start :: tiles.period], scaled[start + 1 :: tiles.period])
        np.copyto(pairs, sums, where=starts == start)
    return whole[None]


def _inverse(factors: np.ndarray) -> np.ndarray:
    result: np.ndarray = np.divide(1, factors, out=np.zeros_like(factors), where=factors != 0)
    return result


class _Paired(ProductGenerator):
    """Its tiles read a copy of each row, in which the taps follow each other."""

    def __init__(self, given: Multiplication, table: Address, taps: dict[int, int], by_depth: Address) -> None:
        product: Any = given.launch.core
        self._window, self._by_depth, self._channels = taps, by_depth, product.depth
        self._depth, lanes = math.prod(taps.values()) * product.depth, given.tiles.lanes
        self._room = self._depth + -self._depth % (given.tiles.period * lanes)
        self._copy_step, blocking = self._room + (_ABREAST + 2) * lanes, Blocking.of(given)
        super().__init__(
            given, table, blocking._replace(rows=min(_MOST_ROWS, blocking.rows, _BLOCK_ELEMENTS // self._copy_step))
        )
        self._copies = self.scratch(self._block * self._copy_step, FLOAT32)

    def _begin_row(self, place: Place, slot: Value) -> None:
        code = self.code
        self._pointers.at(slot).store(row := self._copies.at(slot * self._copy_step, F32))
        mean = self._copy(place, row)
        scale = code.maximum(code.intrinsic("sqrt", mean).to(F32), 1e-37)
        sums, end = self._scale(row, 1.0 / scale), row.at(place.request.size(self._given.depth), F32)
        end.store(code.select(mean.equals(0), 0.0, scale))
        for vector, start in enumerate(self._tiles.pair_starts):
            end.at(1 + vector, F32).store(sums[start])

    def _copy(self, place: Place, row: Value) -> Value:
        """With the factors of B's rows, and then zeros. Gives the mean square."""
        code, lanes, wide = self.code, self._tiles.lanes, place.at({})
        wide.lanes *= _ABREAST
        for start in range(self._depth - self._depth % lanes, self._room, lanes):
            row.at(start, F32).store(code.value(0, F32.by(lanes)))
        vector, factors = F32.by(wide.lanes), place.request.pointer(self._by_depth)
        squares, done = code.variable(0, vector), code.variable(0)
        for tap in place.nest(self._window, unrolls=False):
            source = self._address_of(tap)
            for piece in wide.vectors(-1, 0, self._channels, self._channels):
                k = done.value + piece.position[-1]
                x = source.at(piece.position[-1], F32).load(vector, piece.mask) * factors.at(k, F32).load(vector)
                row.at(k, F32).store(x)
                squares.value = code.multiply_add(x, x, squares.value)
            done.value += self._channels
        total = code.variable(across(squares.value, Value.__add__).to(F64))
        with code.when(~((total.value > _TAMEST**2) & (total.value < _TAMEST**-2))):
            exact = code.variable(0, F64.by(lanes))
            for k in code.range(0, self._room, lanes):
                x = row.at(k, F32).load(F32.by(lanes)).to(F64)
                exact.value = code.multiply_add(x, x, exact.value)
            total.value = across(exact.value, Value.__add__)
        return total.value * (1 / self._depth)

    def _scale(self, row: Value, factor: Value) -> dict[int, Value]:
        """Gives the sum of the row's pairs, for each step of a period at which some start."""
        code, lanes, period, starts = self.code, self._tiles.lanes, self._tiles.period, set(self._tiles.pair_starts)
        vector = F32.by(lanes)
        steps = [[(part * lanes + lane) % period for lane in range(lanes)] for part in range(period)]
        products = [code.variable(0, vector) for _ in range(period)]
        for k in code.range(0, self._room, period * lanes):
            parts = [row.at(k + part * lanes, F32).load(vector) * factor for part in range(period)]
            for part, x in enumerate(parts):
                row.at(k + part * lanes, F32).store(x)
                partners = [lane + (step in starts) for lane, step in enumerate(steps[part])]
                following = x.shuffled(partners, parts[(part + 1) % period])
                products[part].value = code.multiply_add(x, following, products[part].value)

        def total(start: int) -> Value:
            masks = (code.value([step == start for step in each], BOOL) for each in steps)
            first, *others = (code.select(mask, each.value, 0.0) for mask, each in zip(masks, products, strict=True))
            return across(sum(others, first), Value.__add__)

        return {start: total(start) for start in starts}
