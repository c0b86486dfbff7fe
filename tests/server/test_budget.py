"""The memory budget, read from its metrics: clients that stop reading, and the arenas that are kept."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

from inferloom_client.v1 import graph_pb2, network_pb2
from tests.server import graphs
from tests.server.calls import eventually, floats, refused, tensor
from tests.server.wires import KINDS, connect
from tests.server_process import serve

SLOW = pytest.mark.slow
MIB = 1 << 20
BUDGET, QUEUED = 48 * MIB, 16 * MIB
STREAM_SHARE, CONNECTION_SHARE = QUEUED // 8, QUEUED // 2
# A reply's bytes, with an allowance for its framing, and its elements.
REPLY, ELEMENTS = MIB + 1024, MIB // 4
WIDE = """g (float[n, 1] x) => (float[n, 1] y) {
    a = Expand(x, size)  b = Softmax(a)  c = Softmax<axis = 0>(b)  y = ReduceMax(c, axis)
}"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("budget")
    graphs.save(graphs.expand(), folder / "expand.onnx")
    graphs.save(graphs.scale(2), folder / "double.onnx")
    graphs.save(graphs.table(1024), folder / "table.onnx")
    graphs.save_running_sum(folder / "sum.onnx")
    for name in ("wide", "twin"):
        graphs.save(graphs.parse(WIDE, size=np.array([1, 1000]), axis=np.array([1])), folder / f"{name}.onnx")
    with serve(
        folder, "--memory-budget", BUDGET, "--max-queued-bytes", QUEUED, "--backends", "cpu,reference"
    ) as running:
        yield running
        running.require_clean_log()


@pytest.fixture(autouse=True)
def leaves_nothing(server):
    yield
    eventually(lambda: not any(gauges(server)[name] for name in ("queued_bytes", "unsent_reply_bytes", "state_bytes")))


def gauges(server):
    names = ("memory_budget", "queued", "unsent_reply", "kept_arena", "state", "throttled")
    found = server.samples(*(f"inferloom_{name}_" for name in names))
    return {each.name.removeprefix("inferloom_"): each.value for each in found}


def answered(server):
    return server.metric("inferloom_requests_total")


def settled(server, throttled=1):
    """The gauges, once requests are being held back and two looks in a row find that nothing has moved."""
    looks = [None]

    def is_still():
        now = gauges(server)
        looks.append((now["throttled_requests"], now["unsent_reply_bytes"], now["queued_bytes"], answered(server)))
        return looks[-1] == looks[-2] and now["throttled_requests"] >= throttled and now

    return eventually(is_still)


def expansions(wire, count, size=ELEMENTS):
    return [wire.message("expand", {"x": [index], "size": np.array([size])}) for index in range(count)]


def share_of(wire):
    return STREAM_SHARE if wire.on_stream else CONNECTION_SHARE


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "history", ["small replies", *(pytest.param(each, marks=SLOW) for each in ("none", "large replies"))]
)
def test_a_client_that_stops_reading_holds_its_share_and_loses_nothing(server, client, tmp_path, kind, history):
    """After small replies the server expects more of them, and learns otherwise only once it has computed some."""
    client.unload("expand")
    client.load("expand", graphs.save(graphs.expand(), tmp_path / "expand.onnx"))
    if history != "none":
        client.infer("expand", {"x": [1], "size": [1 if history == "small replies" else ELEMENTS]})
    with connect(server, kind) as wire:
        before, sent = answered(server), wire.send_all(expansions(wire, 30))
        assert 0 < settled(server)["unsent_reply_bytes"] <= share_of(wire) + 2 * REPLY
        assert answered(server) - before <= share_of(wire) // MIB + 3
        assert client.infer("expand", {"x": [7], "size": [ELEMENTS]})["y"].sum() == 7 * ELEMENTS
        results = [sent.result() for _ in range(30)] if wire.on_stream else sent.results_side_by_side()
    assert [(each["y"].size, each["y"][-1]) for each in results] == [(ELEMENTS, index) for index in range(30)]


@pytest.mark.parametrize("kind", ["v1-stream", "open-stream"])
def test_a_step_that_is_computed_again_counts_once(server, client, kind):
    with connect(server, kind) as wire:
        for _ in range(24):
            client.infer("sum", graphs.addend(1), sequence_id=9, sequence_start=True, sequence_end=True)
        steps = [{"sequence": id, "start": turn == 0, "end": turn == 3} for turn in range(4) for id in range(1, 7)]
        sent = wire.send_all([wire.message("sum", graphs.addend(1, 3 * ELEMENTS), **each) for each in steps])
        assert settled(server)["unsent_reply_bytes"] <= STREAM_SHARE + 6 * REPLY
        assert [sent.result()["y"][0] for _ in steps] == [total for total in (1, 2, 3, 4) for _ in range(6)]


