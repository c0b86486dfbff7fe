"""Each pass by name, in process and on a server."""

import numpy as np
import pytest

from tests.runtime.harness import build
from tests.symbol.running import noise, refused, run, saved


def applied(sym, symbol, passes, **attributes):
    graph = sym.Graph(symbol)
    for key, value in attributes.items():
        graph.set_attr(key, value)
    return graph.apply_passes(passes)


def by_entry(graph, key):
    return dict(zip(graph.symbol.internals().list_output_names(), graph.attr(key), strict=True))


def operators(symbol):
    return [node["op"] for node in saved(symbol)["nodes"] if node["op"] not in ("null", "Constant")]


def test_names_are_checked_first_and_prerequisites_are_named(sym):
    graph = sym.Graph(-sym.variable("x", (2,), "float32"))
    with refused("no pass is named 'Typo'; expected one of CorrectLayout", "NOT_FOUND"):
        graph.apply_passes(["PlanMemory", "Typo"])
    with refused("PlanMemory needs the graph attribute 'dtype'; apply InferType first", "FAILED_PRECONDITION"):
        graph.apply_passes(["InferShape", "PlanMemory"])
    assert graph.attr("shape") is None and {"Gradient", "fuse"} <= set(sym.list_passes())
    with refused("'k'.*is not a list_int"):
        graph.set_json_attr("k", '["list_int", ["one"]]')


def test_shapes_of_weights_are_filled_in_and_the_rest_are_counted(sym):
    conv = sym.op.Conv(sym.variable("x"), name="conv", kernel_shape=[3, 3], group=2, strides=[2, 2])
    y = sym.op.BatchNormalization(conv, name="bn")
    graph = applied(sym, y, ["InferShape"], shape_inputs={"x": ["n", 4, 9, 9]})
    assert (by_entry(graph, "shape")["conv_W"], graph.attr("shape_num_unknown_nodes")) == ([None, 2, 3, 3], 7)
    graph = applied(sym, y, ["InferShape"], shape_inputs=[["n", 4, 9, 9], [6, None, None, None]])
    assert graph.attr("shape") == [["n", 4, 9, 9], [6, 2, 3, 3], ["n", 6, 4, 4], [6], [6], [6], [6], ["n", 6, 4, 4]]
    assert graph.attr("shape_num_unknown_nodes") == 0
    assert applied(sym, y, ["InferShape"]).attr("shape") == [None] * 8


def test_scalars_and_empty_tensors_are_known_and_bytes_follow_the_type(sym):
    wide = sym.op.Cast(sym.variable("x", (5,), "int8"), to="float64")
    y = sym.group([wide, -sym.variable("scalar", (), "float16"), -sym.variable("empty", (0, 3), "float32")])
    graph = applied(sym, y, ["InferShape", "InferType", "PlanMemory"])
    assert (graph.attr("shape")[2:], graph.attr("shape_num_unknown_nodes")) == ([[], [], [0, 3], [0, 3]], 0)
    assert (graph.attr("storage_bytes"), graph.attr("storage_allocated_bytes")) == ([40, 2, 0], 42)


def test_types_spread_both_ways_and_the_rest_are_counted(sym):
    y = sym.group([-sym.variable("a") + sym.variable("b"), sym.op.Shape(sym.variable("c"))])
    graph = applied(sym, y, ["InferType"], dtype_inputs={"b": np.float16})
    assert graph.attr("dtype") == [*["float16"] * 4, None, "int64"] and graph.attr("dtype_num_unknown_nodes") == 1


def test_fused_norms_and_roundings_come_back_in_standard_operators(sym):
    body = """m = ReduceMean(x, first); d = Sub(x, m); p = Mul(d, d); v = ReduceMean(p, first); e = Add(v, s)
        r = Sqrt(e); n = Div(d, r); q = QuantizeLinear(n, s); f = DequantizeLinear(q, s); t = Transpose(f)
        k = QuantizeLinear(t, s); y = DequantizeLinear(k, s)"""
    model, feeds = build(body, {"x": "float[5,3]"}, {"first": [0], "s": 0.125}), {"x": noise(5, 3)}
    before = sym.from_onnx(model)
    after = applied(sym, before, ["keep_integers", "fuse", "tabulate_bytes", "prune"]).symbol
    assert not [name for name in operators(after) if "." in name]
    np.testing.assert_array_equal(run(after, feeds)[0], run(before, feeds)[0])


