"""One network with every layer that ONNX Runtime's quantiser knows, as it writes it under its various options."""

# ruff: noqa: E501

import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

import inferloom
from tests.runtime.harness import build, random_feeds
from tests.runtime.oracle import onnx_runtime

_BODY = """
    padded = Pad(x, margins); c = Conv(padded, k, kb); r = Relu(c); d = Conv<group=16, pads=[1,1,1,1]>(r, dk)
    s = Sigmoid(d); g = Mul(d, s); l = LeakyRelu(g); a = Add(l, r); pooled = MaxPool<kernel_shape=[2,2], strides=[2,2]>(a)
    left, right = Split<axis=1>(pooled); smooth = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(left)
    joined = Concat<axis=1>(right, smooth); near = Resize(joined, , twice); blend = Resize<mode="linear">(joined, , twice)
    u = Abs(near); v = Neg(blend); chosen = Where(channels, u, v); clipped = Clip(chosen, low, high); up = ConvTranspose(clipped, tk)
    image = InstanceNormalization(up, gain, gain); mean = GlobalAveragePool(a); flat = Flatten(mean)
    dense = Gemm<transB=1>(flat, w, kb); rows = Gather(table, ids); tall = Unsqueeze(dense, one); mixed = Add(rows, tall)
    normed = LayerNormalization(mixed, kb); turned = Transpose<perm=[0,2,1]>(normed); scores = MatMul(normed, turned)
    small = Mul(scores, tenth); p = Softmax(small); values = MatMul(p, rows); text = MatMul(values, w)"""
_INPUTS = {"x": "float[n,3,9,9]", "ids": "int64[n,5]"}
_OPERATORS = {"quant_format": QuantFormat.QOperator}
_BYTES = _OPERATORS | {"activation_type": QuantType.QUInt8}
_STATIC = {
    "QDQ": {},
    "QOperator": _BYTES | {"per_channel": True},
    "QOperator everywhere": _BYTES | {"weight_type": QuantType.QUInt8, "extra_options": {"ForceQuantizeNoInputCheck": True}},
    "QOperator, signed": _OPERATORS,
    "QDQ by channel, symmetric": {"per_channel": True, "extra_options": {"ActivationSymmetric": True}},
    "QDQ of com.microsoft": {"extra_options": {"UseQDQContribOps": True, "DedicatedQDQPair": True}},
    "QDQ round float weights": {"extra_options": {"AddQDQPairToWeight": True, "QDQKeepRemovableActivations": True}},
    "QDQ of 16 bits": {"activation_type": QuantType.QUInt16},
    "QDQ with 4-bit weights": {"weight_type": QuantType.QInt4, "per_channel": True},
}  # fmt: skip


def network():
    random = np.random.default_rng(0)
    shapes = {"k": (16, 3, 3, 3), "kb": (16,), "dk": (16, 1, 3, 3), "tk": (16, 4, 2, 2), "gain": (4,)}
    weights = {name: random.normal(0, 0.3, shape).astype("f") for name, shape in shapes.items()}
    weights |= {"w": random.normal(0, 0.3, (16, 16)).astype("f"), "table": "float[10,16]", "one": [1], "tenth": 0.3}
    weights |= {"margins": [0, 0, 1, 2] * 2, "twice": np.float32([1, 1, 2, 2]), "low": 0.0, "high": 6.0}
    model = build(_BODY, _INPUTS, weights | {"channels": np.arange(16).reshape(16, 1, 1) % 3 == 0}, opset=17)
    return onnx.shape_inference.infer_shapes(model)


class Examples(quantization.CalibrationDataReader):
    def __init__(self):
        self._left = [random_feeds(_INPUTS, {"n": 8}, seed) for seed in range(3)]

    def get_next(self):
        return self._left.pop() if self._left else None


@pytest.mark.slow
@pytest.mark.parametrize("name", [*_STATIC, "dynamic"])
def test_answers_are_as_near_the_float_ones_as_onnx_runtimes(name, tmp_path):
    onnx.save(network(), source := tmp_path / "float.onnx")
    file = tmp_path / "quantised.onnx"
    if name in _STATIC:
        quantization.quantize_static(source, file, Examples(), **_STATIC[name])
    else:
        quantization.quantize_dynamic(source, file)
    feeds = random_feeds(_INPUTS, {"n": 8})
    exact, theirs = (onnx_runtime(onnx.load(each), optimise=False)(feeds) for each in (source, file))
    for backends in ("cpu", "reference"):
        for output, ours in inferloom.load(file, backends=backends).run(feeds).items():
            error, allowed = (np.linalg.norm(each - exact[output]) for each in (ours, theirs[output]))
            assert error < 1.1 * allowed < 0.5 * np.linalg.norm(exact[output])
