"""The layers of vision and speech networks against ONNX Runtime, and what they do with bad arguments."""

# ruff: noqa: E501

import numpy as np
import onnxruntime
import pytest

import inferloom
from inferloom.backends.cpu.target import host
from tests.runtime.harness import assert_close, assert_compiled, build, on_cpu, random_feeds, reference
from tests.runtime.layer_cases import LAYERS


def peer(model):
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    names = [output.name for output in model.graph.output]
    return lambda feeds: dict(zip(names, session.run(names, feeds), strict=True))


@pytest.mark.parametrize("case", LAYERS, ids=lambda case: case.name)
def test_the_reference_agrees_with_onnx_runtime(case):
    ours, theirs = reference(case.model), peer(case.model)
    for feeds in case.requests:
        if all(array.size for array in feeds.values()):
            assert_close(ours.run(feeds), theirs(feeds), 2e-5)


@pytest.mark.parametrize(
    ("body", "inputs", "message"),
    [
        ("y = ScatterND(x, i, u)", {"x": "float[4,40]", "i": "int64[1,1]", "u": "float[1,40]"}, "index 99 is out of range"),
        ("y = ScatterElements(x, i, u)", {"x": "float[4,40]", "i": "int64[2,40]", "u": "float[2,40]"}, "index 99 is out of range"),
        ("y = TensorScatter(x, u, i)", {"x": "float[1,4,2]", "i": "int64[1]", "u": "float[1,1,2]"}, "an update at 99"),
        ("y = RNN<hidden_size=2>(x, w, w, , i)", {"x": "float[3,1,2]", "w": "float[1,2,2]", "i": "int32[1]"}, "sequence length of 99"),
        ("y = RoiAlign(x, r, i)", {"x": "float[2,3,4,4]", "r": "float[1,4]", "i": "int64[1]"}, "no image 99 among 2"),
        ("y, j = TopK(x, i)", {"x": "float[5]", "i": "int64[1]"}, "k is 99"),
    ],
)  # fmt: skip
def test_a_bad_index_fails_its_own_request(body, inputs, message):
    model = build(body, inputs, opset=24)
    compiled = on_cpu(host())(model)
    assert_compiled(compiled)
    feeds = random_feeds(inputs, {})
    good, bad = (feeds | {"i": np.full_like(feeds["i"], index)} for index in (1, 99))
    for network in (compiled, reference(model)):
        failed, passed = network.run_batch([bad, good])
        assert isinstance(failed, inferloom.Error) and message in str(failed)
        assert_close(passed, reference(model).run(good))


def test_shapes_that_depend_on_data_run_in_stages():
    body = (
        "p = Greater(x, zero); i = NonZero(p); t = Transpose(i); g = GatherND(x, t); e = Exp(g); y = ScatterND(x, t, e)"
    )
    model = build(body, {"x": "float[m,n]"}, {"zero": 0.0})
    network = on_cpu(host())(model)
    assert_compiled(network)
    requests = [random_feeds({"x": "float[m,n]"}, {"m": 3, "n": 20}), {"x": np.zeros((2, 2), np.float32)}]
    for results, feeds in zip(network.run_batch(requests), requests, strict=True):
        assert_close(results, {"y": np.where(feeds["x"] > 0, np.exp(feeds["x"]), feeds["x"])})


@pytest.mark.parametrize("length", [5, 20, 33])
def test_short_transforms_are_exact(length):
    """Each frame is one impulse, so its spectrum is a row of coefficients."""
    model = build("y = STFT<onesided=0>(x, length, , length)", {"x": "float[1,n,1]"}, {"length": length})
    angles = -2 * np.pi / length * np.outer(range(length), range(length))
    for network in (on_cpu(host())(model), reference(model)):
        (found,) = network.run({"x": np.eye(length, dtype=np.float32).reshape(1, -1, 1)})["y"]
        np.testing.assert_allclose(found, np.stack([np.cos(angles), np.sin(angles)], -1), 0, 2**-24)
