"""Quantised layers: the reference against ONNX Runtime, and the kernels against the reference."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest

import inferloom
from inferloom.backends.cpu.target import host
from tests.runtime.harness import assert_close, assert_compiled, build, cpu_loaders, on_cpu, reference
from tests.runtime.oracle import onnx_runtime
from tests.runtime.quantised_cases import CASES, RECURRENT, Quantised, check

# Each case of signed bytes has an unsigned twin.
every_case = pytest.mark.parametrize(
    "case", [pytest.param(case, id=case.name, marks=[pytest.mark.slow] * (", int8" in case.name)) for case in CASES]
)


@every_case
def test_the_reference_agrees_with_onnx_runtime(case):
    check(reference(case.model), case, onnx_runtime(case.model, optimise=False))


@pytest.mark.parametrize("load", cpu_loaders())
@every_case
def test_kernels(load, case):
    network = load(case.model)
    assert_compiled(network)
    check(network, case, reference(case.model).run)
    kernels = " ".join(step.kernel for step in network.steps).replace("DequantizeLinear", "D")
    assert not case.steps or kernels.replace("QuantizeLinear", "Q") == case.steps


@pytest.mark.parametrize("load", cpu_loaders())
@pytest.mark.parametrize("case", RECURRENT, ids=lambda case: case.name)
def test_recurrent_layers(load, case):
    network = load(case.model)
    assert_compiled(network)
    check(network, case, reference(case.model).run)
    # ONNX Runtime rounds the state to bytes.
    for feeds in case.requests:
        assert_close(network.run(feeds), onnx_runtime(case.model)(feeds), 2e-2)


@pytest.mark.parametrize(("kind", "mode"), [("uint8", "linear"), ("int8", "cubic")])
def test_bytes_are_blended_and_then_rounded(kind, mode):
    body, inputs = f'y = Resize<mode="{mode}">(x, , factors)', {"x": f"{kind}[n,3,5,w]"}
    case = Quantised(mode, body, inputs, {"n": [1, 2], "w": [1, 19]}, {"factors": np.float32([1, 1, 2, 4])})
    network = on_cpu(host())(case.model)
    assert_compiled(network)
    check(network, case, reference(case.model).run)


def test_an_inner_tensor_that_a_plan_would_skip_can_still_be_asked_for():
    case = next(case for case in CASES if case.name == "a depthwise block, uint8")
    network, feeds = on_cpu(host())(case.model), case.requests[0]
    for name in "ug":
        assert_close(network.run(feeds, [name, "y"]), reference(case.model).run(feeds, [name, "y"]))


def test_four_bit_weights_beside_bytes_reach_the_integer_kernels():
    body = "a = DequantizeLinear(x, s, z); b = DequantizeLinear(w, s, v); y = MatMul(a, b)"
    w = np.random.default_rng(0).integers(0, 16, (7, 5)).astype(ml_dtypes.uint4)
    model = build(body, {"x": "uint8[3,7]"}, {"s": 0.1, "z": np.uint8(9), "w": w, "v": np.array(6, w.dtype)})
    network, feeds = on_cpu(host())(model), {"x": np.arange(21, dtype=np.uint8).reshape(3, 7) * 12}
    assert "MatMulInteger" in network.steps[-1].kernel
    assert_close(network.run(feeds), onnx_runtime(model, optimise=False)(feeds))


@pytest.mark.parametrize(
    ("name", "weights", "message"),
    [
        ("gemm, uint8", {"ks": np.ones(10, "f")}, "do not broadcast"),
        ("gemm, uint8", {"k": np.ones((11, 36), "int8")}, "cannot be multiplied"),
        ("attention with a mask", {"k": np.ones((21, 62), "uint8")}, "not three matrices"),
        ("an LSTM", {"r": np.ones((1, 18, 76), "int8")}, "its R has shape"),
        ("an LSTM", {"w": np.ones((1, 7, 75), "int8")}, "does not fit R"),
        ("an LSTM", {"r": np.ones((1, 19, 76), "f")}, "must be bytes"),
    ],
)
def test_weights_that_do_not_fit_are_refused(name, weights, message):
    case = next(case for case in (*CASES, *RECURRENT) if case.name == name)
    with pytest.raises(inferloom.Error, match=message):
        on_cpu(host())(dataclasses.replace(case, weights=case.weights | weights).model)
