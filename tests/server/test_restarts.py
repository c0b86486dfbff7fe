"""What outlasts a server: kept uploads, and clients."""

import itertools
import queue
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest

from inferloom.serving import sources
from inferloom.serving.stamps import stamp
from inferloom.serving.upload_store import UploadStore
from inferloom_client import Client
from inferloom_client.v1.inference_pb2 import UploadHeader, UploadRequest
from inferloom_client.v1.inference_pb2_grpc import InferenceServiceStub
from tests.server import graphs
from tests.server.calls import eventually, factor, names, refused
from tests.server.gated import HOLD, Gate
from tests.server_process import serve


def test_kept_uploads_survive_and_one_cut_off_by_kill_9_leaves_nothing(tmp_path):
    folder, scratch = tmp_path / "models", tmp_path / "scratch"
    graphs.save(graphs.scale(1), folder / "shadowed.onnx")
    with serve("--keep-uploads", folder) as server, Client(server.address) as client:
        for value, name in enumerate(["../org/net", "../org/net", "shadowed", "unloaded", "deleted"], 2):
            client.load(name, graphs.save(graphs.scale(value), scratch / str(value) / "m.onnx", external=True))
        client.unload("unloaded")
        client.unload("deleted", delete_uploads=True)
        (scratch / "bad.onnx").write_bytes(b"\x08")
        with refused("INVALID_ARGUMENT"):
            client.load("shadowed", scratch / "bad.onnx")

        content, parts = graphs.table(2000).SerializeToString(), queue.SimpleQueue()
        parts.put(UploadRequest(header=UploadHeader(model="../org/net", size_in_bytes=len(content))))
        parts.put(UploadRequest(chunk=content[:1_500_000]))
        with grpc.insecure_channel(server.address) as channel:
            cut_off = InferenceServiceStub(channel).Upload(iter(parts.get, None))
            eventually(lambda: any(file.stat().st_size > 1e6 for file in folder.rglob("model.onnx")))
            server.process.kill()
            with refused("UNAVAILABLE"):
                list(cut_off)
            parts.put(None)

    with serve(folder, "--keep-uploads", folder) as server, Client(server.address) as client:
        assert {name: factor(client, name) for name in names(client)} == {"../org/net": 3, "shadowed": 4, "unloaded": 5}
    assert len(list(folder.rglob("model.onnx"))) == len(list(folder.glob("upload-*"))) == 3
    assert (list(folder.glob(".*")), sorted(tmp_path.iterdir())) == ([], [folder, scratch])


def test_an_upload_does_not_look_changed_once_it_is_kept(tmp_path):
    store = UploadStore(tmp_path)
    before = stamp(graphs.save(graphs.scale(2), (staged := store.stage()) / "model.onnx", external=True))
    store.prepare("net", staged)
    assert stamp(store.commit("net", 1, staged)) == before


def test_an_uploads_folder_goes_with_its_last_version(tmp_path):
    store = UploadStore(tmp_path)
    for version in (1, 2):
        ((staged := store.stage()) / "model.onnx").touch()
        store.prepare("net", staged)
        store.commit("net", version, staged)
    store.discard("net", store.withdraw("net", 1))
    assert [(source.name, source.version) for source in sources.expand([str(tmp_path)])] == [("net", 2)]
    store.discard("net", store.withdraw("net", 2))
    store.close()
    assert list(tmp_path.iterdir()) == []


class Killed(BaseException):
    pass


@pytest.mark.parametrize(("renames", "expected"), [(0, "old"), (1, "old"), (2, "new"), (3, "new")])
def test_dying_between_any_two_renames_leaves_one_whole_model(tmp_path, monkeypatch, renames, expected):
    store = UploadStore(tmp_path)

    def keep(text):
        staged = store.stage()
        for name in ("model.onnx", "weights.data"):
            (staged / name).write_text(text)
        store.prepare("net", staged)
        store.commit("net", 1, staged)

    def dying_rename(path, target, count=itertools.count(), rename=Path.rename):  # noqa: B008
        if next(count) == renames:
            raise Killed
        return rename(path, target)

    keep("old")
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Path, "rename", dying_rename)
        keep("new")
        raise Killed
    store.close()
    UploadStore(tmp_path).recover()
    (source,) = sources.expand([str(tmp_path)])
    assert (source.name, source.version) == ("net", 1)
    assert [file.read_text() for file in tmp_path.rglob("*") if file.suffix in (".onnx", ".data")] == [expected] * 2


def test_a_start_leaves_another_live_servers_uploads_alone(tmp_path):
    staged = UploadStore(tmp_path).stage()
    UploadStore(tmp_path).recover()
    assert staged.exists()


def test_a_client_carries_on_with_a_restarted_server(served_folder, tmp_path):
    gate, values = Gate(tmp_path), [1, HOLD, 3, 4, 5]
    arguments = [served_folder / "double.onnx", "--unix-socket", tmp_path / "a b%.sock", "--max-batch-ms", 0]

    def refilled():
        buffer = [0]
        for buffer[0] in values:
            yield {"x": buffer}

    with ThreadPoolExecutor() as threads:
        with serve(*arguments, **gate.launch) as server, gate.closed():
            client, impatient = (
                Client(server.address, reconnect_timeout=120),
                Client(server.address, reconnect_timeout=0),
            )
            assert factor(impatient, "double") == 2
            streamed = threads.submit(list, client.infer_stream("double", refilled(), timeout=120))
            eventually(lambda: [HOLD] in gate.batches())
            single = threads.submit(client.infer, "double", {"x": [6]}, timeout=120)
            eventually(lambda: server.metric("inferloom_queue_depth") == 4)
            server.process.kill()
            server.process.wait()
        with refused("UNAVAILABLE", server.address):
            factor(impatient, "double")
        with refused("UNAVAILABLE"):
            client.unload("double")
        with serve(*arguments), client, impatient:
            assert [result["y"].item() for result in streamed.result()] == [2 * value for value in values]
            assert single.result()["y"].item() == 12
