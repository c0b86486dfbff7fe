"""Matrix products and convolutions: the tuned kernel of product.cu, the plain loop, and the layout of B for both.

B is packed as [*batch, group, column, taps by depth], in the type of A, with each column starting at a multiple of 16
bytes. Weights are packed once. Anything else is packed by a launch of its own on every run. Quantised integers are
packed as int16, less their zero points, and have only the plain loop.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from inferloom.backends.cuda.elements import (
    STORED_TYPES,
    Methods,
    divides,
    is_aligned,
    kernel_row,
    lanes_along,
    value_type,
)
from inferloom.backends.cuda.kernels import Family, Kernel, Variant, kernel_code, most_shared_bytes
from inferloom.backends.lowering.launches import Launch, Product
from inferloom.backends.lowering.terms import Load, Position, Reduce, SizeOf, Term, load, merged, substituted, where
from inferloom.backends.lowering.views import Buffer, View
from inferloom.graph import sizes


class Tile(NamedTuple):
    """The parameters of the template, in its order."""

    rows: int
    columns: int
    warps_down: int
    warps_across: int
    slab_bytes: int
    stages: int

    @property
    def threads(self) -> int:
        return 32 * self.warps_down * self.warps_across

    def shared_bytes(self, sum_bytes: int, axes: int) -> int:
        slabs = self.stages * (self.rows + self.columns) * (self.slab_bytes + 16)
        sums = self.threads // 2 * (self.columns // self.warps_across + 8) * sum_bytes
        return max(slabs, sums) + self.rows * 8 * (2 + max(axes, 1))


# A small tile spreads a small product over the device, with deep slabs to hide the wait for memory.
_SMALL = Tile(32, 32, 2, 2, 128, 4)
_MEDIUM = Tile(64, 64, 2, 2, 64, 3)
_NARROW = Tile(128, 64, 4, 2, 64, 3)
_LARGE = Tile(128, 128, 2, 4, 64, 3)


def packed(launch: Launch, product: Product) -> tuple[View, Launch | None]:
    """B as kernels read it, and the launch that packs it, if it is not packed already."""
    b, dtype, lead = product.b, product.a.buffer.dtype, product.batch_rank + 1
    order = [*range(lead), len(b.shape) - 1, *range(lead, len(b.shape) - 1)]
    source, zeros = b.transposed(order), product.zero_points[1].transposed(order) if product.zero_points else None
    dtype = dtype if zeros is None else np.dtype(np.int16)
    columns, summed, chunk = source.shape[: lead + 1], source.shape[lead + 1 :], 16 // dtype.itemsize
    whole = View.dense(dtype, (*columns, sizes.ceiling_divide(sizes.product(summed), chunk) * chunk))
    if not all(each.buffer.constant is not None and each.is_static for each in filter(None, (source, zeros))):
        term = load(source) if zeros is None else load(source).to(dtype) - load(zeros).to(dtype)
        target = View(whole.buffer, source.shape, (*whole.strides[:-1], *View.dense(dtype, summed).strides))
        return whole, None if 0 in target.shape else Launch(launch.layers, "pack", target, term)
    weights, shape = source.array(), [sizes.evaluate(size, {}) for size in whole.shape]
    weights = weights if zeros is None else weights.astype(dtype) - zeros.array()
    array, length = np.zeros(shape, dtype), math.prod(weights.shape[lead + 1 :])
    with np.errstate(over="ignore"):
        array[..., :length] = weights.reshape(*shape[:-1], length)
    return replace(whole, buffer=Buffer(dtype, array.size, array)), None


def plain_product(launch: Launch, product: Product, b: View) -> Launch:
    """The same launch with no core: one sum for each element."""
    a, column, (groups, columns, pitch) = product.a, product.column, b.shape[-3:]
    k = max([column, len(launch.target.shape), *product.taps]) + 1
    shift = a.shift
    if groups != 1:
        start = Position(column) / SizeOf(columns) * SizeOf(product.depth)
        shift = start if shift is None else shift + start
    extents = {**product.taps, k: product.depth}
    steps = dict(zip(extents, View.dense(b.dtype, tuple(extents.values())).strides, strict=True))
    left: Term = Load(a.buffer, a.offset, {**a.strides, k: 1}, shift, a.guard)
    right = Load(b.buffer, 0, {**_matrix(launch, product, b).strides, column: pitch, **steps})
    if product.zero_points:
        left = where(a.guard, left.to(product.result.dtype) - product.zero_points[0], 0)
    total = Reduce("add", 0, extents, left * right.to(left.dtype))
    return replace(launch, term=substituted(launch.term, product.result, total), core=None)


def product_kernel(launch: Launch, product: Product, b: View, family: Family, architecture: int) -> Kernel | None:
    """None if a block would need more shared memory than there is."""
    a, shape, batch, (groups, columns, pitch) = product.a, launch.target.shape, product.batch_rank, b.shape[-3:]
    destination, matrix, taps = load(launch.target), _matrix(launch, product, b), math.prod(product.taps.values())
    row_axes = {axis: size for axis, size in enumerate(shape) if axis != product.column}
    matrices, rows = sizes.product(shape[:batch]), sizes.product(list(row_axes.values())[batch:])
    extents = merged(row_axes, [launch.term, destination, a, matrix])
    is_tall, chunk = b.buffer.constant is not None and not batch, 16 // b.dtype.itemsize
    lanes = lanes_along(product.column, columns, [launch.term, destination])
    # A chunk must not reach from one tap into the next, or start in the middle of 16 bytes.
    has_whole_chunks = (taps == 1 and groups == 1) or divides(chunk, product.depth)

    step = Methods(
        extents,
        Operand=STORED_TYPES[b.dtype.name],
        Sum=value_type(product.result.dtype),
        ON_TENSOR_CORES=family.on_tensor_cores,
        IS_TALL=is_tall,
        IS_ALIGNED=has_whole_chunks and is_aligned(a, chunk, [*extents, *product.taps]),
        TAPS=taps,
        LANES=lanes,
    )
    with step.method("Extents", "extents", is_located=False) as place:
        listed = (matrices, 0 if is_tall else rows, groups, columns, product.depth, pitch)
        place.body.add(f"return {{{', '.join(map(place.body.size, listed))}}};")
    with step.method("const Operand*", "a", "word tap") as place:
        tap = place.located("tap", product.taps)
        place.body.add(f"return {tap.value(a.guard) if a.guard else 'true'} ? {tap.address(a)} : nullptr;")
    with step.method("const Operand*", "b") as place:
        place.body.add(f"return {place.address(matrix)};")
    with step.method("void", "store", "word column", "const Sum* results") as place:
        given: Any = {product.result: "results[lane]" if lanes > 1 else "results[0]"}
        place.at({product.column: "column"}, lanes, given).store(destination, launch.term)

    variants = []
    for tile in _tiles(is_tall, sizes.typical(columns), family):
        # Before sm_80 a copy is not asynchronous, and further stages would gain nothing.
        tile = tile if architecture >= 80 else tile._replace(stages=2)
        shared = tile.shared_bytes(product.result.dtype.itemsize, len(extents))
        if shared > most_shared_bytes(architecture):
            return None
        body = (
            f"using Tiled = Product<Step, {', '.join(map(str, tile))}>;\n"
            f"static_assert(sizeof(Tiled::Shared) <= {shared});\nTiled::run(batch);"
        )
        code = kernel_code("product", "product.cu", str(step), body, tile.threads, shared)
        across: Any = groups * sizes.ceiling_divide(columns, tile.columns)
        variants.append(Variant(code, tile.rows, across) if is_tall else Variant(code))
    units = rows if is_tall else matrices * sizes.ceiling_divide(rows, tile.rows) * across
    return Kernel(f"{launch.name} ({family})", variants, kernel_row(units, step.arguments), is_tall)


def _tiles(is_tall: bool, columns: int, family: Family) -> list[Tile]:
    if not is_tall or family.dtype.itemsize == 8:
        return [_MEDIUM]
    if columns <= _SMALL.columns:
        return [_SMALL]
    return [_SMALL, _NARROW if columns <= _NARROW.columns else _LARGE]


def _matrix(launch: Launch, product: Product, b: View) -> Load:
    """The first element of the matrix that a row is multiplied by."""
    batch = product.batch_rank
    return load(b.broadcast((*launch.target.shape[:batch], *b.shape[batch:])), [*range(batch), None, None, None])
