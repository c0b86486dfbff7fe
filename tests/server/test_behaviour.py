"""What every inference goes through, whichever way it came. A gate holds a model busy, so nothing depends on speed."""

import itertools
import random
from contextlib import contextmanager

import numpy as np
import pytest

from inferloom.ops.mutation import STATE
from inferloom_client import Client
from tests.server import graphs
from tests.server.calls import call, eventually
from tests.server.gated import HOLD, Gate
from tests.server.graphs import addend
from tests.server.wires import ALL_KINDS, RefusedError, connect
from tests.server_process import HTTP, serve

USER, ADMIN = "a-token-for-use", "a-token-for-admin"
MAX_QUEUE, BUDGET = 4, 8_000_000
# In float32 elements. Two states of HEAVY pass the three quarters of the budget that state may take.
HEAVY, TOO_LARGE = 800_000, 2_100_000
IDS = itertools.count(1)


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    return Gate(tmp_path_factory.mktemp("gate"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("behaviour")
    graphs.save(graphs.scale(2), folder / "double.onnx")
    graphs.save(graphs.dense(), folder / "dense.onnx")
    for name, settings in {"sum": "", "few": "max_sequences = 2", "brief": "sequence_timeout = 0.05"}.items():
        graphs.save_running_sum(folder / f"{name}.onnx", settings)
    graphs.save_history(folder / "history.onnx")
    return folder


@pytest.fixture(scope="module")
def server(folder, gate):
    flags = ["--max-queue", MAX_QUEUE, "--max-queued-bytes", "2MB", "--memory-budget", BUDGET, "--allow-shared-memory"]
    env = gate.launch["env"] | {"INFERLOOM_TOKEN": USER, "INFERLOOM_ADMIN_TOKEN": ADMIN}
    with serve(folder, *HTTP, *flags, program=gate.launch["program"], env=env) as running:
        yield running
        running.require_clean_log()


@pytest.fixture(params=ALL_KINDS)
def wire(request, server):
    """Every test ends its sequences, so the ledger must be empty after it."""
    with connect(server, request.param, ADMIN) as wire:
        yield wire
    held = {f"inferloom_{name}" for name in ("queued_bytes", "unsent_reply_bytes", "state_bytes", "queue_depth")}
    eventually(lambda: not any(each.value for each in server.samples(*held)))


@pytest.fixture
def fails(server):
    @contextmanager
    def fails(code, *phrases):
        """The block's request is refused so, and is counted once under that outcome."""
        before = ended(server, code)
        with pytest.raises(RefusedError) as caught:
            yield
        assert caught.value.code in (code, None), caught.value
        assert [each for each in phrases if each not in str(caught.value)] == [], caught.value
        assert ended(server, code) == before + 1

    return fails


@pytest.fixture
def busy(server, wire, gate):
    @contextmanager
    def busy(model="double", feeds=None):
        with gate.closed():
            running = wire.send(model, feeds or {"x": [HOLD]})
            eventually(gate.batches)
            yield
        running.result()

    return busy


def ended(server, code):
    return server.metric("inferloom_requests_total", outcome=code.lower())


def wait_for_depth(server, depth):
    eventually(lambda: server.metric("inferloom_queue_depth") == depth)


def step(wire, id, x, model="sum", weight=1, **options):
    return wire.infer(model, addend(x, weight=weight), sequence=id, **options)["y"].item()


# Access


@pytest.mark.parametrize(("token", "phrase"), [(None, "needs a token"), (USER[:-1], "token is wrong")])
def test_a_token_is_needed(wire, token, phrase):
    wire.token = token
    with pytest.raises(RefusedError, match=phrase) as caught:
        wire.infer("double", {"x": [1]})
    assert caught.value.code == "UNAUTHENTICATED"


def test_over_http_only_health_and_the_description_need_no_token(server):
    open_paths = []
    for path, operations in call(server, "/openapi.json").json["paths"].items():
        body = None if "get" in operations else "not read"
        status = call(server, path.format(model="double", version=1, region="r"), body).status
        # Without the manage scope, shared memory is a failed precondition.
        if status != (412 if "systemsharedmemory" in path else 401):
            open_paths.append(path)
    assert open_paths == ["/v2/health/live", "/v2/health/ready", "/openapi.json"]
    user = {"Authorization": f"Bearer {USER}"}
    assert call(server, "/v1/models", headers=user).status == 200
    call(server, "/v2/repository/models/double/unload", "", user).require(403, "needs the admin token")


def test_inner_tensors_and_shared_memory_need_the_manage_scope(wire, fails):
    feeds = {"x": np.eye(4, dtype=np.float32)}
    assert np.array_equal(wire.infer("dense", feeds, outputs=["product"])["product"], graphs.DENSE_WEIGHTS)
    wire.token = USER
    assert list(wire.infer("dense", feeds)) == ["positive", "negated"]
    with fails("PERMISSION_DENIED", "inner tensor"):
        wire.infer("dense", feeds, outputs=["product"])
    with fails("FAILED_PRECONDITION", "manage scope"):
        wire.infer("dense", feeds, fault="shared memory")


# Admission


def test_a_full_queue_refuses_at_once_and_other_models_go_on(server, wire, busy, fails):
    wire.infer("double", {"x": [1]})
    with busy():
        waiting = [wire.send("double", {"x": [1]}) for _ in range(MAX_QUEUE)]
        wait_for_depth(server, MAX_QUEUE)
        assert wire.infer("dense", {"x": [[0, 0, 0, 0]]})["positive"].tolist() == [[0, 0, 0]]
        with fails("UNAVAILABLE", "double: the queue is full", "--max-queue"):
            wire.infer("double", {"x": [1]})
    assert [each.result()["y"].item() for each in waiting] == [2] * MAX_QUEUE


def test_queued_bytes_are_bounded(server, wire, busy, fails):
    large = {"x": np.ones(300_000, np.float32)}
    with busy():
        accepted = wire.send("double", large)
        wait_for_depth(server, 1)
        assert 1_200_000 < server.metric("inferloom_queued_bytes") < 1_201_000
        with fails("UNAVAILABLE", "--max-queued-bytes"):
            wire.infer("double", large)
    assert accepted.result()["y"].sum() == wire.infer("double", large)["y"].sum() == 600_000
    with fails("RESOURCE_EXHAUSTED", "--max-queued-bytes"):
        wire.infer("double", {"x": np.ones(600_000, np.float32)})


# Deadlines and cancellation


def test_late_and_abandoned_requests_end_behind_a_slow_run_and_never_run(server, wire, gate, busy, fails):
    with busy():
        with fails(*wire.protocol.expired):
            wire.infer("double", {"x": [1]}, limit=0.02)
        with pytest.raises(RefusedError) as caught:
            wire.infer("double", {"x": [2]}, timeout=0.05)
        assert caught.value.code == "DEADLINE_EXCEEDED"
        wait_for_depth(server, 0)
        abandoned = wire.send("double", {"x": [3]})
        wait_for_depth(server, 1)
        before = ended(server, "CANCELLED")
        abandoned.cancel()
        eventually(lambda: ended(server, "CANCELLED") > before)
        last = wire.send("double", {"x": [4]})
        wait_for_depth(server, 1)
    assert last.result()["y"].item() == 8
    assert gate.batches() == [[HOLD], [4]]


# Sequences


def test_interleaved_sequences_keep_their_own_state(wire, fails):
    """A stream's requests are all sent before any answer is read, so those of one sequence wait for each other."""
    generator, ids, length = random.Random(0), [1, "1", 2**63 - 1], 6
    sums, counts, messages, expected = dict.fromkeys(ids, 0), dict.fromkeys(ids, 0), [], []
    for id in generator.sample(ids * length, len(ids) * length):
        sums[id], counts[id] = sums[id] + (x := generator.randint(1, 9)), counts[id] + 1
        messages.append(wire.message("sum", addend(x), sequence=id, start=counts[id] == 1, end=counts[id] == length))
        expected.append(sums[id])
    if wire.on_stream:
        sent = wire.send_all(messages)
        results = [sent.result() for _ in messages]
    else:
        results = [wire.send_all([message]).result() for message in messages]
    assert [each["y"].item() for each in results] == expected
    assert list(results[0]) == ["y", "positive"]
    with fails("INVALID_ARGUMENT", "sequence 1 is not open"):
        step(wire, 1, 1)
    with fails("INVALID_ARGUMENT", "need a sequence_id"):
        step(wire, 0, 1, start=True)


FAULTS = {
    "input": ("input 'x'", {"x": [[100]]}, {}),
    "run": ("sum: ", {"size": np.array([-5])}, {}),
    "encoding": ("output 'positive'", {}, {"outputs": ["positive"], "fault": "encoding"}),
    "shared memory": ("region", {}, {"fault": "shared memory"}),
    "reply size": ("the reply takes 8400001 bytes", {"size": np.array([TOO_LARGE])}, {}),
}
PLACES = [{"start": True}, {}, {"end": True}, {"start": True, "end": True}]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_failed_step_changes_nothing(wire, fails, fault):
    (phrase, feeds, options), id, unopened = FAULTS[fault], next(IDS), next(IDS)
    total = step(wire, id, 1, start=True)
    for place in PLACES:
        with pytest.raises(RefusedError, match=phrase):
            wire.infer("sum", addend(100) | feeds, sequence=id, **place, **options)
        total += 1
        assert step(wire, id, 1) == total
    assert step(wire, id, 5, start=True, end=True) == 5
    with pytest.raises(RefusedError, match=phrase):
        wire.infer("sum", addend(100) | feeds, sequence=unopened, start=True, **options)
    with fails("INVALID_ARGUMENT", "not open"):
        step(wire, unopened, 1)


def test_a_state_that_grows_starts_empty_and_a_failed_step_adds_nothing(wire):
    id, sent = next(IDS), []
    for turn in range(12):
        sent.append(x := np.full((2, 1 + turn % 3), turn, np.float32))
        reply = wire.infer("history", {"x": x}, sequence=id, start=not turn, end=turn == 11, outputs=["y"])
        np.testing.assert_array_equal(reply["y"], -np.concatenate(sent, 1))
        if turn % 4 == 1:
            with pytest.raises(RefusedError, match="output 'positive'"):
                wire.infer("history", {"x": x + 50}, sequence=id, outputs=["positive"], fault="encoding")


@pytest.mark.parametrize("place", PLACES[:3], ids=["start", "middle", "end"])
def test_a_late_or_cancelled_step_changes_nothing(server, wire, gate, fails, place):
    """The gate looks at a request's first input, which in a sequence is its state."""
    id = next(IDS)
    assert step(wire, id, 1, start=True) == 1
    before = ended(server, "CANCELLED")
    with gate.closed():
        running = wire.send("sum", addend(100) | {"sum": [HOLD], "ballast": [HOLD]}, sequence=id, **place)
        eventually(gate.batches)
        running.cancel()
        eventually(lambda: ended(server, "CANCELLED") > before)
        with fails(*wire.protocol.expired):
            step(wire, id, 100, limit=0.02, **place)
    assert step(wire, id, 1, end=True) == 2


def test_state_past_the_budget_is_refused_and_changes_nothing(server, wire, fails):
    heavy, light = next(IDS), next(IDS)
    assert (step(wire, heavy, 1, weight=HEAVY, start=True), step(wire, light, 2, start=True)) == (1, 2)
    for start in (False, True):
        with fails("UNAVAILABLE", f"state of sequence {light}", "--memory-budget"):
            step(wire, light, 100, weight=HEAVY, start=start)
    with fails("RESOURCE_EXHAUSTED", f"state of sequence {heavy}", "--memory-budget"):
        step(wire, heavy, 100, weight=TOO_LARGE)
    assert server.metric("inferloom_state_bytes") == 4 * (HEAVY + 3)
    assert step(wire, heavy, 1, end=True) == 2
    assert (step(wire, light, 1, weight=HEAVY), step(wire, light, 1, end=True)) == (3, 4)


def test_open_sequences_are_bounded(wire, fails):
    for id in (1, 2):
        step(wire, id, id, "few", start=True)
    with fails("UNAVAILABLE", "2 sequences are open"):
        step(wire, 3, 1, "few", start=True)
    assert step(wire, 2, 1, "few", end=True) == 3
    assert [step(wire, 3, 1, "few", start=True, end=True), step(wire, 1, 1, "few", end=True)] == [1, 2]


def test_expiry_and_a_reload_leave_nothing_to_inherit(server, folder, wire, fails):
    assert step(wire, 7, 5, "brief", start=True) == 5
    eventually(lambda: server.metric("inferloom_state_bytes") == 0)
    with fails("INVALID_ARGUMENT", "after 0.05 s idle"):
        step(wire, 7, 1, "brief")
    assert step(wire, 7, 5, "few", start=True) == 5
    with Client(server.address, ADMIN) as client:
        client.load("few", str(folder / "few.onnx"))
    with fails("INVALID_ARGUMENT", "not open"):
        step(wire, 7, 1, "few")


# Accounting and replays. The gate turns replays off, so these have the server that other files share.


@pytest.fixture(params=ALL_KINDS)
def ungated(request, shared_server):
    with connect(shared_server, request.param) as wire:
        yield wire


@pytest.fixture
def reload(shared_server, tmp_path):
    """Serves a model as "replayed" until the test ends."""
    with Client(shared_server.address) as client:
        yield lambda model, **options: client.load("replayed", graphs.save(model, tmp_path / "m.onnx"), **options)
        client.unload("replayed")


def test_every_request_is_counted_once_whether_or_not_it_is_replayed(shared_server, ungated, reload):
    def metric(name, **labels):
        return shared_server.metric(f"inferloom_{name}", model="replayed", **labels)

    reload(graphs.scale(3))
    sent, message = [], ungated.message("replayed", {"x": [1]})
    for _ in range(3):
        assert ungated.send_all([message]).result()["y"].item() == 3
        sent.append(metric("response_bytes_total"))
    assert sent == [sent[0], 2 * sent[0], 3 * sent[0]]
    assert metric("request_bytes_total") == 3 * len(message)
    with pytest.raises(RefusedError, match="input 'x'"):
        ungated.infer("replayed", {"x": [[1, 2]]})
    assert (metric("requests_total", outcome="ok"), metric("requests_total", outcome="invalid_argument")) == (3, 1)
    assert [metric(name) for name in ("request_duration_seconds_count", "batch_size_count", "batch_size_sum")] == [
        3
    ] * 3


def test_each_replay_gets_its_own_answer_in_the_order_asked_for(ungated):
    generator = np.random.default_rng(0)
    for rows, outputs in [(1, ["negated", "positive"]), (900, ["positive"]), (1, ["positive", "negated"]), (0, [])] * 3:
        x = generator.standard_normal((rows, 4), np.float32)
        product, result = x @ graphs.DENSE_WEIGHTS, ungated.infer("dense", {"x": x}, outputs=outputs)
        expected = {"positive": np.maximum(product, 0), "negated": -product}
        assert list(result) == (outputs or list(expected))
        for name in result:
            np.testing.assert_allclose(result[name], expected[name], atol=1e-5)


def test_replayed_inputs_may_come_in_any_order(ungated, reload):
    reload(graphs.parse("g (float[2] a, float[2] b) => (float[2] y) { y = Sub(a, b) }"))
    generator = np.random.default_rng(0)
    for order in ["ab", "ba"] * 3:
        feeds = {each: generator.standard_normal(2, np.float32) for each in order}
        assert np.array_equal(ungated.infer("replayed", feeds)["y"], feeds["a"] - feeds["b"])


def test_a_bad_index_in_a_replay_is_refused_and_the_next_request_is_answered(ungated):
    for _ in range(2):
        assert ungated.infer("table", {"ids": np.array([3])})["y"].tolist() == [[1, 1]]
        with pytest.raises(RefusedError, match="embed"):
            ungated.infer("table", {"ids": np.array([10])})


def test_a_reload_and_a_new_version_replace_the_replays(ungated, reload):
    for value, version in [(3, 1), (4, 1), (5, 2)]:
        reload(graphs.scale(value), version=version)
        assert [ungated.infer("replayed", {"x": [x]})["y"].item() for x in (1, 2, 3)] == [value, 2 * value, 3 * value]


def test_equal_steps_of_a_sequence_are_not_replayed(shared_server, ungated, reload):
    model = graphs.parse("g (float[1] x, float[1] sum) => (float[1] y) { y = Add(x, sum) }")
    model.metadata_props.add(key=STATE, value='{"sum": "y"}')
    reload(model)
    assert [ungated.infer("replayed", {"x": [1]}, sequence=1, start=not n)["y"].item() for n in range(4)] == [
        1,
        2,
        3,
        4,
    ]
