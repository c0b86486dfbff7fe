"""Fusing rules, validators, passes and stand-ins."""

import numpy as np
import onnx
import pytest

import inferloom
from tests.plugins.networks import EVERYTHING, build, by_onnxruntime, embedder, numbers, placed
from tests.runtime.harness import assert_close


def report(network, rule):
    return [(each.layer, each.fired, each.reason) for each in network.fusions if each.rule == rule]


def test_a_rule_fires_can_be_switched_off_and_leaves_inner_tensors_readable(example):
    network, x = inferloom.load(embedder()), numbers(3, 8)
    assert report(network, "fuse_normalise") == [("divide", True, "")]
    inner = network.run({"x": x}, ["h", "l", "y"])
    assert_close({"y": inner["y"]}, {"y": inner["h"] / inner["l"]})
    with network.session() as session:
        session.set_input("x", x)
        assert_close(session.run(), {"y": inner["y"]})
    off = inferloom.load(embedder(), disabled_rules=["fuse_normalise"])
    assert report(off, "fuse_normalise") == [] and "Normalise" not in [step.kernel for step in off.steps]


def test_a_near_match_says_why_and_the_network_still_runs(example):
    network, feeds = inferloom.load(embedder(axes=[0])), {"x": numbers(3, 8)}
    assert report(network, "fuse_normalise") == [("divide", False, "the length is not taken along the last axis alone")]
    assert_close(network.run(feeds), by_onnxruntime(embedder(axes=[0]), feeds))
    ((_, fired, reason),) = report(inferloom.load(embedder(), hints={"clip": "reference"}), "fuse_normalise")
    assert not fired and "layer 'clip' may not be fused" in reason


@pytest.mark.parametrize(
    ("body", "k", "reason"),
    [
        ("s = Mul(k, x); g = LeakyRelu(s); y = Mul(g, x)", 2.0, ""),
        ("s = Mul(x, k); g = LeakyRelu <alpha = 0.01> (s); y = Mul(x, g)", 2.0, ""),
        ("s = Mul(x, k); g = LeakyRelu(s); y = Mul(x, g)", 2.5, "'k' is not the constant 2"),
        ("s = Add(x, k); g = LeakyRelu(s); y = Mul(x, g)", 2.0, "'s' comes from Add, not from Mul"),
        ("s = Mul(z, k); g = LeakyRelu(s); y = Mul(x, g)", 2.0, "x would be both 'x' and 'z'"),
        ("s = Mul(x, k); [g] g = LeakyRelu <alpha = 0.5> (s); y = Mul(x, g)", 2.0, "layer 'g' has alpha = 0.5"),
        ("s = Mul(x, k); g = LeakyRelu(s); y = Mul(x, g)", np.float32([[2]]), "give float32 [n] in place of"),
    ],
)
def test_what_a_pattern_fits(registry, body, k, reason):
    registry.add_fusing_rule("rule", pattern="Mul(x, LeakyRelu(Mul(x, 2)))", replacement="Mul(Mul(LeakyRelu(x), x), 2)")
    model, feeds = build(body, {"x": "float[n]", "z": "float[n]"}, {"k": k}), {"x": numbers(5), "z": numbers(5, seed=1)}
    network = inferloom.load(model)
    ((_, fired, given),) = report(network, "rule")
    assert fired == (not reason) and reason in given
    assert_close(network.run(feeds), by_onnxruntime(model, feeds))


def test_a_rule_does_not_fire_where_its_replacement_would_refuse_a_valid_request(registry):
    def shapes(call, a, b):
        call.require_equal(a.shape, b.shape, "{} is not {}")
        return a.shape

    registry.add_operator("test.Sub", inputs=["a", "b"], shapes=shapes, compute=lambda call, a, b: a - b)
    registry.add_fusing_rule("rule", pattern="Sub(a, b)", replacement="test.Sub(a, b)")
    for b, reason in [("float[n]", ""), ("float[m]", "for some requests"), ("float[1,n]", "does not fit")]:
        ((_, fired, given),) = report(inferloom.load(build("y = Sub(a, b)", {"a": "float[n]", "b": b})), "rule")
        assert fired == (not reason) and reason in given


def test_a_rule_fires_inside_a_branch(registry):
    registry.import_plugins(EVERYTHING)
    body = """y = If(c) <then_branch = t () => (float[n] a) {a = Add(x, x)},
        else_branch = e () => (float[n] b) {b = Neg(x)}>"""
    network = inferloom.load(build(body, {"c": "bool", "x": "float[n]"}))
    assert "Twice" in [step.kernel for step in network.steps]
    assert network.run({"c": True, "x": [1, 2]})["y"].tolist() == [2, 4]


