"""The benchmark networks: wholly on CUDA, and with ONNX Runtime's answers on the emulated device."""

import json

import numpy as np
import pytest

from benchmarks import inputs, networks
from benchmarks.peers import onnx_runtime
from tests.cuda.emulator import EmulatedDevice, EmulatedDriver
from tests.cuda.loading import load_on
from tests.cuda.test_nvrtc import check_compiled, kernels_of
from tests.runtime.harness import assert_compiled
from tests.server.calls import command

pytestmark = [pytest.mark.models, pytest.mark.timeout(1800)]
FEEDS = {"minilm": inputs.text(1, 16), "resnet50": inputs.images(1)}


@pytest.mark.parametrize("name", ["minilm", "resnet50", "bert", "vit"])
def test_every_step_is_on_cuda_and_no_tuned_kernel_spills(name):
    done = command("build", networks.path(name), "--backends", "cuda", "--arch", "sm_90", "--json")
    assert done.returncode == 0, done.stderr
    assert {step["backend"] for step in json.loads(done.stdout)["steps"]} == {"cuda"}
    check_compiled(kernels_of([networks.path(name)], 90, ["fp16"]), 90)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("fp16", 1e-2), ("bf16", 5e-2)])
@pytest.mark.parametrize("name", FEEDS)
def test_the_emulated_device_agrees_with_onnx_runtime(name, precision, tolerance):
    network = load_on(EmulatedDriver(EmulatedDevice(optimisation="-O2")), networks.path(name), precision=precision)
    assert_compiled(network)
    results = network.run(FEEDS[name])
    for output, expected in onnx_runtime(networks.path(name), 1)(FEEDS[name]).items():
        error = np.abs(results[output] - expected).max() / np.abs(expected).max()
        print(f"{name} in {precision}: {output} is off by {error:.1e} of its largest magnitude")
        assert error < tolerance
