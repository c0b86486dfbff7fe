"""Where models come from: files, folders, the hub and uploads."""

import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from inferloom.errors import Error
from inferloom.serving import sources
from inferloom_client import Client
from inferloom_client.v1.inference_pb2 import ExternalFile, UploadHeader, UploadRequest
from tests.server import graphs
from tests.server.calls import factor, refused
from tests.server.mock_hub import mock_hub
from tests.server_process import serve


def with_external_data(folder, value):
    graphs.save(graphs.scale(value), folder / "model.onnx", external=True)
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    one, two, three = (graphs.scale(value).SerializeToString() for value in (1, 2, 3))
    split = with_external_data(tmp_path_factory.mktemp("split"), 4)
    snapshots = {
        ("org/plain", "main"): {"model.onnx": one, "other.onnx": two},
        ("org/plain", "v2"): {"model.onnx": three},
        ("org/single", "main"): {"README.md": b"", "deep/net.onnx": two},
        ("org/split", "main"): {f"onnx/{name}": data for name, data in split.items()},
        ("org/several", "main"): {"a.onnx": one, "b.onnx": two},
        ("org/quantised", "main"): {"onnx/model.onnx": one, "onnx/model_int8.onnx": two},
        ("org/none", "main"): {"README.md": b""},
    }
    with mock_hub(snapshots, tmp_path_factory.mktemp("hub")) as environment:
        yield environment


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("sources")
    files = ["stem.onnx", "parent/model.onnx", "all/flat.onnx", "all/versioned/2/model.onnx"]
    for value, file in enumerate([*files, "all/versioned/10/model.onnx"], 1):
        graphs.save(graphs.scale(value), root / file)
    with_external_data(root / "elsewhere", 6)
    return root


@pytest.fixture(scope="module")
def sourced(root, hub):
    arguments = ["stem.onnx", "parent/model.onnx", "all", "org/named=elsewhere/model.onnx", "hf://org/split"]
    with serve(*arguments, "--allow-hub", env=hub, cwd=root) as server, Client(server.address) as client:
        yield client


def test_each_kind_of_source_is_served_under_its_name(sourced):
    expected = {"stem": 1, "parent": 2, "flat": 3, "versioned": 5, "org/named": 6, "split": 4}
    assert {name: factor(sourced, name) for name in expected} == expected


def test_the_highest_version_answers_unless_one_is_named(sourced):
    assert [model.version for model in sourced.list() if model.name == "versioned"] == [2, 10]
    assert (factor(sourced, "versioned"), factor(sourced, "versioned", 2)) == (5, 4)


def test_a_client_may_name_a_file_in_a_served_folder(sourced, root):
    sourced.load("again", str(root / "all" / "versioned"))
    assert (factor(sourced, "again", 2), factor(sourced, "again", 10)) == (4, 5)
    sourced.unload("again", version=10)
    assert factor(sourced, "again") == 4


@pytest.mark.parametrize(
    ("address", "expected"), [("org/plain", 1), ("org/plain/other.onnx", 2), ("org/plain@v2", 3), ("org/single", 2)]
)
def test_hub_addresses(sourced, address, expected):
    sourced.load("hub", f"hf://{address}")
    assert factor(sourced, "hub") == expected


@pytest.mark.parametrize(
    ("address", "code", "phrase"),
    [
        ("hf://org/several", "INVALID_ARGUMENT", "a.onnx, b.onnx"),
        ("hf://org/none", "NOT_FOUND", "has no ONNX file"),
        ("hf://org/none", "NOT_FOUND", "optimum-cli export onnx --model org/none"),
        ("hf://org/absent", "NOT_FOUND", "no such repository"),
        ("hf://org/plain@absent", "NOT_FOUND", "no such revision"),
        ("hf://org/plain/absent.onnx", "NOT_FOUND", "no file absent.onnx"),
        ("hf://org", "INVALID_ARGUMENT", "hf://org/repo"),
        ("ftp://host/model.onnx", "INVALID_ARGUMENT", "hf://org/repo"),
    ],
)
def test_hub_addresses_that_lead_nowhere(sourced, address, code, phrase):
    with refused(code, phrase):
        sourced.load("hub", address)


