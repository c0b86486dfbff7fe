"""What can be asked for at load: hints, pins, rules to leave out, shape profiles, and weights from a checkpoint."""

import ml_dtypes
import numpy as np
import onnx
import pytest
import safetensors.numpy

import inferloom
from tests.layers.networks import WEIGHTS, classifier, image
from tests.runtime.harness import assert_close, assert_same_bits, build, reference

ATTENTION = build(
    """[turn] k = Transpose(x); [score] s = MatMul(x, k); [softmax] p = Softmax(s); [mix] y = MatMul(p, x)
    [det] d = Det(s)""",
    {"x": "float[4,4]"},
)
TUNED = {name: array * -0.5 for name, array in WEIGHTS.items()}


def backends(network):
    return {layer.name: layer.backend for layer in network.layers if layer.backend}


def test_a_hint_is_tried_first_and_falls_back(open_network):
    network = open_network(ATTENTION, hints={"*": "cpu", "soft*": "reference"})
    assert backends(network) == {
        "turn": "cpu",
        "score": "cpu",
        "softmax": "reference",
        "mix": "cpu",
        "det": "reference",
    }
    assert_close(network.run({"x": np.eye(4)}), reference(ATTENTION).run({"x": np.eye(4)}))


def test_a_pin_that_cannot_hold_fails_the_load_with_the_reason(open_network, refusal):
    with pytest.raises(refusal, match=r"'det' \(Det\): it is pinned to cpu: it has no kernel for Det"):
        open_network(ATTENTION, pins={"*": "cpu"})
    with pytest.raises(inferloom.Error, match="pinned to reference, and the back ends in use are cpu"):
        inferloom.load(classifier(), backends=["cpu"], pins={"head": "reference"})
    with pytest.raises(refusal, match="no layer matches the pin 'haed'"):
        open_network(classifier(), pins={"haed": "cpu"})


def test_a_pin_holds_where_no_back_end_compiles():
    model = build("[odd] y = Abs(x)", {"x": "bfloat16[2]"})
    with pytest.raises(inferloom.Error, match="it is pinned to onnxruntime"):
        inferloom.load(model, backends=["onnxruntime", "reference"], pins={"odd": "onnxruntime"})


def test_rules_report_and_can_be_switched_off(open_network):
    fired = open_network(ATTENTION).fusions
    assert [(each.rule, each.layer, each.fired) for each in fired] == [("recognise_attention", "mix", True)]
    network = open_network(ATTENTION, disabled_rules=["recognise_attention"])
    assert network.fusions == []
    assert "Attention" not in [step.kernel for step in network.steps]
    (missed,) = open_network(
        build("s = MatMul(x, x); p = Softmax<axis=0>(s); y = MatMul(p, x)", {"x": "float[4,4]"})
    ).fusions
    assert (missed.fired, missed.reason) == (False, "the softmax is not over the last axis")


def test_profiles(open_network, refusal):
    small = {"image": {"min": (1, 3, 4, 4), "opt": (2, 3, 6, 5), "max": (2, 3, 8, 8)}}
    network = open_network(classifier(), profiles={"small": small, "wide": {"image": [(1, 3, 4, 20)] * 3}})
    described = network.describe(profile="small")
    assert [each.user_shape for each in (*described.inputs, *described.outputs)] == [(2, 3, 6, 5), (2, 4)]
    assert [network.run({"image": x})["y"].shape for x in (image(), image(0, 1, 4, 20))] == [(2, 4), (1, 4)]
    with pytest.raises(refusal, match=r"no profile covers.*\[3, 3, 6, 5\], and 'small' takes \[1, 3, 4, 4\] to"):
        network.run({"image": image(n=3)})
    with pytest.raises(refusal, match="min <= opt <= max"):
        open_network(classifier(), profiles={"p": {"image": [(2, 3, 4, 4), (1, 3, 4, 4), (2, 3, 4, 4)]}})
    with pytest.raises(refusal, match=r"profile 'p': input 'image' is float32 \[1, 4, 4, 4\]"):
        open_network(classifier(), profiles={"p": {"image": [(1, 4, 4, 4)] * 3}})


def exported(weights):
    model = classifier()
    for tensor in model.graph.initializer:
        tensor.CopyFrom(onnx.numpy_helper.from_array(weights[tensor.name].astype(np.float32), tensor.name))
    return model


def save(path, weights):
    if path.suffix == ".onnx":
        onnx.save(exported(weights), path)
    elif path.suffix == ".npz":
        np.savez(path, **weights)
    else:
        safetensors.numpy.save_file(weights, path)
    return path


@pytest.mark.parametrize("suffix", ["safetensors", "npz", "onnx"])
def test_a_checkpoint_gives_the_answers_of_a_new_export(open_network, network, tmp_path, suffix):
    path, feeds = save(tmp_path / f"tuned.{suffix}", TUNED), {"image": image()}
    expected = inferloom.load(exported(TUNED)).run(feeds)
    tuned = open_network(classifier(), weights=path)
    assert tuned.weights_loader.name == suffix
    assert_same_bits(tuned.run(feeds), expected)
    with network.session() as session:
        session.set_input("image", image())
        session.load_weights(inferloom.Checkpoint(path))
        assert_close(session.run(), expected)


def test_a_checkpoint_may_be_bfloat16_and_have_a_prefix(tmp_path):
    halves = {name: array.astype(ml_dtypes.bfloat16) for name, array in TUNED.items()}
    path = save(tmp_path / "tuned.safetensors", {f"model.{name}": array for name, array in halves.items()})
    expected = inferloom.load(exported(halves)).run({"image": image()})
    assert_same_bits(inferloom.load(classifier(), weights=path).run({"image": image()}), expected)


