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


def expand():
    """y = x, `size` times. So a reply's size is known only once it has been computed."""
    return parse("g (float[1] x, int64[1] size) => (float[n] y) { y = Expand(x, size) }")


def save_running_sum(path, settings=""):
    """y is the sum of x so far, `size` times. `ballast` is state too, of `weight` elements."""
    text = """g (float[1] x, int64[1] size, int64[1] weight, float[1] sum, float[k] ballast)
        => (float[n] y, bool[1] positive, float[1] next_sum, float[m] next_ballast) {
        next_sum = Add(x, sum)
        y = Expand(next_sum, size)
        positive = Greater(next_sum, zero)
        next_ballast = Expand(x, weight)
    }"""
    save(parse(text, zero=np.float32([0])), path)
    Path(path).with_suffix(".toml").write_text('state = { sum = "next_sum", ballast = "next_ballast" }\n' + settings)
    return path


def save_history(path):
    """y is all the x so far, negated."""
    text = """g (float[2,n] x, float[2,past] cache) => (float[2,m] y, bool[2,n] positive, float[2,m] next) {
        next = Concat<axis=1>(cache, x)
        y = Neg(next)
        positive = Greater(x, zero)
    }"""
    save(parse(text, zero=np.float32([0])), path)
    Path(path).with_suffix(".toml").write_text('state = { cache = "next" }')


def addend(x, size=1, weight=1):
    """The inputs of a step of `save_running_sum`."""
    return {"x": np.float32([x]), "size": np.array([size]), "weight": np.array([weight])}
