"""ONNX Runtime's transformer operators and weights that stay quantised, against ONNX Runtime."""

import ml_dtypes
import numpy as np
import pytest

import inferloom
from inferloom.backends.cpu.target import host
from tests.runtime.harness import assert_close, assert_same_bits, build, on_cpu, random_feeds, reference
from tests.runtime.oracle import onnx_runtime
from tests.runtime.transformer_cases import TRANSFORMERS, WEIGHT_ONLY, codes, grouped, n_bits, scales


@pytest.mark.parametrize("case", WEIGHT_ONLY + TRANSFORMERS, ids=lambda case: case.name)
def test_the_reference_agrees_with_onnx_runtime(case):
    # Optimised, ONNX Runtime rounds the activations beside dequantised weights to eight bits.
    ours, theirs = reference(case.model), onnx_runtime(case.model, optimise=False)
    for feeds in case.requests:
        if next(iter(feeds.values())).size:
            assert_close(ours.run(feeds), theirs(feeds))


@pytest.mark.parametrize("bits", [4, 8])
def test_rounded_activations_are_as_near_the_exact_answer_as_onnx_runtimes(bits):
    case = n_bits(512, 100, bits, 32, "packed", ", accuracy_level=4")
    feeds = case.requests[-1]
    exact, ours, theirs = (
        run(feeds)["y"] for run in (reference(case.model).run, on_cpu(host())(case.model).run, onnx_runtime(case.model))
    )
    assert np.linalg.norm(ours - exact) < 1.05 * np.linalg.norm(theirs - exact)
    feeds["x"][1, 70], feeds["x"][2, 3] = np.nan, np.inf
    is_finite = np.isfinite(on_cpu(host())(case.model).run(feeds)["y"])
    assert not is_finite[1:3].any() and is_finite[0].all() and is_finite[3:].all()


def test_four_bit_weights_take_no_more_memory_than_they_do_in_the_file():
    weights = {"w": codes(512, 8, 16), "c": scales(512, 8), "shape": [512, 128]}
    tied = """t = Reshape(w, shape); e = com.microsoft.GatherBlockQuantized<block_size=32>(t, i, c)
        y = com.microsoft.MatMulNBits<K=256, N=512, block_size=32>(e, w, c)"""
    dequantised = "d = DequantizeLinear<axis=0, block_size=32>(w, c); y = MatMul(x, d)"
    nibbles = {"w": (codes(256, 512) % 8).astype(ml_dtypes.int4), "c": scales(8, 512)}
    for model in (build(tied, {"i": "int64[n]"}, weights), build(dequantised, {"x": "float[n,256]"}, nibbles)):
        assert inferloom.load(model, backends="cpu")._engine.plans.weight_bytes < 1.02 * model.ByteSize()


def test_a_token_has_the_same_bits_in_a_prompt_and_after_it():
    case = grouped("", ", do_rotary=1, local_window_size=270", rotary=8)
    network, q = inferloom.load(case.model, backends="cpu"), random_feeds({"q": "float[1,300,160]"}, {})["q"]

    def run(start, stop, cache):
        ends = {"last": np.int32([stop - 1]), "total": np.int32(stop)}
        return network.run({"q": q[:, start:stop], "pk": cache["nk"], "pv": cache["nv"], **ends})

    cache = dict.fromkeys(["nk", "nv"], np.zeros((1, 2, 0, 16), np.float32))
    whole = run(0, 300, cache)["y"]
    for start, stop in ((0, 100), (100, 290), (290, 291), (291, 300)):
        cache = run(start, stop, cache)
        assert_same_bits({"y": cache["y"]}, {"y": whole[:, start:stop]})


@pytest.mark.parametrize("backends", ["cpu", "reference"])
@pytest.mark.parametrize("last", [-9, 2**31 - 1])
def test_a_length_outside_the_cache_fails_its_own_request(backends, last):
    case = grouped("", "")
    good = case.requests[1]
    failed, passed = inferloom.load(case.model, backends=backends).run_batch(
        [good | {"last": np.int32([3, last])}, good]
    )
    assert isinstance(failed, inferloom.Error) and "new keys cannot start at" in str(failed)
    assert_close(passed, onnx_runtime(case.model)(good))


def test_layers_share_what_they_derive_from_one_mask():
    layer = "{} = com.microsoft.Attention<num_heads=2>({}, w, c, m)"
    inputs, weights = {"x": "float[b,s,8]", "m": "int32[b,s]"}, {"w": "float[8,24]", "c": "float[24]"}
    network = inferloom.load(
        build(f"{layer.format('h', 'x')}; {layer.format('y', 'h')}", inputs, weights), backends="cpu"
    )
    assert sum("Where" in step.kernel for step in network.steps) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (("K=288", "K=2880"), r"its weights have the shape \[70, 9, 16\]"),
        (("block_size=32", "block_size=0"), "in blocks of 0"),
        (("block_size=32", "block_size=16"), r"its scales have the shape \[70, 9\]; expected \[70, 18\]"),
        (("K=288, ", ""), "it lacks its attribute K"),
        (("bits=4", "bits=3"), "weights of 3 bits are not supported"),
        (("bits=4", "novel=1"), "its attribute novel is not supported"),
    ],
)
def test_a_bad_product_is_refused_with_the_cause(change, message):
    case = n_bits(288, 70, 4, 32)
    with pytest.raises(inferloom.Error, match=message):
        inferloom.load(build(case.body.replace(*change), case.inputs, case.weights), backends="cpu,reference")


def test_onnx_runtime_keeps_its_operators_where_it_is_preferred():
    case = n_bits(288, 70, 4, 32)
    network = inferloom.load(case.model, backends="onnxruntime,cpu")
    assert [step.backend for step in network.steps] == ["onnxruntime"]
    assert_close(network.run(case.requests[0]), reference(case.model).run(case.requests[0]))
