"""Tree ensembles. Every spelling becomes one set of tables, in which all the trees of all the rows descend in step.

The leaves come first in the tables and lead to themselves, so a descent that ends early simply waits. Every other node
has a feature, a threshold, and three children: for a value up to the threshold, for one above it, and for NaN.
"""

from typing import Any, NamedTuple

import numpy as np

from inferloom.graph import sizes
from inferloom.graph.facts import Fact
from inferloom.graph.sizes import Shape
from inferloom.ops.base import INTERNAL, Call, Tensor, define
from inferloom.ops.classical import ML, as_rows, best, class_labels, either, transformed
from inferloom.ops.composing import Wire, Writer, composes

DEEPEST = 4096

_MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ", "BRANCH_MEMBER"]
_LEQ, _LT, _GTE, _GT, _EQ, _NEQ, _MEMBER = range(len(_MODES))
_AGGREGATES = ["AVERAGE", "SUM", "MIN", "MAX"]
_TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]


class _Forest(NamedTuple):
    """Nodes are numbered with the leaves first."""

    leaves: int
    roots: np.ndarray
    # One entry for each node that is not a leaf.
    modes: np.ndarray
    features: np.ndarray
    splits: np.ndarray
    if_true: np.ndarray
    if_false: np.ndarray
    missing_is_true: np.ndarray
    # One entry for each weight. A leaf may have several, or none.
    voters: np.ndarray
    targets: np.ndarray
    weights: np.ndarray
    # The set of each node that tests for membership, in order.
    members: list[np.ndarray]


def _listed(call: Call, name: str, dtype: Any = np.int64, length: int | None = None) -> np.ndarray:
    given = call.get(f"{name}_as_tensor", call.get(name, []))
    array = np.asarray(given if len(given) or length is None else np.zeros(length), dtype).ravel()
    call.require(
        int(length in (None, len(array))), f"its {name} has {{}} entries; expected {{}}", len(array), length or 0
    )
    return array


def _by_identifiers(call: Call, prefix: str) -> _Forest:
    """The older operators, which list leaves among the nodes and name each by its tree and its number there."""
    trees = _listed(call, "nodes_treeids")
    numbers, features, if_true, if_false, missing = (
        _listed(call, f"nodes_{name}", np.int64, len(trees))
        for name in ("nodeids", "featureids", "truenodeids", "falsenodeids", "missing_value_tracks_true")
    )
    codes = {name: code for code, name in enumerate(_MODES[:_MEMBER])} | {"LEAF": -1}
    modes = np.array([codes.get(mode, len(_MODES)) for mode in call["nodes_modes"] or []], np.int64)
    call.require(int(len(modes) == len(trees) > 0), "it has {} nodes and {} modes", len(trees), len(modes))
    inner, leaves = modes >= 0, int((modes < 0).sum())
    places = np.argsort(np.argsort(inner, kind="stable"))
    keys = (trees << 32) + numbers
    order = np.argsort(keys)

    def find(tree: np.ndarray, number: np.ndarray) -> np.ndarray:
        found = order[np.searchsorted(keys, (tree << 32) + number, sorter=order).clip(0, len(keys) - 1)]
        call.require(int(((trees[found] == tree) & (numbers[found] == number)).all()), "it names a node that it lacks")
        return places[found]

    voting = _listed(call, f"{prefix}_treeids")
    return _Forest(
        leaves,
        places[np.sort(np.unique(trees, return_index=True)[1])],
        modes[inner],
        features[inner],
        _listed(call, "nodes_values", np.float64, len(trees))[inner],
        find(trees[inner], if_true[inner]),
        find(trees[inner], if_false[inner]),
        missing[inner] != 0,
        find(voting, _listed(call, f"{prefix}_nodeids", np.int64, len(voting))),
        _listed(call, f"{prefix}_ids", np.int64, len(voting)),
        _listed(call, f"{prefix}_weights", np.float64, len(voting)),
        [],
    )


def _by_positions(call: Call) -> _Forest:
    modes, targets = _listed(call, "nodes_modes"), _listed(call, "leaf_targetids")

    def children(side: str) -> np.ndarray:
        numbers, is_leaf = (_listed(call, f"nodes_{side}{name}", np.int64, len(modes)) for name in ("nodeids", "leafs"))
        return np.where(
            is_leaf, _within(call, numbers, np.where(is_leaf, len(targets), len(modes))), numbers + len(targets)
        )

    listed = _listed(call, "membership_values", np.float64)
    return _Forest(
        len(targets),
        _within(call, _listed(call, "tree_roots"), len(modes)) + len(targets),
        modes,
        _listed(call, "nodes_featureids", np.int64, len(modes)),
        _listed(call, "nodes_splits", np.float64, len(modes)),
        children("true"),
        children("false"),
        _listed(call, "nodes_missing_value_tracks_true", np.int64, len(modes)) != 0,
        np.arange(len(targets)),
        targets,
        _listed(call, "leaf_weights", np.float64, len(targets)),
        [each[~np.isnan(each)] for each in np.split(listed, np.flatnonzero(np.isnan(listed)))],
    )


