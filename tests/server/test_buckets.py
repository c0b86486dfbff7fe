"""Models in a bucket, against a stand-in that misbehaves. tests/deploy/test_buckets.py has a real store."""

import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from inferloom.errors import InvalidArgumentError, PermissionDeniedError, UnavailableError
from inferloom.serving import download_folder, object_store, sources
from inferloom.serving.access import Access
from inferloom.serving.downloads import Download, stamp
from inferloom.serving.loading import unreported
from inferloom_client import Client
from tests.server import graphs
from tests.server.calls import command, eventually, factor, names, refused
from tests.server.mock_bucket import mock_bucket
from tests.server_process import serve


def scale(value):
    return graphs.scale(value).SerializeToString()


def split(folder, value, name="model.onnx"):
    """The objects of a model with external data."""
    with tempfile.TemporaryDirectory() as scratch:
        graphs.save(graphs.scale(value), Path(scratch, name), external=True)
        return {f"{folder}/{file.name}": file.read_bytes() for file in Path(scratch).iterdir()}


@pytest.fixture(scope="module")
def store():
    """This process, too, knows no other address."""
    with mock_bucket() as store, pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in store.environment.items():
            patch.setenv(name, value)
        yield store
        object_store._connect.cache_clear()


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="module")
def watching(store, cache):
    store.objects |= split("served/split/1", 2) | {"served/": b"", "served/flat.onnx": scale(3), "a=1.onnx": scale(4)}
    flags = ("--watch", "--watch-interval", 0.05, "--memory-limit", "1MB", "--allow-bucket", "s3://bucket/allowed")
    with serve(
        "s3://bucket/served", "s3://bucket/a=1.onnx", *flags, "--cache-dir", cache, env=store.environment
    ) as ran:
        yield ran
        ran.require_clean_log()


@pytest.fixture
def client(watching):
    with Client(watching.address) as client:
        yield client


@pytest.fixture
def download(store, tmp_path):
    return lambda key: Download("m", sources.locate(f"s3://bucket/{key}"), tmp_path / "cache", unreported)


def files_of(download):
    root = download.path.parents[len(download.origin.key.parts) - 1]
    return {file.relative_to(root).as_posix() for file in root.rglob("*") if file.is_file()}


def test_files_and_folders_are_served_even_after_the_cache_is_deleted(client, cache):
    assert factor(client, "split") == 2
    shutil.rmtree(cache / "buckets")
    assert (factor(client, "flat"), factor(client, "a=1")) == (3, 4)


def test_a_watched_model_comes_changes_and_goes(client, watching, store, cache):
    new, folders = split("served/new/1", 5), set(cache.glob("buckets/inferloom-*"))
    store.objects["served/new/1/model.onnx"] = new["served/new/1/model.onnx"]
    eventually(lambda: "'weights.data', which is missing" in watching.log())
    store.objects |= new
    eventually(lambda: "new" in names(client))
    assert factor(client, "new") == 5

    store.objects |= split("served/new/1", 6)
    eventually(lambda: factor(client, "new") == 6)
    for key in new:
        del store.objects[key]
    eventually(lambda: "new" not in names(client))
    assert watching.log().count("Loaded new version 1") == 2
    assert store.downloads.count("served/new/1/model.onnx") == 1
    eventually(lambda: set(cache.glob("buckets/inferloom-*")) <= folders)


def test_a_download_that_breaks_off_is_not_served_and_is_tried_again(client, watching, store):
    store.breaking.add("served/split/2/weights.data")
    store.objects |= split("served/split/2", 7)
    eventually(lambda: "Cannot load split version 2" in watching.log())
    assert factor(client, "split") == 2
    store.breaking.clear()
    eventually(lambda: factor(client, "split") == 7)


def test_a_client_loads_from_an_allowed_prefix_with_progress(client, store):
    objects, events = split("allowed/m/3", 8), []
    store.objects |= objects
    client.load("m", "s3://bucket/allowed/m", progress=lambda *event: events.append(event))
    assert factor(client, "m", 3) == 8
    size = sum(map(len, objects.values()))
    assert ("downloading", size, size) in events
    with refused("NOT_FOUND", "no file or folder s3://bucket/allowed/absent"):
        client.load("m", "s3://bucket/allowed/absent")
    with refused("PERMISSION_DENIED", "--allow-bucket"):
        client.load("m", "s3://bucket/served/flat.onnx")


def test_a_checkpoint_comes_too_but_only_from_the_models_own_folder(client, store, tmp_path):
    tuned = safetensors.numpy.save({"rows": np.full((2, 2), 9, np.float32)})
    table = graphs.table(2, 2).SerializeToString()
    store.objects |= {"allowed/t/1/model.onnx": table, "allowed/t/tuned.safetensors": tuned}
    store.objects["allowed/t/1/model.toml"] = b'weights = "../tuned.safetensors"'
    client.load("t", "s3://bucket/allowed/t")
    assert client.infer("t", {"ids": [0]})["y"].tolist() == [[9, 9]]
    (local := tmp_path / "tuned.safetensors").write_bytes(tuned)
    for path in (local, "../../tuned.safetensors", f"{'../' * 20}{local}", "~/tuned.safetensors"):
        store.objects["allowed/t/1/model.toml"] = f'weights = "{path}"'.encode()
        with refused("INVALID_ARGUMENT", "weights that are outside s3://bucket/allowed/t"):
            client.load("t", "s3://bucket/allowed/t")


