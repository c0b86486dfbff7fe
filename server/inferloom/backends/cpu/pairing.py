"""Float32 products with up to a third fewer multiplications, for processors whose adders work beside their multipliers.

    a0 b0 + a1 b1  =  (a0 + b1) (a1 + b0)  -  a0 a1  -  b0 b1                    (Winograd, 1968)

The last two terms belong to one row and to one column, so they are summed once and taken off at the end. A tile does
two steps of the depth this way and the third in the usual way, which fills two adders and two multipliers alike. With
AVX2 it pairs two steps in four, since its 16 registers hold no more.

Sums such as a0 + b1 lose nothing only if both sides are of one size. So every row and column of B is scaled to a root
mean square of 1, A takes the inverse along the depth, and then every row of A is scaled likewise. The error of a result
is then a small multiple of the usual one for dense weights. It does not vanish where a weight is zero, so sparse
weights are multiplied in the usual way, and so are whole numbers. An infinity in a row of A gives NaN.

A trained matrix may have a few rows that one huge weight dominates, and those tend to meet huge inputs. They are left
out of the tiles, and the epilogue adds their products.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from inferloom.backends.cpu.balancing import Balancing, padded_depth, pair_starts
from inferloom.backends.cpu.blocks import Multiplication
from inferloom.backends.cpu.memory import Weights
from inferloom.backends.cpu.microkernels import Method
from inferloom.backends.cpu.packing import is_weights, is_whole, key_of, packed_weights, sample
from inferloom.backends.cpu.target import Target
from inferloom.backends.cpu.tiles import Tiles
from inferloom.backends.lowering.binding import Address
from inferloom.backends.lowering.launches import Launch, Product
from inferloom.backends.lowering.terms import FLOAT32, Accumulator, Load, Position, Term, load, substituted, where
from inferloom.backends.lowering.views import View
from inferloom.graph import sizes

# Below these, preparing A costs more than pairing saves.
_LEAST_DEPTH, _FEWEST_COLUMNS, _FEWEST_ROWS = 96, 192, 12
# The prepared rows of a block lie in a worker's own memory.
_MOST_DEPTH = 2**13
# Weights are dense if, once scaled, no more than this share of any row or column is smaller than `_SMALL`.
_MOST_SMALL, _SMALL = 0.3, 0.01
_MOST_APART = 4
# Scales stay far from where their squares would leave the range of float32.
_TAMEST = 1e-12


def paired(
    launch: Launch, product: Product, target: Target, weights: Weights
) -> tuple[Multiplication, Balancing] | None:
    """The product, and how its A is prepared. None if pairing does not suit this product."""
    b: Any = product.b
    rows = {axis: size for axis, size in enumerate(launch.target.shape) if axis != product.column}
    count = sizes.product(rows.values())
    if (
        not (target.pairs and b.dtype == product.a.buffer.dtype == FLOAT32 and is_weights(b))
        or (product.batch_rank, b.shape[0], math.prod(product.taps.values()), product.a.guard) != (0, 1, 1, None)
        or not _LEAST_DEPTH <= math.prod(b.shape[1:-1]) <= _MOST_DEPTH
        or b.shape[-1] < _FEWEST_COLUMNS
        or (isinstance(count, int) and count < _FEWEST_ROWS)
        or is_whole(b.array())
        or (apart := _uneven_rows(b.array().reshape(-1, b.shape[-1]))) is None
    ):
        return None

    tiles, columns = Tiles(target, FLOAT32, Method.PAIRED), b.shape[-1]
    depth = math.prod(b.shape[1:-1])
    padded = padded_depth(tiles, depth)
    scaled: list[np.ndarray] = []

    def fill(array: np.ndarray) -> None:
        matrix, array[0, :padded], array[1, :columns], array[2, :columns] = _balanced(
            b.array().reshape(depth, columns), padded, apart, tiles
        )
        scaled.append(matrix)

    key = (key_of(b), tiles, "factors")
    factors = weights.get(key, (3, max(padded, columns)), FLOAT32, fill)
    panels = packed_weights(
        weights,
        product,
        tiles,
        padded,
        lambda: (scaled or _balanced(b.array().reshape(depth, columns), padded, apart, tiles))[0][None],
    )
    by_depth, by_column, column_sums = (
        replace(View.of(factors, key), shape=(n,), strides=(1,), offset=row * factors.shape[1])
        for row, n in enumerate((padded, columns, columns))
    )

    row_scale, *pair_sums = notes = [Term(FLOAT32, axes=rows) for _ in range(1 + len(pair_starts(tiles)))]
    is_second = _is_second_vector(Position(product.column), tiles)
    row_sum = where(is_second if tiles.is_staggered else None, pair_sums[-1], pair_sums[0])
    sums = Accumulator(FLOAT32, axes=product.result.axes)
    result = (sums - row_sum - load(column_sums, [product.column])) * load(by_column, [product.column]) * row_scale
    for k in apart:
        row = View.of(b.array().reshape(depth, columns)[k].copy(), None)
        result += Load(product.a.buffer, product.a.offset + k, product.a.strides) * load(row, [product.column])
    core = replace(product, result=sums)
    after = replace(launch, term=substituted(launch.term, product.result, result), core=core)
    given = Multiplication(after, tiles, panels, padded, Address(product.a.buffer))
    return given, Balancing(depth, Address(by_depth.buffer), notes)


def _uneven_rows(matrix: np.ndarray) -> list[int] | None:
    """The few that are not dense, or None for a structured or pruned matrix. Rows and columns of zeros do no harm."""
    rows, columns = map(sample, matrix.shape)
    with np.errstate(all="ignore"):
        by_depth = np.sqrt(np.einsum("kn,kn->k", matrix, matrix) / matrix.shape[1])
    if not _TAMEST < by_depth.max() < 1 / _TAMEST:
        return None
    by_depth = _inverse(by_depth)
    some_rows, some_columns = matrix[rows] * by_depth[rows, None], matrix[:, columns] * by_depth[:, None]
    by_column = _inverse(np.sqrt(np.mean(some_rows**2, 0)))
    in_columns = (np.abs(some_rows) * by_column < _SMALL)[by_depth[rows] != 0][:, by_column != 0]
    in_rows = (np.abs(some_columns) * by_column[columns] < _SMALL)[:, by_column[columns] != 0]
    if not in_columns.size or not in_rows.size or in_columns.mean(0).max() > _MOST_SMALL:
        return None
    uneven: list[int] = np.flatnonzero((in_rows.mean(1) > _MOST_SMALL) & (by_depth != 0)).tolist()
    return uneven if len(uneven) <= _MOST_APART else None


def _balanced(
    matrix: np.ndarray, padded: int, apart: list[int], tiles: Tiles
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The scaled matrix, with rows of zeros up to `padded`; the factors of its rows and columns; its sums of pairs."""
    depth, columns = matrix.shape
    by_depth, scaled = np.zeros(padded, np.float32), np.zeros((padded, columns), np.float32)
    by_depth[:depth] = np.sqrt(np.einsum("kn,kn->k", matrix, matrix) / columns)
    by_depth[:depth][(by_depth[:depth] < _TAMEST**1.5) & matrix.any(1)] = _TAMEST**1.5
    by_depth[apart] = 0
    # Without this, the pairs of an A that is all positive would add up to a large sum that has to cancel.
    for start in pair_starts(tiles):
        by_depth[start :: 2 * tiles.period] *= -1
    np.multiply(matrix, _inverse(by_depth[:depth])[:, None], out=scaled[:depth])
    by_column = np.sqrt(np.einsum("kn,kn->n", scaled, scaled) / depth)
    scaled *= _inverse(by_column)
    period = tiles.period
    pairs = [np.einsum("kn,kn->n", scaled[k::period], scaled[k + 1 :: period]) for k in pair_starts(tiles)]
    return scaled, by_depth, by_column, np.where(_is_second_vector(np.arange(columns), tiles), pairs[-1], pairs[0])


def _is_second_vector(column: Any, tiles: Tiles) -> Any:
    """Of its panel, which is two wide. For an array of columns or a term alike."""
    return (column & tiles.lanes) > 0


def _inverse(factors: np.ndarray) -> np.ndarray:
    result: np.ndarray = np.divide(1, factors, out=np.zeros_like(factors), where=factors != 0)
    return result
