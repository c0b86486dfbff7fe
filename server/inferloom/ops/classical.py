"""The operators of `ai.onnx.ml` other than trees, as scikit-learn's exporter writes them.

ONNX says little about classifiers of two classes. Exporters are written against ONNX Runtime, so these follow it.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from inferloom.graph.facts import fact
from inferloom.graph.sizes import Shape
from inferloom.ops.base import Call, Tensor, define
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


def _places(keys: Sequence[Any], x: np.ndarray) -> np.ndarray:
    """Where each element is among `keys`, or -1. The last of equal keys counts, and NaN is a key like another."""
    known = {None if key != key else key: place for place, key in enumerate(keys)}
    found = (known.get(None if each != each else each, -1) for each in x.ravel().tolist())
    return np.fromiter(found, np.int64, x.size).reshape(x.shape)


def _one_hot_shape(call: Call, x: Tensor) -> Shape:
    return (*x.shape, len(call["cats_strings"] or call["cats_int64s"]))


def _one_hot(call: Call, x: np.ndarray) -> np.ndarray:
    categories = call["cats_strings" if x.dtype.hasobject else "cats_int64s"]
    call.require(int(bool(categories)), "it has no categories for its input's type")
    places = _places(categories, x if x.dtype.hasobject else x.astype(np.int64))
    if not call["zeros"] and (places < 0).any():
        raise ValueError(f"{x[places < 0].tolist()[0]!r} is not one of its categories")
    return (places[..., None] == np.arange(len(categories))).astype(np.float32)


def _listed(call: Call, prefix: str) -> np.ndarray:
    for kind, dtype in (("strings", object), ("int64s", np.int64), ("floats", np.float32), ("tensor", None)):
        if (listed := call[f"{prefix}_{kind}"]) is not None:
            return np.asarray(listed, dtype)
    raise ValueError(f"it has no {prefix}")


def _looked_up(call: Call, x: np.ndarray, keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    call.require(int(keys.shape == values.shape), "it has {} keys and {} values", keys.size, values.size)
    kind = {"O": "string", "f": "float"}.get(values.dtype.kind, "int64")
    default = np.array(call.get("default_tensor", call[f"default_{kind}"]), values.dtype)
    return np.append(values, default)[_places(keys.tolist(), x).ravel()].reshape(x.shape)


def _map_categories(call: Call, x: np.ndarray) -> np.ndarray:
    names, numbers = np.array(call["cats_strings"], object), np.array(call["cats_int64s"], np.int64)
    return _looked_up(call, x, *((names, numbers) if x.dtype.hasobject else (numbers, names)))


define(f"{ML}.OneHotEncoder", _one_hot, _one_hot_shape)
define(f"{ML}.CategoryMapper", _map_categories, lambda call, x: x.shape)
define(
    f"{ML}.LabelEncoder",
    lambda call, x: _looked_up(call, x, _listed(call, "keys"), _listed(call, "values")),
    lambda call, x: x.shape,
    covers=lambda call: call.version >= 2,
)
