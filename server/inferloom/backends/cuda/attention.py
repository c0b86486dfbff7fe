"""Attention: the fused kernel of attention.cu, and the same work as two products round a softmax."""

from dataclasses import replace
from typing import Any

from inferloom.backends.cuda.elements import (
    STORED_TYPES,
    Methods,
    is_aligned,
    kernel_row,
    lanes_along,
    new_arguments,
)
from inferloom.backends.cuda.kernels import Family, Kernel, Unit, Variant, kernel_code, most_shared_bytes
from inferloom.backends.lowering.launches import Attention, Launch, Product
from inferloom.backends.lowering.terms import FLOAT32, Load, Reduce, Term, apply, load, walk, where
from inferloom.backends.lowering.views import View
from inferloom.graph import sizes
from inferloom.graph.sizes import Shape, Size

_QUERIES, _THREADS = 64, 128
# A thread keeps a quarter of two rows of sums in its registers.
_MOST_CHANNELS = 128
# Each thread copies one chunk of a key at most.
_MOST_DEPTH = 512


def attention_kernel(launch: Launch, core: Attention, family: Family, architecture: int) -> Kernel | None:
    """None if the heads are too wide for a block."""
    *batch, queries, channels = launch.target.shape
    if not isinstance(channels, int) or channels > _MOST_CHANNELS or not 0 < core.depth <= _MOST_DEPTH:
        return None
    on_tensor_cores = family.unit is not Unit.PLAIN
    size, keys = family.dtype.itemsize, 64 if on_tensor_cores else 32
    deep, wide = (-(-count // 16) * 16 * size + 16 for count in (core.depth, channels))
    fixed = _QUERIES * deep + (16 if on_tensor_cores else _QUERIES * (keys * size + 16))
    if (stages := min(2, (most_shared_bytes(architecture) - fixed) // (keys * (deep + wide)))) < 1:
        return None
    shared = fixed + stages * keys * (deep + wide)

    query, destination = len(batch), load(launch.target)
    lanes = min(2, lanes_along(query + 1, channels, [launch.term, destination]))
    step = Methods(
        dict(enumerate(batch)),
        new_arguments(),
        Operand=STORED_TYPES[family.dtype.name],
        ON_TENSOR_CORES=on_tensor_cores,
        IS_ALIGNED=all(is_aligned(each, 16 // size, each.strides) for each in (core.q, core.k, core.v)),
        DEPTH=core.depth,
        CHANNELS=channels,
        ZERO_NAN=core.zero_nan,
        ZERO_EMPTY=core.zero_empty,
        IS_BOUNDED=core.bounds is not None,
        LANES=lanes,
    )
    for name, count in (("queries", queries), ("keys", core.keys)):
        with step.method("word", name, is_located=False) as place:
            place.body.add(f"return {place.body.size(count)};")
    for name, rows, axis in (("q", core.q, query), ("k", core.k, core.key), ("v", core.v, core.key)):
        with step.method("const Operand*", name, "word row") as place:
            place.body.add(f"return {place.at({axis: 'row'}).address(rows)};")
    with step.method("float", "score", "word query", "word key", "float product") as place:
        score = place.at({query: "query", core.key: "key"}, {core.product: "product"}).value(core.score)
        place.body.add(f"return {score};")
    for name, bound in zip(("first_key", "end_key"), core.bounds or (), strict=False):
        with step.method("word", name, "word query") as place:
            place.body.add(f"return {place.at({query: 'query'}).value(bound)};")
    with step.method("void", "store", "word query", "word channel", "const float* results") as place:
        given: Any = {core.result: "results[lane]" if lanes > 1 else "results[0]"}
        place.at({query: "query", query + 1: "channel"}, given, lanes).store(destination, launch.term)

    body = f"using Fused = Attention<Step, {keys}, {stages}>;\n"
    body += f"static_assert(sizeof(Fused::Shared) <= {shared});\nFused::run(batch);"
    # A mask for each query takes more registers than three blocks leave.
    has_light_mask = not any(isinstance(each, Load) and query in each.axes for each in walk(core.score))
    blocks = 3 if on_tensor_cores and channels <= 64 and has_light_mask else 1
    code = kernel_code("attention", "attention.cu", str(step), body, _THREADS, shared, blocks)
    units = sizes.product(batch) * sizes.ceiling_divide(queries, _QUERIES)
    return Kernel(f"{launch.name} ({family})", [Variant(code)], kernel_row(units, step.arguments))


def unfused_attention(launch: Launch, core: Attention) -> list[Launch]:
    *batch, queries, channels = launch.target.shape
    query, key = len(batch), core.key
    gathers = []

    def gathered(rows: Load, width: Size) -> Load:
        """Rows that lie in pages, as one matrix for each head."""
        if rows.shift is None:
            return rows
        heads = [size if axis in rows.axes else 1 for axis, size in enumerate(batch)]
        dense = View.dense(rows.buffer.dtype, (*heads, 1, 1, core.keys, width))
        gathers.append(
            Launch(
                launch.layers, "gather", dense, Load(rows.buffer, rows.offset, {**rows.strides, key + 1: 1}, rows.shift)
            )
        )
        return load(dense, [*range(key + 1), None])

    core = replace(core, k=gathered(core.k, core.depth), v=gathered(core.v, channels))

    def matrices(rows: Load, shape: Shape, strides: Shape) -> View:
        outer = [rows.strides.get(axis, 0) for axis in range(query)]
        return View(rows.buffer, (*batch, 1, *shape), (*outer, 0, *strides), rows.offset)

    # The axis of one element puts the keys on the axis that the mask follows.
    scores, weights = (View.dense(each, (*batch, queries, 1, core.keys)) for each in (FLOAT32, core.v.buffer.dtype))
    keys = matrices(core.k, (core.depth, core.keys), (1, core.k.strides.get(key, 0)))

    along, other = {key + 1: core.keys}, load(scores, [*range(key), key + 1])
    top = Reduce("maximum", float("-inf"), along, other)
    weight: Term = apply("exp", load(scores) - top) / Reduce("add", 0, along, apply("exp", other - top))
    weight = where(weight.equals(weight), weight, 0) if core.zero_nan else weight
    weight = where(top.equals(float("-inf")), 0, weight) if core.zero_empty else weight

    values = matrices(core.v, (core.keys, channels), (core.v.strides.get(key, 0), 1))
    rows = load(weights, [*range(key), None])
    return [
        *gathers,
        Launch(
            launch.layers, "scores", scores, core.score, Product(core.product, core.q, {}, core.depth, keys, query, key)
        ),
        Launch(launch.layers, "Softmax", weights, weight),
        replace(launch, core=Product(core.result, rows, {}, core.keys, values, query, query + 1)),
    ]
