"""Sessions compute only what changed, and their edits are their own."""

import threading

import numpy as np
import onnx
import onnxruntime
import pytest

import inferloom
from tests.layers.networks import WEIGHTS, accumulator, classifier, image
from tests.runtime.harness import assert_close, assert_same_bits, build, reference

EVERYTHING = ["stem", "relu", "left", "right", "gate", "join", "skip", "pool", "flatten", "head", "softmax"]


@pytest.fixture
def session(network):
    with network.session() as session:
        session.set_input("image", image())
        session.run()
        yield session


def inner(name, model=None):
    return reference(model or classifier()).run({"image": image()}, [name])[name]


def assert_matches_its_saved_file(session, x):
    saved = session.save()
    onnx.checker.check_model(saved, full_check=True)
    results = session.run()
    assert_close(results, inferloom.load(saved).run({"image": x}), 1e-4)
    assert_close(
        results, {"y": onnxruntime.InferenceSession(saved.SerializeToString()).run(None, {"image": x})[0]}, 1e-4
    )


def test_a_first_run_computes_what_the_outputs_need_and_a_second_nothing(network, session):
    assert session.executed == EVERYTHING
    assert_close(session.run(), network.run({"image": image()}))
    assert session.executed == []


def test_new_weights_rerun_the_layers_from_there_on(network, session):
    before = network.run({"image": image()})
    session.set_weights("head", "B", -WEIGHTS["head_w"])
    assert not np.allclose(session.run()["y"], before["y"])
    assert session.executed == ["head", "softmax"]
    np.testing.assert_array_equal(session.weights("head", "B"), -WEIGHTS["head_w"])
    assert_matches_its_saved_file(session, image())
    assert_same_bits(network.run({"image": image()}), before)
    with network.session() as other:
        other.set_input("image", image())
        assert_close(other.run(), before)


def test_a_shared_weight_changes_for_one_layer_only(session):
    session.set_weights("right", "block_w", np.zeros((10, 10, 1, 1)))
    session.run()
    assert session.executed == EVERYTHING[3:]
    assert not session.tensor("right").any()
    assert_close({"a": session.tensor("left")}, {"a": inner("a")})


def test_a_head_may_change_its_size_if_asked(session, refusal):
    with pytest.raises(refusal, match=r"has the shape \[4, 10\], not \[7, 10\]"):
        session.set_weights("head", "B", np.ones((7, 10)))
    session.set_weights("head", "B", np.ones((7, 10)), reshape=True)
    with pytest.raises(refusal, match="'head'"):
        session.run()
    session.set_weights("head", "C", np.arange(7), reshape=True)
    assert session.run()["y"].shape == (2, 7)
    assert_matches_its_saved_file(session, image())


def test_marking_and_reshaping(session):
    session.mark_affected("pool")
    session.run()
    assert session.executed == EVERYTHING[7:]
    session.reshape_later()
    session.run()
    assert session.executed == EVERYTHING
    session.set_input("image", larger := image(n=3, h=9))
    assert_matches_its_saved_file(session, larger)


def test_tensors_in_any_format_and_as_they_are_held(session):
    expected = inner("r")
    assert_close({"r": session.tensor("relu")}, {"r": expected})
    blocked = session.tensor("relu", "CHW4")
    assert blocked.shape == (2, 3, 6, 5, 4)
    assert_close({"r": blocked[:, 2, :, :, 1]}, {"r": expected[:, 9]})
    held, descriptor = session.internal_tensor("relu"), session.internal_descriptor("relu")
    assert (descriptor.format, descriptor.user_shape, descriptor.stride) == ("HWC", (2, 10, 6, 5), (300, 1, 50, 10))
    assert_close({"r": held}, {"r": expected.transpose(0, 2, 3, 1)})
    np.testing.assert_array_equal(session.tensor("spare"), -WEIGHTS["head_b"])


def test_an_input_in_a_format(network, session):
    session.set_input("image", image(3).transpose(0, 2, 3, 1), "HWC")
    assert_close(session.run(), network.run({"image": image(3)}))


