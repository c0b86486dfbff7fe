"""What a run promises: batches, stages, variants, failures that stay with their request, and threads."""

import concurrent.futures
import gc
import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import inferloom
from inferloom.backends.cpu import backend, pool
from inferloom.cgroup import usable_cores
from inferloom.errors import CancelledError, InvalidArgumentError, ResourceExhaustedError
from inferloom.runtime import Engine, Options, cache_counts
from tests.runtime.harness import (
    assert_close,
    assert_compiled,
    assert_same_bits,
    build,
    check_against_reference,
    random_feeds,
    reference,
)

TOKENS = {"ids": "int64[1,n]"}
ENCODER = build(
    """[embed] e = Gather(table, ids); [mix] h = MatMul(e, w); t = Transpose<perm=[0,2,1]>(h); s = MatMul(h, t)
    p = Softmax(s); a = MatMul(p, h); y = LayerNormalization(a, scale)""",
    TOKENS,
    {
        "table": "float[10,64]",
        "w": np.random.default_rng(0).normal(0, 0.05, (64, 96)).astype("f"),
        "scale": "float[96]",
    },
    outputs=["y"],
)


def sentence(length):
    return random_feeds(TOKENS, {"n": length}, length)


@pytest.fixture
def passes(monkeypatch):
    """The number of requests in each native call."""
    sizes, run = [], pool.Pool.run

    def counting(self, steps, step_count, tables, *rest):
        sizes.append(len(tables))
        run(self, steps, step_count, tables, *rest)

    monkeypatch.setattr(pool.Pool, "run", counting)
    return sizes


def test_a_batch_of_mixed_lengths_is_one_pass_with_the_bits_of_solo_runs(passes):
    network, batch = inferloom.load(ENCODER), [sentence(3 + 7 * number) for number in range(16)]
    together = network.run_batch(batch)
    assert passes == [16]
    for feeds, results in zip(batch, together, strict=True):
        assert_same_bits(results, network.run(feeds))


def test_new_shapes_compile_nothing():
    network = inferloom.load(ENCODER)
    before = cache_counts()
    for length in range(300):
        assert network.run(sentence(length))["y"].shape == (1, length, 96)
    assert cache_counts() == before


def test_a_bad_request_fails_alone_and_names_the_layer():
    network = inferloom.load(ENCODER)
    first, bad, misnamed, last = network.run_batch([sentence(5), {"ids": [[1, 10, 2]]}, {"id": [[1]]}, sentence(9)])
    assert str(bad) == "layer 'embed' (Gather): index 10 is out of range for an axis of 10 elements"
    assert "did you mean 'ids'" in str(misnamed)
    assert_same_bits(first, network.run(sentence(5)))
    assert_same_bits(last, network.run(sentence(9)))


@pytest.mark.parametrize("backends", [["cpu"], ["reference"]])
@pytest.mark.parametrize(
    ("body", "b", "message"),
    [
        ("y = Div(a, b)", [1] * 20 + [0], "divided by zero"),
        ("y = GatherElements(a, b)", [0] * 20 + [-22], "index -22 is out of range for an axis of 21"),
        ("y = Gather(a, b)", [2**62], f"index {2**62} is out of range"),
        ("y = Add(a, b)", [1, 2], r"shapes \[21\] and \[2\] do not broadcast"),
        ("y = Reshape(a, b)", [4], "cannot be reshaped"),
    ],
)
def test_bad_values_and_shapes_are_explained(backends, body, b, message):
    model = build(body, {"a": "int64[n]", "b": "int64[1]" if "Reshape" in body else "int64[m]"})
    with pytest.raises(InvalidArgumentError, match=message):
        inferloom.load(model, backends=backends).run({"a": np.arange(21), "b": b})


def test_the_lowest_integer_divided_by_minus_one_does_not_trap():
    network = inferloom.load(build("y = Div(a, b)", {"a": "int64[n]", "b": "int64[n]"}), backends=["cpu"])
    assert network.run({"a": [-(2**63), 7], "b": [-1, -1]})["y"].tolist() == [-(2**63), -7]


