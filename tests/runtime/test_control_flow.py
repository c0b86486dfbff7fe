"""Loop, Scan, sequences and optionals, against ONNX Runtime and against their limits."""

# ruff: noqa: E501

import threading

import numpy as np
import pytest

import inferloom
from benchmarks.sections import streaming
from inferloom.errors import CancelledError, InvalidArgumentError, ResourceExhaustedError
from inferloom.runtime import Engine, Options, control_flow, plans
from tests.runtime.harness import assert_close, assert_compiled, assert_same_bits, cpu_loaders, random_feeds
from tests.runtime.oracle import check, onnx_runtime, parse

# It carries a list that grows and a state that keeps its size, and stops when it is told to or when it chooses.
DECODER = parse("""g (int64 limit, int64[n] prompt, float[1,3] start) => (int64[m] tokens, float[1,3] state, float[k,3] trail)
<float[3,3] w = {0.5, -1, 0.2, 0.9, 0.1, -0.7, -0.4, 0.8, 0.3}, bool yes = {1}, int64 most = {6}, int64[1] zero = {0}> {
    [decode] tokens, state, trail = Loop(limit, yes, prompt, start) <body = b (int64 i, bool c, int64[] so_far, float[1,3] h)
        => (bool more, int64[] longer, float[1,3] next, float[3] row) {
        [product] p = MatMul(h, w)
        next = Tanh(p)
        token = ArgMax<axis=1, keepdims=0>(next)
        numbered = Add(token, i)
        longer = Concat<axis=0>(so_far, numbered)
        length = Size(longer)
        more = Less(length, most)
        row = Squeeze(next, zero)
    }>
}""")
COUNTER = parse("""g (int64 limit, float[n] x) => (float[k,n] rows) {
    [count] rows = Loop(limit, "") <body = b (int64 i, bool c) => (bool more, float[n] row) {
        more = Identity(c)
        row = Neg(x)
    }>
}""")


def decoding(limit, length):
    return {"limit": np.array(limit)} | random_feeds(
        {"prompt": "int64[n]", "start": "float[1,3]"}, {"n": length}, limit
    )


def test_requests_leave_a_loop_at_different_iterations():
    network = check(DECODER, [decoding(*pair) for pair in ((100, 1), (2, 0), (100, 9), (0, 3))])
    assert_compiled(network)
    assert any({"decode", "product"} <= set(step.layers) for step in network.steps)
    assert [each.user_shape for each in network.describe().outputs] == [(-1,), (1, 3), (-1, 3)]


def test_loops_and_branches_nest_and_read_from_every_level():
    model = parse("""g (int64 n, float[k] x) => (float[k] y) <int64 two = {2}> {
        y = Loop(n, "", x) <body = outer (int64 i, bool c, float[k] a) => (bool c1, float[k] a1) {
            c1 = Identity(c)
            a1 = Loop(i, "", a) <body = inner (int64 j, bool d, float[k] b) => (bool d1, float[k] b1) {
                d1 = Identity(d)
                rest = Mod(j, two)
                odd = Cast<to=9>(rest)
                b1 = If(odd) <
                    then_branch = t () => (float[k] u) { u = Add(b, x) },
                    else_branch = e () => (float[k] v) { s = Sin(b) v = Sub(s, a) }>
            }>
        }>
    }""")
    assert_compiled(check(model, [{"n": np.array(n), "x": np.linspace(-1, 2, n + 1, dtype="f")} for n in (5, 0, 3)]))


def test_a_carried_value_may_change_its_rank():
    model = parse("""g (int64 n, float[2] x) => (y) <int64[1] zero = {0}> {
        y = Loop(n, "", x) <body = b (int64 i, bool c, a) => (bool c1, a1) { c1 = Identity(c) a1 = Unsqueeze(a, zero) }>
    }""")
    model.graph.output[0].type.tensor_type.elem_type = 1
    requests = [{"n": np.array(n), "x": np.float32([1, 2])} for n in (0, 3)]
    check(model, requests, lambda feeds: {"y": feeds["x"].reshape(*[1] * int(feeds["n"]), 2)})


