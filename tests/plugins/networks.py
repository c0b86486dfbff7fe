"""Small networks with operators from outside ONNX, and plugins to go with them."""

import re
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from tests.runtime import harness

EXAMPLE = Path(__file__).parents[2] / "examples" / "plugin"
EVERYTHING = Path(__file__).with_name("everything.py")


def build(body, inputs, weights=None, outputs=("y",), opset=21, declared=None):
    """As the harness builds, with every domain imported. `declared` gives tensors' types; outputs default to float."""
    model = harness.build(body, inputs, weights, opset, list(outputs))
    for domain in set(re.findall(r"= ([\w.]+)\.[A-Z]", body)):
        model.opset_import.add(domain=domain, version=1)
    by_name = {each.name: each for each in model.graph.output}
    for name, text in (dict.fromkeys(outputs) | (declared or {})).items():
        dtype, shape = harness.parse_type(text or "float")
        info = onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(dtype), text and shape)
        (by_name.get(name) or model.graph.value_info.add()).CopyFrom(info)
    return model


def embedder(axes=(-1,), divide="Div"):
    """A linear layer, and then what PyTorch exports for torch.nn.functional.normalize."""
    body = f"""[linear] h = MatMul(x, w); [norm] l = ReduceL2 <keepdims = 1> (h, axes); [clip] c = Clip(l, least)
        [shape] s = Shape(h); [expand] e = Expand(c, s); [divide] y = {divide}(h, e)"""
    return build(body, {"x": "float[n,8]"}, {"w": "float[8,300]", "axes": list(axes), "least": 1e-12})


def by_onnxruntime(model, feeds):
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    return dict(zip((each.name for each in session.get_outputs()), session.run(None, feeds), strict=True))


def numbers(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def placed(network):
    return [(step.backend, *step.layers) for step in network.steps]
