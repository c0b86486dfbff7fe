"""ONNX's own test cases for single operators, as the installed onnx package has them."""

import functools
import warnings

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests


@functools.cache
def node_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {case.name: case for case in load_model_tests(kind="node")}


def _array(value):
    array = onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value
    return np.asarray(array) if isinstance(array, np.generic) else array


def check_node_case(network, case):
    for inputs, outputs in case.data_sets:
        feeds = {given.name: _array(value) for given, value in zip(case.model.graph.input, inputs, strict=True)}
        for found, expected in zip(network.run(feeds).values(), outputs, strict=True):
            _compare(found, _array(expected), case)


def _compare(found, expected, case):
    assert found.shape == expected.shape
    if expected.dtype.kind in "OU":
        assert found.tolist() == expected.tolist()
        return
    assert found.dtype == expected.dtype
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(found, expected)
        return
    # As in ONNX's own runner: two units in the last place for bfloat16, and each case's tolerance otherwise.
    relative = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
    np.testing.assert_allclose(found.astype(np.float64), expected.astype(np.float64), relative, case.atol)
