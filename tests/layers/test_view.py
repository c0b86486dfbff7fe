"""Layers, slots, weights and graph queries."""

import numpy as np
import pytest

from tests.layers.networks import WEIGHTS, image
from tests.runtime.harness import build

ORDER = [
    "image",
    "stem",
    "relu",
    "left",
    "right",
    "gate",
    "join",
    "skip",
    "pool",
    "flatten",
    "head",
    "softmax",
    "spare",
]


def names(layers):
    return [layer.name for layer in layers]


def test_the_view_is_of_the_users_graph_whatever_was_fused(network):
    assert names(network.layers) == ORDER
    assert len(network.steps) < len(ORDER) - 2
    assert len({layer.guid for layer in network.layers}) == len(ORDER)
    stem = network.layer("stem")
    assert (stem.op, stem.parameters, stem.backend) == ("Conv", {"pads": [1, 1, 1, 1]}, network.default_backend)
    assert (network.layer("image").op, network.layer("relu").parameters) == ("Input", {})


def test_slots(network):
    x, w, b = network.layer("stem").input_slots
    assert [(each.name, each.tensor, each.is_constant) for each in (x, w, b)] == [
        ("X", "image", False),
        ("W", "stem_w", True),
        ("B", "stem_b", True),
    ]
    assert (x.connection.layer.name, w.connection) == ("image", None)
    (y,) = network.layer("stem").output_slots
    assert [(each.layer.name, each.index) for each in y.connections] == [("relu", 0), ("right", 0)]
    assert (y.descriptor.user_shape, y.descriptor.data_type) == ((-1, 10, -1, -1), np.float32)


def test_queries_take_a_layer_or_its_name(network):
    assert names(network.input_layers) == ["image"]
    assert names(network.output_layers) == ["softmax", "spare"]
    assert names(network.acceptors("relu")) == ["left", "skip"]
    assert names(network.dependents(network.layer("pool"))) == ["pool", "flatten", "head", "softmax"]
    assert names(network.influences("gate")) == ["image", "stem", "right", "gate"]


def test_a_subgraph_depends_on_what_it_reads(open_network):
    branches = "then_branch = a () => (p) { p = Neg(r) }, else_branch = b () => (q) { q = Abs(r) }"
    model = build(f"[relu] r = Relu(x); [choose] y = If(c) <{branches}>", {"x": "float[2]", "c": "bool"}, outputs=["y"])
    network = open_network(model)
    assert names(network.acceptors("relu")) == ["choose"]
    with network.session() as session:
        session.set_input("c", True)
        for x in (1, 2):
            session.set_input("x", [x, x])
            assert session.run()["y"].tolist() == [-x, -x]


def test_unnamed_layers_get_stable_names(open_network):
    model = build("a = Relu(x); y = Relu(a)", {"x": "float[2]"})
    assert names(open_network(model).layers) == ["x", "Relu_0", "Relu_1"]


def test_weights_by_slot_or_initializer_and_in_any_format(network):
    for name in ("W", "stem_w"):
        np.testing.assert_array_equal(network.weights("stem", name), WEIGHTS["stem_w"])
    padded = network.weights("stem", "W", network.default_backend, "HWC8")
    assert padded.shape == (10, 3, 3, 8)
    np.testing.assert_array_equal(padded[..., :3], WEIGHTS["stem_w"].transpose(0, 2, 3, 1))
    assert not padded[..., 3:].any()
    assert network.weights_descriptor("stem", "W", format="HWC8").size_in_bytes == padded.nbytes
    network.weights("head", "C")[:] = 0
    np.testing.assert_array_equal(network.layer("head").constants["C"], WEIGHTS["head_b"])


def test_shape_inference(network, refusal):
    stem = network.layer("stem")
    assert stem.infer_output_shapes([(2, 3, 9, 7)]) == [(2, 10, 9, 7)]
    assert stem.infer_output_shapes([(-1, 5, 9, 7), (6, 5, 3, 5), (6,)]) == [(-1, 6, 9, 5)]
    with pytest.raises(refusal, match=r"'stem'.*do not fit"):
        stem.infer_output_shapes([(2, 4, 9, 7)])
    with pytest.raises(refusal, match="takes 1 or 3 shapes, not 2"):
        stem.infer_output_shapes([(1,), (1,)])


def test_a_visitor_sees_every_layer_in_order_and_then_the_end(network):
    seen = []

    class Visitor:
        def visit(self, layer, parameters, constants, name):
            seen.append((name, layer.op, dict(parameters), {slot: array.shape for slot, array in constants.items()}))

        def finish(self):
            seen.append("finish")

    network.accept(Visitor())
    assert [each[0] for each in seen[:-1]] + seen[-1:] == [*ORDER, "finish"]
    assert seen[10] == ("head", "Gemm", {"transB": 1}, {"B": (4, 10), "C": (4,)})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda network: network.layer("haed"), "no layer named 'haed'; did you mean 'head'"),
        (lambda network: network.weights("head", "W"), r"no slot 'W'; it has A \('f'\), B \('head_w'\)"),
        (lambda network: network.weights("head", "A"), "holds no weight"),
        (lambda network: network.weights("head", "B", format="HWC8"), "needs rank 3"),
        (lambda network: network.backend("tpu"), "no back end named 'tpu'"),
    ],
)
def test_bad_questions_are_explained(network, refusal, call, message):
    with pytest.raises(refusal, match=message):
        call(network)


def test_a_profile_has_each_steps_time_and_work(network):
    timings = network.profile({"image": image(n=1, h=8, w=8)}, runs=3)
    assert [each.step for each in timings] == network.steps
    assert all(each.seconds > 0 for each in timings)
    head = next(each for each in timings if "head" in each.step.layers)
    assert (head.operations, head.bytes_moved) == (2 * 4 * 10, 4 * (10 + 40 + 4 + 4))


def test_parameters_of_every_kind(open_network):
    body = """[fill] c = Constant<value = int64[2] {3, 4}>(); [texts] t = Constant<value_strings = ["a", "b"]>()
        [leak] l = LeakyRelu<alpha = 0.5>(x); [pad] y = Pad<mode = "edge">(l, c)"""
    network = open_network(build(body, {"x": "float[2]"}, outputs=["y"]))
    assert network.layer("fill").parameters["value"].tolist() == [3, 4]
    others = [network.layer(name).parameters for name in ("texts", "leak", "pad")]
    assert others == [{"value_strings": ["a", "b"]}, {"alpha": 0.5}, {"mode": "edge"}]
    assert network.layer("pad").infer_output_shapes([(5,)]) == [(12,)]
