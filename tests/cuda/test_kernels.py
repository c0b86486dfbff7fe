"""The shared cases, random graphs and small networks against the reference."""

import numpy as np
import pytest

from tests.cuda.cases import OWN_CASES
from tests.cuda.emulator import EmulatedDevice, EmulatedDriver
from tests.cuda.loading import TOLERANCES, kernel_names, load_on, small_bert, small_resnet
from tests.runtime.harness import assert_close, assert_compiled, build, check_against_reference, reference
from tests.runtime.kernel_cases import CASES
from tests.runtime.random_graphs import random_graph

both_precisions = pytest.mark.parametrize("precision", ["fp32", pytest.param("fp16", marks=pytest.mark.slow)])
both_networks = pytest.mark.parametrize("make", [small_resnet, small_bert])


def check(driver, model, requests, precision):
    network = load_on(driver, model, precision=precision)
    assert_compiled(network)
    # Only what passes through a product is rounded.
    is_rounded = "tensor-core" in kernel_names(network) or "float16" in kernel_names(network)
    check_against_reference(network, model, requests, TOLERANCES[precision] if is_rounded else None)
    return network


@both_precisions
@pytest.mark.parametrize("case", CASES + OWN_CASES, ids=lambda case: case.name)
def test_case(driver, case, precision):
    check(driver, case.model, case.requests, precision)


@both_precisions
@pytest.mark.parametrize("seed", [*range(8), *(pytest.param(each, marks=pytest.mark.slow) for each in range(8, 40))])
def test_random_graph(driver, seed, precision):
    check(driver, *random_graph(seed), precision)


@both_networks
def test_a_network_in_bfloat16(driver, make):
    assert "in bfloat16" in kernel_names(check(driver, *make(), "bf16"))


def test_a_network_on_a_gpu_without_these_tensor_cores():
    network = check(EmulatedDriver(EmulatedDevice(architecture=75)), *small_bert(), "fp16")
    assert "tiled attention in float16" in kernel_names(network) and "tensor-core" not in kernel_names(network)


@both_networks
def test_reduced_precision_adds_no_step(driver, make):
    full, half = (load_on(driver, make()[0], precision=precision).steps for precision in ("fp32", "fp16"))
    assert [step.layers for step in half] == [step.layers for step in full]


def test_sums_and_norms_stay_in_float32(driver):
    """The sums pass the largest float16, and their squares far more so."""
    weights = {"w": np.random.default_rng(0).uniform(50, 150, (64, 32)).astype(np.float32), "s": "float[32]"}
    model = build("p = MatMul(x, w); y = LayerNormalization(p, s)", {"x": "float[2,64]"}, weights)
    feeds = {"x": np.full((2, 64), 100, np.float32)}
    assert_close(load_on(driver, model, precision="fp16").run(feeds), reference(model).run(feeds), 1e-2)


def test_an_outer_product_of_positions_stays_exact(driver):
    model = build("y = MatMul(x, w)", {"x": "float[n,1]"}, {"w": np.float32([[1, 0.001]])})
    feeds = {"x": np.float32([[4097], [70001]])}
    assert_close(load_on(driver, model, precision="fp16").run(feeds), reference(model).run(feeds))
