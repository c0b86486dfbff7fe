"""Dimensions of one name may have different sizes wherever ONNX Runtime lets them."""

# ruff: noqa: E501

import numpy as np
import pytest

import inferloom
from tests.runtime.harness import assert_close, assert_compiled, build, random_feeds
from tests.runtime.oracle import check, onnx_runtime, parse

MERGED = parse("""g (float[b,source,2] encoded, float[b,source,2] past, bool cached) => (float[?,?,2] y) {
    y = If(cached) <then_branch = t () => (float[?,?,2] u) { u = Relu(past) },
                    else_branch = e () => (float[?,?,2] v) { v = Neg(encoded) }> }""")


def shaped(**shapes):
    return random_feeds({name: f"float{list(shape)}" for name, shape in shapes.items()}, {})


def plan_of(network, feeds):
    engine = network._engine
    return engine.plans.get(engine.request(feeds).key, feeds)


def test_a_merged_decoder_starts_from_an_empty_cache_on_a_route_of_its_own():
    requests = [
        shaped(encoded=(1, 3, 2), past=past) | {"cached": np.array(cached)}
        for past in [(1, 0, 2), (1, 3, 2), (1, 1, 2), (2, 5, 2)]
        for cached in (False, True)
    ]
    network = check(MERGED, requests)
    for feeds in requests:
        steps = [(step.backend, step.kernel) for step in plan_of(network, feeds).steps]
        assert steps == [("cpu", "Relu" if feeds["cached"] else "Neg")]


@pytest.mark.parametrize(
    ("body", "inputs", "requests"),
    [
        ("y = Add(a, b)", {"a": "float[n,m]", "b": "float[n,m]"}, [{"a": (3, 5), "b": b} for b in [(3, 5), (1, 5), (3, 1), (1, 1)]]),
        ("y = Transpose(a); s = Shape(a)", {"a": "float[n,n]"}, [{"a": (4, 4)}, {"a": (2, 9)}]),
        ("y = Concat<axis=0>(a, b)", {"a": "float[n,3]", "b": "float[n,3]"}, [{"a": (2, 3), "b": (n, 3)} for n in (0, 2, 17)]),
        ("y = MatMul(a, b)", {"a": "float[n,n]", "b": "float[n,n]"}, [{"a": (2, 7), "b": (7, 19)}, {"a": (3, 3), "b": (3, 3)}]),
    ],
)  # fmt: skip
def test_sizes_that_the_layers_can_take(body, inputs, requests):
    model, requests = build(body, inputs), [shaped(**shapes) for shapes in requests]
    network = check(model, requests)
    for shapes, feeds in (({name: array.shape for name, array in each.items()}, each) for each in requests):
        assert_compiled(plan_of(network, feeds))
        assert network.describe(shapes).outputs[0].user_shape == network.run(feeds)["y"].shape
        with network.session() as session:
            for name, array in feeds.items():
                session.set_input(name, array)
            assert_close(session.run(), onnx_runtime(model)(feeds))


@pytest.mark.parametrize("backends", ["cpu", "reference"])
def test_sizes_that_they_cannot_take_fail_alone_and_are_pointed_out(backends):
    network = inferloom.load(build("y = Add(a, b)", {"a": "float[n]", "b": "float[n]"}), backends=backends)
    bad, good = network.run_batch([shaped(a=(3,), b=(2,)), shaped(a=(3,), b=(1,))])
    assert "do not broadcast; dimension 'n' is 3 in input 'a' but 2 in input 'b'" in str(bad)
    assert bad.status == "INVALID_ARGUMENT" and good["y"].shape == (3,)