def test_bypass(network, session):
    session.bypass("relu")
    session.run()
    assert session.executed == ["left", "join", *EVERYTHING[6:]]
    assert session.internal_descriptor("relu").tensor_name == "s"
    np.testing.assert_array_equal(session.internal_tensor("relu"), session.internal_tensor("stem"))
    assert_matches_its_saved_file(session, image())
    session.bypass("relu", False)
    assert_close(session.run(), network.run({"image": image()}))


def test_a_layer_as_weights(network, session, refusal):
    session.map_layer_as_weights("head", "C", "spare")
    assert_close({"y": session.tensor("head")}, {"y": inner("logits") - 2 * WEIGHTS["head_b"]})
    session.set_weights("spare", "X", np.zeros(4))
    session.run()
    assert session.executed == ["spare", "head", "softmax"]
    assert_matches_its_saved_file(session, image())
    session.map_layer_as_weights("head", "C", None)
    assert_close(session.run(), network.run({"image": image()}))
    with pytest.raises(refusal, match=r"'stem'.*'head'.*cycle"):
        session.map_layer_as_weights("stem", "B", "head")


def test_connecting_and_disconnecting(network, session, refusal):
    slot = session.layer("skip").input_slots[1]
    with pytest.raises(refusal, match=r"slot B of layer 'skip'.*already connected to 'r'"):
        session.connect("stem", slot)
    session.disconnect(slot)
    with pytest.raises(refusal, match="nothing is connected to slot B of layer 'skip'"):
        session.run()
    with pytest.raises(refusal, match="cycle"):
        session.connect("pool", slot)
    session.connect(session.layer("stem").output_slots[0], slot)
    assert [layer.name for layer in session.acceptors("stem")] == ["relu", "right", "skip"]
    assert [layer.name for layer in network.acceptors("stem")] == ["relu", "right"]
    assert_matches_its_saved_file(session, image())


def test_hints_and_pins(network, session, refusal):
    session.hint("pool", "reference")
    assert_close(session.run(), network.run({"image": image()}))
    assert (session.layer("pool").backend, network.layer("pool").backend) == ("reference", network.default_backend)
    session.pin("pool", "cpu")
    session.run()
    assert session.layer("pool").backend == "cpu"
    with pytest.raises(refusal, match="no back end is named 'tpu'"):
        session.pin("pool", "tpu")


def test_state_is_carried_between_runs_and_belongs_to_one_session(open_network):
    network = open_network(accumulator())
    with network.session() as first, network.session() as second:
        for session in (first, second):
            session.keep_state("sum_out", "sum_in")
            session.keep_state("product_out", "product_in")
            session.set_input("product_in", [1, 1])
        for x in (2, 3, 4):
            first.set_input("x", [x, 1])
            second.set_input("x", [-x, 1])
            results = [session.run() for session in (first, second)]
        assert [(each["sum_out"].tolist(), each["product_out"].tolist()) for each in results] == [
            ([9, 3], [24, 1]),
            ([-9, 3], [-24, 1]),
        ]
        first.reset_state()
        assert [array.tolist() for array in first.run().values()] == [[4, 1], [4, 1]]


def test_a_session_keeps_its_own_copies(network):
    with network.session() as session:
        session.set_input("image", x := image())
        x[:] = 0
        session.run()["y"][:] = 0
        assert_close(session.run(), network.run({"image": image()}))


def test_mistakes_leave_a_session_usable(network, refusal):
    with network.session() as session:
        with pytest.raises(refusal, match="input 'image' has not been set"):
            session.run()
        with pytest.raises(refusal, match=r"is float32 \[2\]; expected float32 \[n, 3, h, w\]"):
            session.set_input("image", [1, 2])
        with pytest.raises(refusal, match="is an input"):
            session.bypass("image")
        session.set_input("image", image())
        assert_close(session.run(), network.run({"image": image()}))
    with pytest.raises(refusal, match="closed"):
        session.run()


