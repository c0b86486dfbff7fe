"""Matrix products and convolutions: the tuned kernel of product.cu, the plain loop, and the layout of B for both.

B is packed as [*batch, group, column, tap, depth], in the type of A, with each tap starting at a multiple of 16 bytes.
Weights are packed once. Anything else is packed by a launch of its own on every run. Integers are packed less their
zero points: as int16 for the plain loop, or see integers.py. Block-quantised weights are turned into numbers in
registers where quantised.py takes them, and otherwise keep their own layout and are turned on their way into shared
memory.
"""

import functools
import math
from dataclasses import replace
from typing import Any

import numpy as np

from inferloom.backends.cuda.elements import (
    STORED_TYPES,
    Methods,
    divides,
    is_aligned,
    kernel_row,
    lanes_along,
    new_arguments,
    value_type,
)
from inferloom.backends.cuda.kernels import Family, Kernel, Variant, kernel_code
from inferloom.backends.cuda.quantised import Records
from inferloom.backends.cuda.tiles import Problem, parts_of, tiles_for
from inferloom.backends.lowering.launches import Launch, Product
from inferloom.backends.lowering.stage import Arguments
from inferloom.backends.lowering.terms import (
    INDEX,
    Apply,
    Constant,
    Load,
    Position,
    Reduce,
    SizeOf,
    Term,
    load,
    merged,
    substituted,
    walk,
    where,
)
from inferloom.backends.lowering.views import Buffer, View
from inferloom.graph import sizes
from inferloom.graph.sizes import Size

# Functions that need few registers, and the most terms and loads that an epilogue of them may have and still be light.
_LIGHT_FUNCTIONS = {
    "add",
    "subtract",
    "multiply",
    "negate",
    "absolute",
    "minimum",
    "maximum",
    "less",
    "at_most",
    "where",
    "gelu",
}
_LIGHT_TERMS, _LIGHT_LOADS = 16, 3