@SLOW
def test_many_stalled_clients_leave_room_for_others(server, client):
    """Their full shares would be more than the budget."""
    with ExitStack() as stack:
        throttled = 0
        for wire in [stack.enter_context(connect(server, "v1")) for _ in range(8)]:
            wire.send_all(expansions(wire, 12))
            throttled = settled(server, throttled + 1)["throttled_requests"]
        assert BUDGET // 2 < settled(server)["unsent_reply_bytes"] <= BUDGET - 2 * REPLY
        assert client.infer("expand", {"x": [7], "size": [ELEMENTS]})["y"].sum() == 7 * ELEMENTS
        with client.network("double").session() as session, refused("UNAVAILABLE", "unsent replies"):
            session.set_input("x", [1])


@pytest.mark.parametrize("kind", KINDS)
def test_a_stalled_client_cannot_fill_the_queued_bytes(server, client, kind):
    large = {"x": np.ones(ELEMENTS, np.float32)}
    with connect(server, kind) as wire:
        if wire.on_stream:
            wire.send_all([wire.message("double", large)] * 30)
            eventually(lambda: gauges(server)["unsent_reply_bytes"] >= MIB)
        else:
            wire.send_all(expansions(wire, 9))
            settled(server)
            before = server.metric("inferloom_requests_total", outcome="unavailable")
            wire.send_all([wire.message("double", large)] * 5)
            eventually(lambda: server.metric("inferloom_requests_total", outcome="unavailable") == before + 4)
        assert settled(server, throttled=0)["queued_bytes"] <= STREAM_SHARE + REPLY
        assert client.infer("double", large)["y"].sum() == 2 * ELEMENTS


def test_a_throttled_request_holds_up_no_reload_and_gets_the_new_model(server, client, tmp_path):
    client.load("changing", graphs.save(graphs.scale(3), tmp_path / "old.onnx"))
    with connect(server, "v1") as wire:
        stalled = wire.send_all(expansions(wire, 12))
        count = settled(server)["throttled_requests"]
        waiting = wire.send("changing", {"x": [1]})
        settled(server, count + 1)
        client.unload("changing")
        client.load("changing", graphs.save(graphs.scale(4), tmp_path / "new.onnx"))
        stalled.cancel()
        assert waiting.result()["y"].item() == 4


def test_unread_weights_hold_only_a_share(server):
    asked = network_pb2.GetWeightsRequest(network={"model": "table"}, weight={"slot": {"layer": "embed"}})
    with connect(server, "v1") as wire:
        call = wire.channel.unary_stream("/inferloom.v1.NetworkService/GetWeights")
        calls = [call(asked.SerializeToString(), timeout=120) for _ in range(30)]
        assert MIB < settled(server)["unsent_reply_bytes"] <= CONNECTION_SHARE + 2 * REPLY
        with ThreadPoolExecutor(len(calls)) as threads:
            assert min(map(len, threads.map(next, calls))) > MIB


def session_requests():
    feeds = [tensor("x", floats(1)), tensor("size", [ELEMENTS])]
    setting = [network_pb2.SessionRequest(set_input={}, tensors=[each]) for each in feeds]
    running = [network_pb2.SessionRequest(run={})] * 30
    return "NetworkService/Session", [network_pb2.SessionRequest(open={"model": "expand"}), *setting, *running], 3


def workspace_requests():
    exporting = [graph_pb2.WorkspaceRequest(to_onnx={"symbol": {"id": 1}})] * 30
    return "GraphService/Workspace", [graph_pb2.WorkspaceRequest(from_model={"model": "table"}), *exporting], 1


@pytest.mark.parametrize("requests", [session_requests, workspace_requests])
def test_a_session_or_workspace_that_is_not_read_holds_one_reply(server, requests):
    method, messages, small = requests()
    with connect(server, "v1") as wire:
        call = wire.channel.stream_stream(f"/inferloom.v1.{method}")(each.SerializeToString() for each in messages)
        assert MIB <= eventually(lambda: (held := gauges(server)["unsent_reply_bytes"]) >= MIB and held) <= REPLY
        assert [len(reply) >= MIB for reply in call] == [False] * small + [True] * 30


def test_models_share_their_arenas_which_give_way_to_state(server, client):
    rows = {"x": np.ones((4000, 1))}
    client.infer("wide", rows)
    kept = gauges(server)["kept_arena_bytes"]
    assert 16_000_000 <= kept <= BUDGET
    client.infer("twin", rows)
    assert 16_000_000 <= gauges(server)["kept_arena_bytes"] <= kept

    client.infer("sum", graphs.addend(1, weight=35 * ELEMENTS), sequence_id=1, sequence_start=True)
    client.infer("wide", rows)
    now = gauges(server)
    assert (now["memory_budget_bytes"], now["state_bytes"]) == (BUDGET, 35 * MIB + 4)
    assert now["kept_arena_bytes"] <= BUDGET - 35 * MIB
    assert client.infer("sum", graphs.addend(1), sequence_id=1, sequence_end=True)["y"].item() == 2


@SLOW
def test_an_idle_server_keeps_no_arena(server, client):
    client.infer("wide", {"x": np.ones((4000, 1))})
    assert gauges(server)["kept_arena_bytes"] > 0
    eventually(lambda: gauges(server)["kept_arena_bytes"] == 0)
