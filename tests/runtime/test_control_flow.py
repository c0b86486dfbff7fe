"""Loop, Scan, sequences and optionals, against ONNX Runtime and against their limits."""

# ruff: noqa: E501

import threading

import numpy as np
import pytest

import inferloom
from inferloom.errors import CancelledError, InvalidArgumentError, ResourceExhaustedError
from inferloom.runtime import Engine, Options
from tests.runtime.harness import assert_compiled, random_feeds
from tests.runtime.oracle import check, parse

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
