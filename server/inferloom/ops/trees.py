"""Tree ensembles as ONNX spells them. Each is composed round the one operator of `forests`."""

from typing import Any, NamedTuple

import numpy as np

from inferloom.ops.base import INTERNAL, Call
from inferloom.ops.classical import ML, as_rows, best, class_labels, either, transformed
from inferloom.ops.composing import Wire, Writer, composes
from inferloom.ops.forests import COMBINERS, Tests, levels, tables_of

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


def _up_to(limits: np.ndarray, is_strict: Any, dtype: np.dtype) -> np.ndarray:
    """The largest number of this type that is not above each limit, or that is below it. NaN if there is none."""
    with np.errstate(over="ignore"):
        nearest = limits.astype(dtype)
        fails = np.where(is_strict, nearest >= limits, nearest > limits)
        largest = np.where(fails, np.nextafter(nearest, dtype.type(-np.inf)), nearest)
    return np.where(is_strict & (limits == -np.inf), np.nan, largest)


def _tests(call: Call, forest: _Forest, dtype: np.dtype) -> Tests:
    modes, features = _within(call, forest.modes, len(_MODES)), _within(call, forest.features, 2**31)
    splits, is_order = forest.splits, modes < _EQ
    # NaN fails every test, so where it is to go the true way, the opposite is asked.
    is_turned = np.where(is_order, forest.missing_is_true, modes == _NEQ)
    is_lower_bound = np.isin(modes, (_GTE, _GT)) != is_turned
    is_strict = is_order & (np.isin(modes, (_LT, _GT)) != is_turned)
    low = np.where(is_order & ~is_lower_bound, -np.inf, -_up_to(-splits, is_strict, dtype))
    high = np.where(is_order & is_lower_bound, np.inf, _up_to(splits, is_strict, dtype))
    bounds = np.stack([low, high], 1)
    bounds[is_order & is_turned & np.isnan(splits)] = -np.inf, np.inf
    children = np.stack([forest.if_false, forest.if_true], 1)
    children[is_turned] = children[is_turned, ::-1]

    # Membership is a chain of tests for equality. Either kind follows a test for NaN, if that is to pass.
    added: list[tuple[float, ...]] = []
    members = iter(forest.members)
    for node in np.flatnonzero((modes == _MEMBER) | ((modes == _EQ) & forest.missing_is_true)):
        among = next(members, np.empty(0)) if modes[node] == _MEMBER else splits[node : node + 1]
        rest, equal = children[node]
        for pair in zip(-_up_to(-among, np.False_, dtype), _up_to(among, np.False_, dtype), strict=True):
            added.append((features[node], *pair, rest, equal))
            rest = forest.leaves + len(modes) + len(added) - 1
        bounds[node], children[node] = (-np.inf, np.inf), (equal if forest.missing_is_true[node] else rest, rest)
    more, itself = np.reshape(added, (-1, 5)), np.arange(forest.leaves).repeat(2).reshape(-1, 2)
    return Tests(
        np.concatenate([np.zeros(forest.leaves), features, more[:, 0]]).astype(np.int64),
        np.concatenate([np.zeros((forest.leaves, 2)), bounds, more[:, 1:3]]).astype(dtype),
        np.concatenate([itself, children, more[:, 3:]]).astype(np.int64),
    )


def _sole_targets(forest: _Forest, children: np.ndarray, voters: np.ndarray, targets: np.ndarray) -> np.ndarray | None:
    """The one target that each tree votes for, as boosted trees do. None if some tree votes for several."""
    low, high = np.full(len(children), 2**31), np.zeros(len(children), np.int64)
    np.minimum.at(low, voters, targets)
    np.maximum.at(high, voters, targets)
    for nodes in levels(children, forest.leaves):
        low[nodes], high[nodes] = low[children[nodes]].min(1), high[children[nodes]].max(1)
    return high[forest.roots] if (low >= high)[forest.roots].all() else None


def _scores(g: Writer, call: Call, x: Wire, forest: _Forest, count: int, aggregate: str) -> Wire:
    """[rows, count], in float64."""
    call.require(int(aggregate in _AGGREGATES), "its aggregate_function is not one of ONNX's")
    call.require(int(len(forest.roots) > 0 and count > 0), "it has no trees or no targets")
    call.require(
        int(count * forest.leaves < 2**28), "it has {} leaves for {} targets, which is too many", forest.leaves, count
    )
    dtype = np.dtype(np.float64 if x.dtype == np.float64 else np.float32)
    tests, roots, width = _tests(call, forest, dtype), forest.roots[None], count
    is_vote = forest.voters < forest.leaves
    voters, targets = forest.voters[is_vote], _within(call, forest.targets, count)[is_vote]

    # With a group of trees for each target, a leaf needs only one number.
    sole = _sole_targets(forest, tests.children, voters, targets)
    if sole is not None and len(set(np.bincount(sole, minlength=count).tolist())) == 1:
        roots, width, targets = forest.roots[np.argsort(sole, kind="stable")].reshape(count, -1), 1, targets * 0

    combiner = {"MIN": "minimum", "MAX": "maximum"}.get(aggregate, "add")
    combine, absent = COMBINERS[combiner]
    votes = np.full((forest.leaves, width), absent, np.float64)
    combine.at(votes, (voters, targets), forest.weights[is_vote])
    with np.errstate(over="ignore"):
        tables = tables_of(roots, tests, votes.astype(dtype))
    features = int(tests.features.max()) + 1
    scores = g.Forest(as_rows(g, call, x, dtype), *tables, domain=INTERNAL, width=features, combiner=combiner)
    scores = g.Flatten(scores, axis=1)
    if absent:
        return g.Where(g.Equal(scores, absent), 0.0, scores)
    return scores / float(len(forest.roots)) if aggregate == "AVERAGE" else scores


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