def test_a_conflict_names_the_node(sym):
    x = sym.variable("x", (2, 3), "float32")
    with refused(r"'product' \(MatMul\): shapes \[2, 3\] and \[2, 3\] cannot be multiplied"):
        applied(sym, sym.op.MatMul(x, x, name="product"), ["InferShape"])
    with refused(r"'sum' \(Add\).*float32 and int32"):
        applied(sym, sym.op.Add(x, sym.variable("n", dtype="int32"), name="sum"), ["InferType"])
    with refused(r"shape_inputs makes 'x' \[2, 4\], but it is \[2, 3\]"):
        applied(sym, -x, ["InferShape"], shape_inputs={"x": [2, 4]})


def test_a_chain_needs_two_buffers_and_unknown_sizes_get_none(sym):
    y = sym.variable("x", ("n", 4), "float32")
    for _ in range(5):
        y = sym.op.Relu(y)
    passes = ["InferShape", "InferType", "PlanMemory"]
    graph = applied(sym, y, passes, shape_inputs={"x": [2, 4]})
    assert (graph.attr("storage_id"), graph.attr("storage_allocated_bytes")) == ([-1, 0, 1, 0, 1, 0], 64)
    assert applied(sym, y, passes).attr("storage_num_not_allocated") == 5


def test_there_is_one_copy_for_each_entry_and_destination(sym):
    x = sym.variable("x", (4,), "float32")
    a = sym.op.Relu(x, name="a", attrs={"stage": "first"})
    b, c, d = (sym.op.Mul(a, a, name=name, attrs={"stage": stage}) for name, stage in ("b2", "c2", "d3"))
    y, groups = sym.op.Sum(b, c, d, name="y"), {"first": "cpu", "2": "cuda:0", "3": "cuda:1"}
    graph = applied(sym, y, ["PlaceDevice", "PlaceDevice"], device_group_attr_key="stage", device_assign_map=groups)
    assert by_entry(graph, "device") == {
        "x": "cpu", "a_Y": "cpu", "a_Y_to_cuda:0": "cuda:0", "b_C": "cuda:0", "c_C": "cuda:0",
        "a_Y_to_cuda:1": "cuda:1", "d_C": "cuda:1", "d_C_to_cuda:0": "cuda:0", "y_sum": "cuda:0",
    }  # fmt: skip
    assert run(graph.symbol, {"x": [1, 2, -3, 4]})[0].tolist() == [3, 12, 0, 48]


def test_devices_can_be_those_that_loading_chooses(sym):
    y = sym.op.Det(sym.op.Relu(sym.variable("x", (3, 3), "float32")))
    graph = applied(sym, y, ["PlaceDevice"], backends=["cpu", "reference"])
    assert graph.attr("device") == ["cpu", "cpu", "reference", "reference"]


def test_layouts_are_corrected_where_they_differ(sym):
    def network(image, other, kernel):
        scaled = sym.op.Relu(image) * 2 + other
        return sym.op.Conv(scaled, kernel) + sym.op.MaxPool(scaled, kernel_shape=[3, 3])

    feeds = {"image": noise(1, 2, 5, 6), "other": noise(1, 2, 5, 6, seed=1), "kernel": noise(2, 2, 3, 3)}
    (expected,) = run(network(*(sym.variable(name, array.shape) for name, array in feeds.items())), feeds)
    feeds |= {"image": feeds["image"].transpose(0, 2, 3, 1), "kernel": feeds["kernel"].transpose(2, 3, 1, 0)}
    layouts = {"image": "NHWC", "other": "NCHW", "kernel": "HWIO"}
    y = network(*(sym.variable(name, array.shape, layout=layouts[name]) for name, array in feeds.items()))
    graph = applied(sym, y, ["CorrectLayout", "CorrectLayout"])
    assert operators(graph.symbol) == [
        "Relu",
        "Mul",
        "Transpose",
        "Add",
        "Transpose",
        "Transpose",
        "Conv",
        "MaxPool",
        "Add",
    ]
    assert graph.attr("layout")[-1] == "NCHW"
    np.testing.assert_allclose(run(graph.symbol, feeds)[0], expected, atol=1e-5)
    with refused("'x' has the layout 'NHWC'"):
        applied(sym, -sym.variable("x", (2, 3), layout="NHWC"), ["CorrectLayout"])


