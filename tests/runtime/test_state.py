"""State that is carried between runs where it lies, and appended to. On the CPU, and on the emulated or a real GPU."""

# ruff: noqa: E501

import numpy as np
import pytest

import inferloom
from inferloom.errors import InvalidArgumentError, ResourceExhaustedError
from inferloom.runtime import State
from tests.cuda.conftest import driver  # noqa: F401
from tests.cuda.loading import load_on
from tests.runtime.harness import assert_close, assert_same_bits, on_cpu, random_feeds
from tests.runtime.oracle import onnx_runtime, parse

ROW = {"x": "float[2,n,4]"}
ATTEND = "k = Transpose<perm=[0,2,1]>(next) s = MatMul(x, k) p = Softmax(s) y = MatMul(p, next)"


def stateful(body, cache="float[2,past,4]", inputs="", constants=""):
    return parse(f"""g (float[2,n,4] x, {cache} cache {inputs}) => (float[] y, float[] next)
        <float zero = {{0}}, int64[1] one = {{1}}, int64[1] window = {{-5}}, int64[1] end = {{99999}} {constants}> {{ {body} }}""")


GROWING = {
    "attention": stateful(f"next = Concat<axis=1>(cache, x) {ATTEND}"),
    "through a copy": stateful("joined = Concat<axis=-2>(cache, x, x) next = Identity(joined) y = ReduceMean(joined, one)"),
    "read flat": stateful("next = Concat<axis=1>(cache, x) y = Flatten(next)"),
    "read before it grows": stateful("y = ReduceSum(cache, one) e = Exp(x) next = Concat<axis=1>(cache, e)"),
    "from itself": stateful("tail = Slice(cache, window, end, one) next = Concat<axis=1>(cache, x, tail) y = ReduceMax(next, one)"),
    "at its front": stateful(f"next = Concat<axis=1>(x, cache) {ATTEND}"),
    "a sliding window": stateful(f"all = Concat<axis=1>(cache, x) next = Slice(all, window, end, one) {ATTEND}"),
    "read by later stages": stateful("next = Concat<axis=1>(cache, x) b = Greater(x, zero) i = NonZero(b) f = Cast<to=1>(i) s = ReduceSum(f) y = Mul(next, s)"),
    "in a branch": stateful("""s = ReduceSum<keepdims=0>(x) loud = Greater(s, zero)
        next = If(loud) <then_branch = t () => (float[] u) { u = Concat<axis=1>(cache, x) }, else_branch = e () => (float[] v) { v = Concat<axis=1>(cache, x, x) }>
        y = ReduceMean(next, one)"""),
}  # fmt: skip


@pytest.fixture(params=["cpu", "cuda"])
def load(request, driver):  # noqa: F811
    return on_cpu(None) if request.param == "cpu" else lambda model, **options: load_on(driver, model, **options)


class Sequence:
    def __init__(self, network):
        self.engine, self.state = network._engine, State(network._engine.signature)
        self.state.keep("next", "cache")

    def request(self, feeds, outputs=("y",)):
        carried = self.state.feeds({name: array.shape for name, array in feeds.items()})
        return self.engine.request(feeds | carried, outputs, ["next"])

    def step(self, feeds, outputs=("y",), advances=True):
        self.engine.run([request := self.request(feeds, outputs)])
        if request.error:
            raise request.error
        if advances:
            self.state.advance(request.state)
        return request.results

    @property
    def address(self):
        return self.state.values()["cache"].storage.address


def rows(count, seed=0):
    return random_feeds(ROW, {"n": count}, seed)


@pytest.mark.parametrize("name", GROWING)
def test_a_state_that_grows_starts_empty_and_matches_one_that_is_passed_by_hand(load, name):
    network, oracle = load(GROWING[name]), onnx_runtime(GROWING[name])
    sequence, cache = Sequence(network), np.zeros((2, 0, 4), np.float32)
    with network.session() as session:
        session.keep_state("next", "cache")
        for seed, count in enumerate((2, 1, 1, 7, 1, 30, 1)):
            feeds = rows(count, seed)
            results = sequence.step(feeds, ("y", "next") if seed % 3 else ("y",))
            by_hand = network.run(feeds | {"cache": cache})
            assert_close(by_hand, oracle(feeds | {"cache": cache}))
            assert_same_bits(results, {name: by_hand[name] for name in results})
            session.set_input("x", feeds["x"])
            assert_close(session.run(), by_hand)
            cache = by_hand["next"]
            results.get("next", cache[:0]).fill(7)


