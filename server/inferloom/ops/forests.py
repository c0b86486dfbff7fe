"""The one operator that every tree ensemble becomes, and how its tables are made.

Every test asks whether a feature lies between two bounds, which NaN never does, and perhaps also whether it is a member
of a set of integers. Inner nodes are numbered from 0. Leaves are numbered back from -1 and lead to themselves, so
that descents can go in step: one that ends early simply waits.
"""

from typing import Any, NamedTuple

import numpy as np

from inferloom.graph import sizes
from inferloom.graph.facts import Fact
from inferloom.graph.sizes import Shape
from inferloom.ops.base import INTERNAL, Call, Tensor, define

DEEPEST = 4096
COMBINERS = {"add": (np.add, 0), "minimum": (np.minimum, np.inf), "maximum": (np.maximum, -np.inf)}
# Float32 holds every integer up to here.
_LARGEST_MEMBER = 2**24
# A set has a byte for each integer from its least member to its greatest. A sparser one stays a chain of tests.
_BYTES_PER_MEMBER = 256


class Tests(NamedTuple):
    """A row for each node. Here and in `Tables` the leaves come first, and here they are also numbered from 0."""

    features: np.ndarray
    # The lowest and the highest value that passes.
    bounds: np.ndarray
    # Where a value goes that fails, and one that passes.
    children: np.ndarray


class Tables(NamedTuple):
    # [groups, trees]. The trees of a group vote for the same targets.
    roots: Any
    features: Any
    bounds: Any
    children: Any
    # For a node with a set, where in `members` its lower bound is. For any other, 0.
    sets: Any
    # Whether each integer is in its set. The first belongs to none.
    members: Any
    # [leaves, targets of a group]
    votes: Any


def levels(children: np.ndarray, leaves: int) -> list[np.ndarray]:
    """The inner nodes by the length of their longest descent, from 1 up."""
    found: list[np.ndarray] = []
    is_done, waiting = np.arange(len(children)) < leaves, np.arange(leaves, len(children))
    while len(waiting):
        is_ready = is_done[children[waiting, 0]] & is_done[children[waiting, 1]]
        if not is_ready.any() or len(found) == DEEPEST:
            raise ValueError(f"one of its trees has a cycle or is more than {DEEPEST} deep")
        found.append(waiting[is_ready])
        is_done[found[-1]], waiting = True, waiting[~is_ready]
    return found


def tables_of(roots: np.ndarray, tests: Tests, votes: np.ndarray) -> Tables:
    leaves, (low, high) = len(votes), tests.bounds.T
    sets, members = np.zeros(len(low), np.int64), np.zeros(1, bool)
    is_equality = (low == high) & (low == np.round(low)) & (abs(low) < _LARGEST_MEMBER)
    if is_equality[leaves:].any():
        same = _first_copies(tests, votes)
        roots, tests = same[roots], tests._replace(children=same[tests.children], bounds=tests.bounds.copy())
        sets, members = _join_chains(roots, tests, is_equality & (np.arange(len(low)) >= leaves))
    is_kept = _reached(roots, tests.children)
    numbers = (np.cumsum(is_kept) - 1 - is_kept[:leaves].sum()).astype(np.int32)
    return Tables(
        numbers[roots],
        tests.features[is_kept].astype(np.int32),
        tests.bounds[is_kept],
        numbers[tests.children[is_kept]],
        sets[is_kept].astype(np.int32),
        members,
        votes[is_kept[:leaves]],
    )


def _reached(roots: np.ndarray, children: np.ndarray) -> np.ndarray:
    is_reached, nodes = np.zeros(len(children), bool), roots.ravel()
    while len(nodes := np.unique(nodes[~is_reached[nodes]])):
        is_reached[nodes], nodes = True, children[nodes].ravel()
    return is_reached


