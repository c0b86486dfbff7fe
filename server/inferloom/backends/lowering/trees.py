"""The descent of tree ensembles: each launch takes every tree of every row some levels further down."""

from typing import Any

import numpy as np

from inferloom.backends.lowering.base import Kind, Site, lowers
from inferloom.backends.lowering.terms import INDEX, SizeOf, Term, load, where
from inferloom.backends.lowering.views import View
from inferloom.ops.base import INTERNAL, Call

_LEVELS_PER_LAUNCH = 4


def _refusal(call: Call, x: Any, *tables: Any) -> str | None:
    """The kernel checks no index, and a file can name this operator, so the tables are checked here."""
    roots, features, thresholds, children = arrays = [each.constant for each in tables]
    if any(each is None for each in arrays):
        return "its tables are only known at run time"
    count = features.size
    layout = [(np.int32, (roots.size,)), (np.int32, (count,)), (x.dtype, (count,)), (np.int32, (count, 3))]
    ranges = ((roots, count), (children, count), (features, call["width"]))
    fits = [(each.dtype, each.shape) for each in arrays] == layout and thresholds.dtype.kind == "f"
    return (
        None if fits and all(((each >= 0) & (each < end)).all() for each, end in ranges) else "its tables are malformed"
    )


@lowers(Kind.WHOLE, f"{INTERNAL}.Leaves", refusal=_refusal)
def _leaves(site: Site) -> View:
    x, roots, features, thresholds, children = (site.view(slot) for slot in range(5))

    def step(node: Term) -> Term:
        node = node.to(INDEX)
        feature, threshold = (load(table, [None], node * SizeOf(table.strides[0])) for table in (features, thresholds))
        value = load(x, [0, None], feature.to(INDEX) * SizeOf(x.strides[1]))
        row, way = node * SizeOf(children.strides[0]), SizeOf(children.strides[1])
        return load(
            children, [None, None], where(value <= threshold, row, row + where(value > threshold, way, way * 2))
        )

    nodes = roots.broadcast(site.shape)
    for _ in range(0, site.call["depth"], _LEVELS_PER_LAUNCH):
        node: Term = load(nodes)
        for _ in range(_LEVELS_PER_LAUNCH):
            node = step(node)
        nodes = site.store(View.dense(site.dtype, site.shape), node, "Leaves")
    return nodes