def test_a_cancelled_request_is_dropped_between_steps(monkeypatch):
    engine = Engine(ENCODER, Options())
    kept, dropped = engine.request(sentence(4)), engine.request(sentence(6))
    run = pool.Pool.run
    monkeypatch.setattr(pool.Pool, "run", lambda *arguments: (dropped.cancel(), run(*arguments)))
    engine.run([dropped, kept])
    assert isinstance(dropped.error, CancelledError)
    assert_close(kept.results, reference(ENCODER).run(sentence(4)))


def test_nonzero_ends_a_stage(passes):
    inputs = {"x": "float[m,n]"}
    model = build("r = Relu(x); i = NonZero(r); t = Transpose(i); g = GatherND(x, t); y = Sqrt(g)", inputs)
    network = inferloom.load(model, backends=["cpu", "reference"])
    assert {step.backend for step in network.steps} == {"cpu"}
    requests = [random_feeds(inputs, {"m": m, "n": 5}) for m in (0, 1, 30)]
    network.run_batch(requests)
    assert passes == [3, 3]
    check_against_reference(network, model, requests)


def test_counts_that_wait_for_no_other_share_a_stage(passes):
    """Each class is thresholded and then thresholded again, as a detector's loop over its classes is exported."""
    inputs = {f"x{number}": "float[n]" for number in range(4)}
    each = "p# = Less(x#, one); i# = NonZero(p#); g# = Gather(x#, i#); q# = Greater(g#, zero); j# = NonZero(q#); f# = Cast<to=1>(j#); y# = Neg(f#)"  # noqa: E501
    model = build("; ".join(each.replace("#", name[1]) for name in inputs), inputs, {"zero": 0.0, "one": 1.0})
    network, requests = inferloom.load(model, backends=["cpu"]), [random_feeds(inputs, {"n": n}) for n in (0, 40)]
    network.run_batch(requests)
    assert passes == [2, 2, 2]
    check_against_reference(network, model, requests)


@pytest.mark.parametrize(("condition", "batches"), [("float", [3, 2, 1, 3]), ("bool", [2, 1])])
def test_requests_regroup_at_an_if(passes, condition, batches):
    """One that an input decides has a whole plan for each side."""
    inputs = {"x": "float[m,4]", "given": condition}
    branches = "then_branch = a () => (p) { p = MatMul(r, w) }, else_branch = b () => (q) { q = Concat<axis=0>(r, x) }"
    model = build(
        f"r = Relu(x); c = Cast<to=9>(given); z = If(c) <{branches}>; y = Tanh(z)",
        inputs,
        {"w": "float[4,7]"},
        outputs=["y"],
    )
    network = inferloom.load(model, backends=["cpu"])
    requests = [
        random_feeds(inputs, {"m": m}) | {"given": np.array(m != 2, {"float": "f"}.get(condition, bool))}
        for m in (1, 2, 3)
    ]
    assert [each["y"].shape for each in network.run_batch(requests)] == [(1, 7), (4, 4), (3, 7)]
    assert passes == batches
    check_against_reference(network, model, requests)


def test_inputs_that_hold_shapes_join_the_binding():
    model = build("r = Reshape(x, s); y = Softmax(r)", {"x": "float[12]", "s": "int64[2]"})
    x = np.arange(12, dtype=np.float32)
    requests = [{"x": x, "s": np.array(shape)} for shape in ([3, 4], [-1, 2], [0, 1])]
    check_against_reference(inferloom.load(model, backends=["cpu"]), model, requests)


def test_a_request_that_breaks_an_assumption_takes_the_plain_plan():
    # A size of 0 in a Reshape means "as before", which the optimised plan does not expect of a computed size.
    model = build("s = Shape(b); y = Reshape(a, s)", {"a": "float[n]", "b": "float[m]"})
    results = inferloom.load(model).run({"a": np.ones(3, "f"), "b": np.ones(0, "f")})
    assert results["y"].tolist() == [1, 1, 1]


