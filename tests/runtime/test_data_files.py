"""Which links a model's external data may be reached through."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import inferloom
from inferloom.errors import InvalidModelError
from tests.server import graphs

OWN_BLOBS, SNAPSHOT = "hub/models--org--big/blobs", "hub/models--org--big/snapshots/" + "a" * 40
MODEL, DATA = "1f" * 32, "c4" * 32


def factor(file):
    return inferloom.load(file, backends=["reference"]).run({"x": np.float32([1])})["y"].item()


def move_behind_links(file, *places):
    """Each place links to the next, and the last holds the file."""
    for place in places:
        place.parent.mkdir(parents=True, exist_ok=True)
        file.rename(place)
        file.symlink_to(place)
        file = place


def linked_model(root, model_places, data_places):
    file = graphs.save(graphs.scale(3), root / SNAPSHOT / "model.onnx", external=True)
    move_behind_links(file, *map(root.joinpath, model_places))
    move_behind_links(file.with_name("weights.data"), *map(root.joinpath, data_places))
    return file


@pytest.mark.parametrize("model_by_xet", [False, True])
@pytest.mark.parametrize("data_by_xet", [False, True])
def test_data_is_read_from_the_hubs_cache(tmp_path, model_by_xet, data_by_xet):
    model = [f"{OWN_BLOBS}/{MODEL}", f"hub/blobs/1f/{MODEL}"][: 1 + model_by_xet]
    data = [f"{OWN_BLOBS}/{DATA}", f"hub/blobs/c4/{DATA}"][: 1 + data_by_xet]
    assert factor(linked_model(tmp_path, model, data)) == 3


def test_data_may_be_a_link_to_an_inner_folder(tmp_path):
    """As in a Kubernetes volume."""
    assert factor(linked_model(tmp_path, [], [f"{SNAPSHOT}/..data/weights.data"])) == 3


@pytest.mark.parametrize("place", ["private", "hub/token", f"{SNAPSHOT}-twin/data", f"other/blobs/c4/{DATA}"])
def test_a_link_to_anywhere_else_is_refused(tmp_path, place):
    with pytest.raises(InvalidModelError, match="outside the model's folder"):
        factor(linked_model(tmp_path, [f"hub/blobs/1f/{MODEL}"], [place]))


def test_a_model_in_another_containers_files(tmp_path):
    """KServe's oci:// storage: a link through the root of a process that has its own mounts."""
    unshare = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("this user cannot make a mount namespace")
    graphs.save(graphs.scale(3), tmp_path / "image/model.onnx", external=True)
    (tmp_path / "models").mkdir()
    script = "mount -t tmpfs none models && cp image/* models && echo mounted && read line"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*unshare, "sh", "-c", script], cwd=tmp_path, **pipes) as sidecar:
        if not sidecar.stdout.readline():
            pytest.skip("this user cannot mount")
        (link := tmp_path / "mnt").symlink_to(Path(f"/proc/{sidecar.pid}/root{tmp_path}/models"))
        assert not (link / "model.onnx").resolve().exists()
        assert factor(link / "model.onnx") == 3

        (link / "weights.data").unlink()
        (link / "weights.data").symlink_to(tmp_path / "image/weights.data")
        with pytest.raises(InvalidModelError, match="outside the model's folder"):
            factor(link / "model.onnx")