SCAN_BODY = "body = b (float[2] s, float[2] u, float[2] v) => (float[2] s1, float[2] o) { p = Mul(s, u) s1 = Add(p, v) o = Neg(s1) }"


def test_scan_follows_axes_and_directions():
    ways = "scan_input_axes=[-1,0], scan_input_directions=[1,0], scan_output_axes=[1], scan_output_directions=[1]"
    inputs = {"s0": "float[2]", "a": "float[2,t]", "b": "float[t,2]"}
    model = parse(f"""g (float[2] s0, float[2,t] a, float[t,2] b) => (float[2] last, float[2,t] all) {{
        last, all = Scan(s0, a, b) <num_scan_inputs=2, {ways}, {SCAN_BODY}> }}""")
    assert_compiled(check(model, [random_feeds(inputs, {"t": t}, t) for t in (4, 1, 9)]))


def test_scan_of_operator_set_8_has_rows_with_lengths():
    model = parse(
        f"""g (int64[3] lengths, float[3,2] s0, float[3,4,2] a, float[3,4,2] b) => (float[3,2] last, float[3,4,2] all) {{
        last, all = Scan(lengths, s0, a, b) <num_scan_inputs=2, directions=[0,1], {SCAN_BODY}> }}""",
        opset=8,
    )
    feeds = random_feeds({"s0": "float[3,2]", "a": "float[3,4,2]", "b": "float[3,4,2]"}, {})
    check(model, [feeds | {"lengths": np.array([4, 1, 3])}])


def test_what_follows_a_sequence_is_compiled():
    """PyTorch's repeat_interleave."""
    model = parse("""g (float[n,3] x, int64[n] counts) => (float[m,3] y) <int64[1] one = {1}, int64[1] zero = {0}> {
        rows = SplitToSequence(x)
        n = SequenceLength(rows)
        none = SequenceEmpty()
        parts = Loop(n, "", none) <body = b (int64 i, bool c, seq(float[]) s) => (bool c1, seq(float[]) s1) {
            c1 = Identity(c)
            row = SequenceAt(rows, i)
            count = Gather(counts, i)
            listed = Unsqueeze(count, zero)
            shape = Concat<axis=0>(listed, one)
            many = Expand(row, shape)
            s1 = SequenceInsert(s, many)
        }>
        joined = ConcatFromSequence<axis=0>(parts)
        y = Exp(joined)
    }""")
    requests = [random_feeds({"x": "float[n,3]"}, {"n": len(n)}) | {"counts": np.array(n)} for n in ([2, 1, 3], [4])]
    assert all("Sequence" in step.kernel for step in check(model, requests).steps if step.backend == "reference")


def test_a_sequence_that_is_taken_apart_at_once_is_slices():
    model = parse("""g (float[n,7] x) => (float[n,3] y) <int64 three = {3}, int64 one = {1}, int64 two = {2}> {
        chunks = SplitToSequence<axis=1>(x, three)
        a = SequenceAt(chunks, one)
        b = SequenceAt(chunks, two)
        columns = SplitToSequence<axis=-1, keepdims=0>(x)
        c = SequenceAt(columns, three)
        total = ReduceSum(c)
        y = Sum(a, b, total)
    }""")
    assert_compiled(check(model, [random_feeds({"x": "float[n,7]"}, {"n": 5})]))


def test_editing_and_mapping_a_sequence():
    model = parse("""g (float[2] a, float[2] b, int64 i) => (float[2,k] y) {
        s = SequenceConstruct(a, b, a)
        n = Neg(b)
        t = SequenceInsert(s, n, i)
        u = SequenceErase(t)
        v = Identity(u)
        w = SequenceMap(v, b) <body = f (float[2] p, float[2] q) => (float[2] r) { r = Sum(p, q, n) }>
        y = ConcatFromSequence<axis=-1, new_axis=1>(w)
    }""")
    feeds = random_feeds({"a": "float[2]", "b": "float[2]"}, {})
    network = check(model, [feeds | {"i": np.array(i)} for i in (0, -1, 3)])
    with pytest.raises(InvalidArgumentError, match="no position 4 among 3 tensors"):
        network.run(feeds | {"i": 4})