def test_a_node_that_states_its_layout_still_has_its_inputs_corrected(sym):
    x = sym.variable("x", (1, 4, 4, 2), layout="NHWC")
    for y in (sym.op.GlobalMaxPool(x), sym.op.Relu(x)):
        y.set_attrs(layout="NCHW")
        assert operators(applied(sym, y, ["CorrectLayout"]).symbol)[0] == "Transpose"
    (pooled := sym.op.GlobalMaxPool(x)).set_attrs(layout="NHWC")
    with refused("has the layout 'NHWC', but its result is NCHW"):
        applied(sym, pooled, ["CorrectLayout"])


def test_reads_and_writes_get_control_edges(sym):
    v = sym.variable("v", (), "float32")
    early, write, late = sym.op.Neg(v, name="early"), sym.op.Assign(v, 5, name="write"), sym.op.Abs(v, name="late")
    nodes = saved(applied(sym, sym.group([late, write, early]), ["OrderMutation"]).symbol)["nodes"]
    waits = {
        node["name"]: [nodes[each]["name"] for each in node["control_deps"]]
        for node in nodes
        if node.get("control_deps")
    }
    assert waits == {"write": ["early"], "late": ["write"]}
    early.add_control_deps(write)
    with refused("cycle"):
        applied(sym, early, ["OrderMutation"])


def test_gradients_sum_fan_out_and_share_the_forward_nodes(sym):
    x, w = sym.variable("x", ("n",), "float32"), sym.variable("w", (), "float32")
    square = x * x
    y = sym.op.Exp(square * w + x)
    dx, dw, inner = sym.gradient([y, square], [x, w, square], [sym.variable("seed"), 3])
    assert operators(sym.group([y, dx, dw])).count("Exp") == 1
    feeds = {"x": np.float32([0.5, -1]), "w": 2, "seed": np.float32([1, 10])}
    outer = feeds["seed"] * np.exp(2 * feeds["x"] ** 2 + feeds["x"])
    expected = [outer * (4 * feeds["x"] + 1) + 6 * feeds["x"], (outer * feeds["x"] ** 2).sum(), outer * 2 + 3]
    for found, wanted in zip(run(sym.group([dx, dw, inner]), feeds), expected, strict=True):
        np.testing.assert_allclose(found, wanted, 1e-5)
    (second,) = sym.gradient(sym.gradient(square * x, x), x)
    assert run(second, {"x": [2, 3]})[0].tolist() == [12, 18]


def test_a_gradient_follows_a_write_and_is_zero_through_shapes(sym):
    x, v = sym.variable("x", (2,), "float32"), sym.variable("v", (2,), "float32")
    write = sym.op.Assign(v, x * 3)
    y = v * v
    y.add_control_deps(write)
    assert run(sym.gradient(y, x)[0], {"x": [1, 2], "v": [7, 7]})[0].tolist() == [18, 36]
    assert run(sym.gradient(sym.op.Cast(sym.op.Shape(x), to="float32"), x)[0], {"x": [1, 2]})[0].tolist() == [0, 0]


