"""The benchmark networks: wholly on CUDA, and with ONNX Runtime's answers on the PTX device."""

import pytest

from benchmarks import inputs, networks
from benchmarks.accuracy import require_close
from benchmarks.peers import onnx_runtime
from tests.cuda.loading import load_on, only_tile
from tests.cuda.ptx import Gpu, PtxDriver, machine
from tests.runtime.harness import assert_compiled

pytestmark = [pytest.mark.models, pytest.mark.timeout(1800)]
FEEDS = {
    "minilm": inputs.text(1, 16),
    "bert": inputs.text(1, 16),
    "resnet50": inputs.images(1),
    "vit": inputs.images(1),
}


@pytest.mark.parametrize("name", FEEDS)
def test_the_ptx_device_agrees_with_onnx_runtime_in_fp16(name):
    with PtxDriver(Gpu(90)).attached() as driver, only_tile(1):
        network, before = load_on(driver, networks.path(name), precision="fp16"), machine.counters()
        assert_compiled(network)
        error = require_close(network.run(FEEDS[name]), onnx_runtime(networks.path(name), 1)(FEEDS[name]), 1e-2)
    loads = machine.counters().matrix_loads - before.matrix_loads
    print(f"{name}: {len(network.steps)} launches, {loads:,} matrices loaded, off by {error:.1e}")
    assert len(network.steps) < 100