def test_an_optional_passes_through_branches():
    model = parse("""g (bool given, float[n] x) => (float[n] y) {
        maybe = If(given) <
            then_branch = t () => (optional(float[n]) full) { full = Optional(x) },
            else_branch = e () => (optional(float[n]) empty) { empty = Optional<type = float[n]>() }>
        same = Identity(maybe)
        has = OptionalHasElement(same)
        y = If(has) <
            then_branch = t2 () => (float[n] u) { inside = OptionalGetElement(same) u = Exp(inside) },
            else_branch = e2 () => (float[n] v) { v = Neg(x) }>
    }""")
    network = check(model, [{"given": np.array(given), "x": np.float32([1, 2])} for given in (True, False)])
    assert [step.backend for step in network.steps if step.kernel.startswith("Exp")] == ["cpu"]


def test_a_branch_that_shapes_decide_costs_nothing():
    model = parse("""g (float[n,1] x) => (float[n] y) <int64[1] one = {1}> {
        width = Shape<start=1>(x)
        is_one = Equal(width, one)
        [choice] z = If(is_one) <
            then_branch = t () => (float[n] u) <float k = {3}> { s = Squeeze(x, one) [scale] u = Mul(s, k) },
            else_branch = e () => (float[n,1] v) { v = Identity(x) }>
        y = Relu(z)
    }""")
    (step,) = check(model, [{"x": np.float32([[1], [-2]])}], lambda feeds: {"y": np.float32([3, 0])}).steps
    assert {"choice", "scale"} <= set(step.layers)


@pytest.mark.parametrize("backends", [("cpu",), ("reference",)])
@pytest.mark.parametrize(
    ("limits", "message"),
    [({"max_loop_iterations": 10}, "after 10 iterations"), ({"max_request_bytes": 2**20}, "may use 1,048,576")],
)
def test_a_loop_that_breaks_a_limit_fails_alone(backends, limits, message):
    engine = Engine(COUNTER, Options(backends, **limits))
    endless, short = (engine.request({"limit": np.array(n), "x": np.ones(9999, "f")}) for n in (2**62, 10))
    engine.run([endless, short])
    assert isinstance(endless.error, ResourceExhaustedError)
    assert "'count' (Loop)" in str(endless.error) and message in str(endless.error)
    assert short.results["rows"].shape == (10, 9999)


def test_a_loop_can_be_cancelled():
    engine = Engine(COUNTER, Options(max_loop_iterations=2**62))
    request = engine.request({"limit": np.array(2**62), "x": np.ones(1, "f")})
    threading.Timer(0.1, request.cancel).start()
    engine.run([request])
    assert isinstance(request.error, CancelledError)


def test_iterations_must_give_one_shape():
    model = parse("""g (int64 n) => (int64[k,m] y) <int64 zero = {0}, int64 one = {1}> {
        y = Loop(n, "") <body = b (int64 i, bool c) => (bool c1, int64[m] r) { c1 = Identity(c) r = Range(zero, i, one) }>
    }""")
    with pytest.raises(InvalidArgumentError, match=r"its iterations give the shapes \[0\] and \[1\]"):
        inferloom.load(model).run({"n": 2})


def test_a_body_that_does_not_fit_is_refused():
    model = parse("g (int64 n) => (int64 y) { y = Loop(n) <body = b (int64 i) => (int64 r) { r = Neg(i) }> }")
    with pytest.raises(inferloom.Error, match="its body has 1 inputs and 1 outputs; expected 2 and 2"):
        inferloom.load(model)


@pytest.fixture
def no_python(monkeypatch):
    """Fails a test in which the CPU's subgraphs are run from Python."""
    through = control_flow._through

    def checked(plan, *arguments):
        assert "cpu" not in {step.backend for step in plan.steps}
        return through(plan, *arguments)

    monkeypatch.setattr(control_flow, "_through", checked)


