"""Tree ensembles: one launch finds the leaf of every tree for every row, and another combines the leaves' votes."""

from dataclasses import replace
from typing import Any

import numpy as np

from inferloom.backends.lowering.base import Formula, Kind, Site, lowers
from inferloom.backends.lowering.launches import Descent
from inferloom.backends.lowering.terms import FLOAT64, INDEX, INT32, Accumulator, Reduce, SizeOf, Term, load
from inferloom.backends.lowering.views import View
from inferloom.ops.base import INTERNAL, Call
from inferloom.ops.forests import COMBINERS, Tables, levels


def _refusal(call: Call, x: Any, *given: Any) -> str | None:
    if any(each.constant is None for each in given):
        return "its tables are only known at run time"
    try:
        is_sound = _is_sound(Tables(*(each.constant for each in given)), x.dtype, call["width"])
    except ValueError as reason:
        return str(reason)
    return None if is_sound else "its tables are malformed"


def _is_sound(tables: Tables, dtype: np.dtype, width: int) -> bool:
    """The kernel checks no index and counts no steps, and a file can name this operator."""
    roots, features, bounds, children, sets, members, votes = tables
    count, leaves = len(features), len(votes)
    if not (
        {roots.dtype, features.dtype, children.dtype, sets.dtype} == {INT32}
        and {dtype, votes.dtype} <= {np.dtype(np.float32), FLOAT64}
        and (bounds.dtype, members.dtype) == (dtype, bool)
        and (bounds.shape, children.shape, sets.shape) == ((count, 2), (count, 2), (count,))
        and 0 < leaves <= count
        and roots.size * members.size > 0
    ):
        return False
    low, high = bounds[sets != 0].astype(np.float64).T
    ranges = [(each, -leaves, count - leaves) for each in (roots, children)] + [(features, 0, width)]
    ranges += [(each, 0, members.size) for each in (sets, sets[sets != 0] + high - low)]
    ranges += [(each, -(2**30), 2**30) for each in (low, high)]
    if not all(((first <= each) & (each < stop)).all() for each, first, stop in ranges):
        return False
    levels(children + leaves, leaves)
    return bool((low == np.round(low)).all() and (np.arange(-leaves, 0) == children[:leaves].T).all())


@lowers(Kind.HEAVY, f"{INTERNAL}.Forest", refusal=_refusal)
def _forest(site: Site) -> Formula:
    x, known = site.view(0), Tables(*(each.constant for each in site.inputs[1:]))
    tables = Tables(*(site.view(slot) for slot in range(1, len(site.inputs))))
    (rows, groups, _), trees, leaves = site.shape, known.roots.shape[1], len(known.votes)

    def entry(table: View, node: Term, column: Term | None = None, axes: Any = (None, None)) -> Term:
        shift = node.to(INDEX) * SizeOf(table.strides[0])
        shift = shift if column is None else shift + column.to(INDEX) * SizeOf(table.strides[1])
        return load(replace(table, offset=table.offset + leaves * table.strides[0]), axes[: len(table.shape)], shift)

    # No choice is written as one, which a compiler might turn into a branch that is taken at random.
    node = Accumulator(INT32, axes=[0, 1])
    value = load(x, [1, None], entry(tables.features, node).to(INDEX) * SizeOf(x.strides[1]))
    low, high = (entry(tables.bounds, node, SizeOf(column)) for column in (0, 1))
    passes = (low <= value) & (value <= high)
    if known.sets.any():
        start, whole = entry(tables.sets, node), value.to(INT32)
        asks = passes & (start > 0) & whole.to(value.dtype).equals(value)
        place = ((start + whole - low.to(INT32)) * asks.to(INT32)).to(INDEX) * SizeOf(tables.members.strides[0])
        passes = (asks & load(tables.members, [None], place)) | (passes & start.equals(0))
    heights = np.zeros(len(known.children))
    for height, nodes in enumerate(levels(known.children + leaves, leaves), 1):
        heights[nodes] = height
    roots = load(site.reshaped(tables.roots, (groups * trees,)), [0])
    descent = Descent(node, roots, entry(tables.children, node, passes), int(heights[known.roots + leaves].mean()) + 1)
    found = site.store(View.dense(INT32, (groups * trees, rows)), node, "Descent", descent)

    leaf = load(found.split(0, groups, trees), [1, 3, 0])
    vote, combiner = entry(tables.votes, leaf, axes=(None, 2)).to(FLOAT64), site.call["combiner"]
    return Formula(Reduce(combiner, COMBINERS[combiner][1], {3: trees}, vote), (1, 0, 2))