def _within(call: Call, numbers: np.ndarray, limit: Any) -> np.ndarray:
    call.require(
        int(((numbers >= 0) & (numbers < limit)).all()), "one of its nodes, modes, features or targets is out of range"
    )
    return numbers


def _tables(call: Call, forest: _Forest, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The feature, the threshold and the children of each node."""
    modes, swaps = _within(call, forest.modes, len(_MODES)), np.isin(forest.modes, (_GTE, _GT, _NEQ))
    features, splits = _within(call, forest.features, 2**31), forest.splits.copy()
    is_strict = np.isin(modes, (_LT, _GTE))
    missing = np.where(forest.missing_is_true | (modes == _NEQ), forest.if_true, forest.if_false)
    low, high = np.where(swaps, forest.if_false, forest.if_true), np.where(swaps, forest.if_true, forest.if_false)

    # A test for equality is two comparisons, and one for membership is a chain of those.
    added: list[tuple[int, float, bool, int, int]] = []
    members = iter(forest.members)
    for node in np.flatnonzero(modes >= _EQ):
        among = np.sort(next(members, np.empty(0)) if modes[node] == _MEMBER else splits[node : node + 1])
        equal, unequal = low[node], high[node]
        rest = unequal
        for member in among[::-1]:
            first = forest.leaves + len(modes) + len(added)
            added += [(features[node], member, True, unequal, equal), (features[node], member, False, first, rest)]
            rest = first + 1
        low[node], high[node], splits[node] = rest, rest, 0
    if added:
        columns = zip((features, splits, is_strict, low, high), zip(*added, strict=True), strict=True)
        features, splits, is_strict, low, high = (np.append(*pair) for pair in columns)
        missing = np.append(missing, high[len(missing) :])

    # The largest number of this type that passes the test.
    with np.errstate(over="ignore"):
        nearest = splits.astype(dtype)
        fails = np.where(is_strict, nearest >= splits, nearest > splits)
        thresholds = np.where(fails, np.nextafter(nearest, dtype.type(-np.inf)), nearest)
    low = np.where(is_strict & (splits == -np.inf), high, low)
    children = np.concatenate([np.arange(forest.leaves).repeat(3).reshape(-1, 3), np.stack([low, high, missing], 1)])
    before = (forest.leaves, 0)
    return np.pad(features, before).astype(np.int32), np.pad(thresholds, before), children.astype(np.int32)


def _trees_of_nodes(call: Call, forest: _Forest, children: np.ndarray) -> tuple[np.ndarray | None, int]:
    """The tree of each node, unless trees share nodes, and the longest descent."""
    owners = np.full(len(children), -1)
    nodes, trees, is_shared = forest.roots, np.arange(len(forest.roots)), False
    for depth in range(DEEPEST + 1):
        owners[nodes] = np.where(owners[nodes] < 0, trees, owners[nodes])
        is_shared |= bool((owners[nodes] != trees).any())
        if not (inner := nodes >= forest.leaves).any():
            return None if is_shared else owners, depth
        reached, by = children[nodes[inner]].ravel(), trees[inner].repeat(3)
        nodes, first, again = np.unique(reached, return_index=True, return_inverse=True)
        trees = by[first]
        is_shared |= bool((trees[again] != by).any())
    raise ValueError(f"one of its trees has a cycle or is more than {DEEPEST} deep")


def _scores(g: Writer, call: Call, x: Wire, forest: _Forest, count: int, aggregate: str) -> Wire:
    """[rows, count], in float64."""
    call.require(int(aggregate in _AGGREGATES), "its aggregate_function is not one of ONNX's")
    call.require(int(len(forest.roots) > 0 and count > 0), "it has no trees or no targets")
    call.require(
        int(count * forest.leaves < 2**28), "it has {} leaves for {} targets, which is too many", forest.leaves, count
    )
    dtype = np.dtype(np.float64 if x.dtype == np.float64 else np.float32)
    features, thresholds, children = _tables(call, forest, dtype)
    owners, depth = _trees_of_nodes(call, forest, children)
    tables = (forest.roots.astype(np.int32), features, thresholds, children)
    leaves = g.Leaves(as_rows(g, call, x, dtype), *tables, domain=INTERNAL, depth=depth, width=int(features.max()) + 1)

    votes = forest.voters < forest.leaves
    voters, targets, weights = forest.voters[votes], _within(call, forest.targets, count)[votes], forest.weights[votes]
    if aggregate in ("MIN", "MAX"):
        combine, absent = (np.minimum, np.inf) if aggregate == "MIN" else (np.maximum, -np.inf)
        values = np.full((forest.leaves, count), absent)
        combine.at(values, (voters, targets), weights)
        extreme = g.write(f"Reduce{aggregate.capitalize()}", g.Gather(values, leaves), [1], keepdims=0)
        return g.Where(g.Equal(extreme, absent), 0.0, extreme)

    # A boosted tree votes for one target, so its leaves need one number each.
    sharing = np.zeros((len(forest.roots), count))
    if owners is not None and count > 1:
        sharing[owners[voters], targets] = 1
    if sharing.sum(1).max() == 1 and np.isfinite(weights).all():
        total = g.MatMul(g.Gather(np.bincount(voters, weights, forest.leaves), leaves), sharing)
    else:
        values = np.bincount(voters * count + targets, weights, forest.leaves * count).reshape(-1, count)
        total = g.ReduceSum(g.Gather(values.astype(dtype), leaves), [1], keepdims=0).to(np.float64)
    return total / float(len(forest.roots)) if aggregate == "AVERAGE" else total


def _based(call: Call, scores: Wire) -> Wire:
    base = _listed(call, "base_values", np.float64)
    return (scores + base if base.size else scores).to(np.float32)


@composes(f"{ML}.TreeEnsemble")
def _ensemble(g: Writer, call: Call, x: Wire) -> Wire:
    aggregate = dict(enumerate(_AGGREGATES)).get(call["aggregate_function"], "")
    scores = _scores(g, call, x, _by_positions(call), call.get("n_targets", 0), aggregate)
    return transformed(g, scores, dict(enumerate(_TRANSFORMS)).get(call["post_transform"], "")).to(x.dtype)


@composes(f"{ML}.TreeEnsembleRegressor")
def _regressor(g: Writer, call: Call, x: Wire) -> Wire:
    scores = _scores(g, call, x, _by_identifiers(call, "target"), call.get("n_targets", 0), call["aggregate_function"])
    return transformed(g, _based(call, scores), call["post_transform"])


@composes(f"{ML}.TreeEnsembleClassifier")
def _classifier(g: Writer, call: Call, x: Wire) -> list[Wire]:
    forest, labels, transform = _by_identifiers(call, "class"), class_labels(call), call["post_transform"]
    if len(labels) != 2 or len(np.unique(forest.targets)) != 1 or _listed(call, "base_values", float).size == 2:
        scores = _based(call, _scores(g, call, x, forest, len(labels), "SUM"))
        return [best(g, labels, scores), transformed(g, scores, transform)]
    # With two classes, exporters keep only the second one's score: a probability, or a margin about 0.
    second = _based(call, _scores(g, call, x, forest._replace(targets=forest.targets * 0), 1, "SUM"))
    is_probability = transform in ("NONE", "PROBIT") and bool((forest.weights >= 0).all())
    both = g.Concat(1.0 - second if is_probability else g.Neg(second), second, axis=1)
    return [either(g, labels, g.Greater(second, 0.5 if is_probability else 0.0)), transformed(g, both, transform)]


def _leaves_shape(call: Call, x: Tensor, roots: Tensor, *tables: Tensor) -> Shape:
    is_whole = [each is not None for each in (x, roots, *tables)] == [True] * 5
    are_counts = all(isinstance(call[name], int) for name in ("depth", "width")) and 0 <= call["depth"] <= DEEPEST
    call.require(int(is_whole and are_counts and len(x.shape) == 2), "its inputs or attributes are malformed")
    problem = "its input has shape {}, and its trees read {} features"
    call.require(sizes.at_most(call["width"], x.shape[1]), problem, x.shape, call["width"])
    return x.shape[0], roots.shape[0]


def _leaves(call: Call, x: np.ndarray, roots: Any, features: Any, thresholds: Any, children: Any) -> np.ndarray:
    _leaves_shape(call, x, roots, features, thresholds, children)
    nodes = np.broadcast_to(roots, (len(x), len(roots)))
    for _ in range(call["depth"]):
        value, threshold = np.take_along_axis(x, features[nodes], 1), thresholds[nodes]
        nodes = children[nodes, np.where(value <= threshold, 0, np.where(value > threshold, 1, 2))]
    return nodes


define(
    f"{INTERNAL}.Leaves",
    _leaves,
    _leaves_shape,
    facts=lambda call, x, roots, *tables: [Fact(np.dtype(np.int32), (sizes.symbol(), sizes.symbol()))],
)
