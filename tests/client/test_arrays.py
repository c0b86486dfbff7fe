"""A value changes type only where it survives."""

import ml_dtypes
import numpy as np
import pytest

from inferloom_client.arrays import to_array


@pytest.mark.parametrize(
    ("value", "dtype", "expected"),
    [
        ([1.0, -2.0], np.int64, [1, -2]),
        (np.array([2**31 - 1]), np.int32, [2**31 - 1]),
        ([0, 1], np.bool_, [False, True]),
        ([True, False], np.int64, [1, 0]),
        ([0.1], np.float32, [np.float32(0.1)]),
        ([np.inf], np.float16, [np.inf]),
        ([1.5], ml_dtypes.bfloat16, [1.5]),
        ([b"caf\xc3\xa9"], object, ["café"]),
        ([[], []], np.int64, [[], []]),
    ],
)
def test_values_that_survive(value, dtype, expected):
    array = to_array(value, np.dtype(dtype))
    assert (array.dtype, array.tolist()) == (dtype, expected)


@pytest.mark.parametrize(
    ("value", "dtype", "reason"),
    [
        ([0.5], np.int64, "0.5 does not fit int64"),
        ([np.nan], np.int64, "nan does not fit"),
        ([2**31], np.int32, "2147483648 does not fit"),
        ([2.0**63], np.int64, "does not fit"),
        ([-1], np.uint8, "-1 does not fit"),
        ([2], np.bool_, "2 does not fit"),
        ([2**24 + 1], np.float32, "16777217 does not fit"),
        ([1e5], np.float16, "does not fit float16"),
        ([2**70], np.int64, "more than 64 bits"),
        (["1"], np.float32, r"text \('1'\), not numbers"),
        ([1], object, "cannot be converted to string"),
        ([1, "n/a"], np.float32, "mixes text"),
        ([1, None], np.float32, "None"),
        ([[1], [1, 2]], np.float32, "not all the same length"),
    ],
)
def test_values_that_would_not(value, dtype, reason):
    with pytest.raises(ValueError, match=reason):
        to_array(value, np.dtype(dtype))


def test_a_fitting_array_is_not_copied():
    array = np.ones((2, 3), np.float32)
    assert to_array(array, array.dtype) is array
