"""Installs into clean environments outside the checkout, as a user would, and serves a real network from them."""

import json
import subprocess
import sys
import venv
from pathlib import Path

import numpy as np
import pytest

from benchmarks import inputs, networks
from benchmarks.accuracy import require_close
from benchmarks.peers import onnx_runtime
from tests.server import calls
from tests.server_process import HTTP, environment, serve

pytestmark = [pytest.mark.models, pytest.mark.timeout(1800)]

ROOT = Path(__file__).parents[2]
MINILM = "minilm=hf://Xenova/all-MiniLM-L6-v2"
CLEAN = {"PYTHONPATH": ""}

CALL = """
import sys, numpy as np
from inferloom_client import Client
with Client(sys.argv[1]) as client:
    np.savez("answer.npz", **client.infer("minilm", dict(np.load("feeds.npz"))))
    assert client.embed("minilm", ["Hello"]).shape == (1, 384)
"""


def run(*words, cwd):
    return subprocess.check_output(list(map(str, words)), cwd=cwd, env=environment(CLEAN), text=True)


def install(requirement, folder):
    venv.create(folder / "env", with_pip=True)
    run(folder / "env/bin/pip", "install", "--quiet", requirement, cwd=folder)
    return folder / "env/bin"


def check_answer(folder, *call):
    feeds = inputs.text(2, 12, padded=True)
    np.savez(folder / "feeds.npz", **feeds)
    run(*call, cwd=folder)
    require_close(np.load(folder / "answer.npz"), onnx_runtime(networks.path("minilm"), threads=1)(feeds))


def built_wheel(folder):
    """By way of the source distribution, so that a file missing from either is noticed."""
    run(sys.executable, "-m", "build", "--outdir", folder / "dist", ROOT, cwd=folder)
    (wheel,) = (folder / "dist").glob("*.whl")
    return wheel


def git_url(folder):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [built_wheel, git_url])
def test_an_installed_server_serves_minilm(source, tmp_path):
    inferloom = install(source(tmp_path), tmp_path) / "inferloom"
    with serve(MINILM, *HTTP, program=[inferloom], cwd=tmp_path, env=CLEAN) as server:
        call = ["infer", "minilm", "feeds.npz", "--save", "answer.npz", "--server", server.address]
        check_answer(tmp_path, inferloom, *call)
        (vector,) = json.loads(
            run(inferloom, "embed", "minilm", "Hello", "--json", "--server", server.address, cwd=tmp_path)
        )
        assert (
            calls.call(server, "/v1/embeddings", {"model": "minilm", "input": "Hello"}).json["data"][0]["embedding"]
            == vector
        )


def test_the_client_installs_alone(tmp_path):
    programs = install(ROOT / "client", tmp_path)
    listed = json.loads(run(programs / "pip", "list", "--format", "json", cwd=tmp_path))
    installed = {entry["name"].lower().replace("-", "_") for entry in listed}
    needed = {"inferloom_client", "grpcio", "protobuf", "numpy", "ml_dtypes"}
    assert installed - {"pip", "setuptools", "typing_extensions"} == needed
    with serve(MINILM) as server:
        check_answer(tmp_path, programs / "python", "-c", CALL, server.address)


def test_installing_the_server_again_restores_what_uninstalling_the_client_took(tmp_path):
    programs = install(ROOT, tmp_path)
    for words in (("install", ROOT / "client"), ("uninstall", "--yes", "inferloom-client"), ("install", ROOT)):
        run(programs / "pip", "--quiet", *words, cwd=tmp_path)
    digits = ROOT / "examples/digits/digits.onnx"
    with serve(digits, program=[programs / "inferloom"], cwd=tmp_path, env=CLEAN) as server:
        assert "digits" in run(programs / "inferloom", "list", "--server", server.address, cwd=tmp_path)