def _first_copies(tests: Tests, votes: np.ndarray) -> np.ndarray:
    """For each node, the first one whose subtree is the same."""

    def firsts(*columns: np.ndarray) -> np.ndarray:
        rows = np.column_stack(columns).astype(np.float64, order="C")
        _, first, again = np.unique(rows.view(f"V{8 * rows.shape[1]}").ravel(), True, True)
        return first[again]

    same = np.arange(len(tests.children))
    same[: len(votes)] = firsts(votes)
    for nodes in levels(tests.children, len(votes)):
        same[nodes] = nodes[firsts(tests.features[nodes], tests.bounds[nodes], same[tests.children[nodes]])]
    return same


def _join_chains(roots: np.ndarray, tests: Tests, is_equality: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`x == 3 ? a : (x == 7 ? a : b)` becomes `x in {3, 7} ? a : b`, in place. Gives `sets` and `members`.

    LightGBM's categorical splits are exported as such chains, with a copy of `a` for each link.
    """
    features, bounds, children = tests
    failing, passing = children.T.copy()
    goes_on = is_equality & is_equality[failing] & (features[failing] == features) & (passing[failing] == passing)
    is_reached = _reached(roots, children)
    entered = np.unique(np.concatenate([roots.ravel(), passing[is_reached], failing[is_reached & ~goes_on]]))
    values, following = bounds[:, 0].tolist(), np.where(goes_on, failing, -1).tolist()
    sets, members = np.zeros(len(features), np.int64), bytearray(1)
    for head in entered[goes_on[entered]].tolist():
        last, among = head, [int(values[head])]
        while following[last] >= 0:
            last = following[last]
            among.append(int(values[last]))
        span = max(among) - min(among) + 1
        if span <= _BYTES_PER_MEMBER * len(among) and len(members) + span <= 2**28:
            sets[head], bounds[head], children[head, 0] = len(members), (min(among), max(among)), failing[last]
            members += (np.bincount(np.subtract(among, min(among))) > 0).tobytes()
    return sets, np.array(members, bool)


def _scores_shape(call: Call, x: Tensor, *given: Tensor) -> Shape:
    ranks = [None if each is None else len(each.shape) for each in (x, *given)]
    is_sound = ranks == [2, 2, 1, 2, 2, 1, 1, 2] and isinstance(call["width"], int) and call["combiner"] in COMBINERS
    call.require(int(is_sound), "its inputs or attributes are malformed")
    problem = "its input has shape {}, and its trees read {} features"
    call.require(sizes.at_most(call["width"], x.shape[1]), problem, x.shape, call["width"])
    tables = Tables(*given)
    return x.shape[0], tables.roots.shape[0], tables.votes.shape[1]


def _scores(call: Call, x: np.ndarray, *given: np.ndarray) -> np.ndarray:
    _scores_shape(call, x, *given)
    roots, features, bounds, children, sets, members, votes = given
    rows = np.arange(len(x)).repeat(roots.size)
    nodes, going = np.tile(roots.ravel(), len(x)) + len(votes), np.arange(len(rows))
    for _ in range(DEEPEST):
        if not len(going := going[nodes[going] >= len(votes)]):
            break
        at = nodes[going]
        value, (low, high) = x[rows[going], features[at]], bounds[at].T
        passes = (low <= value) & (value <= high)
        asks = np.flatnonzero(passes & (sets[at] > 0))
        places = sets[at[asks]] + (value[asks] - low[asks]).astype(np.int64)
        passes[asks] = members[places] & (value[asks] == np.round(value[asks]))
        nodes[going] = children[at, passes.astype(np.int64)] + len(votes)
    return COMBINERS[call["combiner"]][0].reduce(votes[nodes.reshape(len(x), *roots.shape)], 2, np.float64)


define(
    f"{INTERNAL}.Forest",
    _scores,
    _scores_shape,
    facts=lambda call, *inputs: [Fact(np.dtype(np.float64), (sizes.symbol(), sizes.symbol(), sizes.symbol()))],
)
