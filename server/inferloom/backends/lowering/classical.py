"""Lowerings for encoders, distances and the probabilities of support vector machines."""

import numpy as np

from inferloom.backends.lowering.base import Formula, Kind, Site, lowers
from inferloom.backends.lowering.launches import Store
from inferloom.backends.lowering.terms import (
    BOOL,
    FLOAT64,
    INDEX,
    Check,
    Constant,
    Position,
    Reduce,
    SizeOf,
    Term,
    load,
    where,
)
from inferloom.backends.lowering.views import View
from inferloom.graph import sizes
from inferloom.graph.identity import Identity
from inferloom.ops.base import INTERNAL
from inferloom.ops.lookups import FIND, NOT_A_CATEGORY, NOT_IN_ROW
from inferloom.ops.support_vectors import COUPLING_ROUNDS, COUPLING_TOLERANCE

# Up to so many features, the lanes of a vector are points. Beyond, they are features, and are summed at the end.
_FEW_FEATURES = 64


@lowers(Kind.HEAVY, FIND)
def _find(site: Site) -> Formula:
    """A binary search, of as many steps for every element."""
    call, x = site.call, load(site.view(0))
    keys = View.of(array := np.ascontiguousarray(call["keys"]), Identity(array))
    place: Term = Constant(0, INDEX)
    left = array.size
    while half := left // 2:
        place, left = place + (load(keys, [None], place + half) <= x).to(INDEX) * half, left - half
    is_known = load(keys, [None], place).equals(x)
    if call["is_strict"]:
        message, detail = (NOT_IN_ROW, Position(0)) if call["is_coded"] else (NOT_A_CATEGORY, x.to(INDEX))
        is_known = Check(is_known, call.label, message, detail)
    return Formula(where(is_known, place, array.size))


@lowers(Kind.WHOLE, f"{INTERNAL}.SquaredDistances")
def _distances(site: Site) -> View:
    """What follows is not its epilogue, since that would be computed one element at a time."""
    x, points = site.view(0), site.view(1)
    if sizes.typical(x.shape[1]) <= _FEW_FEATURES and x.shape[0] != 1:
        x, points = site.arranged(x, (1, 0)), site.arranged(points, (1, 0))
    difference = load(x, [0, 2]) - load(points, [1, 2])
    squares = Reduce("add", 0, {2: x.shape[1]}, difference * difference)
    return site.store(View.dense(site.dtype, site.shape), squares, "SquaredDistances")


@lowers(Kind.WHOLE, f"{INTERNAL}.Couple")
def _couple(site: Site) -> View:
    """The axes are: 0 row, 1 and 2 a class each, 3 step, and 4 and 5 for sums. A step improves one class."""
    wins, (rows, classes) = site.view(0), site.shape
    count, loss = SizeOf(classes).to(FLOAT64), load(wins, [0, 5, 1])
    own = Reduce("add", 0, {5: classes}, loss * loss)
    form = where(Position(1).equals(Position(2)), own, 0) - load(wins) * load(wins, [0, 2, 1])
    q = site.store(View.dense(FLOAT64, wins.shape), form, "Couple")
    p = site.store(View.dense(FLOAT64, site.shape), 1 / count, "Couple")
    is_going = site.store(View.dense(BOOL, (rows,)), Constant(True, BOOL), "Couple")
    products, change = View.dense(FLOAT64, site.shape), View.dense(FLOAT64, (rows,))

    turn = Position(3) - Position(3) / SizeOf(classes) * SizeOf(classes)
    mean = Reduce("add", 0, {5: classes}, load(products, [0, 5]) * load(p, [0, 5]))
    steepest = Reduce("maximum", 0, {4: classes}, abs(load(products, [0, 4]) - mean))
    goes_on = (turn > 0) | (steepest >= COUPLING_TOLERANCE / count)
    step = (mean - load(products, [0, None], turn)) / load(q, [0, None, None], turn * SizeOf(classes + 1))
    improved = (load(p) + where(Position(1).equals(turn), load(change), 0)) / (load(change) + 1)
    site.sweep(
        "Couple",
        {0: rows},
        {3: COUPLING_ROUNDS * classes},
        Store(load(products), Reduce("add", 0, {5: classes}, load(q, [0, 1, 5]) * load(p, [0, 5])), {1: classes}),
        Store(load(is_going), goes_on, {}),
        Store(load(change), where(load(is_going), step, 0), {}),
        Store(load(p), improved, {1: classes}),
        goes_on=load(is_going),
    )
    return p
