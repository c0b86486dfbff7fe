"""The operators of `ai.onnx.ml` that are plain arithmetic, as scikit-learn's exporter writes them.

ONNX says little about classifiers of two classes. Exporters are written against ONNX Runtime, so these follow it.
"""

import math
from typing import Any

import numpy as np

from inferloom.graph.facts import fact
from inferloom.ops.base import Call
from inferloom.ops.composing import Wire, Writer, composes

ML = "ai.onnx.ml"


def as_rows(g: Writer, call: Call, x: Wire, dtype: Any = np.float32) -> Wire:
    if fact(x.value).shape is None:
        return g.Flatten(x.to(dtype), axis=-1)
    call.require(int(x.rank in (1, 2)), "its input has shape {}; expected [rows, features]", x.shape)
    return x.to(dtype) if x.rank == 2 else g.Unsqueeze(x.to(dtype), [0])


def class_labels(call: Call) -> np.ndarray:
    if call["classlabels_strings"]:
        return np.array(call["classlabels_strings"], object)
    return np.array(call["classlabels_ints"] or call["classlabels_int64s"] or [], np.int64)


def best(g: Writer, labels: np.ndarray, scores: Wire) -> Wire:
    return g.Gather(labels, g.ArgMax(scores, axis=1, keepdims=0))


def either(g: Writer, labels: np.ndarray, is_second: Wire) -> Wire:
    """One of two labels for each row of a column."""
    return g.Gather(labels, g.Squeeze(is_second, [1]).to(np.int64))


def transformed(g: Writer, scores: Wire, how: str) -> Wire:
    if how == "NONE":
        return scores
    if how == "LOGISTIC":
        return g.Sigmoid(scores)
    if how == "SOFTMAX":
        return g.Softmax(scores)
    if how == "SOFTMAX_ZERO":
        is_zero = g.LessOrEqual(g.Abs(scores), 1e-7)
        return g.Where(is_zero, 0.0, g.Softmax(g.Where(is_zero, -math.inf, scores)))
    if how == "PROBIT":
        # Winitzki's approximation of the inverse error function.
        centred, a = scores * 2.0 - 1.0, 0.147
        logarithm = g.Log((1.0 - centred) * (centred + 1.0))
        middle = logarithm * 0.5 + 2 / (math.pi * a)
        return g.Sign(centred) * g.Sqrt(g.Sqrt(middle * middle - logarithm / a) - middle) * math.sqrt(2)
    raise ValueError(f"its post_transform is {how!r}, which is not one of ONNX's")


def _floats(call: Call, name: str, default: float = 0) -> np.ndarray:
    return np.array(call[name] or [default], np.float32)


def _linear(g: Writer, call: Call, x: Wire, count: int) -> Wire:
    weights = _floats(call, "coefficients")
    call.require(int(count > 0 and weights.size % count == 0), "{} coefficients are not {} rows", weights.size, count)
    return g.Gemm(as_rows(g, call, x), weights.reshape(count, -1), _floats(call, "intercepts"), transB=1)


@composes(f"{ML}.LinearRegressor")
def _linear_regressor(g: Writer, call: Call, x: Wire) -> Wire:
    return transformed(g, _linear(g, call, x, call["targets"]), call["post_transform"])


@composes(f"{ML}.LinearClassifier")
def _linear_classifier(g: Writer, call: Call, x: Wire) -> list[Wire]:
    labels = class_labels(call)
    count = len(call["intercepts"] or labels)
    call.require(
        int(len(labels) == count or (count, len(labels)) == (1, 2)),
        "it has {} labels for {} classes",
        len(labels),
        count,
    )
    scores = _linear(g, call, x, count)
    if len(labels) == count:
        return [best(g, labels, scores), transformed(g, scores, call["post_transform"])]
    first = 1.0 - scores if call["post_transform"] == "NONE" else g.Neg(scores)
    return [
        either(g, labels, g.Greater(scores, 0.0)),
        transformed(g, g.Concat(first, scores, axis=1), call["post_transform"]),
    ]


@composes(f"{ML}.ZipMap")
def _zip_map(g: Writer, call: Call, x: Wire) -> Wire:
    """The columns are in the order of the class labels."""
    return as_rows(g, call, x)


@composes(f"{ML}.Scaler")
def _scaler(g: Writer, call: Call, x: Wire) -> Wire:
    dtype = np.float64 if x.dtype == np.float64 else np.float32
    offset, scale = (each.astype(dtype) for each in (_floats(call, "offset"), _floats(call, "scale", 1)))
    return ((x.to(dtype) - offset) * scale).to(np.float32)


@composes(f"{ML}.Normalizer")
def _normaliser(g: Writer, call: Call, x: Wire) -> Wire:
    call.require(int(call["norm"] in ("MAX", "L1", "L2")), "its norm is not one of ONNX's")
    x = x.to(np.float32)
    norm = g.write(f"Reduce{call['norm'].capitalize()}", x, [-1])
    return x / g.Where(g.Equal(norm, 0.0), 1.0, norm)


@composes(f"{ML}.Binarizer")
def _binariser(g: Writer, call: Call, x: Wire) -> Wire:
    return g.Greater(x.to(np.float64), call["threshold"]).to(x.dtype)


@composes(f"{ML}.Imputer")
def _imputer(g: Writer, call: Call, x: Wire) -> Wire:
    kind = "float" if x.dtype.kind == "f" else "int64"
    missing, values = call[f"replaced_value_{kind}"], call[f"imputed_value_{kind}s"]
    call.require(int(bool(values)), "it has no values to impute for its input's type")
    is_missing = g.IsNaN(x) if math.isnan(missing) else g.Equal(x, np.array(missing, x.dtype))
    return g.Where(is_missing, np.array(values, x.dtype), x)


@composes(f"{ML}.ArrayFeatureExtractor")
def _feature_extractor(g: Writer, call: Call, x: Wire, indices: Wire) -> Wire:
    return g.Gather(x if x.rank > 1 else g.Unsqueeze(x, [0]), indices.reshaped(-1), axis=-1)


@composes(f"{ML}.FeatureVectorizer")
def _vectoriser(g: Writer, call: Call, *inputs: Wire) -> Wire:
    parts = []
    for x, width in zip(inputs, call["inputdimensions"], strict=True):
        flat = g.Flatten(x.to(np.float32), axis=int(x.rank > 1))
        parts.append(g.Pad(flat, g.joined(0, 0, 0, width - flat.size(1))))
    return g.Concat(*parts, axis=1)
