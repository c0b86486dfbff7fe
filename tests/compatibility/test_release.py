"""Today's server serves the client of release 96e8609, and the data that it stored (see write_stored.py)."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from tritonclient.grpc import InferenceServerClient, InferRequestedOutput

from inferloom_client import Client
from tests.protocol.calls import inputs
from tests.server import graphs
from tests.server.calls import factor, refused
from tests.server_process import environment, serve

RELEASE = "96e860951ac2403d6ef3196b86ded0983ac8dcd6"
HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = shutil.copytree(HERE / "stored", tmp_path_factory.mktemp("release") / "stored")
    graphs.save(graphs.scale(2), folder / "double.onnx")
    graphs.save(graphs.scale(3), folder / "triple.onnx")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    flags = ["--keep-uploads", folder / "uploads", "--backends", "cpu,reference", "--allow-shared-memory"]
    with serve(folder, *flags) as running:
        yield running
        running.require_clean_log()


@pytest.fixture
def client(server):
    with Client(server.address) as client:
        yield client


@pytest.fixture
def triton(server):
    with InferenceServerClient(server.address) as client:
        yield client


@pytest.fixture
def released_package(tmp_path):
    """The folder that holds the release's inferloom_client."""
    archive = ["git", "archive", "--output", tmp_path / "client.tar", RELEASE, "client"]
    if not shutil.which("git") or subprocess.run(archive, cwd=HERE.parents[1]).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"this needs a git clone that has commit {RELEASE}")
    subprocess.run(["tar", "-xf", "client.tar"], cwd=tmp_path, check=True)
    return tmp_path / "client"


def test_the_released_client_is_served(server, folder, released_package):
    program = [sys.executable, HERE / "released_client.py", server.address, folder]
    printed = subprocess.check_output(program, env=environment({"PYTHONPATH": released_package}))
    assert json.loads(printed) == {
        "client": str(released_package / "inferloom_client" / "__init__.py"),
        "life_cycle": [
            ["uploading", "warming up"],
            [[1, {"cpu": 1}, True], [2, {"reference": 1}, True]],
            [2, 3],
            "NOT_FOUND",
        ],
        "description": ["x", "float32", [5], 20, "INPUT"],
        "inference": [[2, 4], 1, "mine", 2],
        "stream": [-3, "INVALID_ARGUMENT", -6],
        "errors": ["NOT_FOUND", "INVALID_ARGUMENT"],
        "asynchronous": [2, 4, 6],
        "network": ["Mul", 3, 6, True],
        "session": [7, 14, 1, 2],
        "workspace": -8,
        "registry": ["Relu", True],
    }
    assert server.metric("inferloom_shared_memory_bytes_total") > 0


def test_a_kept_upload_is_served_with_its_name_version_and_external_data(client):
    assert factor(client, "org/kept", version=4) == -3


def test_its_settings_file_still_holds(client):
    steps = client.network("org/kept").steps
    assert [(list(step.layers), step.backend) for step in steps] == [(["scale"], "cpu"), (["flip"], "reference")]
    assert client.describe("org/kept", profile="short").inputs[0].user_shape == (2,)
    with refused("INVALID_ARGUMENT", "profile"):
        client.infer("org/kept", {"x": [1] * 4})


def test_a_kept_upload_from_triton_has_its_configuration_and_labels(triton):
    result = triton.infer("labelled", inputs(x=[1, 2]), "2", [InferRequestedOutput("y", class_count=1)])
    assert result.as_numpy("y").tolist() == [b"10.000000:1:high"]


def test_symbol_json_is_read_and_served(client, folder):
    with client.workspace() as sym:
        symbol = sym.from_json((folder / "symbol.json").read_text())
        assert (symbol.list_input_names("mutated"), symbol.internals()["x"].attr("note")) == (["total"], "kept")
        sym.serve("symbol", symbol, output_names=["y", "sum"])
    result = client.infer("symbol", {"x": [[1, 1], [-1, -1]]})
    assert (result["y"].tolist(), result["sum"].item()) == ([[3, 7], [0, 0]], 20)


def test_a_saved_session_has_its_edits_and_carries_its_state(triton):
    steps = [triton.infer("session", inputs(x=[x]), sequence_id=1, sequence_start=x == 1) for x in (1, 2)]
    assert [step.as_numpy("y").item() for step in steps] == [7, 21]
