"""Watching a folder, loading on first use, eviction, and settings files."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from inferloom.errors import InvalidArgumentError
from inferloom.runtime import Options
from inferloom.serving.batching import BatchLimits
from inferloom.serving.settings import ModelSettings, read_settings
from inferloom_client import Client
from tests.server import graphs
from tests.server.calls import eventually, factor, names, refused
from tests.server_process import serve


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("watched")
    graphs.save(graphs.scale(1), folder / "started" / "1" / "model.onnx")
    graphs.save(graphs.scale(2), folder / "started" / "2" / "model.onnx").write_bytes(b"\x08")
    with serve(folder, "--watch", "--watch-interval", 0.02) as server, Client(server.address) as client:
        yield folder, server, client


def test_a_half_copied_version_does_not_stop_the_start(watched):
    _, server, client = watched
    assert factor(client, "started") == 1
    assert "Cannot load started version 2" in server.log()


def test_files_that_come_change_and_go_are_followed(watched):
    folder, _, client = watched
    file = graphs.save(graphs.scale(2), folder / "flat.onnx")
    eventually(lambda: "flat" in names(client))
    graphs.save(graphs.scale(3), file)
    eventually(lambda: factor(client, "flat") == 3)
    file.unlink()
    eventually(lambda: "flat" not in names(client))


def test_the_old_version_serves_until_the_new_one_is_whole(watched, tmp_path):
    folder, server, client = watched
    graphs.save(graphs.scale(1), folder / "net" / "1" / "model.onnx")
    eventually(lambda: "net" in names(client))
    ready, new = graphs.save(graphs.scale(2), tmp_path / "model.onnx", external=True), folder / "net" / "2"
    new.mkdir()
    shutil.copy(ready, new)
    eventually(lambda: "which is missing" in server.log())
    shutil.rmtree(folder / "net" / "1")
    (new / "weights.data").write_bytes(b"\0\0")
    eventually(lambda: "which is truncated" in server.log())
    assert factor(client, "net") == 1
    shutil.copy(ready.with_name("weights.data"), new)
    eventually(lambda: factor(client, "net") == 2)
    eventually(lambda: [model.version for model in client.list() if model.name == "net"] == [2])


def test_a_settings_file_takes_effect_and_a_bad_one_changes_nothing(watched):
    folder, server, client = watched

    def backends():
        return [list(model.steps_by_backend) for model in client.list() if model.name == "tuned"]

    graphs.save(graphs.scale(2), folder / "tuned.onnx")
    eventually(lambda: backends() == [["cpu"]])
    (folder / "tuned.toml").write_text('backends = ["reference"]')
    eventually(lambda: backends() == [["reference"]])
    (folder / "tuned.toml").write_text("warm_up_shapes = { x = [2, 2] }")
    eventually(lambda: "while warming up" in server.log())
    assert backends() == [["reference"]]


MEGABYTE_ROWS = 1000


@pytest.fixture(scope="module")
def limited(tmp_path_factory):
    """Room for the pinned model and two others."""
    folder = tmp_path_factory.mktemp("limited")
    for value, name in enumerate(["a", "b", "c", "pinned"], 1):
        graphs.save(graphs.table(MEGABYTE_ROWS, value=value), folder / f"{name}.onnx")
    (folder / "pinned.toml").write_text("pinned = true")
    graphs.save(graphs.table(3 * MEGABYTE_ROWS), folder / "huge.onnx")
    graphs.save(graphs.scale(1), folder / "copying" / "1" / "model.onnx")
    graphs.save(graphs.scale(2), folder / "copying" / "2" / "model.onnx").write_bytes(b"\x08")
    (folder / "broken.onnx").write_bytes(b"\x08")
    with serve(folder, "--memory-limit", "3.5MB") as server, Client(server.address) as client:
        assert (names(client, loaded=True), len(names(client))) == ({"pinned"}, 7)
        yield server, client


def value(client, name):
    return client.infer(name, {"ids": [0]})["y"][0, 0]


def test_the_least_recently_used_model_makes_room(limited):
    server, client = limited
    assert [value(client, name) for name in "aba"] == [1, 2, 1]
    evictions = server.metric("inferloom_evictions_total", model="b")
    assert value(client, "c") == 3
    assert names(client, loaded=True) - {"copying"} == {"a", "c", "pinned"}
    assert server.metric("inferloom_evictions_total", model="b") == evictions + 1
    assert 3e6 < server.metric("inferloom_model_memory_bytes") <= 3.5e6
    assert value(client, "b") == 2


def test_no_request_fails_while_models_take_turns(limited):
    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(lambda name: value(limited[1], name), "abc" * 10)) == [1, 2, 3] * 10


def test_an_evicted_upload_comes_back(limited, tmp_path):
    _, client = limited
    client.load("sent", graphs.save(graphs.table(MEGABYTE_ROWS, value=9), tmp_path / "sent.onnx"))
    assert [value(client, name) for name in "ab"] == [1, 2]
    assert "sent" in names(client, loaded=False)
    assert value(client, "sent") == 9
    client.unload("sent")


def test_models_that_cannot_load_on_first_use(limited):
    _, client = limited
    with refused("RESOURCE_EXHAUSTED", "huge", "--memory-limit", "pinned models hold"):
        value(client, "huge")
    with refused("UNAVAILABLE", "broken", "truncated"):
        value(client, "broken")
    assert factor(client, "copying") == 1


DEFAULTS = ModelSettings(Options(), BatchLimits(32, 100, 256))


def test_a_versions_settings_override_its_models(tmp_path):
    (tmp_path / "3").mkdir()
    (tmp_path / "model.toml").write_bytes(b"\xef\xbb\xbfmax_batch = 4\r\nthreads = 1\r\n")
    (tmp_path / "3" / "model.toml").write_text("max_batch = 2\nwarm_up = false")
    expected = ModelSettings(Options(threads=1), BatchLimits(2, 100, 256), warm_up=False)
    assert read_settings("m", tmp_path / "3" / "model.onnx", DEFAULTS) == expected


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("max-batch = 4", "no setting 'max-batch'; did you mean 'max_batch'"),
        ('max_batch = "4"', "max_batch is '4'; expected a whole number"),
        ("max_queue = 0", "from 1 up"),
        ("pinned = 1", "true or false"),
        ('precision = "fp64"', "precision is 'fp64'"),
        ("max_batch: 4", "not valid TOML.*line 1"),
    ],
)
def test_a_wrong_setting_is_named(tmp_path, text, phrase):
    (tmp_path / "net.toml").write_text(text)
    with pytest.raises(InvalidArgumentError, match=rf"net: .*net\.toml.*{phrase}"):
        read_settings("net", tmp_path / "net.onnx", DEFAULTS)