def looping(body, carried="a", results="float[k] y", given="x", start='n, ""', constants=""):
    formal = ", ".join(f"float[k] {name}" for name in carried.split(", "))
    names = ", ".join(each.split()[-1] for each in results.split(", "))
    made = ", ".join(["bool more", *(f"{each.split()[0]} {each.split()[-1]}1" for each in results.split(", "))])
    return parse(f"""g (int64 n, bool go, float[k] x) => ({results}) <float limit = {{9}}, int64[1] zero = {{0}}, int64[1] last = {{-1}}, int64[1] end = {{-9999999999}} {constants}> {{
        e = Exp(x) [loop] {names} = Loop({start}, {given}) <body = b (int64 i, bool c, {formal}) => ({made}) {{ {body} }}> }}""")


COMPILED_LOOPS = {
    "until its body says": looping("y1 = Add(a, e) s = ReduceMax<keepdims=0>(y1) more = Less(s, limit)", start='"", go'),
    "with a count and a condition": looping("y1 = Add(a, e) s = ReduceMax<keepdims=0>(y1) more = Less(s, limit)", start="n, go"),
    "that swaps": looping("more = Identity(c) y1 = Identity(b) z1 = Identity(a)", "a, b", "float[k] y, float[k] z", "x, e"),
    "that reverses in place": looping("more = Identity(c) y1 = Slice(a, last, end, zero, last)"),
    "whose condition is carried over": looping("s = ReduceMin<keepdims=0>(a) more = Less(s, limit) y1 = Add(a, e)"),
    "that reads its counter and a shape": looping("more = Identity(c) s = Shape(x) t = Add(s, i) f = Cast<to=1>(t) y1 = Sub(f, a)"),
    "with many steps that share memory": looping("more = Identity(c) p = Softmax(a) q = Add(p, e) r = Softmax(q) s = Softmax(r) y1 = Add(s, p)"),
}  # fmt: skip


@pytest.mark.parametrize("load", cpu_loaders())
@pytest.mark.parametrize("name", COMPILED_LOOPS)
def test_a_loop_of_known_sizes_is_compiled(no_python, load, name):
    model = COMPILED_LOOPS[name]
    network, oracle = load(model), onnx_runtime(model)
    cases = ((3, True, 5), (0, True, 2), (40, True, 33), (-1, True, 1), (4, False, 3), (1, True, 1))
    requests = [
        {"n": np.array(n), "go": np.array(go)} | random_feeds({"x": "float[k]"}, {"k": k}) for n, go, k in cases
    ]
    for feeds, together in zip(requests, network.run_batch(requests), strict=True):
        assert_close(together, oracle(feeds))
        assert_same_bits(network.run(feeds), together)
    assert all("loop" in step.layers for step in network.steps[1:])


def test_stacks_outlast_the_iterations_that_fill_them(no_python):
    model = parse("""g (int64 n, float[k] x) => (float[n,k] y) {
        e, rows = Loop(n, "", x) <body = b (int64 i, bool c, float[k] a) => (bool c1, float[k] a1, float[k] row) {
            c1 = Identity(c) p = Softmax(a) q = Softmax(p) a1 = Add(q, a) row = Neg(a1) }>
        y = Softmax(rows)
    }""")
    check(model, [{"n": np.array(n)} | random_feeds({"x": "float[k]"}, {"k": k}) for n, k in ((5, 3), (1, 1), (9, 40))])


def test_requests_of_one_batch_branch_apart_on_their_data(no_python):
    model = parse("""g (float[n,4] x, int64[1] i) => (float[n,4] y) <float zero = {0}, float[4,4] w = {1,2,3,4,5,6,7,8,9,8,7,6,5,4,3,2}> {
        s = ReduceSum<keepdims=0>(x) loud = Greater(s, zero) e = Exp(x)
        z = If(loud) <
            then_branch = t () => (float[n,4] u) { p = MatMul(e, w) u = Add(p, e) },
            else_branch = f () => (float[n,4] v) { [pick] row = Gather(w, i) v = Mul(x, row) }>
        y = Add(z, e)
    }""")
    requests = [
        {"x": np.full((n, 4), x, "f"), "i": np.array([i])} for n, x, i in ((2, 1, 99), (3, -1, 2), (1, 2, 0), (0, 1, 1))
    ]
    network = check(model, requests)
    with pytest.raises(InvalidArgumentError, match=r"'pick' .* index 99"):
        network.run(requests[1] | {"i": [99]})
    assert len(network.profile(requests[0], 1)) == len(network.steps)


