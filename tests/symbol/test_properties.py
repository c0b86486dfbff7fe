"""What holds for any graph."""

import itertools
import json
import math
import random
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import inferloom
from inferloom import symbol as sym
from tests.runtime.harness import assert_close, assert_same_bits, reference
from tests.runtime.random_graphs import random_graph
from tests.symbol.running import run, saved
from tests.symbol.test_gradient_rules import assert_matches_differences

SEEDS = pytest.mark.parametrize("seed", range(12))
ANALYSES = ["InferShape", "InferType", "PlanMemory"]


def examples(count):
    return settings(max_examples=count, deadline=None, derandomize=True, database=None)


@SEEDS
def test_round_trips_keep_results(seed):
    model, requests = random_graph(seed)
    y = sym.from_onnx(model)
    text = y.to_json()
    loaded = sym.from_json(text)
    assert loaded.to_json() == text
    optimised = sym.Graph(y).apply_passes(["fold_constants", "fold_sizes", "fuse", "prune"]).symbol
    original, *others = map(
        reference, (model, loaded.to_onnx(), sym.from_onnx(y.to_onnx()).to_onnx(), optimised.to_onnx())
    )
    for feeds in requests:
        expected, used = original.run(feeds), {name: feeds[name] for name in y.list_input_names("required")}
        assert_same_bits(others[0].run(used), expected)
        assert_same_bits(others[1].run(used), expected)
        assert_close(others[2].run({name: feeds[name] for name in optimised.list_input_names("required")}), expected)


@SEEDS
def test_live_entries_never_share_storage(seed):
    model, (feeds, *_) = random_graph(seed, 30)
    y = sym.from_onnx(model)
    feeds = {name: feeds[name] for name in y.list_input_names("required")}
    graph = sym.Graph(y)
    graph.set_attr("shape_inputs", {name: array.shape for name, array in feeds.items()})
    graph, layout = graph.apply_passes(ANALYSES), saved(y)
    rows, storage, room = layout["node_row_ptr"], graph.attr("storage_id"), graph.attr("storage_bytes")
    lives = {entry: [step, step] for step in range(len(rows) - 1) for entry in range(rows[step], rows[step + 1])}
    for step, reads in enumerate([*(node["inputs"] for node in layout["nodes"]), layout["heads"]]):
        for node, index, _ in filter(None, reads):
            lives[rows[node] + index][1] = step
    for a, b in itertools.combinations(lives, 2):
        assert storage[a] != storage[b] or storage[a] < 0 or lives[a][1] < lives[b][0]
    arrays = run(y.internals(), feeds)
    assert all(array.nbytes <= room[home] for array, home in zip(arrays, storage, strict=True) if home >= 0)
    assert graph.attr("storage_num_not_allocated") == 0
    assert graph.attr("storage_allocated_bytes") == sum(room) and len(room) < sum(home >= 0 for home in storage)


@examples(40)
@given(st.lists(st.tuples(st.booleans(), st.integers(0, 2), st.integers(0, 99)), min_size=1, max_size=12), st.randoms())
def test_reads_and_writes_keep_their_order(program, shuffler):
    """Each statement adds a variable and any earlier result, and may write the sum to the variable."""
    variables, state = [sym.variable(f"v{number}", (), "int64") for number in range(3)], [1, 100, 10_000]
    symbols, values = list(variables), []
    for writes, which, earlier in program:
        other = earlier % len(symbols)
        total, value = variables[which] + symbols[other], state[which] + [*state, *values][other]
        symbols.append(sym.op.Assign(variables[which], total) if writes else total)
        values.append(value)
        state[which] = value if writes else state[which]
    order = shuffler.sample(range(len(values)), len(values))
    y, expected = sym.group(symbols[3 + each] for each in order), [values[each] for each in order]
    start = {name: 100 ** int(name[1]) for name in y.list_input_names()}
    assert run(sym.from_json(y.to_json()), start)[: len(order)] == expected

    # With the control edges, any order that they allow gives the same, with variables really overwritten.
    layout = saved(sym.Graph(y).apply_passes(["OrderMutation"]).symbol)
    nodes = layout["nodes"]
    done = {number: start[nodes[number]["name"]] for number in layout["arg_nodes"]}
    needs = [[*(entry[0] for entry in node["inputs"]), *node.get("control_deps", ())] for node in nodes]
    while ready := [number for number in range(len(nodes)) if number not in done and set(needs[number]) <= set(done)]:
        a, b = needs[number := shuffler.choice(ready)][:2]
        if nodes[number]["op"] == "Add":
            done[number] = done[a] + done[b]
        else:
            done[a] = done[number] = done[b]
    assert [done[head[0]] for head in layout["heads"]] == expected