@pytest.mark.parametrize(
    "address", ["s3://bucket/team-b/m.onnx", "s3://bucket", "s3://twin/team/m", "gs://bucket/team/m"]
)
def test_a_prefix_allows_only_what_is_under_it(address):
    access = Access(True, buckets=(sources.locate("s3://bucket/team"),))
    access.require_location("m", sources.locate("s3://bucket/team/m.onnx"))
    with pytest.raises(PermissionDeniedError, match="--allow-bucket"):
        access.require_location("m", sources.locate(address))


@pytest.mark.parametrize("rest", ["", "bucket/a/../b", "bucket/./a", "bucket//a", "bucket/a\n", "host:9000/a", "a@b/c"])
def test_an_address_is_a_bucket_and_a_plain_path(rest):
    with pytest.raises(InvalidArgumentError, match="not of the form s3://bucket/path"):
        sources.locate(f"s3://{rest}")


def test_a_bucket_that_cannot_be_listed(store):
    for name, phrase in (("absent", "there is no bucket"), ("private", "credentials may not read")):
        with pytest.raises(Exception, match=phrase):
            sources.expand([f"s3://{name}/m"])


def test_only_a_models_own_files_are_downloaded(store, download):
    text = ["tokenizer.json", "config.json", "1_Pooling/config.json", "onnx/model.toml"]
    triton = ["config.pbtxt", "labels.txt", "initial_state/h", "2/model.onnx"]
    others = ["text/pytorch_model.bin", "text/onnx/model_int8.onnx", "text/1_Pooling/notes", "triton/1/model.onnx"]
    own = split("text/onnx", 1) | dict.fromkeys((f"text/{name}" for name in text), b" ")
    store.objects |= own | dict.fromkeys([*others, *(f"triton/{name}" for name in triton)], b" ")
    assert files_of(download("text/onnx/model.onnx")) == own.keys()
    assert files_of(download("triton/2/model.onnx")) == {f"triton/{name}" for name in triton}
    assert [each.version for each in sources.expand(["s3://bucket/triton"])] == [2]


def test_a_stamp_changes_with_the_models_own_files_alone(store, download):
    store.objects |= split("stamped", 1, "net.onnx")

    def look():
        return stamp(*(source.location for source in sources.expand(["s3://bucket/stamped/net.onnx"])))

    first = look()
    store.objects["stamped/other.onnx"] = scale(1)
    assert first == download("stamped/net.onnx").stamp == look()
    store.objects |= split("stamped", 2, "net.onnx")
    assert first != (second := look())
    assert second == download("stamped/net.onnx").stamp == look()


@pytest.mark.parametrize("key", ["../../../../../escaped", "a/../../../../../../escaped", "/escaped", "./escaped"])
def test_no_key_becomes_a_path_outside_the_cache(store, download, tmp_path, monkeypatch, key):
    for name, data in {"1/model.onnx": scale(1), "config.pbtxt": b"", key: b"text"}.items():
        monkeypatch.setitem(store.objects, f"odd/{name}", data)
    with pytest.raises(UnavailableError, match=r"cannot read s3://bucket/odd.*invalid path"):
        download("odd/1/model.onnx")
    assert list(tmp_path.rglob("escaped")) == []


def test_external_data_may_not_climb(store, download):
    model = split("climbing", 1)["climbing/model.onnx"]
    store.objects["climbing/model.onnx"] = model.replace(b"weights.data", b"../../a.data")
    with pytest.raises(InvalidArgumentError, match="not inside the model's folder"):
        download("climbing/model.onnx")


def test_files_of_two_moments_are_never_mixed(store, download, tmp_path):
    store.objects |= split("moving", 1)
    store.overwrites["moving/model.onnx"] = split("moving", 2)
    with pytest.raises(UnavailableError, match=r"weights\.data changed while it was being read"):
        download("moving/model.onnx")
    assert list(tmp_path.glob("cache/buckets/inferloom-*")) == []


def test_the_cache_is_reused_unless_damaged_and_keeps_its_bound(store, download, tmp_path, monkeypatch):
    store.objects |= {f"kept/{value}.onnx": scale(value) for value in range(5)}
    monkeypatch.setattr(download_folder, "MOST_BYTES", len(scale(0)))
    (left := tmp_path / "cache/buckets/inferloom-download-killed").mkdir(parents=True)
    download("kept/0.onnx")
    in_use = download("kept/0.onnx")
    in_use.path.write_bytes(scale(9))
    assert (store.downloads.count("kept/0.onnx"), left.exists()) == (1, False)
    in_use = download("kept/0.onnx")
    for value in range(1, 5):
        download(f"kept/{value}.onnx")
    assert in_use.path.read_bytes() == scale(0)
    assert {file.read_bytes() for file in tmp_path.glob("cache/buckets/objects/*")} == set(map(scale, (0, 3, 4)))


def test_the_cache_need_not_be_writable(store, download, tmp_path):
    store.objects["anywhere.onnx"] = scale(1)
    (tmp_path / "cache").touch()
    held = download("anywhere.onnx")
    assert held.path.read_bytes() == scale(1)


@pytest.mark.slow
def test_the_commands_take_a_bucket(watching, client, store):
    store.objects["allowed/typed.onnx"] = scale(9)
    assert command("load", "s3://bucket/allowed/typed.onnx", "--server", watching.address, env=store.environment).stdout
    assert factor(client, "typed") == 9
    assert "Built typed" in command("build", "s3://bucket/allowed/typed.onnx", env=store.environment).stdout