def test_any_inner_tensor_can_be_an_output_even_one_that_was_fused():
    network, names = inferloom.load(ENCODER), ["s", "e", "y"]
    assert_close(network.run(sentence(7), names), reference(ENCODER).run(sentence(7), names))


def test_variants_share_packed_weights():
    engine = Engine(ENCODER, Options())
    before = engine.memory_bytes
    engine.run([engine.request(sentence(3), ["a"])])
    assert 64 * 96 * 4 < before <= engine.memory_bytes < before + 64 * 96 * 4


def test_a_supplied_initializer_wins_over_folding():
    model = build(
        "t = Transpose(w); y = MatMul(x, t)", {"x": "float[1,2]", "w": "float[3,2]"}, {"w": np.ones((3, 2), "f")}
    )
    network = inferloom.load(model, backends=["cpu"])
    default, supplied = network.run_batch([{"x": [[1, 2]]}, {"x": [[1, 2]], "w": np.full((3, 2), 2)}])
    assert (default["y"].tolist(), supplied["y"].tolist()) == ([[3] * 3], [[6] * 3])


def test_an_input_at_any_address_gives_the_same_bits():
    model = build(
        "h = MatMul(x, w); y = Gather(h, ids)", {"x": "float[n,40]", "ids": "int64[3]"}, {"w": np.eye(40, dtype="f")}
    )
    engine, feeds = (
        Engine(model, Options()),
        {"x": np.random.default_rng(0).random((9, 40), "f"), "ids": np.array([8, 0, 3])},
    )
    for offset in (1, 2, 3):
        moved = {name: np.ndarray(a.shape, a.dtype, bytes(offset) + a.tobytes(), offset) for name, a in feeds.items()}
        engine.run([request := engine.request(moved)])
        assert_same_bits(request.results, {"y": feeds["x"][feeds["ids"]]})


@pytest.mark.parametrize(
    ("body", "count", "is_brief"),
    [
        ("y = Relu(x)", 16, True),
        ("y = Relu(x)", 10**6, False),
        ("s = Shape(x); t = Mul(s, s); u = Concat<axis=0>(t, t, s); y = Expand(x, u)", 40, False),
        ("s = Cast<to=7>(x); y = ConstantOfShape(s)", 1, False),
        ("y = NonZero(x)", 16, False),
    ],
)
def test_a_run_is_brief_only_if_its_shapes_show_it(body, count, is_brief):
    engine = Engine(build(body, {"x": "float[n]"}), Options(("cpu", "reference")))
    assert (engine.shortcuts.run({"x": np.ones(count, "f")}) is not None) == is_brief


def test_brief_runs_share_nothing_and_recover_from_a_failure():
    model = build("g = Gather(w, i); y = Softmax(g); z = Neg(i)", {"i": "int64[n]"}, {"w": "float[9,5]"})
    network, requests = inferloom.load(model), [{"i": np.arange(count % 9 + 1)[::-1]} for count in range(300)]
    with ThreadPoolExecutor(4) as threads:
        for results, expected in zip(threads.map(network.run, requests), network.run_batch(requests), strict=True):
            assert_same_bits(results, expected)
    with pytest.raises(inferloom.Error, match="index 9 is out of range"):
        network.run({"i": [9]})
    assert {name: array.tolist() for name, array in network.run({"i": [3]}, ["z"]).items()} == {"z": [-3]}


def test_results_belong_to_the_caller():
    network = inferloom.load(
        build("y = Identity(x); z = Identity(w); r = Relu(x)", {"x": "float[2]"}, {"w": np.ones(2, "f")})
    )
    x = np.ones(2, np.float32)
    first = network.run({"x": x})
    network.run({"x": x * 5})
    assert first["r"].tolist() == [1, 1]
    for array in first.values():
        array[:] = 9
    assert (x.tolist(), network.run({"x": x})["z"].tolist()) == ([1, 1], [1, 1])