STEPS = [
    lambda a, b: a * b,
    lambda a, b: a - sym.op.ReduceMean(b, axes=[0]),
    lambda a, b: a / (1 + b * b),
    lambda a, b: sym.op.Tanh(a @ sym.op.Transpose(b)) @ a,
    lambda a, b: sym.op.Softmax(a) + b,
    lambda a, b: sym.op.Concat(*list(sym.op.Split(a, [1, 3], axis=1))[::-1], axis=1),
    lambda a, b: sym.op.Gelu(a),
    lambda a, b: sym.op.Gather(sym.op.Concat(a, b, axis=1), [7, 0, 0, 5], axis=1),
    lambda a, b: sym.op.LayerNormalization(a, [1, 2, 3, 4]),
]


@SEEDS
def test_gradients_of_random_graphs_agree_with_finite_differences(seed):
    chooser, inputs = random.Random(seed), [sym.variable(name, ("n", 4), "float64") for name in "ab"]
    made = list(inputs)
    for _ in range(10):
        made.append(chooser.choice(STEPS)(made[-1], chooser.choice(made)))
    y = made[-1] + inputs[0]
    backward = sym.group(sym.gradient(y, inputs, sym.variable("seed"))).to_onnx()
    feeds = dict(zip("ab", np.random.default_rng(seed).standard_normal((2, 3, 4)), strict=True))
    assert_matches_differences(y.to_onnx(output_names=["y"]), backward, feeds)


def sample():
    x, state = sym.variable("x", ("n", 4), "float32", device="cpu"), sym.variable("state", value=[1.0, 2.0])
    top = sym.op.TopK(sym.op.Clip(sym.op.Transpose(x, perm=[0, 1]), max=3) * 2, [2])
    y = sym.op.LeakyRelu(top[0], alpha=0.5) + state
    y.add_control_deps(sym.op.Assign(state, -state))
    return sym.Graph(sym.group([y, top[1]])).apply_passes(["InferShape", "SaveJSON"]).attr("json")


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def assert_refused_or_usable(text):
    try:
        y = sym.from_json(text)
    except inferloom.Error as error:
        assert str(error).startswith("the JSON is not a graph: ") and len(str(error)) < 600
        return
    assert sym.from_json(y.to_json()).to_json() == y.to_json()
    try:
        y.to_onnx()
    except inferloom.Error as error:
        assert error.status != "INTERNAL"


SAMPLE = sample()
WRONG = [
    None,
    True,
    -1,
    0,
    1,
    5,
    2**70,
    0.5,
    math.nan,
    "",
    "x",
    "null",
    "Relu",
    "[1]",
    "\ud800",
    [],
    [0],
    [[0, 0, 1]],
    {},
    ...,
]


@examples(300)
@given(st.integers(0, len(list(places(json.loads(SAMPLE)))) - 1), st.sampled_from(WRONG))
def test_json_with_any_value_changed_is_refused_clearly_or_is_a_graph(place, wrong):
    damaged = json.loads(SAMPLE)
    holder, key = list(places(damaged))[place]
    holder[key] = wrong
    if wrong is ...:
        del holder[key]
    assert_refused_or_usable(json.dumps(damaged))


@pytest.mark.parametrize(
    "text", ["", "[]", "null", "{}", "[" * 100_000, SAMPLE[:-1], SAMPLE[:500], SAMPLE * 2], ids=len
)
def test_text_that_is_no_graph(text):
    with pytest.raises(inferloom.Error, match="the JSON is not a graph"):
        sym.from_json(text)


def use_a_chain(length):
    x = y = sym.variable("x", (2,), "float32")
    for _ in range(length):
        y, last = -y, y
        y.add_control_deps(last)
    loaded = sym.from_json(y.copy().to_json())
    assert len(loaded.internals()) == len(str(loaded).splitlines()) - 1 == length + 1
    graph = sym.Graph(y).apply_passes(["OrderMutation", "InferShape", "InferType", "PlanMemory"])
    assert graph.attr("shape") == [[2]] * (length + 1)
    assert len(sym.gradient(y, x)[0].internals()) > length
    assert len(y.to_onnx().graph.node) == length


@pytest.mark.slow
def test_a_chain_of_ten_thousand_needs_no_deep_recursion():
    assert sys.getrecursionlimit() < 10_000
    use_a_chain(10_000)


def test_the_work_on_a_chain_is_in_proportion_to_its_length():
    """Counted in function calls, which no other process can disturb. The benchmark `symbols` has the seconds."""

    def calls(length):
        counter = itertools.count()
        sys.setprofile(lambda *event: next(counter))
        try:
            use_a_chain(length)
        finally:
            sys.setprofile(None)
        return next(counter)

    use_a_chain(2)
    assert calls(200) < 8.1 * calls(25)


@pytest.mark.parametrize("name", [name for name in sym.list_passes() if name.islower()])
def test_each_of_the_optimisers_passes_keeps_results_by_itself(name):
    for seed in range(2):
        model, (feeds, *_) = random_graph(seed)
        y = sym.Graph(sym.from_onnx(model)).apply_passes([name]).symbol
        found = reference(y.to_onnx()).run({key: feeds[key] for key in y.list_input_names("required")})
        assert_close(found, reference(model).run(feeds))
