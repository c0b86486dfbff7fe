"""Symbols behave alike in process and on a server."""

import json

import numpy as np
import onnx
import pytest

import inferloom
from tests.runtime.harness import build
from tests.symbol.running import exported, noise, refused, run, run_elsewhere, saved


@pytest.fixture
def x(sym):
    return sym.variable("x", shape=("batch", 4), dtype="float32")


def test_a_composed_network_runs_here_and_in_onnx_runtime(sym, x):
    y = sym.op.Relu(sym.op.Gemm(x, name="fc", transB=1), name="act")
    w, feeds = np.random.default_rng(0).standard_normal((3, 4)), {"x": noise(2, 4)}
    model = exported(y, weights={"fc_B": w})
    onnx.checker.check_model(model, full_check=True)
    expected = np.maximum(feeds["x"] @ w.T, 0)
    np.testing.assert_allclose(inferloom.load(model).run(feeds)["act_Y"], expected, atol=1e-6)
    np.testing.assert_allclose(run_elsewhere(model, feeds)[0], expected, atol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_arithmetic_takes_the_type_of_the_symbol(sym, dtype):
    def formula(x):
        return abs(1 - x / 3) ** 0.3 * np.array([1.0, 2, 3, 4]) + 2 / (-x) - 2**x + x @ np.eye(4)

    given = noise(2, 4).astype(dtype)
    (found,) = run(formula(sym.variable("x", (2, 4), dtype)), {"x": given})
    assert found.dtype == dtype
    np.testing.assert_allclose(found, formula(given), rtol=100 * np.finfo(dtype).eps)


def test_a_number_that_does_not_fit_is_an_error_and_is_not_rounded(sym):
    with refused(r"\(Mul\).*must be int64, but 0.5 does not fit"):
        (sym.variable("n", (2,), "int64") * 0.5).to_onnx()


def test_constants_may_be_named_like_attributes(sym, x):
    y = sym.op.Where(x > 0, sym.op.ReduceSum(sym.op.Clip(x, max=0.5), axes=[1]), 0)
    given = noise(3, 4)
    np.testing.assert_allclose(
        run(y, {"x": given})[0], np.where(given > 0, given.clip(max=0.5).sum(1)[:, None], 0), 1e-5
    )


def test_outputs_are_counted(sym, x):
    assert sym.op.Split(x, [1, 3], axis=1, name="s").list_output_names() == ["s_outputs0", "s_outputs1"]
    assert [each.shape for each in run(sym.op.Split(x, axis=1, outputs=2), {"x": noise(1, 4)})] == [(1, 2), (1, 2)]
    assert sym.op.Dropout(x, name="d", outputs=2).list_output_names() == ["d_output", "d_mask"]
    with refused("Relu cannot have 2 outputs"):
        sym.op.Relu(x, outputs=2)


@pytest.mark.parametrize(
    ("compose", "message"),
    [
        (lambda sym, x, add: add.compose(x, B=x), "all positional or all keywords"),
        (lambda sym, x, add: add.compose(Z=x), "no input 'Z'; expected one of A, B"),
        (lambda sym, x, add: add.compose(x, x, x), r"cannot have 3 inputs; it takes \(A, B\)"),
        (lambda sym, x, add: add.compose(x, sym.group([x, x])), "argument 1 has 2 outputs"),
        (lambda sym, x, add: add.compose(x, add), "atomic symbol; compose it first"),
        (lambda sym, x, add: sym.atomic("Sum").compose(data_0=x), "positionals only"),
        (lambda sym, x, add: x.compose(x), "is a variable"),
        (lambda sym, x, add: sym.op.Concat([x, x], axis=0), "one by one"),
        (lambda sym, x, add: sym.op.Concat(x, x), "needs the attribute 'axis'"),
        (lambda sym, x, add: sym.op.Gemm(x, transb=1), "no attribute 'transb'; its attributes are alpha, beta, transA"),
        (lambda sym, x, add: sym.op.Gemm(x, transB=0.5), "'transB'.*0.5 is not of the type int"),
        (lambda sym, x, add: sym.op.Assign(-x, x), "only a variable can be mutated"),
        (lambda sym, x, add: sym.variable("v", dtype="flaot32"), "not a tensor type"),
        (lambda sym, x, add: sym.variable("v", shape=(2, 1.5)), "not a shape"),
        (lambda sym, x, add: sym.variable("v", shape=(2,), value=[1, 2, 3]), r"has the shape \[3\]"),
    ],
)
def test_a_failed_compose_says_why_and_changes_nothing(sym, x, compose, message):
    add = sym.atomic("Add")
    with refused(message):
        compose(sym, x, add)
    assert add.compose(x, name="add").list_input_names() == ["x", "add_B"]


def test_an_unknown_operator_gets_a_suggestion(sym):
    with refused("no operator is named 'ReLu'; did you mean", "NOT_FOUND"):
        sym.op.ReLu(1)


def test_operators_are_documented(sym):
    info = sym.operator_info("ai.onnx.LeakyRelu")
    (alpha,) = info.attributes
    assert (info.name, info.aliases, info.outputs[0].name) == ("LeakyRelu", ("ai.onnx.LeakyRelu",), "Y")
    assert (alpha.name, alpha.type, round(float(alpha.default), 4), alpha.required) == ("alpha", "float", 0.01, False)
    assert "leakage" in alpha.description and "LeakyRelu" in info.description and "float" in info.inputs[0].type


def test_a_composed_symbol_has_its_variables_replaced_in_place(sym, x):
    inner = sym.op.Neg(x, name="inner")
    y = inner * sym.variable("w")
    with refused("keywords only"):
        y.compose(x)
    with refused("no variable 'nope'; expected one of x, w"):
        y.compose(w=x, nope=x)
    with refused("inner, which would then depend on itself"):
        y.compose(x=inner)
    assert y(w=3).list_input_names() == ["x"] and y.list_input_names() == ["x", "w"]
    y.compose(x=x + 1, w=2)
    assert run(sym.group([y, inner]), {"x": np.ones((1, 4))})[0].tolist() == [[-4] * 4]
    assert inner.children().attr("op_name") == "Add"


def test_one_order_governs_inputs_internals_and_ids(sym):
    a, b, c = (sym.variable(name) for name in "abc")
    left = sym.op.Sub(b, a, name="left")
    top = sym.op.Mul(left, left, name="top")
    top.add_control_deps(sym.op.Neg(c, name="first"))
    assert top.list_input_names() == ["b", "a", "c"]
    assert top.internals().list_output_names() == ["b", "a", "left_C", "c", "first_Y", "top_C"]
    assert [node["name"] for node in saved(top)["nodes"]] == ["b", "a", "left", "c", "first", "top"]
    assert top.children().list_output_names() == ["left_C", "left_C"]
    assert (len(a.children()), str(top.copy())) == (0, str(top))


def test_groups_are_flat_and_range_checked(sym, x):
    group = sym.group([sym.group([x, y := sym.op.Neg(x, name="n")]), y])
    assert [each.list_output_names() for each in group] == [["x"], ["n_Y"], ["n_Y"]]
    assert len(group.internals()) == 2 and group[-1].attr("name") == group["n_Y"].attr("name") == "n"
    assert len(run(group, {"x": noise(1, 4)})) == 3
    with refused("output 3 is out of range; the symbol has 3"):
        group[3]
    with refused("no output is named 'm'", "NOT_FOUND"):
        group["m"]
    with refused("group"):
        group.set_attrs(device="cpu")


def test_setting_an_operators_attribute_changes_the_result(sym, x):
    y = sym.op.LeakyRelu(x, attrs={"owner": "Zoë"})
    y.set_attrs(alpha=0.5)
    with refused("'alpha'.*is not JSON"):
        y.set_attrs(owner="nobody", alpha="steep")
    assert sym.from_onnx(y.to_onnx()).list_attrs() == {"alpha": "0.5", "owner": "Zoë"}
    assert run(y, {"x": -np.ones((1, 4))})[0].tolist() == [[-0.5] * 4]


def test_a_control_dependency_runs_first_and_is_never_pruned(sym, x):
    y, first = sym.op.Relu(x, name="then"), sym.op.Exp(x, name="first")
    y.add_control_deps([first])
    with refused("would depend on itself"):
        first.add_control_deps(y)
    with refused("has one output, not 2"):
        sym.group([y, y]).add_control_deps(first)
    y = sym.Graph(sym.from_onnx(y.to_onnx())).apply_passes(["fold_constants", "prune", "fuse"]).symbol
    assert [step.layers for step in inferloom.load(exported(y)).steps] == [("first",), ("then",)]


def test_a_mutated_variable_is_state(sym):
    step, total = sym.variable("step", (), "float32"), sym.variable("total", value=10.0)
    before = total * 1
    write = sym.op.Assign(total, total + step, name="write")
    y = sym.group([total - before])
    y.add_control_deps(write)
    assert [y.list_input_names(kind) for kind in ("all", "read_only", "mutated", "required")] == [
        ["total", "step"], ["step"], ["total"], ["step"],
    ]  # fmt: skip
    model = exported(y, output_names=["change"])
    assert json.loads(model.metadata_props[0].value) == {"total": "write_output"}
    network = inferloom.load(model)
    assert network.run({"step": 2}) == {"change": 2, "write_output": 12}
    again = sym.from_onnx(model)
    assert again.list_input_names("mutated") == ["total"]
    for each in (network, inferloom.load(exported(again))):
        with each.session() as session:
            session.set_input("step", np.float32(2))
            assert [session.run()["write_output"] for _ in range(3)] == [12, 14, 16]


def test_networks_of_different_operator_sets_are_cut_and_joined(sym):
    body = (
        "u = Unsqueeze<axes=[1]>(x); s = Softmax<axis=1>(u); m = ReduceMean<axes=[1], keepdims=0>(s); y = MatMul(m, w)"
    )
    old = build(body, {"x": "float[n,3,4]"}, {"w": "float[4,5]"}, opset=11)
    new = build("p = MatMul(x, w); y = Gelu(p)", {"x": "float[n,3,4]"}, {"w": "float[4,2]"}, opset=20)
    first, second = sym.from_onnx(old), sym.from_onnx(new)
    assert (first.list_output_names(), first.list_input_names("required")) == (["y"], ["x"])
    joined = sym.group([first, second(x=first.internals()["m"])])
    model, feeds = exported(joined, output_names=["a", "b"]), {"x": noise(2, 3, 4)}
    onnx.checker.check_model(model, full_check=True)
    middle = inferloom.load(old, backends=["reference"]).run(feeds, ["y", "m"])
    expected = [middle["y"], inferloom.load(new, backends=["reference"]).run({"x": middle["m"]})["y"]]
    for found in (run_elsewhere(model, feeds), run(joined, feeds)):
        for each, wanted in zip(found, expected, strict=True):
            np.testing.assert_allclose(each, wanted, atol=1e-6)


def test_subgraphs_follow_what_they_read(sym):
    body = """r = Relu(x); y = If(c) <then_branch = a () => (float[2] t) { t = ReduceSum<axes=[0]>(r) },
        else_branch = b () => (float[2] e) { e = Add(x, w) }>"""
    model = build(body, {"x": "float[2]", "c": "bool"}, {"w": np.float32([10, 20])}, opset=11, outputs=["y"])
    y = sym.from_json(sym.from_onnx(model).to_json())(x=sym.variable("r", (2,), "float32") * 2) + 1
    assert [run(y, {"r": [1, -1], "c": taken})[0].tolist() for taken in (True, False)] == [[3], [13, 19]]


def test_two_variables_of_one_name_are_one_input_unless_they_differ(sym, x):
    assert len(exported(x + x.copy()).graph.input) == 1
    with refused("two different variables are named 'x'"):
        (x + sym.variable("x", (4,))).to_onnx()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": {"v": [1]}}, "no variable 'v'; expected one of x, w"),
        ({"weights": {"w": [1, 2]}}, r"weight 'w'.*shape \[2\], but its shape is \[4\]"),
        ({"output_names": ["a", "b"]}, "has 1 outputs"),
        ({"output_names": ["x"]}, "name of an input"),
    ],
)
def test_exporting_checks_its_arguments(sym, x, options, message):
    with refused(message):
        (x + sym.variable("w", (4,))).to_onnx(**options)


def test_operators_of_our_own_domain_are_exported_and_differentiated_as_standard_ones(sym, x):
    y, feeds = sym.op.Stack(x, x * 2, axis=0) + 1, {"x": noise(2, 4)}
    np.testing.assert_allclose(run_elsewhere(exported(y), feeds)[0], np.stack([feeds["x"], feeds["x"] * 2]) + 1)
    assert run(sym.gradient(y, x)[0], feeds)[0].tolist() == [[3] * 4] * 2


def test_a_weight_with_a_type_of_its_own_is_as_precise_as_the_data(sym, x):
    (found,) = run(sym.op.RMSNormalization(x, name="norm"), {"x": noise(2, 4)}, {"norm_scale": np.ones(4)})
    assert found.dtype == np.float32