def test_a_branch_that_is_not_taken_need_not_fit():
    model = parse("""g (float[n] x, float[m] w) => (float[n] y) <float zero = {0}> {
        s = ReduceSum<keepdims=0>(x) loud = Greater(s, zero)
        y = If(loud) <
            then_branch = t () => (float[n] u) { [dot] p = MatMul(x, w) u = Mul(x, p) },
            else_branch = f () => (float[n] v) { v = Neg(x) }>
    }""")
    network = check(model, [{"x": np.full(3, x, "f"), "w": np.ones(m, "f")} for x, m in ((1, 3), (-1, 3), (-1, 2))])
    with pytest.raises(InvalidArgumentError, match="'dot'"):
        network.run({"x": [1, 1, 1], "w": [1, 1]})


def test_a_compiled_loop_keeps_its_limit_and_can_be_cancelled(no_python):
    model = looping("more = Identity(c) y1 = Neg(a)")
    requests = [{"n": np.array(n), "go": np.array(True), "x": np.ones(2, "f")} for n in (11, 10, 2**62)]
    too_long, longest = inferloom.Network(Engine(model, Options(max_loop_iterations=10))).run_batch(requests[:2])
    assert isinstance(too_long, ResourceExhaustedError) and "'loop' (Loop): it has not ended after 10" in str(too_long)
    assert longest["y"].tolist() == [1, 1]
    engine = Engine(model, Options(max_loop_iterations=2**62))
    endless = engine.request(requests[2])
    threading.Timer(0.1, endless.cancel).start()
    engine.run([endless])
    assert isinstance(endless.error, CancelledError)


def test_ifs_that_a_request_decides_leave_one_stage(no_python):
    """Their branches differ in rank, so that the main plan has to leave the layers after them to the reference."""
    model = streaming.voice_detector()
    requests = [streaming.frame(*each) for each in ((16000, 1), (8000, 1), (16000, 3), (8000, 2), (44100, 1))]
    engine, oracle = Engine(model, Options()), onnx_runtime(model)
    for feeds, together in zip(requests, inferloom.Network(engine).run_batch(requests), strict=True):
        assert_close(together, oracle(feeds))
        if len(feeds["samples"]) == 1:
            assert_same_bits(engine.shortcuts.run(feeds), together)
        assert {step.backend for step in engine.request(feeds).plan.steps} == {"cpu"}


def test_routes_are_bounded_and_the_rest_take_the_main_plan(monkeypatch):
    monkeypatch.setattr(plans, "_MOST_ROUTES", 2)
    model = parse("""g (bool a, int64 b, float[n] x) => (float[n] y) <int64 five = {5}> {
        z = If(a) <then_branch = t () => (float[n] u) { u = Exp(x) }, else_branch = f () => (float[n] v) { v = Neg(x) }>
        big = Greater(b, five) f = Cast<to=1>(b)
        y = If(big) <then_branch = t2 () => (float[n] p) { p = Mul(z, f) }, else_branch = f2 () => (float[n] q) { q = Sin(z) }>
    }""")
    requests = [
        {"a": np.array(a), "b": np.array(b), "x": np.ones(2, "f")} for a in (True, False) for b in (9, 0, 7, -3)
    ]
    engine = check(model, requests)._engine
    chosen = [engine.request(feeds).plan for feeds in requests]
    assert chosen == [*chosen[:2] * 2, *[None] * 4] and len(set(chosen)) == 3


def test_a_route_whose_branch_is_invalid_names_the_layer():
    model = parse("""g (bool c, float[3] x) => (float[3] y) <float[2] w = {1, 2}> {
        y = If(c) <then_branch = t () => (float[3] u) { [odd] u = Add(x, w) }, else_branch = f () => (float[3] v) { v = Neg(x) }>
    }""")
    network = inferloom.load(model)
    with pytest.raises(InvalidArgumentError, match="'odd'"):
        network.run({"c": True, "x": [1, 2, 3]})
    assert network.run({"c": False, "x": [1, 2, 3]})["y"].tolist() == [-1, -2, -3]
