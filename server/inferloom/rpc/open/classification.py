"""Triton's classification extension: an output's largest elements, as `value:index` or `value:index:label`."""

import math

import numpy as np

from inferloom.serving.interface import Interface


def classify(array: np.ndarray, count: int, interface: Interface, output: str) -> np.ndarray:
    """Gives [rows, count] if the model batches, and otherwise [count]. Raises ValueError.

    A model that has rows but reports no batch size gives the first only for an array that is not one row or one vector.
    """
    if array.dtype.hasobject or array.dtype.kind in "bc":
        raise ValueError("classification needs an output of real numbers")
    batches = interface.max_batch_size > 0 or (interface.has_rows and array.ndim > 1 and len(array) != 1)
    leading, labels = array.shape[: int(batches)], interface.labels.get(output, ())
    rows = array.reshape(math.prod(leading), math.prod(array.shape[len(leading) :]))
    is_integer = array.dtype.kind in "iu"
    # Both keys reverse the order exactly, so ties go to the lower index and NaN comes last.
    order = _smallest(~rows if is_integer else -rows.astype(np.float64), count)
    texts = [
        (f"{row[index]}" if is_integer else f"{float(row[index]):.6f}")
        + f":{index}"
        + (f":{labels[index]}" if index < len(labels) and labels[index] else "")
        for row, indices in zip(rows, order.tolist(), strict=True)
        for index in indices
    ]
    return np.array(texts, object).reshape(*leading, order.shape[1])


def _smallest(keys: np.ndarray, count: int) -> np.ndarray:
    """The first `count` columns of a stable argsort. Only the keys up to each row's `count`th are sorted."""
    if count >= keys.shape[1]:
        return np.argsort(keys, kind="stable")
    bounds = np.partition(keys, count - 1)[:, count - 1 : count]
    rows, columns = np.nonzero(~(keys > bounds))
    ordered = columns[np.lexsort((keys[rows, columns], rows))]
    return ordered[np.searchsorted(rows, np.arange(len(keys)))[:, None] + np.arange(count)]