@pytest.mark.parametrize("backends", [("cpu",), ("reference",)])
@pytest.mark.parametrize("size", [2**14, 2**31, 2**62])
def test_a_request_that_needs_too_much_memory_fails_alone(backends, size):
    engine = Engine(
        build("c = ConstantOfShape(s); y = Exp(c)", {"s": "int64[2]"}), Options(backends, max_request_bytes=2**20)
    )
    huge, small = (engine.request({"s": np.array(shape)}) for shape in ([size, size], [2, 3]))
    engine.run([huge, small])
    assert isinstance(huge.error, ResourceExhaustedError)
    assert small.results["y"].tolist() == [[1] * 3] * 2


def test_a_batch_that_does_not_fit_is_split(passes):
    engine = Engine(build("y = Exp(x)", {"x": "float[n]"}), Options(max_request_bytes=1000))
    requests = [engine.request({"x": np.zeros(100, "f")}) for _ in range(4)]
    engine.run(requests)
    assert passes == [2, 2]
    assert all(request.results["y"].sum() == 100 for request in requests)


def test_many_threads_run_many_networks_at_once():
    networks = [inferloom.load(ENCODER) for _ in range(2)]
    expected = {length: networks[0].run(sentence(length)) for length in (1, 40, 700)}

    def run(number):
        length = list(expected)[number % 3]
        assert_same_bits(networks[number % 2].run(sentence(length)), expected[length])

    with concurrent.futures.ThreadPoolExecutor(6) as threads:
        assert len(list(threads.map(run, range(300)))) == 300


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_network_works_after_a_fork_in_the_middle_of_a_run():
    network, feeds, stop = inferloom.load(ENCODER), sentence(900), threading.Event()
    expected = network.run(feeds)["y"]
    busy = threading.Thread(target=lambda: [network.run(feeds) for _ in iter(stop.is_set, True)])
    busy.start()
    try:
        if (child := os.fork()) == 0:
            os._exit(int(not np.array_equal(network.run(feeds)["y"], expected)))
        assert os.waitpid(child, 0)[1] == 0
    finally:
        stop.set()
        busy.join()


def test_code_goes_with_the_last_reference_to_the_network(monkeypatch):
    libraries, library = [], backend.Library
    monkeypatch.setattr(backend, "Library", lambda *given: libraries.append(library(*given)) or libraries[-1])
    network = inferloom.load(build("y = Exp(x)", {"x": "float[n]"}))
    assert_compiled(network)
    alive = weakref.ref(libraries.pop())
    gc.collect()
    assert alive() is not None
    del network
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    ("files", "membership", "cores"),
    [
        ({"cpu.max": "100000 100000"}, "0::/", 1),
        ({"cpu.max": "max 100000"}, "0::/", 8),
        ({"pod/cpu.max": "300000 100000", "pod/box/cpu.max": "max 100000"}, "0::/pod/box", 3),
        ({"cpu.max": "20000 100000"}, "0::/elsewhere", 1),
        ({"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, "4:cpu,cpuacct:/docker/abc", 2),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, "4:cpu:/", 8),
    ],
)
def test_the_pool_is_sized_by_the_cpu_quota(tmp_path, monkeypatch, files, membership, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(8)))
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert usable_cores(tmp_path, tmp_path / "membership") == cores


def test_requests_of_the_same_shapes_pass_or_fail_alike():
    inputs = {"a": "float[m,k]", "b": "float[j,n]"}
    model = build("y = MatMul(a, b)", inputs)
    batch = [random_feeds(inputs, {"m": 2, "k": 3, "j": j, "n": 4}, seed) for seed, j in enumerate((3, 5, 3, 5))]
    answers = inferloom.load(model).run_batch(batch)
    assert [type(each) for each in answers] == [dict, InvalidArgumentError] * 2
    assert_close(answers[2], reference(model).run(batch[2]))
