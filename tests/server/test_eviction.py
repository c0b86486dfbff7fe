"""Under a memory limit: what may be evicted for a file, and when. There is room for two models of ROWS rows."""

import numpy as np
import pytest

from inferloom_client import Client, InferloomError
from inferloom_client.v1.inference_pb2 import UploadHeader, UploadRequest
from tests.server import graphs
from tests.server.calls import eventually, names, refused
from tests.server.gated import GREEDY, HOLD, SLOW, Gate, marked
from tests.server_process import serve

ROWS = 1000
WEIGHTS = np.ones((ROWS, 256), np.float32)
WHOLE = graphs.table(ROWS).SerializeToString()


def with_layer(text):
    header = "g (int64[n] ids) => (float[n, 256] y) { t = Gather(rows, ids) "
    return graphs.parse(f"{header} {text} }}", rows=WEIGHTS).SerializeToString()


# The content of a file as large as a good one, its settings, and what its error says.
BAD = {
    "truncated": (WHOLE[:-1000], "", "truncated"),
    "zeroed": (WHOLE[:50] + bytes(len(WHOLE)), "", "damaged"),
    "unsupported": (with_layer("y = NoSuchOperator(t)"), "", "NoSuchOperator"),
    "misshapen": (with_layer("y = MatMul(t, rows)"), "", "MatMul"),
    "unplaceable": (WHOLE, 'pins = { absent = "reference" }', "no layer matches"),
    "cold": (WHOLE, "warm_up_shapes = { ids = [2, 2] }", "while warming up"),
}


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    return Gate(tmp_path_factory.mktemp("gate"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limited")
    marks = dict.fromkeys(["replaced", "unloaded", "new", "returning"], SLOW) | {"greedy": GREEDY}
    for name in ["a", "b", "c", *marks]:
        graphs.save(marked(graphs.table(ROWS), marks.get(name, "")), folder / f"{name}.onnx")
    for name, (content, settings, _) in BAD.items():
        (folder / f"{name}.onnx").write_bytes(content)
        (folder / f"{name}.toml").write_text(settings)
    return folder


@pytest.fixture(scope="module")
def server(folder, gate):
    with serve(folder, "--memory-limit", "2.5MB", "--backends", "reference", **gate.launch) as running:
        yield running


@pytest.fixture
def client(server):
    """With a and b in memory, and a the next to go."""
    with Client(server.address) as client:
        assert [value(client, name) for name in "abab"] == [1] * 4
        yield client


def value(client, name, token=0):
    return client.infer(name, {"ids": [token]})["y"][0, 0]


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_evicts_nothing_and_is_not_read_again_until_it_changes(server, client, folder, name):
    loads, phrase = server.metric("inferloom_loads_total"), BAD[name][2]
    for _ in range(3):
        with refused("UNAVAILABLE", name, phrase):
            value(client, name)
    assert server.metric("inferloom_loads_total") == loads + 1

    with pytest.raises(InferloomError, match=phrase):
        client.load("a", str(folder / f"{name}.onnx"), version=2)
    assert names(client, loaded=True) == {"a", "b"}

    if BAD[name][1]:
        (folder / f"{name}.toml").unlink()
    else:
        (folder / f"{name}.onnx").write_bytes(WHOLE)
    assert value(client, name) == 1
    assert names(client, loaded=True) == {"b", name}


def test_a_bad_upload_evicts_nothing(client, tmp_path):
    (tmp_path / "bad.onnx").write_bytes(BAD["unsupported"][0])
    with refused("UNIMPLEMENTED"):
        client.load("sent", tmp_path / "bad.onnx")
    assert names(client, loaded=True) == {"a", "b"}


def test_a_file_that_is_damaged_after_it_has_loaded_evicts_nothing(client, folder):
    assert [value(client, name) for name in "cab"] == [1] * 3
    (folder / "c.onnx").write_bytes(BAD["zeroed"][0])
    with refused("UNAVAILABLE", "damaged"):
        value(client, "c")
    assert names(client, loaded=True) == {"a", "b"}
    (folder / "c.onnx").write_bytes(WHOLE)


def test_room_is_made_after_a_files_first_load_and_before_its_later_ones(client, gate):
    for while_loading in ({"a", "b"}, {"b"}):
        with gate.holding(lambda: value(client, "returning")) as (answer,):
            assert names(client, loaded=True) == while_loading
        assert (answer.result(), names(client, loaded=True)) == (1, {"b", "returning"})
        assert [value(client, name) for name in "ab"] == [1, 1]


def test_a_first_load_that_runs_out_of_memory_is_given_room(client):
    assert value(client, "greedy") == 1
    assert names(client, loaded=True) == {"b", "greedy"}


def test_a_slow_load_holds_up_no_other(client, gate):
    with gate.holding(lambda: value(client, "new")) as (answer,):
        assert value(client, "c") == 1
    assert (answer.result(), names(client, loaded=True)) == (1, {"c", "new"})


def test_loads_whose_files_do_not_fit_together_take_turns(client, gate, folder, stub):
    large = graphs.save(graphs.table(2 * ROWS), folder / ".large.onnx").read_bytes()
    header = UploadHeader(model="large", size_in_bytes=len(large))
    with gate.holding(lambda: client.load("first", str(folder / "new.onnx"))):
        replies = stub.Upload(iter([UploadRequest(header=header), UploadRequest(chunk=large)]))
        assert next(replies).progress.done == len(large)
        assert names(client, loaded=True) == {"a", "b"}
    assert list(replies)[-1].HasField("loaded")
    assert names(client, loaded=True) == {"large"}


def test_a_busy_victim_finishes_its_request_and_holds_up_no_first_load(client, gate, tmp_path):
    with gate.holding(lambda: value(client, "a", HOLD)) as (answer,):
        value(client, "b")
        client.load("sent", graphs.save(graphs.table(ROWS), tmp_path / "sent.onnx"))
        assert names(client, loaded=True) == {"b", "sent"}
    assert answer.result() == 1


def test_a_load_on_demand_gives_way_to_a_reload(client, gate, tmp_path):
    with gate.holding(lambda: value(client, "replaced")) as (answer,):
        client.load("replaced", graphs.save(graphs.table(ROWS, value=7), tmp_path / "later.onnx"))
        eventually(answer.done)
    assert answer.result() == value(client, "replaced") == 7


def test_a_load_on_demand_gives_way_to_an_unload_and_evicts_nothing(client, gate):
    with gate.holding(lambda: value(client, "unloaded")) as (answer,):
        client.unload("unloaded")
        with refused("NOT_FOUND"):
            answer.result()
    assert "unloaded" not in names(client)
    assert names(client, loaded=True) == {"a", "b"}


def test_a_superseded_load_evicts_nothing(client, gate, folder):
    with gate.holding(lambda: client.load("superseded", str(folder / "new.onnx"))) as (loading,):
        client.unload("superseded")
    loading.result()
    assert names(client, loaded=True) == {"a", "b"}