@pytest.mark.parametrize("seed", range(6))
def test_random_edits_match_a_fresh_load_while_plain_requests_never_change(network, session, seed):
    random, x, stop, changed = np.random.default_rng(seed), image(), threading.Event(), []
    plain = network.run({"image": x})["y"]

    def request_plainly():
        while not stop.wait(0.005):
            changed.append(not np.array_equal(network.run({"image": image()})["y"], plain))

    thread = threading.Thread(target=request_plainly)
    thread.start()
    try:
        for _ in range(14):
            kind = random.choice(["weights", "bypass", "rewire", "map", "input", "hint", "run"])
            if kind == "weights":
                layer, slot = [("stem", "W"), ("stem", "B"), ("left", "W"), ("right", "W"), ("head", "B")][
                    random.integers(5)
                ]
                session.set_weights(layer, slot, random.normal(0, 0.3, session.weights(layer, slot).shape))
            elif kind == "bypass":
                session.bypass(
                    random.choice(["relu", "left", "gate", "join", "skip", "softmax"]), random.random() < 0.7
                )
            elif kind == "rewire":
                slot = session.layer(random.choice(["join", "skip"])).input_slots[random.integers(2)]
                session.disconnect(slot)
                session.connect(random.choice(["stem", "relu", "left", "right", "gate"]), slot)
            elif kind == "map":
                session.map_layer_as_weights("head", "C", "spare" if random.random() < 0.7 else None)
            elif kind == "input":
                session.set_input("image", x := image(seed, *random.integers(1, 8, 3)))
            elif kind == "hint":
                session.hint(random.choice(EVERYTHING), "reference")
            else:
                session.run()
        assert_matches_its_saved_file(session, x)
    finally:
        stop.set()
        thread.join()
    assert changed
    assert not any(changed)


def test_descriptors_follow_the_edits(session):
    def shape():
        return session.layer("flatten").output_slots[0].descriptor.user_shape

    session.set_weights("stem", "W", np.ones((10, 3, 3, 3)))
    assert shape() == (-1, 10)
    session.bypass("pool")
    assert shape() == (-1, -1)


def test_a_state_that_has_a_default_goes_back_to_it_and_is_saved(open_network):
    model = build("[add] total_out = Add(total, x)", {"x": "float[1]", "total": "float[1]"}, {"total": np.float32([5])})
    with open_network(model).session() as session:
        session.keep_state("total_out", "total")
        session.set_input("x", [1])
        assert [session.run()["total_out"].item() for _ in range(3)] == [6, 7, 8]
        session.reset_state()
        assert session.run()["total_out"].item() == 6
        saved = session.save()
    with open_network(saved).session() as session:
        session.set_input("x", [2])
        assert [session.run()["total_out"].item() for _ in range(2)] == [7, 9]


def test_a_batch_and_inner_tensors(network, refusal):
    good, bad, other = network.run_batch([{"image": image()}, {"image": [1]}, {"image": image(n=1)}], ["r", "f"])
    assert_close(good, {"r": inner("r"), "f": inner("f")})
    assert isinstance(bad, refusal)
    assert_same_bits(other, network.run({"image": image(n=1)}, ["r", "f"]))


def test_a_tensor_read_after_a_new_input_is_that_of_the_next_run(open_network):
    with open_network(accumulator()).session() as session:
        session.keep_state("sum_out", "sum_in")
        session.set_input("product_in", [1])
        session.set_input("x", [2])
        session.run()
        assert session.tensor("add").tolist() == [2]
        session.set_input("x", [3])
        assert session.tensor("add").tolist() == session.run()["sum_out"].tolist() == [5]


def test_a_weight_answers_to_its_name_after_it_has_been_changed(session):
    for scale in (2, 3):
        for layer, name in (("right", "block_w"), ("head", "head_w")):
            session.set_weights(layer, name, scale * WEIGHTS[name])
            np.testing.assert_array_equal(session.weights(layer, name), scale * WEIGHTS[name])
    np.testing.assert_array_equal(session.weights("left", "block_w"), WEIGHTS["block_w"])
    assert_matches_its_saved_file(session, image())
