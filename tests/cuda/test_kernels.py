"""The shared cases, random graphs and small networks against the reference, on the PTX device.

Compiling takes most of the time. So a case with tuned kernels runs on each architecture with one of its tiles, and any
other case, whose source is the same everywhere, takes the architectures by turns.
"""

import re

import numpy as np
import pytest

from tests.cuda.cases import OWN_CASES
from tests.cuda.loading import (
    ARCHITECTURES,
    ON_HARDWARE,
    TOLERANCES,
    kernel_names,
    load_on,
    only_tile,
    small_bert,
    small_resnet,
    some_tile,
)
from tests.runtime.case import Case
from tests.runtime.harness import (
    assert_close,
    assert_compiled,
    assert_same_bits,
    build,
    check_against_reference,
    random_feeds,
    reference,
)
from tests.runtime.kernel_cases import CASES
from tests.runtime.random_graphs import random_graph
from tests.runtime.transformer_cases import n_bits

both_networks = pytest.mark.parametrize("make", [small_resnet, small_bert])
SETTINGS = [(90, "fp16"), (86, "fp32"), (75, "fp16")]


def check(driver, model, requests, precision, tile=0):
    with some_tile(tile):
        network = load_on(driver, model, precision=precision)
    assert_compiled(network)
    # Only what passes through a product is rounded.
    is_rounded = "tensor-core" in kernel_names(network) or "float16" in kernel_names(network)
    check_against_reference(network, model, requests, TOLERANCES[precision] if is_rounded else None)
    return network


def case_runs():
    for number, case in enumerate(CASES + OWN_CASES):
        settings = [(ARCHITECTURES[number % 3], "fp32")]
        if any(re.search("MatMul|Gemm|Conv|Einsum|Attention", node.op_type) for node in case.model.graph.node):
            settings = SETTINGS[:2] if ON_HARDWARE else SETTINGS
        for architecture, precision in settings:
            yield pytest.param(case, architecture, precision, number, id=f"{case.name}-sm_{architecture}-{precision}")


@pytest.mark.parametrize(("case", "architecture", "precision", "tile"), list(case_runs()))
def test_case(gpu, case, precision, tile):
    check(gpu, case.model, case.requests, precision, tile)


@pytest.mark.parametrize(("seed", "architecture", "precision"), [(seed, *SETTINGS[seed % 3]) for seed in range(12)])
def test_random_graph(gpu, seed, precision):
    check(gpu, *random_graph(seed), precision, seed)


def test_a_convolutional_network_in_bfloat16(gpu):
    assert "in bfloat16" in kernel_names(check(gpu, *small_resnet(), "bf16", 1))


@pytest.mark.skipif(ON_HARDWARE, reason="a real GPU has one architecture")
@pytest.mark.parametrize(
    ("architecture", "precision", "kernels"),
    [
        (75, "fp16", {"tensor-core product in float16", "tensor-core attention in float16"}),
        (75, "bf16", {"tiled product in bfloat16", "tiled attention in bfloat16"}),
        (75, "tf32", {"tiled product in float32", "tiled attention in float32"}),
        (86, "fp16", {"tensor-core product in float16", "tensor-core attention in float16"}),
        (86, "bf16", {"tensor-core product in bfloat16", "tensor-core attention in bfloat16"}),
        (86, "tf32", {"tensor-core product in tf32", "tiled attention in float32"}),
        (90, "fp16", {"warpgroup tensor-core product in float16", "tensor-core attention in float16"}),
    ],
)
def test_each_architecture_uses_the_tensor_cores_that_it_has(gpu, precision, kernels):
    network = check(gpu, *small_bert(), precision)
    assert set(re.findall(r"\((.*?)\)", kernel_names(network))) == kernels


@both_networks
def test_reduced_precision_adds_no_step(driver, make):
    full, half = (load_on(driver, make()[0], precision=precision).steps for precision in ("fp32", "fp16"))
    assert [step.layers for step in half] == [step.layers for step in full]


def check_every_tile(driver, model, requests, precision):
    """Gives the network with the first tile, and its answers."""
    networks, counts = [], [1]
    while len(networks) < counts[-1]:
        with only_tile(len(networks)) as counts:
            networks.append(load_on(driver, model, precision=precision))
    assert len(networks) > 1
    answers = [network.run_batch(requests) for network in networks]
    for feeds, first, *others in zip(requests, *answers, strict=True):
        assert_close(first, reference(model).run(feeds), TOLERANCES[precision])
        for other in others:
            assert_same_bits(other, first)
    return networks[0], answers[0]


