"""Support vector machines, laid out as LIBSVM trains them: one classifier for each pair of classes.

Their sums have large terms of both signs, so they are taken in float64.
"""

import itertools
from typing import Any

import numpy as np

from inferloom.graph import sizes
from inferloom.graph.facts import Fact
from inferloom.graph.sizes import Shape
from inferloom.ops.base import INTERNAL, Call, Tensor, define
from inferloom.ops.classical import ML, as_rows, best, class_labels, transformed
from inferloom.ops.composing import Wire, Writer, composes

# LIBSVM's: it stops after so many rounds, or once no gradient is as large as this over the number of classes.
COUPLING_ROUNDS, COUPLING_TOLERANCE = 100, 0.005


def _matrix(call: Call, name: str, rows: int, columns: int = -1) -> np.ndarray:
    listed = np.array(call[name] or [], np.float64)
    fits = rows > 0 and listed.size > 0 and (listed.size % rows == 0 if columns < 0 else listed.size == rows * columns)
    call.require(int(fits), f"its {name} has {{}} entries, which do not fit its classes and vectors", listed.size)
    return listed.reshape(rows, columns)


def _weighed(g: Writer, call: Call, x: Wire, weights: np.ndarray, counts: list[int]) -> Wire:
    """Each row of `weights` times the similarities to each run of `counts` support vectors: [rows, runs * weights]."""
    x, vectors, kernel = as_rows(g, call, x), _matrix(call, "support_vectors", sum(counts)), call["kernel_type"]
    runs = [slice(*pair) for pair in itertools.pairwise(np.cumsum([0, *counts]).tolist())]
    if kernel == "LINEAR":
        return g.MatMul(x.to(np.float64), np.concatenate([weights[:, run] @ vectors[run] for run in runs]).T.copy())
    gamma, offset, degree = map(float, call["kernel_params"] or [0, 0, 0])
    if kernel == "RBF":
        similar = g.Exp(g.SquaredDistances(x, vectors.astype(np.float32), domain=INTERNAL) * -gamma)
    else:
        call.require(int(kernel in ("POLY", "SIGMOID")), "its kernel_type is not one of ONNX's")
        products = g.MatMul(x, vectors.T.astype(np.float32)) * gamma + offset
        similar = g.Tanh(products) if kernel == "SIGMOID" else _power(g, products, degree)
    similar = similar.to(np.float64)
    sums = [g.MatMul(similar.cut(1, run.start, run.stop), weights[:, run].T.copy()) for run in runs]
    return sums[0] if len(sums) == 1 else g.Concat(*sums, axis=1)


def _power(g: Writer, x: Wire, degree: float) -> Wire:
    if degree not in range(1, 9):
        return g.Pow(x, degree)
    return x if degree == 1 else _power(g, x, degree - 1) * x


@composes(f"{ML}.SVMRegressor")
def _regressor(g: Writer, call: Call, x: Wire) -> Wire:
    """ONNX Runtime ignores its post_transform, and exporters write none."""
    weights, count = _matrix(call, "coefficients", 1), call["n_supports"]
    if count > 0:
        y = _weighed(g, call, x, _matrix(call, "coefficients", 1, count), [count])
    else:
        y = g.MatMul(as_rows(g, call, x, np.float64), weights.T)
    y = (y + _matrix(call, "rho", 1)[0, 0]).to(np.float32)
    return g.Where(g.Greater(y, 0.0), np.float32(1), np.float32(-1)) if call["one_class"] else y


@composes(f"{ML}.SVMClassifier")
def _classifier(g: Writer, call: Call, x: Wire) -> list[Wire]:
    labels, counts, how = class_labels(call), call["vectors_per_class"] or [], call["post_transform"]
    if not sum(counts):
        weights = _matrix(call, "coefficients", len(labels)).T.copy()
        scores = (g.MatMul(as_rows(g, call, x, np.float64), weights) + _matrix(call, "rho", 1)[0, 0]).to(np.float32)
        return [best(g, labels, scores), transformed(g, scores, how)]

    classes = len(counts)
    is_sound = len(labels) == classes > 1 and min(counts) >= 0
    call.require(int(is_sound), "it has {} labels, and its vectors_per_class are {}", len(labels), counts)
    rho = _matrix(call, "rho", 1, classes * (classes - 1) // 2)
    first, second = np.triu_indices(classes, 1)
    sums = _weighed(g, call, x, _matrix(call, "coefficients", classes - 1, sum(counts)), counts)
    halves = (
        g.Gather(sums, places, axis=1)
        for places in (first * (classes - 1) + second - 1, second * (classes - 1) + first)
    )
    margins = g.Add(*halves) + rho

    # For each class and each other one: their pair, and whether the class is its first.
    pairs, is_first = np.zeros((classes, classes), np.int64), np.triu(np.ones((classes, classes), bool), 1)
    pairs[first, second] = pairs[second, first] = np.arange(len(first))
    is_other = ~np.eye(classes, dtype=bool)
    has_won = g.And(g.Equal(g.Gather(g.Greater(margins, 0.0), pairs, axis=1), is_first), is_other)
    label = best(g, labels, g.ReduceSum(has_won.to(np.int32), [2], keepdims=0))
    if call["prob_a"]:
        slope, shift = (_matrix(call, name, 1, len(first)) for name in ("prob_a", "prob_b"))
        chances = g.Clip(
            g.Sigmoid(g.Neg(margins * slope + shift).to(np.float32)), np.float32(1e-7), np.float32(1 - 1e-7)
        )
        chances = g.Gather(chances.to(np.float64), pairs, axis=1)
        wins = g.Where(is_first, chances, 1.0 - chances) * is_other.astype(np.float64)
        margins = g.Couple(wins, domain=INTERNAL)
    elif classes == 2:
        margins = g.Concat(g.Neg(margins), margins, axis=1)
    return [label, transformed(g, margins.to(np.float32), how)]


def _coupled_shape(call: Call, wins: Tensor) -> Shape:
    call.require(int(len(wins.shape) == 3 and wins.dtype == np.float64), "its input is malformed")
    call.require(sizes.equal(*wins.shape[1:]), "its input is malformed")
    return wins.shape[:2]


def _coupled(call: Call, wins: np.ndarray) -> np.ndarray:
    """Class probabilities from pairwise ones, by the second method of Wu, Lin and Weng."""
    rows, classes, _ = wins.shape
    q = np.square(wins).sum(1)[:, None] * np.eye(classes) - wins * wins.swapaxes(1, 2)
    p = np.full((rows, classes), 1 / classes)

    def gradient(chosen: Any) -> np.ndarray:
        product = (q[chosen] * p[chosen, None]).sum(2)
        return product - (product * p[chosen]).sum(1, keepdims=True)

    going = np.arange(rows)
    for _ in range(COUPLING_ROUNDS):
        if not len(going := going[abs(gradient(going)).max(1) >= COUPLING_TOLERANCE / classes]):
            break
        for class_ in range(classes):
            p[going, class_] -= gradient(going)[:, class_] / q[going, class_, class_]
            p[going] /= p[going].sum(1, keepdims=True)
    return p


define(
    f"{INTERNAL}.Couple",
    _coupled,
    _coupled_shape,
    facts=lambda call, wins: [Fact(np.dtype(np.float64), (sizes.symbol(), sizes.symbol()))],
)
