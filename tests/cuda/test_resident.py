"""What crosses between the host and an emulated GPU, counted in bytes."""

# ruff: noqa: E501

import gc

import numpy as np
import pytest

import inferloom
from inferloom.backends.cuda.backend import CudaBackend
from tests.cuda.emulator import EmulatedDevice, EmulatedDriver
from tests.cuda.loading import load_on
from tests.runtime.harness import assert_close, assert_same_bits
from tests.runtime.oracle import onnx_runtime, parse
from tests.runtime.test_state import GROWING, Sequence, rows, stateful

# A run of one stage also uploads its table of sizes and addresses, and may fetch a condition or a size.
TABLE_BYTES = 1024
X = np.random.default_rng(0).standard_normal((2048, 16), np.float32)
STAGED = {
    "sizes that depend on data": (2, "e = Exp(x) top = ArgMax<keepdims=0>(k) n = Unsqueeze(top, zero) s = Slice(e, zero, n, one) p = ReduceSum(s, one) y = Mul(p, x)"),
    "a branch": (3, """e = Exp(x) s = ReduceSum<keepdims=0>(k) c = Cast<to=9>(s)
        z = If(c) <then_branch = t () => (float[] u) { u = Add(e, x) }, else_branch = f () => (float[] v) { v = Neg(e) }> y = Mul(z, x)"""),
    "a loop": (6, """e = Tanh(x) z = Loop(four, "", e) <body = b (int64 i, bool c, float[] a) => (bool more, float[] next) { more = Identity(c) p = Mul(a, x) next = Tanh(p) }>
        y = Neg(z)"""),
    "a small layer on the host": (2, "e = Exp(x) f = Unique(k) s = ReduceSum(f) p = Mul(e, s) y = Add(p, x)"),
}  # fmt: skip


@pytest.mark.parametrize("name", STAGED)
def test_stages_copy_only_inputs_outputs_and_sizes(name):
    runs, body = STAGED[name]
    model = parse(
        f"g (float[n,16] x, float[4] k) => (float[] y) <int64[1] zero = {{0}}, int64[1] one = {{1}}, int64 four = {{4}}> {{ {body} }}"
    )
    network, feeds = load_on(EmulatedDriver(device := EmulatedDevice()), model), {"x": X, "k": np.float32([0, 1, 5, 0])}
    device.uploaded = device.downloaded = 0
    assert_close(network.run(feeds), onnx_runtime(model)(feeds))
    assert 0 <= device.uploaded - X.nbytes <= runs * TABLE_BYTES
    assert 0 <= device.downloaded - X.nbytes <= runs * TABLE_BYTES


@pytest.mark.parametrize("grows", [True, False])
def test_a_sequence_leaves_its_state_on_the_device(grows):
    model = (
        GROWING["attention"]
        if grows
        else stateful("m = ReduceMean(x, one) next = Add(cache, m) y = ReduceMax(next, one)", "float[2,4096,4]")
    )
    sequence = Sequence(load_on(EmulatedDriver(device := EmulatedDevice()), model))
    sequence.state.start_from("cache", X.reshape(2, -1, 4))
    sequence.step(rows(1))
    for seed in range(3):
        device.uploaded = device.downloaded = 0
        sequence.step(rows(1, seed))
        assert device.uploaded <= TABLE_BYTES + 512 and device.downloaded == rows(1)["x"].nbytes
    del sequence
    gc.collect()
    assert device.usage().used_bytes == 0


def test_each_sequence_stays_on_the_device_where_it_began(monkeypatch):
    devices = [EmulatedDevice(number) for number in (0, 1)]
    monkeypatch.setattr(CudaBackend, "driver", EmulatedDriver(*devices))
    network = inferloom.load(GROWING["attention"], devices=[0, 1])
    sequences = [Sequence(network) for _ in range(4)]
    for turn in range(3):
        requests = [sequence.request(rows(2, turn)) for sequence in sequences]
        network._engine.run(requests)
        for number, (sequence, request) in enumerate(zip(sequences, requests, strict=True)):
            sequence.state.advance(request.state)
            assert request.state["next"].storage.replica == number % 2
            assert_same_bits(request.results, requests[0].results)
    assert devices[0].launches == devices[1].launches > 0
