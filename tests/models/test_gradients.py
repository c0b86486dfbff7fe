"""Gradients of real networks, on the CPU back end, against PyTorch's autograd."""

import numpy as np
import pytest

import inferloom
from benchmarks import inputs, networks
from benchmarks.accuracy import FP32_TOLERANCE
from benchmarks.sections.gradient import WORKLOADS
from inferloom import symbol as sym
from tests.runtime.harness import assert_compiled

pytestmark = pytest.mark.models


def both_gradients(name, feeds, shape, folder):
    """Ours, and what autograd.py gives when it is shown the same inputs and our ReLUs' results."""
    feeds = feeds | {"seed": np.random.default_rng(1).standard_normal(shape, np.float32)}
    y = sym.from_onnx(networks.path(name))
    seed = sym.variable("seed", ("rows", *shape[1:]), "float32")
    relus = [each for each in y.internals() if each.attr("op_name") == "Relu"]
    model = sym.group([*sym.gradient(y, y.internals()[WORKLOADS[name][0]], seed), *relus]).to_onnx()
    network = inferloom.load(model, backends=["cpu", "reference"])
    assert_compiled(network)
    ours, *activations = network.run(feeds).values()
    np.savez(folder / "given.npz", *activations, **feeds)
    networks.run_with_pytorch("autograd.py", name, folder / "given.npz", folder / "result.npz")
    return ours, np.load(folder / "result.npz")


def error(found, expected):
    assert found.shape == expected.shape
    return np.abs(found - expected).max() / np.abs(expected).max()


def test_minilm_at_its_embeddings(tmp_path):
    ours, theirs = both_gradients("minilm", inputs.text(3, 24, padded=True), (3, 24, 384), tmp_path)
    print(f"error {error(ours, theirs['gradient']):.1e}")
    assert error(ours, theirs["gradient"]) < 1e-3


def test_resnet50_at_its_pixels(tmp_path):
    """A few of an image's ten million ReLUs get an input within rounding of 0, and the side that each one takes moves
    some pixels' gradients by more than 1e-3: PyTorch with oneDNN differs from itself without by as much. So PyTorch
    takes our side at each, having checked that our results are its own to within rounding.
    """
    feeds = inputs.images(2)
    feeds["pixel_values"][1, :, :100, :100] = 2.2  # Where a photo is saturated, a pooling window's elements tie.
    ours, theirs = both_gradients("resnet50", feeds, (2, 1000), tmp_path)
    print(f"error {error(ours, theirs['aligned']):.1e}, drift {theirs['drift'].max():.1e}")
    for name, found in (("ours", ours), ("PyTorch without oneDNN", theirs["plain"])):
        print(f"unaligned, {name}:", *(f"{error(*pair):.1e}" for pair in zip(found, theirs["gradient"], strict=True)))
    assert len(theirs["drift"]) == 49 and theirs["drift"].max() < FP32_TOLERANCE
    assert error(ours, theirs["aligned"]) < 1e-3


def test_resnet50_in_float64_with_nothing_aligned(tmp_path):
    """In double precision no ReLU is close enough to 0 to be in doubt."""
    x = inputs.images(2)["pixel_values"].astype(np.float64)
    feeds = {"pixel_values": x, "seed": np.random.default_rng(1).standard_normal((2, 1000))}
    np.savez(tmp_path / "given.npz", **feeds)
    networks.run_with_pytorch("autograd.py", "resnet50-float64", tmp_path / "given.npz", tmp_path / "result.npz")
    y = sym.from_onnx(tmp_path / "result.onnx")
    (gradient,) = sym.gradient(y, y.internals()["pixel_values"], sym.variable("seed", (2, 1000), "float64"))
    network = inferloom.load(gradient.to_onnx(), backends=["cpu", "reference"])
    (ours,), theirs = network.run(feeds).values(), np.load(tmp_path / "result.npz")["gradient"]
    print(f"error {error(ours, theirs):.1e}, on {sorted({step.backend for step in network.steps})}")
    assert error(ours, theirs) < 1e-3
