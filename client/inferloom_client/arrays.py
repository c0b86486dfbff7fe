"""Turns whatever a caller holds into a plain NumPy array, and changes its type only where the values survive."""

from typing import Any

import ml_dtypes
import numpy as np

from inferloom_client.descriptors import type_name

STRING = np.dtype(object)


def to_array(value: object, dtype: np.dtype | None) -> np.ndarray:
    """`value` as a C-contiguous, aligned array in native byte order, copied only if it is not one already.

    With `dtype` None the value keeps its own type. Strings become an object array of str. A float may be rounded
    to a narrower float as long as it stays finite; every other conversion must be exact. Raises ValueError with a
    short reason otherwise.
    """
    array = _gather(value)
    if dtype is not None and array.dtype != dtype:
        array = _convert(array, np.dtype(dtype))
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else array.copy(order="C")


def _gather(value: Any) -> np.ndarray:
    """An array of numbers in native byte order, or of str."""
    try:
        foreign = hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)
        array = np.from_dlpack(value) if foreign and not hasattr(value, "__array__") else np.asarray(value)
    except (TypeError, RuntimeError, BufferError) as error:
        raise ValueError(f"NumPy cannot read this {type(value).__name__}: {error}") from None
    except ValueError:
        raise ValueError("its rows are not all the same length") from None

    if array.dtype.kind in "OUST":
        # Read from `value` again: NumPy's fixed-width strings drop trailing NULs and turn numbers into text.
        return _gather_objects(np.asarray(value, dtype=object))
    if array.dtype.kind not in "biufc" and _family(array.dtype) is None:
        raise ValueError(f"{array.dtype} is not a tensor type")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="), order="C")


def _gather_objects(array: np.ndarray) -> np.ndarray:
    items = array.ravel().tolist()
    if {*map(type, items)} <= {str}:
        return array
    if all(isinstance(item, str | bytes) for item in items):
        try:
            texts = [item.decode() if isinstance(item, bytes) else str(item) for item in items]
        except UnicodeDecodeError as error:
            raise ValueError(f"{error.object[:40]!r} is not UTF-8 text") from None
        return np.array(texts, dtype=object).reshape(array.shape)

    for item in items:
        if isinstance(item, str | bytes):
            raise ValueError(f"it mixes text ({item[:40]!r}) with other values")
        if not isinstance(item, int | float | complex | np.number | np.bool_):
            raise ValueError(f"it holds {'None' if item is None else f'a {type(item).__name__}'}, not a number or text")
    numbers = np.array(items).reshape(array.shape)
    if numbers.dtype.hasobject:
        raise ValueError("it holds an integer that needs more than 64 bits")
    return numbers


def _family(dtype: np.dtype) -> str | None:
    """`b`, `i`, `f` or `c`; ml_dtypes' types do not say which they are through `kind`."""
    for prefix, family in (("bool", "b"), (("int", "uint"), "i"), (("float", "bfloat"), "f"), ("complex", "c")):
        if dtype.name.startswith(prefix):
            return family
    return None


def _convert(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if array.size == 0:
        return np.empty(array.shape, dtype)
    source, target = _family(array.dtype), _family(dtype)
    if source is None:
        raise ValueError(f"it holds text ({array.flat[0][:40]!r}), not numbers")
    if target is None or (source == "c" and target != "c"):
        raise ValueError(f"{type_name(array.dtype)} cannot be converted to {type_name(dtype)}")
    if array.dtype.type.__module__ != "numpy":
        # Not every pair of ml_dtypes' types has a cast, and float32 holds all of their values.
        array = array.astype(np.complex64 if source == "c" else np.float32)

    with np.errstate(all="ignore"):
        converted = array.astype(dtype, order="C")
        if target in "bi":
            low, high = (0, 1) if target == "b" else (ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max)
            # Python compares its floats and integers exactly, which NumPy does not near 2**63.
            for extreme in (array.min().item(), array.max().item()):
                if not low <= extreme <= high:
                    raise ValueError(f"{extreme} does not fit {dtype.name}")
        if source in "fc" and target in "fc":
            lost = (np.isfinite(array) != np.isfinite(converted)) | (np.isnan(array) != np.isnan(converted))
        else:
            lost = converted.real.astype(array.dtype) != array
    if lost.any():
        raise ValueError(f"{array[lost].flat[0].item()} does not fit {dtype.name}")
    return converted