def test_a_download_reports_progress(sourced):
    events = []
    sourced.load("hub", "hf://org/several/a.onnx", progress=lambda *event: events.append(event))
    sourced.load("hub", "hf://org/several/b.onnx", progress=lambda *event: events.append(event))
    size = graphs.scale(1).ByteSize()
    assert ("downloading", size, size) in events


def test_a_cached_hub_model_is_served_offline_and_can_be_uploaded(sourced, hub):
    for address in ("org/single", "org/quantised/onnx/model_int8.onnx"):
        sourced.load("hub", f"hf://{address}")
    (cached,) = Path(hub["HF_HUB_CACHE"]).glob("*split/snapshots/*/onnx/model.onnx")
    assert cached.is_symlink()
    arguments = ("hf://org/split", "only=hf://org/single", "--allow-hub")
    with serve(*arguments, env=hub | {"HF_HUB_OFFLINE": "1"}) as server, Client(server.address) as client:
        client.load("uploaded", cached)
        assert factor(client, "split") == factor(client, "uploaded") == 4
        assert factor(client, "only") == 2
        with refused("UNAVAILABLE", "add one that is in the cache to the address: onnx/model_int8.onnx"):
            client.load("hub", "hf://org/quantised")


def test_the_hubs_library_is_required_in_a_version_that_reports_progress():
    """hf_hub_download has taken tqdm_class since 1.1."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    (needed,) = (each for each in map(Requirement, project["dependencies"]) if each.name == "huggingface_hub")
    assert "1.0.1" not in needed.specifier


def test_an_upload_of_many_chunks_with_external_data(client, upload, tmp_path):
    file, events = graphs.save(graphs.table(3000, value=7), tmp_path / "big" / "t.onnx", external=True), []
    client.load("big", file, progress=lambda *event: events.append(event))
    assert client.infer("big", {"ids": [2999]})["y"].min() == 7
    total = sum(each.stat().st_size for each in file.parent.iterdir())
    sent = [done for stage, done, _ in events if stage == "uploading"]
    assert len(sent) > 1
    assert sent[-1] == total


def header(size=4, **fields):
    return UploadRequest(header=UploadHeader(model="broken", size_in_bytes=size, **fields))


def external(location):
    return header(0, external_files=[ExternalFile(location=location, size_in_bytes=0)])


@pytest.mark.parametrize(
    ("parts", "phrase"),
    [
        ([], "begins with its header"),
        ([UploadRequest(chunk=b"abcd")], "begins with its header"),
        ([header(), header()], "only one header"),
        ([header(), UploadRequest(chunk=b"ab")], "ended after 2 of 4 bytes"),
        ([header(), UploadRequest(chunk=b"abcde")], "longer than the 4 bytes"),
        ([external("../outside")], "not inside the model's folder"),
        ([external("model.onnx")], "cannot store 'model.onnx'"),
        ([external("model.toml")], "is for settings"),
        ([UploadRequest(header=UploadHeader())], "not a model name"),
    ],
)
def test_a_malformed_upload_serves_nothing(client, stub, parts, phrase):
    with refused("INVALID_ARGUMENT", phrase):
        list(stub.Upload(iter(parts)))
    assert "broken" not in [model.name for model in client.list()]


def test_the_client_sends_no_file_from_outside_the_models_folder(client, tmp_path):
    file = graphs.save(graphs.scale(2), tmp_path / "model" / "m.onnx", external=True)
    (file.parent / "weights.data").rename(tmp_path / "private")
    with refused("NOT_FOUND", "weights.data"):
        client.load("leak", file)
    (file.parent / "weights.data").symlink_to(tmp_path / "private")
    with refused("INVALID_ARGUMENT", "leads out of the model's folder"):
        client.load("leak", file)


def test_two_sources_with_one_name_are_refused(root):
    with pytest.raises(Error, match=r"stem: both .* NAME=SOURCE"):
        sources.expand([str(root / "stem.onnx"), f"stem={root / 'parent'}"])


def test_a_file_name_may_hold_an_equals_sign(tmp_path):
    file = graphs.save(graphs.scale(1), tmp_path / "epoch=3.onnx")
    assert [(each.name, each.location) for each in sources.expand([str(file)])] == [("epoch=3", file)]