def test_gradient_errors_name_their_cause(sym):
    x, n = sym.variable("x", (3, 3), "float32"), sym.variable("n", (), "int64")
    with refused("'other' is unreachable"):
        sym.gradient(-x, [x, sym.variable("other")])
    with refused(r"'volume' \(Det\): there is no gradient rule for Det", "UNIMPLEMENTED"):
        sym.gradient(sym.op.Det(x, name="volume"), x)
    with refused("'n' is int64"):
        sym.gradient(sym.op.Gather(x, n), n)
    with refused("2 seeds for 1 ys"):
        sym.gradient(-x, x, [1, 2])
    with refused(r"the seed of 'x' is \[2\]; expected \[3, 3\]"):
        sym.gradient(x, x, [[1, 2]])
    with refused("rank of 'w' is not known", "UNIMPLEMENTED"):
        sym.gradient(x @ sym.variable("w"), x)


def test_json_keeps_attributes_and_saves_the_same_text_again(sym):
    y = sym.op.LeakyRelu(sym.variable("x", ("n", 2)) * sym.variable("w", value=[1.5, np.inf]), alpha=0.1)
    first = applied(sym, y, ["InferShape", "SaveJSON"], note={"by": ["me"]})
    again = applied(sym, sym.group([]), ["LoadJSON", "SaveJSON"], json=first.attr("json"))
    assert (again.attr("json"), again.attr("note"), again.attr("shape")[0]) == (
        first.attr("json"),
        {"by": ["me"]},
        ["n", 2],
    )
    assert {key: saved(y)[key] for key in ("arg_nodes", "node_row_ptr", "heads")} == {
        "arg_nodes": [0, 1], "node_row_ptr": [0, 1, 2, 3, 4], "heads": [[3, 0, 0]],
    }  # fmt: skip
    assert str(sym.from_json(b"\xef\xbb\xbf" + y.to_json().encode() + b"\r\n")) == str(y)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("[7, 0, 0]", "node id 7"),
        ("[-1, 0, 0]", "node id -1"),
        ("[1, 0, 0]", "node id 1"),
        ("[0, 1, 0]", "output index 1"),
    ],
)
def test_ids_in_json_are_range_checked(sym, entry, message):
    nodes = f'[{{"op": "null", "name": "x"}}, {{"op": "Relu", "name": "y", "inputs": [{entry}]}}]'
    with refused(f"node 1: the {message} is out of range"):
        sym.from_json(f'{{"nodes": {nodes}, "heads": [[1, 0, 0]]}}')


def test_printing_joins_attributes_in(sym):
    y = sym.op.Relu(sym.variable("x", (2,), "float32"), name="act")
    joins = {"join_entry_attrs": ["shape"], "join_node_attrs": ["device"]}
    text = applied(sym, y, ["PlaceDevice", "InferShape", "PrintGraphIR"], **joins).attr("graphir")
    assert text.splitlines()[1:] == ["%act_Y = act: Relu(%x)  # device=cpu, shape=[2]", "return %act_Y"]
    with refused("apply PlaceDevice first", "FAILED_PRECONDITION"):
        applied(sym, y, ["PrintGraphIR"], **joins)


def test_the_optimisers_passes_give_an_ordinary_network(sym):
    body = """m = ReduceMean(x, last); d = Sub(x, m); q = Mul(d, d); v = ReduceMean(q, last); e = Add(v, tiny)
        s = Sqrt(e); n = Div(d, s); k = Transpose<perm=[0,2,1]>(n); a = MatMul(n, k); p = Softmax(a); o = MatMul(p, n)
        t = Transpose(w); h = MatMul(o, t); z = Shape<end=1>(x); r = Concat<axis=0>(z, last); y = Reshape(h, r)"""
    y = sym.from_onnx(
        build(body, {"x": "float[b,5,8]"}, {"last": [-1], "tiny": 1e-5, "w": "float[3,8]"}, outputs=["y"])
    )
    graph = applied(sym, y, ["InferShape", "infer_shapes", "fold_constants", "fold_sizes", "prune", "fuse", "prune"])
    found = operators(graph.symbol)
    assert ("LayerNormalization" in found, "Sqrt" in found, found.count("Transpose")) == (True, False, 1)
    assert graph.attr("shape") is None and graph.symbol.list_output_names() == ["y"] and "Sqrt" in operators(y)
    feeds = {"x": noise(2, 5, 8)}
    np.testing.assert_allclose(run(graph.symbol, feeds)[0], run(y, feeds)[0], atol=1e-5)
