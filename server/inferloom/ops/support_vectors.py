"""Support vector machines with kernels, laid out as LIBSVM trains them: one classifier for each pair of classes."""

import itertools
from typing import Any

import numpy as np

from inferloom.graph import sizes
from inferloom.graph.facts import Fact
from inferloom.graph.sizes import Shape
from inferloom.ops.base import Call, Tensor, define
from inferloom.ops.classical import ML, class_labels

_FLOAT32 = np.dtype(np.float32)


def _rows(call: Call, x: Tensor) -> sizes.Size:
    call.require(int(len(x.shape) in (1, 2)), "its input has shape {}; expected [rows, features]", x.shape)
    return x.shape[0] if len(x.shape) == 2 else 1


def _similarities(call: Call, x: np.ndarray, count: int) -> np.ndarray:
    """Of each row to each support vector."""
    x, vectors = np.atleast_2d(x).astype(np.float64), np.reshape(call["support_vectors"], (count, -1))
    call.same(x.shape[1:], vectors.shape[1:], "its input has shape {}; expected {} features", x.shape, vectors.shape[1])
    (gamma, offset, degree), products = call["kernel_params"] or [0, 0, 0], x @ vectors.T
    if call["kernel_type"] == "RBF":
        return np.exp(-gamma * (np.square(x).sum(1, keepdims=True) - 2 * products + np.square(vectors).sum(1)))
    if call["kernel_type"] == "POLY":
        return (gamma * products + offset) ** degree
    return np.tanh(gamma * products + offset) if call["kernel_type"] == "SIGMOID" else products


def _regress(call: Call, x: np.ndarray) -> np.ndarray:
    y = _similarities(call, x, call["n_supports"]) @ np.reshape(call["coefficients"], (-1, 1)) + call["rho"][0]
    return (np.where(y > 0, 1, -1) if call["one_class"] else y).astype(np.float32)


def _classifier_shapes(call: Call, x: Tensor) -> list[Shape]:
    classes, rows = len(class_labels(call)), _rows(call, x)
    return [(rows,), (rows, classes if call["prob_a"] or classes == 2 else classes * (classes - 1) // 2)]


def _classify(call: Call, x: np.ndarray) -> list[np.ndarray]:
    labels, counts = class_labels(call), call["vectors_per_class"]
    call.require(int(len(labels) == len(counts) > 1), "it has {} labels for {} classes", len(labels), len(counts))
    similar, weights = _similarities(call, x, sum(counts)), np.reshape(call["coefficients"], (len(counts) - 1, -1))
    parts = [slice(*pair) for pair in itertools.pairwise(np.cumsum([0, *counts]))]
    first, second = np.triu_indices(len(counts), 1)
    margins = [
        similar[:, parts[i]] @ weights[j - 1, parts[i]] + similar[:, parts[j]] @ weights[i, parts[j]]
        for i, j in zip(first, second, strict=True)
    ]
    scores = np.stack(margins, 1) + call["rho"]
    votes = (np.where(scores > 0, first, second)[..., None] == np.arange(len(labels))).sum(1)
    if call["prob_a"]:
        wins = np.zeros((len(scores), len(labels), len(labels)))
        wins[:, first, second] = np.clip(1 / (1 + np.exp(scores * call["prob_a"] + call["prob_b"])), 1e-7, 1 - 1e-7)
        wins[:, second, first] = 1 - wins[:, first, second]
        scores = _coupled(wins)
    elif len(labels) == 2:
        scores = np.concatenate([-scores, scores], 1)
    return [labels[votes.argmax(1)], scores.astype(np.float32)]


def _coupled(wins: np.ndarray) -> np.ndarray:
    """Class probabilities from pairwise ones, by the second method of Wu, Lin and Weng. It stops where LIBSVM does."""
    rows, classes, _ = wins.shape
    q = np.square(wins).sum(1)[:, None] * np.eye(classes) - wins * wins.swapaxes(1, 2)
    p = np.full((rows, classes), 1 / classes)

    def gradient(chosen: Any) -> np.ndarray:
        product = (q[chosen] * p[chosen, None]).sum(2)
        return product - (product * p[chosen]).sum(1, keepdims=True)

    going = np.arange(rows)
    for _ in range(100):
        if not len(going := going[abs(gradient(going)).max(1) >= 0.005 / classes]):
            break
        for class_ in range(classes):
            p[going, class_] -= gradient(going)[:, class_] / q[going, class_, class_]
            p[going] /= p[going].sum(1, keepdims=True)
    return p


def _covers(call: Call) -> bool:
    has_kernel = call["kernel_type"] in ("LINEAR", "POLY", "RBF", "SIGMOID")
    return has_kernel and bool(call["support_vectors"]) and call["post_transform"] == "NONE"


def _unsized(dtype: np.dtype, rank: int) -> Fact:
    return Fact(dtype, tuple(sizes.symbol() for _ in range(rank)))


define(
    f"{ML}.SVMRegressor",
    _regress,
    lambda call, x: (_rows(call, x), 1),
    covers=_covers,
    facts=lambda call, x: [_unsized(_FLOAT32, 2)],
)
define(
    f"{ML}.SVMClassifier",
    _classify,
    _classifier_shapes,
    covers=_covers,
    facts=lambda call, x: [_unsized(class_labels(call).dtype, 1), _unsized(_FLOAT32, 2)],
)