@pytest.mark.parametrize(("architecture", "precision"), [*SETTINGS, (86, "tf32")])
def test_every_tile_gives_the_same_bits(gpu, precision):
    """With tails on every axis, several requests in one tile, and an epilogue that reads a tensor."""
    body = "c = Conv<pads=[1,1,1,1]>(x, k, b); s = Add(c, r); y = Relu(s)"
    inputs = {"x": "float[n,40,h,7]", "r": "float[n,264,h,7]"}
    model = build(body, inputs, {"k": "float[264,40,3,3]", "b": "float[264]"})
    requests = [random_feeds(inputs, {"n": n, "h": h}) for n, h in ((1, 3), (2, 9), (0, 2), (1, 1))]
    check_every_tile(gpu, model, requests, precision)


DEEP = {
    "dense": Case("dense", "y = MatMul(x, w)", {"x": "float[m,2304]"}, weights={"w": "float[2304,72]"}),
    "4 bits": n_bits(1024, 70, 4, 32, "packed"),
    "8 bits": n_bits(640, 136, 8, 128),
}  # fmt: skip


@pytest.mark.parametrize(
    ("name", "architecture", "precision", "kernel"),
    [
        ("dense", 90, "fp16", "tensor-core"),
        ("dense", 75, "fp32", "tiled"),
        ("4 bits", 90, "fp16", "quantised"),
        ("4 bits", 86, "bf16", "product in bfloat16"),
        ("8 bits", 75, "fp16", "quantised"),
    ],
)
def test_a_token_has_the_same_bits_alone_and_in_a_prompt(gpu, name, precision, kernel):
    """Whichever tile takes it, and whether that takes the parts of the depth at once or in turn."""
    prompt = random_feeds(DEEP[name].inputs, {"m": 19})
    network, (whole, token) = check_every_tile(gpu, DEEP[name].model, [prompt, {"x": prompt["x"][17:18]}], precision)
    assert kernel in kernel_names(network)
    assert_same_bits(token, {"y": whole["y"][17:18]})
    assert_same_bits(network.run({"x": prompt["x"][17:18]}), token)


@pytest.mark.parametrize("architecture", ARCHITECTURES[:2])
@pytest.mark.parametrize(("left", "right", "zero"), [("uint8", "uint8", 7), ("int8", "int8", 0), ("uint8", "int8", -9)])
def test_bytes_of_the_whole_range_are_multiplied_exactly_on_tensor_cores(gpu, left, right, zero):
    random = np.random.default_rng(0)
    x, a = (random.integers(0, 256, shape).astype(left) for shape in ((2, 48, 5, 4), ()))
    k = random.integers(0, 256, (24, 48, 3, 3)).astype(right)
    inputs, zeros = {"x": f"{left}[n,48,5,4]", "a": left}, np.array(zero, right)
    model = build("y = ConvInteger<pads=[1,1,1,1]>(x, k, a, b)", inputs, {"k": k, "b": zeros})
    names = kernel_names(check(gpu, model, [{"x": x, "a": a}, {"x": x[:1], "a": ~a}], "fp32", zero))
    assert f"tensor-core product in {left}" in names and ("row sums" in names) == (zero != 0)


def test_products_of_one_form_share_a_launch_unless_one_reads_another(driver):
    body = "p = MatMul(x, u); q = MatMul(x, v); r = MatMul(q, w)"
    model = build(body, {"x": "float[n,16]"}, dict.fromkeys("uvw", "float[16,16]"), outputs=["p", "q", "r"])
    network = check(driver, model, [random_feeds({"x": "float[n,16]"}, {"n": n}) for n in (3, 0, 70)], "fp32")
    assert [len(step.layers) for step in network.steps] == [2, 1]


def test_sums_and_norms_stay_in_float32(driver):
    """The sums pass the largest float16, and their squares far more so."""
    weights = {"w": np.random.default_rng(0).uniform(50, 150, (64, 32)).astype(np.float32), "s": "float[32]"}
    model = build("p = MatMul(x, w); y = LayerNormalization(p, s)", {"x": "float[2,64]"}, weights)
    feeds = {"x": np.full((2, 64), 100, np.float32)}
    assert_close(load_on(driver, model, precision="fp16").run(feeds), reference(model).run(feeds), 1e-2)


@pytest.mark.parametrize("precision", ["fp16", "tf32"])
def test_an_outer_product_of_positions_stays_exact(driver, precision):
    model = build("y = MatMul(x, w)", {"x": "float[n,1]"}, {"w": np.float32([[1, 0.001]])})
    feeds = {"x": np.float32([[4097], [70001]])}
    assert_close(load_on(driver, model, precision=precision).run(feeds), reference(model).run(feeds))
