"""Label and one-hot encoders. Each finds its input among sorted keys, and the rest is arithmetic on the places."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from inferloom.graph.facts import Fact
from inferloom.graph.sizes import Shape
from inferloom.graph.weights import from_numpy
from inferloom.ops.base import INTERNAL, Call, Tensor, define
from inferloom.ops.classical import ML
from inferloom.ops.composing import Wire, Writer, composes

FIND = f"{INTERNAL}.Find"
# What a strict Find says of a stranger: its value or, if it stands for some text, its row.
NOT_A_CATEGORY, NOT_IN_ROW = "{} is not one of its categories", "the text in row {} is not one of its categories"


def _places_shape(call: Call, x: Tensor) -> Shape:
    keys = call["keys"]
    is_list = isinstance(keys, np.ndarray) and keys.ndim == 1 and keys.size > 0
    call.require(int(is_list and keys.dtype == x.dtype), "it has no keys of its input's type")
    return x.shape


def _by_text(call: Call) -> Callable[..., int]:
    return {key: place for place, key in enumerate(call["keys"].tolist())}.get


def _find(call: Call, x: np.ndarray) -> np.ndarray:
    """The place of each element among `keys`, or their number."""
    keys, flat = call["keys"], x.ravel()
    if x.dtype.hasobject:
        places = np.fromiter(map(call.prepared(_by_text), flat.tolist(), itertools.repeat(len(keys))), np.int64, x.size)
    else:
        places = np.searchsorted(keys, flat)
        places[keys.take(places, mode="clip") != flat] = len(keys)
    if call["is_strict"] and (is_strange := places == len(keys)).any():
        first = int(is_strange.argmax())
        row = first // (x.size // len(x)) if x.ndim else 0
        raise ValueError(
            NOT_IN_ROW.format(row) if call["is_coded"] else NOT_A_CATEGORY.format(repr(x.item(first))[:80])
        )
    return places.reshape(x.shape)


define(FIND, _find, _places_shape, facts=lambda call, x: [Fact(np.dtype(np.int64), x.shape)])


def _found(g: Writer, x: Wire, keys: np.ndarray, is_strict: bool = False) -> tuple[Wire, np.ndarray]:
    """The places of `x`, and for each place but the strangers' the number of its key. The last of equal keys counts."""
    if keys.dtype.kind == "f" and x.dtype.kind == "f":
        keys = keys.astype(x.dtype)
    distinct, from_end = np.unique(keys[::-1], return_index=True)
    places = g.Find(x, domain=INTERNAL, keys=from_numpy(distinct), is_strict=int(is_strict))
    if keys.dtype.kind == "f" and np.isnan(distinct[-1:]).any():
        places = g.Where(g.IsNaN(x), len(distinct) - 1, places)
    return places, len(keys) - 1 - from_end


def _looked_up(g: Writer, call: Call, x: Wire, keys: np.ndarray, values: np.ndarray) -> Wire:
    call.require(int(keys.shape == values.shape), "it has {} keys and {} values", keys.size, values.size)
    kind = {"O": "string", "f": "float"}.get(values.dtype.kind, "int64")
    default = np.array(call.get("default_tensor", call[f"default_{kind}"]), values.dtype)
    places, numbers = _found(g, x, keys)
    return g.Gather(np.append(values[numbers], default), places)


def _either_way(g: Writer, call: Call, x: Wire, names: Any, numbers: Any) -> Wire:
    names, numbers = np.array(names or [], object), np.array(numbers or [], np.int64)
    return _looked_up(g, call, x, *((names, numbers) if x.dtype.hasobject else (numbers, names)))


def _listed(call: Call, prefix: str) -> np.ndarray:
    for kind, dtype in (("strings", object), ("int64s", np.int64), ("floats", np.float32), ("tensor", None)):
        if (listed := call[f"{prefix}_{kind}"]) is not None:
            return np.asarray(listed, dtype).ravel()
    raise ValueError(f"it has no {prefix}")


@composes(f"{ML}.CategoryMapper")
def _map_categories(g: Writer, call: Call, x: Wire) -> Wire:
    return _either_way(g, call, x, call["cats_strings"], call["cats_int64s"])


@composes(f"{ML}.LabelEncoder")
def _encode_labels(g: Writer, call: Call, x: Wire) -> Wire:
    if call.version < 2:
        return _either_way(g, call, x, call["classes_strings"], range(len(call["classes_strings"] or [])))
    return _looked_up(g, call, x, _listed(call, "keys"), _listed(call, "values"))


@composes(f"{ML}.OneHotEncoder")
def _one_hot(g: Writer, call: Call, x: Wire) -> Wire:
    is_text = x.dtype.hasobject
    categories = np.array(call["cats_strings" if is_text else "cats_int64s"] or [], object if is_text else np.int64)
    call.require(int(categories.size > 0), "it has no categories for its input's type")
    if x.dtype.kind == "f":
        # Processors differ in the integer that they make of NaN.
        x = g.Where(g.Less(g.Abs(x), 2.0**63), x, -(2.0**63))
    places, numbers = _found(g, x if is_text else x.to(np.int64), categories, not call["zeros"])
    wanted = np.full(len(categories), -1)
    wanted[numbers] = np.arange(len(numbers))
    return g.Equal(g.Unsqueeze(places, [-1]), wanted).to(np.float32)
