"""Rare operators and old operator sets against ONNX Runtime, whether they are our own or borrowed from onnx."""

import numpy as np
import pytest

import inferloom
from tests.runtime.harness import assert_close, build, random_feeds
from tests.runtime.oracle import check, onnx_runtime, parse

IMAGE = {"x": "float[2,3,6,7]"}
MELS = {"a": 40, "b": 512, "c": 16000, "d": 300.0, "e": 7600.0}


@pytest.mark.parametrize(
    ("body", "inputs", "weights", "opset"),
    [
        ("y = Col2Im(x, s, b)", {"x": "float[0,8,12]"}, {"s": [4, 5], "b": [2, 2]}, 21),
        (
            "y = Col2Im<pads=[1,0,2,1], strides=[2,1], dilations=[1,2]>(x, s, b)",
            {"x": "float[2,8,12]"},
            {"s": [4, 5], "b": [2, 2]},
            21,
        ),
        ("y = LayerNormalization<stash_type=11>(x, w)", {"x": "double[3,5]"}, {"w": "double[5]"}, 21),
        ("y = Softmax(x); z = LogSoftmax<axis=2>(x); h = Hardmax(x)", IMAGE, {}, 6),
        ("y = ConvTranspose<group=3, strides=[2,2]>(x, w)", IMAGE, {"w": "float[3,2,3,3]"}, 6),
        ("y = LRN<size=3>(x); z = LpPool<kernel_shape=[2,2]>(x)", IMAGE, {}, 6),
    ],
    ids=lambda each: each[:20] if isinstance(each, str) else "",
)
def test_our_own(body, inputs, weights, opset):
    check(build(body, inputs, weights, opset), [random_feeds(inputs, {})])


@pytest.mark.parametrize(
    ("body", "inputs", "weights"),
    [
        ("y = Det(x); z = Det(none)", {"x": "float[2,3,4,4]", "none": "float[0,2,2]"}, {}),
        ("y = MelWeightMatrix(a, b, c, d, e); z = Neg(x)", {"x": "float[1]"}, MELS),
        (
            "y = DeformConv<pads=[1,0,1,2], strides=[2,1], dilations=[1,2], group=2, offset_group=2>(x, w, o, b, m)",
            {"x": "float[1,4,6,7]", "o": "float[1,24,3,7]", "m": "float[1,12,3,7]"},
            {"w": "float[2,2,3,2]", "b": "float[2]"},
        ),
        (
            "y, p, q = BatchNormalization<training_mode=1, momentum=0.8>(x, w, w, w, w)",
            IMAGE,
            {"w": np.float32([1, 2, 3])},
        ),
    ],
    ids=["Det", "MelWeightMatrix", "DeformConv", "BatchNormalization"],
)
def test_borrowed(body, inputs, weights):
    model, feeds = build(body, inputs, weights), random_feeds(inputs, {})
    assert_close(inferloom.load(model, backends="reference").run(feeds), onnx_runtime(model)(feeds))


@pytest.mark.parametrize("attributes", ["", "<sorted=0>", "<axis=0>", "<axis=-1, sorted=0>"])
def test_unique(attributes):
    texts = np.array([["é", "z", "é"], ["", "Z", ""], ["é", "z", "é"]], object)
    body = f"y, first, inverse, counts = Unique{attributes}(x)"
    check(build(body, {"x": "string[n,m]"}), [{"x": texts}])
    check(build(body, {"x": "int64[n,m]"}), [{"x": np.arange(12).reshape(4, 3) % 6 // 2}, {"x": np.zeros((0, 2), int)}])


def test_missing_values_are_one_unique_value():
    network = inferloom.load(build("y, first = Unique<axis=0>(x)", {"x": "float[n,2]"}))
    assert network.run({"x": [[np.nan, 1], [0, 2], [np.nan, 1]]})["first"].tolist() == [1, 0]


def test_broadcasting_along_an_axis_before_operator_set_7():
    model = build("y = Add<broadcast=1, axis=0>(a, b)", {"a": "float[2,2]", "b": "float[2]"}, opset=6)
    assert inferloom.load(model).run({"a": np.zeros((2, 2)), "b": [1, 2]})["y"].tolist() == [[1, 1], [2, 2]]


def test_a_function_may_import_another_operator_set_if_that_changes_nothing():
    def calling(version):
        main = "g (float[2,3,4] x) => (float[2,3,4] y) { y = inferloom.f(x) }"
        return parse(f'{main} <domain: "inferloom", opset_import: ["": {version}]> f (a) => (b) {{ b = Softmax(a) }}')

    check(calling(13), [random_feeds({"x": "float[2,3,4]"}, {})])
    with pytest.raises(inferloom.Error, match="cannot be inlined"):
        inferloom.load(calling(11))