def test_a_validator_keeps_its_prototype_out_of_a_network(registry):
    registry.import_plugins(EVERYTHING)
    padding = "a = Neg(x); b = Neg(a); c = Neg(b);"
    large = inferloom.load(build(f"{padding} [add] y = Add(c, c)", {"x": "float[n]"}))
    assert report(large, "fuse_twice") == [("add", False, "test.Twice cannot run in this network: g has 5 layers")]
    with pytest.raises(inferloom.Error, match=r"layer 'twice' \(Twice\): g has 5 layers"):
        inferloom.load(build(f"{padding} [twice] y = test.Twice(c)", {"x": "float[n]"}))


def test_a_pass_rewrites_the_plan_and_keeps_the_trail(registry):
    registry.import_plugins(EVERYTHING)
    model, feeds = build("[soft] y = Softsign(x)", {"x": "float[n]"}), {"x": numbers(9)}
    network = inferloom.load(model)
    assert [(step.layers, step.kernel) for step in network.steps] == [(("soft",), "Abs+Add+Div")]
    assert network.layer("soft").op == "Softsign"
    assert_close(network.run(feeds), by_onnxruntime(model, feeds))
    registry.add_pass("careless", lambda graph: graph.outputs.clear())
    with pytest.raises(inferloom.Error, match="the pass careless changed"):
        inferloom.load(model)


def with_stand_in(operator="test.Secret"):
    body = f"[first] a = Neg(x); [secret] h = {operator}(a, x); [last] y = Relu(h)"
    return build(body, {"x": "float[n,3]"}, declared={"h": "float[n,3]", "y": "float[n,3]"})


@pytest.mark.parametrize("operator", ["test.Secret", "inferloom.StandIn"])
def test_a_stand_in_loads_and_is_described_but_does_not_run(registry, operator):
    registry.add_stand_in("test.Secret", inputs=2, outputs=1)
    network = inferloom.load(with_stand_in(operator), backends="cpu")
    assert placed(network) == [("cpu", "first"), ("stand-in", "secret"), ("cpu", "last")]
    assert network.describe().outputs[0].user_shape[0] == -1
    assert network.layer("secret").output_slots[0].descriptor.data_type == np.float32
    assert network.run({"x": [[1, 2, 3]]}, ["a"])["a"].tolist() == [[-1, -2, -3]]
    with pytest.raises(inferloom.Error, match=f"layer 'secret' .* is a stand-in; .* fusing rule for {operator}"):
        network.run({"x": numbers(1, 3)})


def test_an_unknown_operator_and_wrong_counts_fail_the_load(registry):
    with pytest.raises(inferloom.Error, match="no back end can run"):
        inferloom.load(with_stand_in())
    registry.add_stand_in("test.Secret", inputs=1, outputs=1)
    with pytest.raises(inferloom.Error, match="it has 2 inputs and 1 outputs; expected 1 and 1"):
        inferloom.load(with_stand_in())


@pytest.mark.parametrize("backends", ["cpu", "reference"])
@pytest.mark.parametrize("by", ["operator", "rule", "longer rule"])
def test_a_stand_in_runs_once_it_is_replaced(registry, backends, by):
    registry.add_stand_in("test.Secret", inputs=2, outputs=1)
    if by == "operator":
        registry.add_prototype(
            "test.Secret",
            inputs=["a", "b"],
            shapes=lambda call, a, b: a.shape,
            loops=lambda call, loop, a, b: a[loop.index] - b[loop.index],
        )
        assert "test.Secret" not in [each.name for each in registry.stand_ins()]
    elif by == "rule":
        registry.add_fusing_rule("rule", pattern="test.Secret(a, b)", replacement="Sub(a, b)")
    else:
        registry.add_fusing_rule("rule", pattern="Relu(test.Secret(Neg(x), x))", replacement="Relu(Mul(x, -2))")
    network, x = inferloom.load(with_stand_in(), backends=backends), numbers(4, 3)
    assert {step.backend for step in network.steps} == {backends} == {network.layer("secret").backend}
    assert network.describe({"x": (4, 3)}).outputs[0].user_shape == (4, 3)
    assert_close(network.run({"x": x}), {"y": np.maximum(-2 * x, 0)})


def test_a_stored_plan_does_not_outlive_a_change_of_plugins(registry, tmp_path):
    def load(last):
        chain = "".join(f"t{number + 1} = Abs(t{number}); " for number in range(20))
        onnx.save(build(f"{chain} y = {last}(t20)", {"t0": "float[n]"}), tmp_path / "chain.onnx")
        return inferloom.load(tmp_path / "chain.onnx", cache_dir=tmp_path, backends="cpu")

    assert load("Neg").run({"t0": [3]})["y"] == [-3]
    stored = list((tmp_path / "plans").iterdir())
    registry.add_activation("test.Double", lambda call, x: 2 * x)
    assert load("test.Double").run({"t0": [3]})["y"] == [6]
    registry.add_fusing_rule("rule", pattern="Neg(x)", replacement="test.Double(x)")
    assert load("Neg").run({"t0": [3]})["y"] == [6]
    assert stored and list((tmp_path / "plans").iterdir()) == stored
