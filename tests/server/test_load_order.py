"""Changes to one name take effect in the order accepted, by whichever door they come. A gate makes a load slow."""

import itertools
import queue

import pytest
from tritonclient.grpc import InferenceServerClient

from inferloom_client import Client
from inferloom_client.v1.inference_pb2 import LoadRequest, UploadHeader, UploadRequest
from tests.server import graphs
from tests.server.calls import eventually, factor, names, refused
from tests.server.gated import SLOW, Gate, marked
from tests.server_process import serve

FIRST, EARLIER, LATER = 1, 2, 3


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    return Gate(tmp_path_factory.mktemp("gate"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def server(folder, gate):
    with serve("--keep-uploads", folder, "--backends", "reference", **gate.launch) as running:
        yield running
        running.require_clean_log()


@pytest.fixture
def name(tmp_path):
    return tmp_path.name


def scale(value, mark=""):
    return marked(graphs.scale(value), mark)


@pytest.fixture
def doors(server, client, folder, name):
    """Every call that changes what `name` serves."""

    numbers = itertools.count()

    def file(model):
        return graphs.save(model, folder / ".files" / f"{name}-{next(numbers)}.onnx")

    def triton_load(model):
        graphs.save(model, folder / f"{name}.onnx")
        triton.load_model(name)

    def symbol(model):
        with client.workspace() as workspace:
            workspace.serve(name, workspace.from_onnx(model))

    with InferenceServerClient(server.address) as triton:
        yield {
            "path": lambda model: client.load(name, str(file(model))),
            "upload": lambda model: client.load(name, file(model)),
            "symbol": symbol,
            "triton_load": triton_load,
            "triton_files": lambda model: triton.load_model(
                name, config="{}", files={"file:1/model.onnx": model.SerializeToString()}
            ),
            "unload": lambda _: client.unload(name),
            "triton_unload": lambda _: triton.unload_model(name),
        }


def served(client, name):
    return {each.version: factor(client, name, each.version) for each in client.list() if each.name == name}


@pytest.mark.parametrize("later", ["path", "upload", "triton_files", "unload", "triton_unload"])
@pytest.mark.parametrize("earlier", ["path", "upload", "symbol", "triton_load", "triton_files"])
def test_a_later_change_neither_waits_for_a_slow_load_nor_is_undone_by_it(client, gate, doors, name, earlier, later):
    expected = {} if later.endswith("unload") else {1: LATER}
    with gate.holding(lambda: doors[earlier](scale(EARLIER, SLOW))) as (slow,):
        doors[later](scale(LATER))
        assert served(client, name) == expected
    slow.result()
    assert served(client, name) == expected


def test_a_later_load_that_fails_undoes_nothing(client, gate, doors, name):
    unknown = graphs.parse("g (float[n] x) => (float[n] y) { y = NoSuchOperator(x) }")
    with gate.holding(lambda: doors["upload"](scale(EARLIER, SLOW))), refused("UNIMPLEMENTED"):
        doors["upload"](unknown)
    assert served(client, name) == {1: EARLIER}


def test_a_stalled_upload_keeps_its_place_and_holds_up_nothing(client, stub, doors, name):
    model, parts = scale(EARLIER), queue.SimpleQueue()
    model.doc_string = " " * 2**21
    content = model.SerializeToString()
    parts.put(UploadRequest(header=UploadHeader(model=name, size_in_bytes=len(content))))
    parts.put(UploadRequest(chunk=content[:-1]))
    replies = stub.Upload(iter(parts.get, None))
    assert next(replies).progress.stage == "uploading"
    doors["upload"](scale(LATER))
    parts.put(UploadRequest(chunk=content[-1:]))
    parts.put(None)
    assert list(replies)[-1].loaded.model.version == 1
    assert served(client, name) == {1: LATER}


@pytest.mark.parametrize(("is_abandoned", "expected"), [(False, {1: FIRST, 2: LATER}), (True, {1: LATER})])
def test_a_load_with_no_version_replaces_the_highest_that_earlier_loads_leave(
    client, stub, gate, doors, folder, name, is_abandoned, expected
):
    doors["upload"](scale(FIRST))
    slow = graphs.save(scale(EARLIER, SLOW), folder / ".files" / f"{name}.onnx")
    content = scale(LATER).SerializeToString()
    header = UploadHeader(model=name, size_in_bytes=len(content))
    with gate.closed():
        earlier = stub.Load(LoadRequest(model=name, version=2, source=str(slow)))
        eventually(gate.batches)
        later = stub.Upload(iter([UploadRequest(header=header), UploadRequest(chunk=content)]))
        assert next(later).progress.stage == "uploading"
        if is_abandoned:
            earlier.cancel()
            list(later)
    if not is_abandoned:
        assert [list(call)[-1].loaded.model.version for call in (earlier, later)] == [2, 2]
    assert served(client, name) == expected


def test_a_folder_of_versions_is_one_change(client, gate, folder, name):
    home = folder / ".files" / name
    for version, mark in [(1, ""), (2, ""), (3, SLOW)]:
        graphs.save(scale(EARLIER, mark), home / str(version) / "model.onnx")
    with gate.holding(lambda: client.load(name, str(home))):
        client.unload(name, version=1)
        client.load(name, graphs.save(scale(LATER), home / ".later.onnx"), version=2)
        with refused("NOT_FOUND"):
            client.unload(name, version=4)
    assert served(client, name) == {2: LATER, 3: EARLIER}


def test_tritons_load_unloads_the_versions_that_came_before_it_alone(client, gate, doors, folder, name, tmp_path):
    client.load(name, str(graphs.save(scale(FIRST), folder / ".files" / f"{name}.onnx")), version=5)
    with gate.holding(lambda: doors["triton_load"](scale(EARLIER, SLOW))):
        client.load(name, graphs.save(scale(LATER), tmp_path / "later.onnx"), version=7)
    assert served(client, name) == {1: EARLIER, 7: LATER}


@pytest.mark.parametrize(("later", "kept"), [("upload", LATER), ("delete", None), ("unload", EARLIER)])
def test_the_kept_files_follow_the_order_too(server, client, gate, doors, folder, name, later, kept):
    doors["delete"] = lambda _: client.unload(name, delete_uploads=True)
    doors["upload"](scale(FIRST))
    with gate.holding(lambda: doors["upload"](scale(EARLIER, SLOW))):
        doors[later](scale(LATER))
    with InferenceServerClient(server.address) as triton:
        listed = name in {each.name for each in triton.get_model_repository_index().models}
        assert listed == (kept is not None)
        if listed:
            triton.load_model(name)
    assert served(client, name) == ({1: kept} if kept else {})


def test_many_slow_loads_hold_up_no_other_name(client, gate, doors, name, tmp_path):
    slow = graphs.save(scale(EARLIER, SLOW), tmp_path / "slow.onnx")
    with gate.holding(*(lambda index=index: client.load(f"{name}-{index}", slow) for index in range(8))):
        doors["upload"](scale(LATER))
        assert served(client, name) == {1: LATER}


def test_the_watcher_takes_its_place_in_the_order(gate, tmp_path):
    folder, watch = tmp_path / "models", ["--watch", "--watch-interval", 0.02, "--backends", "reference"]

    def put(name, model):
        graphs.save(model, folder / ".new.onnx").rename(folder / f"{name}.onnx")

    def wait_for_two_looks(name):
        put(name, scale(FIRST))
        eventually(lambda: name in names(client))

    for name in ("replaced", "unloaded", "deleted"):
        put(name, scale(FIRST))
    with serve("--keep-uploads", folder, *watch, **gate.launch) as server, Client(server.address) as client:
        later = graphs.save(scale(LATER), tmp_path / "later.onnx")
        slow = graphs.save(scale(EARLIER, SLOW), folder / ".slow.onnx")
        with gate.holding(lambda: client.load("deleted", str(slow))):
            (folder / "deleted.onnx").unlink()
            for name in ("replaced", "unloaded"):
                put(name, scale(EARLIER, SLOW))
            eventually(lambda: len(gate.batches()) == 3)
            wait_for_two_looks("other")
            client.load("replaced", later)
            client.unload("unloaded")
        eventually(lambda: server.log().count("Dropped a load") == 2)

        client.load("brief", later)
        client.unload("brief")
        wait_for_two_looks("last")
        expected = {"replaced": LATER, "deleted": EARLIER, "other": FIRST, "last": FIRST}
        assert {name: factor(client, name) for name in names(client)} == expected


def test_what_a_client_changes_during_the_start_outlasts_it(gate, tmp_path):
    folder, socket = tmp_path / "models", tmp_path / "s"
    for name, mark in [("a", SLOW), ("replaced", ""), ("unloaded", "")]:
        graphs.save(scale(FIRST, mark), folder / f"{name}.onnx")

    def start_and_ask():
        with serve(folder, "--unix-socket", socket, "--backends", "reference", **gate.launch):
            return {name: factor(client, name) for name in names(client)}

    with Client(f"unix:{socket}") as client:
        with gate.holding(start_and_ask) as (answers,):
            client.load("replaced", graphs.save(scale(LATER), tmp_path / "later.onnx"))
            client.unload("unloaded")
        assert answers.result() == {"a": FIRST, "replaced": LATER}
