"""Files that are not what they should be, and reloading while requests arrive."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import grpc
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from inferloom_client import Client
from inferloom_client.v1.network_pb2 import InspectRequest
from inferloom_client.v1.network_pb2_grpc import NetworkServiceStub
from tests.server import graphs
from tests.server.calls import factor, refused
from tests.server_process import serve

WHOLE = graphs.table(100).SerializeToString()


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        (WHOLE[: len(WHOLE) // 2], "truncated"),
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "Git LFS pointer"),
        (b"PK\x03\x04" + bytes(100), "PyTorch"),
    ],
    ids=["truncated", "empty", "pointer", "pytorch"],
)
def test_a_reload_that_fails_says_why_and_the_old_model_stays(client, upload, tmp_path, content, phrase):
    name = upload(graphs.scale(3))
    (tmp_path / "bad.onnx").write_bytes(content)
    with refused("INVALID_ARGUMENT", name, phrase):
        client.load(name, tmp_path / "bad.onnx")
    assert factor(client, name) == 3


def test_a_missing_data_file(client, served_folder):
    file = graphs.save(graphs.scale(2), served_folder / ".split" / "model.onnx", external=True)
    (file.parent / "weights.data").unlink()
    with refused("INVALID_ARGUMENT", "'weights.data'", "missing"):
        client.load("split", str(file))


@pytest.mark.parametrize(("opset", "ir_version"), [(7, 4), (onnx.defs.onnx_opset_version(), onnx.IR_VERSION)])
def test_old_and_new_files_load(client, upload, opset, ir_version):
    model = graphs.scale(3, opset)
    model.ir_version = ir_version
    assert factor(client, upload(model)) == 3


def test_unsupported_operators_are_listed_together(upload):
    model = graphs.parse("g (float[n] x) => (float[n] y) { [one] t = my.First(x) [two] y = my.Second(t) }")
    model.opset_import.append(helper.make_opsetid("my", 1))
    with refused("UNIMPLEMENTED", "one", "First", "two", "Second"):
        upload(model)


def test_a_model_that_refuses_made_up_inputs_still_loads(client, upload):
    name = upload(graphs.table(1, 2))
    assert client.infer(name, {"ids": [0]})["y"].tolist() == [[1, 1]]


def test_versions_are_added_and_replaced(client, upload):
    upload(graphs.scale(1), version=1)
    upload(graphs.scale(5), version=5)
    name = upload(graphs.scale(6))
    assert [factor(client, name, version) for version in (1, 5, None)] == [1, 6, 6]
    assert client.infer(name, {"x": [1]}).version == 5


def test_the_client_follows_a_model_whose_types_change(server, client, upload, tmp_path):
    name = upload(graphs.identity(TensorProto.FLOAT))
    assert client.infer(name, {"x": [1]})["y"].dtype == np.float32
    with Client(server.address) as other:
        other.load(name, graphs.save(graphs.identity(TensorProto.INT32), tmp_path / "other.onnx"))
    assert client.infer(name, {"x": [1]})["y"].dtype == np.int32


def test_under_reloads_no_request_fails_and_each_answer_is_one_models(client, upload):
    def squaring(value):
        text = "g (float[n] x) => (float[n] y) { t = Mul(x, a) y = Mul(t, b) }"
        return graphs.parse(text, a=np.float32([value]), b=np.float32([value]))

    name, done = upload(squaring(2)), threading.Event()

    def ask():
        answers = []
        while not done.wait(0.001):
            answers.append(factor(client, name))
        return [*answers, factor(client, name)]

    with ThreadPoolExecutor() as threads:
        askers = [threads.submit(ask) for _ in range(3)]
        try:
            for value in (3, 5, 7):
                upload(squaring(value))
        finally:
            done.set()
    for answers in (asker.result() for asker in askers):
        assert set(answers) <= {4, 9, 25, 49}
        assert (answers, answers[-1]) == (sorted(answers), 49)


def test_under_reloads_a_question_about_one_graph_is_never_answered_from_another(channel, upload):
    def with_layer(layer):
        return graphs.parse(f"g (float[n] x) => (float[n] y) {{ [{layer}] y = Neg(x) }}")

    name, stub, done = upload(with_layer("first")), NetworkServiceStub(channel), threading.Event()
    pinned = InspectRequest(network=stub.Inspect(InspectRequest(network={"model": name})).network)

    def ask():
        answers = set()
        while not done.is_set():
            try:
                answers.add(stub.Inspect(pinned).layers[1].name)
            except grpc.RpcError as error:
                answers.add(error.code().name)
        return answers

    with ThreadPoolExecutor() as threads:
        askers = [threads.submit(ask) for _ in range(4)]
        try:
            for layer in ["second", "first"] * 12:
                upload(with_layer(layer))
        finally:
            done.set()
    assert set().union(*(asker.result() for asker in askers)) == {"first", "FAILED_PRECONDITION"}


def test_threads_descriptors_and_mappings_level_off(server, client, tmp_path):
    """A model's weights and compiled code are each a mapping. The bound is well under one a cycle."""
    file, process = graphs.save(graphs.dense(), tmp_path / "cycled.onnx"), Path(f"/proc/{server.process.pid}")

    def counts_after(cycles):
        for _ in range(cycles):
            client.load("cycled", file)
            client.infer("cycled", {"x": np.eye(4)})
            client.unload("cycled")
        mappings = (process / "maps").read_text().splitlines()
        return np.array([len(list((process / "task").iterdir())), len(list((process / "fd").iterdir())), len(mappings)])

    early = counts_after(10)
    assert (counts_after(40) - early).max() < 20


def test_200_new_shapes_compile_nothing(server, client):
    def compiled():
        return server.metric("inferloom_cache_hits_total") + server.metric("inferloom_cache_misses_total")

    before = compiled()
    results = client.infer_stream("dense", ({"x": np.ones((rows, 4))} for rows in range(1, 201)))
    assert [len(result["positive"]) for result in results] == list(range(1, 201))
    assert compiled() == before > 0


def test_a_server_confined_to_one_core_starts_no_compute_workers(served_folder):
    confined = f"import os; os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}]); import inferloom.__main__"
    with serve(served_folder / "dense.onnx", program=[sys.executable, "-c", confined]) as server:
        with Client(server.address) as client:
            assert client.infer("dense", {"x": np.ones((10_000, 4))})["positive"].shape == (10_000, 3)
        threads = []
        for thread in Path(f"/proc/{server.process.pid}/task").iterdir():
            with suppress(FileNotFoundError, ProcessLookupError):  # Ended since the listing.
                threads.append((thread / "comm").read_text())
    assert threads and "inferloom-cpu\n" not in threads


@pytest.mark.models
def test_an_upload_of_over_2_gb(client, tmp_path):
    rows, columns = 2**21 + 1, 256
    model = graphs.table(1, columns)
    weights = model.graph.initializer[0]
    weights.dims[0] = rows
    onnx.external_data_helper.set_external_data(weights, "weights.data")
    weights.ClearField("raw_data")
    with (tmp_path / "weights.data").open("wb") as file:
        file.seek(4 * (rows - 1) * columns)
        file.write(np.full(columns, 7, np.float32).tobytes())
    (tmp_path / "large.onnx").write_bytes(model.SerializeToString())
    client.load("large", tmp_path / "large.onnx")
    assert client.infer("large", {"ids": [0, rows - 1]})["y"][:, -1].tolist() == [0, 7]
    client.unload("large")
