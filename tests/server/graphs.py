"""Small networks whose answers are easy to work out by hand."""

from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from onnx import TensorProto, helper, numpy_helper


def parse(text, opset=21, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def save(model, path, external=False):
    """With `external`, the weights go to weights.data beside the file."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, save_as_external_data=external, location="weights.data", size_threshold=0)
    return path


def identity(element_type=TensorProto.FLOAT, shape=None, names=("x", "y")):
    given, result = (helper.make_tensor_value_info(name, element_type, shape) for name in names)
    graph = helper.make_graph([helper.make_node("Identity", names[:1], names[1:])], "identity", [given], [result])
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])


def scale(factor, opset=21):
    """y = factor * x."""
    return parse("g (float[n] x) => (float[n] y) { y = Mul(x, k) }", opset, k=np.array([factor], np.float32))


def table(rows, columns=256, value=1):
    """y = the rows `ids` of a table filled with `value`; its weights take 4 * rows * columns bytes."""
    weights = np.full((rows, columns), value, np.float32)
    return parse(f"g (int64[n] ids) => (float[n, {columns}] y) {{ [embed] y = Gather(rows, ids) }}", rows=weights)


DENSE_WEIGHTS = np.random.default_rng(0).standard_normal((4, 3), dtype=np.float32)


def dense():
    """Two outputs, and the inner tensor `product`."""
    return parse(
        """g (float[batch, 4] x) => (float[batch, 3] positive, float[batch, 3] negated) {
            product = MatMul(x, w)
            positive = Relu(product)
            negated = Neg(product)
        }""",
        w=DENSE_WEIGHTS,
    )


def add():
    return parse("g (float[batch, 2] a, float[batch, 2] b) => (float[batch, 2] sum) { sum = Add(a, b) }")
