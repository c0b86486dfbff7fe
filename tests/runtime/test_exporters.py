"""Graphs written as other exporters than PyTorch's write them: right, wholly compiled, and with no needless steps."""

import numpy as np
import onnx
import pytest

from inferloom.backends.cpu.target import host
from tests.runtime.harness import assert_close, assert_compiled, build, on_cpu, random_feeds
from tests.runtime.test_layers import peer

STATISTICS = {"s": "float[16]", "b": "float[16]", "m": "float[16]", "v": np.linspace(0.5, 2, 16, dtype=np.float32)}
SIZES = [{"n": 1, "h": 8, "w": 8}, {"n": 3, "h": 13, "w": 6}]


def kernels(model, inputs):
    """The names of its steps, once it has agreed with ONNX Runtime."""
    network, theirs = on_cpu(host())(model), peer(model)
    assert_compiled(network)
    for sizes in SIZES:
        feeds = random_feeds(inputs, sizes)
        assert_close(network.run(feeds), theirs(feeds))
    return [step.kernel for step in network.steps]


def with_constant_nodes(model):
    constants = [onnx.helper.make_node("Constant", [], [each.name], value=each) for each in model.graph.initializer]
    nodes = [*constants, *model.graph.node]
    graph = onnx.helper.make_graph(nodes, "g", model.graph.input, model.graph.output)
    return onnx.helper.make_model(graph, ir_version=model.ir_version, opset_imports=model.opset_import)


def with_dimensions(model, **spelling):
    for dimension in model.graph.input[0].type.tensor_type.shape.dim:
        if dimension.dim_param:
            dimension.CopyFrom(onnx.TensorShapeProto.Dimension(**spelling))
    return model


def test_transposes_round_each_layer_cost_nothing():
    inputs = {"x": "float[n,h,w,16]"}
    body = """
        a = Transpose<perm=[0,3,1,2]>(x); c = Conv<auto_pad="SAME_UPPER", strides=[2,2]>(a, k)
        t = Transpose<perm=[0,2,3,1]>(c); d = Add(t, bias); r = Relu(d)
        e = Transpose<perm=[0,3,1,2]>(r); f = Conv<group=16, auto_pad="SAME_UPPER">(e, depthwise)
        g = MaxPool<kernel_shape=[2,2], auto_pad="SAME_UPPER">(f); y = Transpose<perm=[0,2,3,1]>(g)
    """
    weights = {"k": "float[16,16,3,3]", "bias": "float[16]", "depthwise": "float[16,1,3,3]"}
    assert "copy" not in kernels(build(body, inputs, weights, opset=13), inputs)


@pytest.mark.parametrize("spelling", [{}, {"dim_value": -1}, {"dim_param": "?"}, {"dim_param": "-1"}], ids=str)
def test_constant_nodes_unfolded_batch_norm_and_nameless_dimensions(spelling):
    inputs = {"x": "float[n,16,h,w]"}
    body = """
        c = Conv(x, k); o = BatchNormalization(c, s, b, m, v)
        a = Add(o, three); l = Clip(a, zero, six); p = Mul(o, l); q = Div(p, six); y = GlobalAveragePool(q)
    """
    weights = STATISTICS | {"k": "float[16,16,1,1]", "three": 3.0, "zero": 0.0, "six": 6.0}
    model = with_dimensions(with_constant_nodes(build(body, inputs, weights, opset=11)), **spelling)
    assert [name.split("+")[0] for name in kernels(model, inputs)] == ["copy", "Conv", "GlobalAveragePool"]


def test_shapes_worked_out_in_32_bits():
    inputs = {"x": "float[n,4,h,w]"}
    body = """
        s = Shape(x); i = Cast<to=6>(s); first = Slice(i, zero, two); rest = Slice(i, two, four)
        doubled = Mul(rest, twice); j = Concat<axis=0>(first, doubled); to = Cast<to=7>(j)
        r = Resize<mode="linear">(x, nothing, nothing, to)
        count = ReduceProd(doubled); k = Concat<axis=0>(first, count); flat = Cast<to=7>(k); y = Reshape(r, flat)
    """
    weights = {"zero": [0], "two": [2], "four": [4], "twice": np.int32([2, 2]), "nothing": np.float32([])}
    assert kernels(build(body, inputs, weights, opset=11), inputs) == ["places", "Resize", "Resize"]


def test_sizes_worked_out_in_floating_point():
    inputs = {"x": "float[n,4,h,w]"}
    body = """
        s = Shape(x); first = Slice(s, zero, two); rest = Slice(s, two, four); f = Cast<to=1>(rest)
        g = Mul(f, factor); l = Floor(g); i = Cast<to=7>(l); to = Concat<axis=0>(first, i)
        y = Resize<mode="linear">(x, , , to)
    """
    model = build(body, inputs, {"zero": [0], "two": [2], "four": [4], "factor": 1.5}, opset=13)
    # It is still known that the batch and the channels stay as they are.
    assert kernels(model, inputs).count("Resize") == 2