def packed(launch: Launch, product: Product, dtype: np.dtype) -> tuple[View, Launch | None]:
    """B as kernels read it, and the launch that packs it, if it is not packed already."""
    b, lead = product.b, product.batch_rank + 1
    order = [*range(lead), len(b.shape) - 1, *range(lead, len(b.shape) - 1)]
    source, zeros = b.transposed(order), product.zero_points[1].transposed(order) if product.zero_points else None
    columns, summed, chunk = source.shape[: lead + 1], source.shape[lead + 1 :], 16 // dtype.itemsize
    taps, run = math.prod(product.taps.values()), sizes.ceiling_divide(product.depth, chunk) * chunk
    whole = View.dense(dtype, (*columns, taps, run))
    if product.blocks:
        return whole, None
    if not all(each.buffer.constant is not None and each.is_static for each in filter(None, (source, zeros))):
        term = load(source) if zeros is None else load(source).to(dtype) - load(zeros).to(dtype)
        dense: Any = View.dense(dtype, summed).strides
        # An axis that moves by whole depths counts taps, which are further apart here.
        steps = [step if taps == 1 or step % product.depth else step // product.depth * run for step in dense]
        target = View(whole.buffer, source.shape, (*whole.strides[:-2], *steps))
        return whole, None if 0 in target.shape else Launch(launch.layers, "pack", target, term)
    weights, shape = source.array(), [sizes.evaluate(size, {}) for size in whole.shape]
    weights = weights if zeros is None else weights.astype(dtype) - zeros.array()
    array, depth = np.zeros(shape, dtype), sizes.evaluate(product.depth, {})
    with np.errstate(over="ignore"):
        array[..., :depth] = weights.reshape(*shape[:-1], depth)
    return replace(whole, buffer=Buffer(dtype, array.size, array)), None


def left_operand(launch: Launch, product: Product, b: View) -> tuple[dict[int, Size], Term]:
    """The axes that are summed, with the depth last, and the element of A there, less its zero point."""
    a, column, (groups, columns) = product.a, product.column, b.shape[-4:-2]
    k = max([column, len(launch.target.shape), *product.taps]) + 1
    shift = a.shift
    if groups != 1:
        start = Position(column) / SizeOf(columns) * SizeOf(product.depth)
        shift = start if shift is None else shift + start
    left: Term = Load(a.buffer, a.offset, {**a.strides, k: 1}, shift, a.guard)
    if product.zero_points:
        left = where(a.guard, left.to(product.result.dtype) - product.zero_points[0], 0)
    return {**product.taps, k: product.depth}, left


def plain_product(launch: Launch, product: Product, b: View) -> Launch:
    """The same launch with no core: one sum for each element."""
    (extents, left), column, (taps, run) = left_operand(launch, product, b), product.column, b.shape[-2:]
    steps = dict(zip(extents, View.dense(b.dtype, (*product.taps.values(), run)).strides, strict=True))
    right: Term = Load(b.buffer, 0, {**first_element(launch, product, b).strides, column: taps * run, **steps})
    if blocks := product.blocks:
        k = Position(list(extents)[-1])
        word = k / blocks.per_word
        right = blocks.weight(Position(column), word, k - word * blocks.per_word).to(b.dtype)
    total = Reduce("add", 0, extents, left * right.to(left.dtype))
    return replace(launch, term=substituted(launch.term, product.result, total), core=None)


def product_kernel(
    launch: Launch, product: Product, b: View, family: Family, architecture: int, records: Records | None = None
) -> Kernel | None:
    """None if a block would need more shared memory than there is."""
    shape, batch, (groups, columns, _, run) = launch.target.shape, product.batch_rank, b.shape[-4:]
    destination, matrix = load(launch.target), first_element(launch, product, b)
    row_axes = {axis: size for axis, size in enumerate(shape) if axis != product.column}
    matrices, rows = sizes.product(shape[:batch]), sizes.product(list(row_axes.values())[batch:])
    extents = merged(row_axes, [launch.term, destination, product.a, matrix])
    is_tall, taps, parts = _has_weights(product, b) and not batch, math.prod(product.taps.values()), 1
    if is_tall and groups == 1 and isinstance(run, int) and isinstance(columns, int) and b.dtype.itemsize in (2, 4):
        parts = parts_of(taps * run, columns, b.dtype.itemsize, product.blocks is not None)
    # With more than two lanes, B's columns are shuffled on their way into shared memory, which records cannot be.
    most_lanes = 2 if records else 16 // launch.target.dtype.itemsize
    widest = min(lanes_along(product.column, columns, [launch.term, destination]), most_lanes)
    arguments, variants, outer = new_arguments(), [], (matrices, 0 if is_tall else rows)
    step = functools.cache(lambda lanes: _step(launch, product, b, records, extents, outer, parts, arguments, lanes))
    is_light, record_bytes = _is_light(launch.term), records.size if records else None
    problem = Problem(is_tall, columns, taps, run, len(extents), is_light, parts, record_bytes)
    for tile in tiles_for(problem, family, architecture):
        shared = tile.shared_bytes(problem)
        body = (
            f"using Tiled = Product<Step, {family.unit.name}, {', '.join(map(str, tile))}>;\n"
            f"static_assert(sizeof(Tiled::Shared) <= {shared});\nTiled::run(batch);"
        )
        definitions = step(min(widest, tile.most_lanes))
        code = kernel_code("product", "product.cu", definitions, body, tile.threads, shared, tile.blocks)
        across: Any = groups * sizes.ceiling_divide(columns, tile.columns)
        variants.append(Variant(code, tile.rows, across) if is_tall else Variant(code))
    if not variants:
        return None
    units = rows if is_tall else matrices * sizes.ceiling_divide(rows, tile.rows) * across
    return Kernel(f"{launch.name} ({family})", variants, kernel_row(units, arguments), is_tall)


def _step(
    launch: Launch,
    product: Product,
    b: View,
    records: Records | None,
    extents: dict[int, Size],
    outer: tuple[Size, Size],
    parts: int,
    arguments: Arguments,
    lanes: int,
) -> str:
    """`outer` is the number of matrices and of rows in each. A tall product has its rows from the batch, and 0 here."""
    a, (groups, columns, taps, run), chunk = product.a, b.shape[-4:], 16 // b.dtype.itemsize
    assert a.shift is None
    step = Methods(
        extents,
        arguments,
        Operand=STORED_TYPES[a.buffer.dtype.name],
        Sum=value_type(product.result.dtype),
        Results=f"Pack<{STORED_TYPES[launch.target.dtype.name]}, {lanes}>",
        Index="int" if sizes.bounds(taps * run)[1] < 2**30 else "word",
        HAS_WEIGHTS=_has_weights(product, b),
        IS_QUANTISED=product.blocks is not None and not records,
        CODE_BITS=records.bits if records else 0,
        CODE_GROUPS=records.groups if records else 1,
        CODE_PITCH=records.view.strides[0] if records else 0,
        PARTS=parts,
        IS_TALL=_has_weights(product, b) and not product.batch_rank,
        IS_ALIGNED=(groups == 1 or divides(chunk, product.depth)) and is_aligned(a, chunk, [*extents, *product.taps]),
        TAPS=taps,
        DEPTH_FACTOR=_factor(product.depth),
        COLUMN_FACTOR=_factor(columns),
        LANES=lanes,
        TOGETHER=8 if _is_light(launch.term) else 1,
    )
    with step.method("Extents", "extents", is_located=False) as place:
        place.body.add(f"return {{{', '.join(map(place.body.size, (*outer, groups, columns, product.depth)))}}};")
    with step.method("const Operand*", "a") as place:
        place.body.add(f"return {place.address(a)};")
    with step.method("word", "offset", "unsigned tap", is_located=False) as place:
        place.body.add(f"return {' + '.join(place.located('tap', product.taps).steps(a)) or 0};")
    with step.method("bool", "is_inside", "unsigned tap") as place:
        place.body.add(f"return {place.located('tap', product.taps).value(a.guard) if a.guard else 'true'};")
    with step.method("const Operand*", "b") as place:
        start = Load(records.view.buffer, 0, {}) if records else first_element(launch, product, b)
        is_read = records or not product.blocks
        place.body.add(f"return (const Operand*)({place.address(start) if is_read else 'nullptr'});")
    if (blocks := product.blocks) and not records:
        with step.method(f"Pack<Operand, {chunk}>", "weights", "word column", "word k", is_located=False) as place:
            # A chunk is a part of one word, or two whole ones.
            within = Position(1) - Position(1) / blocks.per_word * blocks.per_word + Position(2)
            more = within / blocks.per_word if chunk > blocks.per_word else Constant(0, INDEX)
            weight = blocks.weight(Position(0), Position(1) / blocks.per_word + more, within - more * blocks.per_word)
            bits = place.at({0: "column", 1: "k", 2: "0ll"}, lanes=chunk).bits(weight, b.dtype)
            place.body.add(f"Pack<Operand, {chunk}> all; EACH_LANE({chunk}) all.at[lane] = {bits};\nreturn all;")
    lane = "[lane]" if lanes > 1 else "[0]"
    with step.method("Results", "results", "word column", "const Sum* sums") as place:
        given: Any = {product.result: f"sums{lane}"}
        bits = place.at({product.column: "column"}, given, lanes).bits(launch.term, launch.target.dtype)
        place.body.add(f"Results all; EACH_LANE({lanes}) all.at[lane] = {bits};\nreturn all;")
    with step.method("void", "store", "word column", "const Results all") as place:
        place.at({product.column: "column"}, lanes=lanes).write(load(launch.target), f"all.at{lane}")
    return str(step)


def _has_weights(product: Product, b: View) -> bool:
    return b.buffer.constant is not None or product.blocks is not None


def _factor(size: Size) -> int:
    """The largest multiple of a tile's side that is known to divide it."""
    return max(factor for factor in range(1, 769) if 768 % factor == 0 and divides(factor, size))


def _is_light(epilogue: Term) -> bool:
    terms = list(walk(epilogue))
    loads = [each for each in terms if isinstance(each, Load)]
    is_small = len(terms) <= _LIGHT_TERMS and len(loads) <= _LIGHT_LOADS and not any(each.parts for each in loads)
    return is_small and all(each.function in _LIGHT_FUNCTIONS for each in terms if isinstance(each, Apply))


def first_element(launch: Launch, product: Product, b: View) -> Load:
    """Of the matrix that a row is multiplied by."""
    batch = product.batch_rank
    return load(b.broadcast((*launch.target.shape[:batch], *b.shape[batch:])), [*range(batch), *[None] * 4])