@pytest.mark.parametrize("name", ["attention", "through a copy", "read by later stages", "in a branch"])
def test_it_is_appended_to_where_it_is(load, name):
    sequence, moves = Sequence(load(GROWING[name])), 0
    sequence.step(rows(60))
    for seed in range(10):
        before = sequence.address
        sequence.step(rows(1, seed))
        moves += sequence.address != before
    assert moves == 0


def test_steps_from_one_state_do_not_see_each_other(load):
    """As after a reply that could not be sent, or a layer of a session that is computed again."""
    sequence = Sequence(load(GROWING["read flat"]))
    sequence.step(first := rows(3))
    kept, dropped = sequence.request(rows(1, 1)), sequence.request(rows(2, 2))
    sequence.engine.run([kept, dropped])
    sequence.state.advance(kept.state)
    sequence.step(rows(1, 3), advances=False)
    expected = np.concatenate([each["x"] for each in (first, rows(1, 1), rows(1, 4))], 1)
    np.testing.assert_array_equal(sequence.step(rows(1, 4), ["next"])["next"], expected)


def test_a_step_that_fails_leaves_the_state(load):
    model = stateful("next = Concat<axis=1>(cache, x) y = Gather<axis=1>(next, i)", inputs=", int64 i")
    sequence = Sequence(load(model, max_request_bytes=2**14))
    sequence.step(rows(2) | {"i": np.array(0)})
    with pytest.raises(InvalidArgumentError, match="index 3"):
        sequence.step(rows(1, 1) | {"i": np.array(3)})
    with pytest.raises(ResourceExhaustedError, match="may use 16,384"):
        sequence.step(rows(600) | {"i": np.array(0)})
    np.testing.assert_array_equal(sequence.step(rows(1, 2) | {"i": np.array(2)})["y"], rows(1, 2)["x"][:, 0])
    assert sequence.step(rows(480) | {"i": np.array(0)}, ["next"])["next"].shape == (2, 483, 4)


def test_sequences_of_different_lengths_share_a_batch(load):
    network = load(GROWING["attention"])
    together, alone = ([Sequence(network) for _ in range(3)] for _ in range(2))
    for turn in range(4):
        feeds = [rows(1 + turn * number, number) for number in range(3)]
        requests = [sequence.request(each) for sequence, each in zip(together, feeds, strict=True)]
        network._engine.run([*requests, network._engine.request(rows(1) | {"cache": rows(2)["x"]})])
        for sequence, other, request, each in zip(together, alone, requests, feeds, strict=True):
            sequence.state.advance(request.state)
            assert_same_bits(request.results, other.step(each))


@pytest.mark.parametrize(
    ("cache", "body", "shape"),
    [
        ("float[b,1,4]", "next = Add(cache, x)", (1, 1, 4)),
        ("float[2,m,4]", "next = Add(cache, x)", (2, 1, 4)),
        ("float[2,n,4]", "next = Add(cache, x)", (2, 3, 4)),
        ("float[2,m,4]", "all = Concat<axis=1>(x, cache) next = ReduceSum(all, one)", (2, 1, 4)),
        ("float[b,past,4]", "next = Concat<axis=1>(cache, cache)", (1, 1, 4)),
    ],
)
def test_a_state_that_does_not_grow_from_nothing_starts_as_zeros(cache, body, shape):
    with inferloom.load(stateful(f"{body} y = Identity(cache)", cache)).session() as session:
        session.keep_state("next", "cache")
        session.set_input("x", rows(3)["x"])
        np.testing.assert_array_equal(session.run()["y"], np.zeros(shape, np.float32), strict=True)