def test_missing_and_misshapen_weights_are_all_listed(tmp_path):
    path = save(tmp_path / "head.npz", {"head_w": np.ones((10, 4)), "head_b": np.ones(4), "stem_w": TUNED["stem_w"]})
    with pytest.raises(
        inferloom.Error, match=r"(?s)'stem_b'.*has nothing named.*'head_w'.*\[10, 4\]; expected \[4, 10\]"
    ):
        inferloom.load(classifier(), weights=path)
    partial = inferloom.Checkpoint(path, names={"head_w": "head_w.T"}, only=["head_*"])
    network = inferloom.load(classifier(), weights=partial)
    assert network.weights("head", "B").tolist() == [[1] * 10] * 4
    np.testing.assert_array_equal(network.weights("stem", "W"), WEIGHTS["stem_w"])


@pytest.mark.parametrize("suffix", ["safetensors", "npz"])
def test_a_truncated_checkpoint_is_named(tmp_path, suffix):
    path = save(tmp_path / f"tuned.{suffix}", TUNED)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(inferloom.Error, match=f"tuned.{suffix} is not a whole"):
        inferloom.load(classifier(), weights=path)


def test_a_linear_layer_that_lost_its_name_is_found_by_its_bias(tmp_path):
    model = build("p = MatMul(x, val_7); y = Add(b, p)", {"x": "float[1,2]"}, {"val_7": "float[2,2]", "b": "float[2]"})
    model.graph.initializer[1].name = model.graph.node[1].input[0] = "dense.bias"
    path = save(tmp_path / "tuned.npz", {"dense.weight": np.array([[1, 2], [3, 4]]), "dense.bias": np.array([0, 10])})
    assert inferloom.load(model, weights=path).run({"x": [[1, 0]]})["y"].tolist() == [[1, 13]]


def test_a_checkpoint_may_use_the_old_names_of_a_layer_norm(tmp_path):
    model = build("y = LayerNormalization(x, w, b)", {"x": "float[1,2]"}, {"w": "float[2]", "b": "float[2]"})
    for slot, name in enumerate(["LayerNorm.weight", "LayerNorm.bias"]):
        model.graph.initializer[slot].name = model.graph.node[0].input[slot + 1] = name
    path = save(tmp_path / "tuned.npz", {"bert.LayerNorm.gamma": np.array([2, 3]), "bert.LayerNorm.beta": np.ones(2)})
    assert inferloom.load(model, weights=path).run({"x": [[-9, 9]]})["y"].round(3).tolist() == [[-1, 4]]


def test_a_checkpoint_goes_into_a_model_whose_constants_are_in_a_data_file(tmp_path):
    model = build("p = Mul(x, w); y = Add(p, c)", {"x": "float[2]"}, {"w": "float[2]"})
    value = onnx.numpy_helper.from_array(np.float32([10, 20]), "c")
    model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["c"], value=value))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0, convert_attribute=True)
    network = inferloom.load(tmp_path / "m.onnx", weights=save(tmp_path / "tuned.npz", {"w": np.array([2, 3])}))
    assert network.run({"x": [1, 1]})["y"].tolist() == [12, 23]


def test_a_session_takes_one_checkpoint_after_another(network, tmp_path):
    with network.session() as session:
        session.set_input("image", image())
        session.load_weights(inferloom.Checkpoint(save(tmp_path / "tuned.npz", TUNED)))
        session.load_weights(inferloom.Checkpoint(save(tmp_path / "first.npz", WEIGHTS), only=["*_w", "*_b"]))
        assert_close(session.run(), network.run({"image": image()}))
        assert "head_w" in [each.name for each in session.save().graph.initializer]


def test_a_missing_weight_does_not_take_one_whose_name_ends_alike(tmp_path):
    model = build("p = Mul(x, a); y = Mul(p, b)", {"x": "float[2]"}, {"a": "float[2]", "b": "float[2]"})
    for place, name in enumerate(["bn1.weight", "layer1.bn1.weight"]):
        model.graph.initializer[place].name = model.graph.node[place].input[1] = name
    with pytest.raises(inferloom.Error, match=r"has nothing named 'layer1\.bn1\.weight'"):
        inferloom.load(model, weights=save(tmp_path / "tuned.npz", {"bn1.weight": np.ones(2)}))


@pytest.mark.parametrize("choice", [{"only": ["haed_w"]}, {"names": {"haed_w": "head_w"}}])
def test_a_choice_of_weights_that_matches_none_is_an_error(tmp_path, choice):
    with pytest.raises(inferloom.Error, match="no weight that matches 'haed_w'"):
        inferloom.load(classifier(), weights=inferloom.Checkpoint(save(tmp_path / "tuned.npz", TUNED), **choice))


def test_a_checkpoint_reaches_into_subgraphs_at_load_and_a_session_says_that_it_cannot(tmp_path):
    branches = "then_branch = a () => (float[2] p) { p = Mul(x, w) }, else_branch = b () => (float[2] q) { q = Neg(x) }"
    model = build(
        f"i = If<{branches}>(c); y = Mul(i, one)",
        {"x": "float[2]", "c": "bool"},
        {"w": "float[2]", "one": 1.0},
        outputs=["y"],
    )
    path = save(tmp_path / "tuned.npz", {"w": np.array([2, 3])})
    network = inferloom.load(model, weights=path)
    assert network.run({"x": [1, 1], "c": True})["y"].tolist() == [2, 3]
    with network.session() as session, pytest.raises(inferloom.Error, match="cannot change 'w' inside layer"):
        session.load_weights(inferloom.Checkpoint(path))
