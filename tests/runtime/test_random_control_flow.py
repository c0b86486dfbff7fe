"""Seeded programs of nested Ifs, Loops and Scans that read from every level, against ONNX Runtime."""

import itertools
import random

import numpy as np
import onnx
import pytest

from tests.runtime.harness import assert_close, assert_same_bits, on_cpu, random_feeds
from tests.runtime.oracle import onnx_runtime, parse

# Each gives [n,4] from two such tensors, and keeps them bounded.
OPERATIONS = (
    "{y}p = MatMul({a}, w) {y}s = Add({y}p, {b}) {y} = Sin({y}s)",
    "{y}p = MatMul({a}, w) {y} = Add({y}p, {b})",
    "{y} = Softmax({a})",
    "{y} = Sub({a}, {b})",
    "{y} = Identity({a})",
    "{y} = Slice({a}, last, far, one, last)",
    "{y}c = Concat<axis=1>({a}, {b}) {y} = Slice({y}c, two, six, one)",
    "{y}m = ReduceMax({a}, one) {y}t = Tanh({y}m) {y} = Mul({y}t, {b})",
    "{y}s = Shape({a}) {y}f = Cast<to=1>({y}s) {y}r = ReduceMean({y}f) {y} = Div({b}, {y}r)",
)
CONDITIONS = (
    "{y}e = Gather(signs, {i}) {y} = Greater({y}e, nought)",
    "{y} = Greater(rate, {i})",
    "{y}s = Shape<end=1>({a}) {y} = Less({y}s, three)",
)
CONSTANTS = """<float nought = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] three = {3}, int64[1] six = {6},
    int64[1] last = {-1}, int64[1] far = {-99}, int64 first = {0}, int64 thrice = {3}>"""


class Writer:
    def __init__(self, seed):
        self.random, self.names = random.Random(seed), (f"t{number}_" for number in itertools.count())

    def block(self, known, counters, depth, results):
        """Statements, and the names of some new tensors."""
        known, lines, pick = list(known), [], self.random.choice
        for _ in range(self.random.randint(1, 3)):
            y, (a, b) = next(self.names), (pick(known[-3:]), pick(known))
            kind = pick([self.plain, self.branch, self.loop, self.scan] if depth else [self.plain])
            lines.append(kind(y, a, b, known, counters, depth - 1))
            known.append(y)
        ends = [next(self.names) for _ in range(results)]
        lines += [f"{end} = Identity({pick(known[-3:]) if place else known[-1]})" for place, end in enumerate(ends)]
        return "\n".join(lines), ends

    def plain(self, y, a, b, *scope):
        return self.random.choice(OPERATIONS).format(y=y, a=a, b=b)

    def branch(self, y, a, b, known, counters, depth):
        sides = [self.block(known, counters, depth, 1) for _ in range(2)]
        then, otherwise = (f"g () => (float[n,4] {ends[0]}) {{ {body} }}" for body, ends in sides)
        condition = self.random.choice(CONDITIONS).format(y=f"{y}c", a=a, i=self.random.choice(counters))
        return f"{condition} {y} = If({y}c) <then_branch = {then}, else_branch = {otherwise}>"

    def loop(self, y, a, b, known, counters, depth):
        body, ends = self.block([*known, f"{y}p", f"{y}q"], [*counters, f"{y}i"], depth, 3)
        stacks = self.random.random() < 0.4
        count = "thrice" if stacks else self.random.choice(["rounds", *counters[1:]])
        results = ", ".join(f"float[n,4] {end}" for end in ends[: 2 + stacks])
        return f"""{y}u, {y}v{f", {y}all" * stacks} = Loop({count}, "", {a}, {b}) <body =
            g (int64 {y}i, bool {y}c, float[n,4] {y}p, float[n,4] {y}q) => (bool {y}more, {results}) {{
                {y}more = Identity({y}c) {body} }}>
            {f"{y}r = ReduceMean<keepdims=0>({y}all, nothing)" if stacks else f"{y}r = Neg({y}v)"}
            {y}s = Sub({y}u, {y}r) {y} = Cos({y}s)"""

    def scan(self, y, a, b, known, counters, depth):
        body, ends = self.block([*known, f"{y}p", f"{y}q"], counters, depth, 2)
        ways = f"scan_input_directions=[{self.random.randint(0, 1)}], scan_output_axes=[1]"
        return f"""{y}u, {y}all = Scan({a}, frames) <num_scan_inputs=1, {ways}, body =
            g (float[n,4] {y}p, float[n,4] {y}q) => (float[n,4] {ends[0]}, float[n,4] {ends[1]}) {{ {body} }}>
            {y}r = ReduceMean<keepdims=0>({y}all, one) {y}s = Add({y}u, {y}r) {y} = Sin({y}s)"""


@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(each, marks=pytest.mark.slow) for each in range(3, 30))])
def test_random_program(seed):
    body, ends = Writer(seed).block(["x"], ["first"], 3, 2)
    inputs = {"x": "float[n,4]", "frames": "float[t,n,4]", "signs": "float[4]"}
    signature = ", ".join(f"{kind} {name}" for name, kind in inputs.items())
    results = ", ".join(f"float[n,4] {end}" for end in ends)
    model = parse(f"g ({signature}, int64 rounds, int64 rate) => ({results}) {CONSTANTS} {{ {body} }}")
    weights = {"w": random_feeds({"w": "float[4,4]"}, {})["w"] / 4, "nothing": np.int64([0])}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    requests = [
        random_feeds(inputs, {"n": n, "t": t}, n) | {"rounds": np.array(rounds), "rate": np.array(rate)}
        for n, t, rounds, rate in ((1, 2, 3, 1), (5, 1, 0, 0), (2, 3, 2, 2), (9, 2, 1, 1))
    ]
    network, oracle = on_cpu(None)(model), onnx_runtime(model)
    for feeds, together in zip(requests, network.run_batch(requests), strict=True):
        assert_close(together, oracle(feeds), 1e-4)
        assert_same_bits(network.run(feeds), together)
