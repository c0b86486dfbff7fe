"""Patterns are found however they are spelled, near misses are left alone, and the trail to the layers survives."""

# ruff: noqa: E501

import onnx_ir as ir
import pytest

import inferloom
from inferloom.errors import InvalidModelError, UnsupportedError
from inferloom.graph.layers import add_control_edge
from tests.runtime.harness import build, check_against_reference, random_feeds

INPUTS = {"x": "float[n,5,8]"}
NUMBERS = {
    "one": 1.0,
    "two": 2.0,
    "half": 0.5,
    "root": 2**0.5,
    "inverse_root": 0.5**0.5,
    "tiny": 1e-5,
    "last": [-1],
    "middle": [1],
}
CENTRED = "m = ReduceMean(x, last); d = Sub(x, m)"
SCORES = "k = Transpose<perm=[0,2,1]>(x)"


@pytest.mark.parametrize(
    ("kernel", "is_found", "body"),
    [
        ("Gelu", True, "a = Div(x, root); e = Erf(a); s = Add(e, one); p = Mul(x, s); y = Mul(p, half)"),
        ("Gelu", True, "a = Mul(inverse_root, x); e = Erf(a); s = Add(one, e); h = Mul(half, x); y = Mul(s, h)"),
        ("Gelu", False, "a = Div(x, two); e = Erf(a); s = Add(e, one); p = Mul(x, s); y = Mul(p, half)"),
        ("LayerNormalization", True, f"{CENTRED}; q = Pow(d, two); v = ReduceMean(q, last); e = Add(v, tiny); s = Sqrt(e); y = Div(d, s)"),
        ("LayerNormalization", True, f"{CENTRED}; q = Mul(d, d); v = ReduceMean(q, last); e = Add(tiny, v); s = Sqrt(e); r = Reciprocal(s); y = Mul(r, d)"),
        ("LayerNormalization", False, f"{CENTRED}; q = Mul(d, d); v = ReduceMean(q, middle); e = Add(v, tiny); s = Sqrt(e); y = Div(d, s)"),
        ("Attention", True, f"{SCORES}; s = MatMul(x, k); t = Div(s, two); p = Softmax(t); y = MatMul(p, x)"),
        ("Attention", True, f"{SCORES}; q = Mul(x, half); s = MatMul(q, k); t = Add(one, s); p = Softmax(t); y = MatMul(p, x)"),
        ("Attention", False, f"{SCORES}; s = MatMul(x, k); p = Softmax<axis=1>(s); y = MatMul(p, x)"),
    ],
)  # fmt: skip
def test_patterns(kernel, is_found, body):
    model = build(body, INPUTS, NUMBERS)
    network = inferloom.load(model, backends=["cpu"])
    assert ([step.kernel for step in network.steps] == [kernel]) == is_found
    assert {name for step in network.steps for name in step.layers} == {
        f"{node.op_type}_{number}" for number, node in enumerate(model.graph.node)
    }
    check_against_reference(network, model, [random_feeds(INPUTS, {"n": 3})])


def test_bias_activation_and_residual_join_the_product():
    body = "[fc] p = MatMul(x, w); [bias] b = Add(p, c); [act] r = Relu(b); [skip] y = Add(r, x); [unused] u = Neg(x)"
    network = inferloom.load(build(body, INPUTS, {"w": "float[8,8]", "c": "float[8]"}, outputs=["y"]), backends=["cpu"])
    assert [(step.backend, step.layers) for step in network.steps] == [("cpu", ("fc", "bias", "act", "skip"))]


def test_shape_arithmetic_costs_no_step():
    body = "s = Shape(x); b = Gather(s, first); t = Concat<axis=0>(b, last); r = Reshape(x, t); y = Relu(r)"
    network = inferloom.load(build(body, INPUTS, {"first": [0], "last": [-1]}), backends=["cpu"])
    assert [step.kernel for step in network.steps] == ["Relu"]
    assert network.describe().outputs[0].user_shape == (-1, 40)
    assert network.describe({"x": (3, 5, 8)}).outputs[0].user_shape == (3, 40)


def with_edges(*edges):
    body = "[a] p = Relu(x); [b] y = Neg(p); [c] u = Exp(x)"
    model = ir.from_proto(build(body, INPUTS, outputs=["y"]))
    for first, then in edges:
        model.graph.node(first).metadata_props["inferloom.layers"] = f'["{first}"]'
        add_control_edge(model.graph.node(first), model.graph.node(then))
    return ir.to_proto(model)


def test_a_control_edge_keeps_and_orders_a_layer():
    network = inferloom.load(with_edges(("c", "a")), backends=["cpu"])
    assert [step.layers for step in network.steps] == [("c",), ("a",), ("b",)]


def test_a_cycle_of_control_edges_is_an_error():
    with pytest.raises(InvalidModelError, match="cycle"):
        inferloom.load(with_edges(("b", "a")))


def test_a_refused_layer_falls_to_the_next_back_end_with_the_reason():
    network = inferloom.load(build("r = Relu(x); y = Det(r)", {"x": "float[3,3]"}), backends=["cpu", "reference"])
    assert [(step.backend, step.reason) for step in network.steps] == [
        ("cpu", ""),
        ("reference", "cpu: it has no kernel for Det"),
    ]


def test_all_unsupported_layers_are_listed_at_once():
    with pytest.raises(UnsupportedError, match=r"(?s)'first' \(Mystery\).*no operator Mystery.*'second' \(Riddle\)"):
        inferloom.load(build("[first] a = Mystery(x); [second] y = Riddle(a)", INPUTS))


BLOCK = """n = LayerNormalization(x, g); [query] q = MatMul(n, w); r = Reshape(q, heads); h = Transpose<perm=[0,2,1,3]>(r)
    e = Unsqueeze(x, middle); k = Transpose<perm=[0,1,3,2]>(e); s = MatMul(h, k); m = Add(s, mask); p = Softmax(m)
    a = MatMul(p, e); t = Transpose<perm=[0,2,1,3]>(a); j = Reshape(t, joined); o = MatMul(j, back); z = Add(o, x)"""


@pytest.mark.parametrize(
    ("ending", "is_narrowed"),
    [
        ("y = Gather<axis=1>(z, zero)", True),
        ("y = Gather<axis=-2>(z, last)", True),
        ("y = Slice(z, last, end, middle)", True),
        ("y = Slice(z, middle, next, middle)", True),
        ("y = Slice(z, middle, end, middle)", False),
        ("y = Gather<axis=1>(z, zero); u = Gather<axis=1>(z, last)", False),
        ("c = Softmax<axis=1>(z); y = Gather<axis=1>(c, zero)", False),
    ],
)
def test_only_the_row_that_is_read_is_computed(ending, is_narrowed):
    inputs = {"x": "float[b,t,8]", "mask": "float[b,1,t,t]"}
    weights = {"g": "float[8]", "w": "float[8,16]", "back": "float[16,8]", "heads": [0, 0, 2, 8], "joined": [0, 0, 16]}
    model = build(f"{BLOCK}; {ending}", inputs, weights | NUMBERS | {"zero": 0, "next": [2], "end": [2**63 - 1]})
    network = inferloom.load(model, backends=["cpu"])
    requests = [random_feeds(inputs, {"b": 2, "t": length}) for length in (9, 1, 2)]
    check_against_reference(network, model, requests)
    (query,) = (each for each in network.profile(requests[0], 1) if "query" in each.step.layers and each.operations)
    assert query.operations == 2 * 2 * 8 * 16 * (1 if is_narrowed else 9)
