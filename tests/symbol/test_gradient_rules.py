"""Every gradient rule against finite differences, and its result as an ordinary network on other back ends."""

import re

import numpy as np
import pytest

import inferloom
from inferloom import symbol as sym
from inferloom.ops.gradients import GRADIENTS
from tests.runtime.harness import assert_close, assert_compiled, build, random_feeds
from tests.symbol.gradient_cases import CASES, SIZES
from tests.symbol.running import noise, run, run_elsewhere

STEP = 1e-6
ALL_CASES = pytest.mark.parametrize(("body", "inputs", "constants", "opset"), CASES, ids=[case[0] for case in CASES])


def differentiated(body, inputs, constants, opset, type_name):
    """The case's model, the model of its gradients for an input `seed`, and inputs for the first."""
    inputs = {name: text.replace("T", type_name) for name, text in inputs.items()}
    model = build(body, inputs, constants, opset, outputs=["y"])
    y = sym.from_onnx(model)
    gradients = sym.gradient(y, [y.internals()[name] for name in inputs], sym.variable("seed"))
    return model, sym.group(gradients).to_onnx(), random_feeds(inputs, SIZES)


def assert_matches_differences(model, backward, feeds):
    random, forward = np.random.default_rng(2), inferloom.load(model, backends=["reference"])
    seed = random.standard_normal(forward.run(feeds)["y"].shape)
    gradients = inferloom.load(backward, backends=["reference"]).run(feeds | {"seed": seed})
    for (name, x), gradient in zip(feeds.items(), gradients.values(), strict=True):
        assert (gradient.shape, gradient.dtype) == (x.shape, x.dtype)
        for direction in random.standard_normal((2, *x.shape)):
            above, below = (forward.run(feeds | {name: x + step * direction})["y"] for step in (STEP, -STEP))
            expected = ((above - below) * seed).sum() / (2 * STEP)
            assert (gradient * direction).sum() == pytest.approx(expected, rel=1e-5, abs=1e-7), name


@ALL_CASES
def test_against_finite_differences(body, inputs, constants, opset):
    assert_matches_differences(*differentiated(body, inputs, constants, opset, "double"))


@pytest.mark.slow
@ALL_CASES
def test_onnx_runtime_gives_the_same_gradient(body, inputs, constants, opset):
    model, backward, feeds = differentiated(body, inputs, constants, opset, "float")
    feeds["seed"] = noise(*inferloom.load(model, backends=["reference"]).run(feeds)["y"].shape, seed=3)
    ours = inferloom.load(backward, backends=["reference"]).run(feeds)
    assert_close(ours, dict(zip(ours, run_elsewhere(backward, feeds), strict=True)), 1e-4)


def test_the_cases_use_every_rule():
    used = {name for body, *_ in CASES for name in re.findall(r"= (\w+)", body)}
    assert set(GRADIENTS) - used == {"inferloom.Assign"}  # which is no operator of a file; see test_graph_passes.py


def test_the_gradient_of_a_convolutional_network_and_of_attention_is_compiled():
    body = """a = Conv<strides=[2,2], pads=[1,1,1,1]>(x, k); r = Relu(a); c = Conv<pads=[1,1,1,1]>(r, l)
        p = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(c); f = Reshape(p, flat)
        t = Transpose<perm=[0,2,1]>(f); q = MatMul(t, f); s = Softmax(q); o = MatMul(s, t)
        z = LayerNormalization(o, g); y = Gelu(z)"""
    weights = {"k": noise(4, 4, 3, 3) / 6, "l": noise(4, 4, 3, 3) / 6, "flat": [0, 0, -1], "g": "float[4]"}
    y = sym.from_onnx(build(body, {"x": "float[n,4,h,w]"}, weights, outputs=["y"]))
    (dx,) = sym.gradient(y, y.internals()["x"])
    network = inferloom.load(dx.to_onnx(), backends=["cpu", "reference"])
    assert_compiled(network)
    for feeds in ({"x": noise(2, 4, 9, 8)}, {"x": noise(1, 4, 6, 11)}):
        assert_close(network.run(feeds), {"x_grad": run(dx, feeds)[0]}, 1e-4)


@pytest.mark.parametrize(
    ("operator", "given", "expected"),
    [
        (lambda x: sym.op.MaxPool(x, kernel_shape=[2]), [1, 1, 1], [1, 1, 0]),
        (sym.op.ReduceMax, [2, 1, 2], [0.5, 0, 0.5]),
        (sym.op.ReduceProd, [2, 0, 3], [0, 6, 0]),
        (sym.op.ReduceProd, [0, 0, 3], [0, 0, 0]),
        (sym.op.ReduceL2, [0, 0, 0], [0, 0, 0]),
        (sym.op.Relu, [-1, 0, 1], [0, 0, 1]),
        (lambda x: x**0, [-1, 0, 1], [0, 0, 0]),
    ],
)
def test_ties_and_zeros(operator, given, expected):
    x = sym.variable("x", (1, 1, 3), "float32")
    assert run(sym.gradient(operator(x), x)[0], {"x": [[given]]})[0].ravel().tolist() == expected


def test_broadcasting_is_undone_even_where_no_rank_is_known():
    a, b = sym.variable("a"), sym.variable("b")
    found = run(sym.group(sym.gradient(a * b, [a, b])), {"a": [[1], [2]], "b": [3, 4, 5]})
    assert [each.tolist() for each in found] == [[[12], [12]], [3, 3, 3]]
