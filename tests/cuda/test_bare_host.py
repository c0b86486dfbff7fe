"""The commands for a GPU start on a host that has only the usual libraries for computing, and no network."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cuda.on_gpu import GROUPS

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
# PyTorch is among them too, and is not installed here.
PRESENT = """numpy ml_dtypes llvmlite cuda-bindings onnx onnx-ir onnxruntime safetensors pillow grpcio protobuf uvloop
prometheus-client typer rich tqdm tokenizers jinja2 huggingface_hub hypothesis pytest pytest-timeout"""

_START = """
import re, runpy, sys
from importlib import metadata
from unittest import mock

def canonical(name):
    return re.sub(r"[-_.]+", "-", name).lower()

present, pending = set(), sys.argv.pop(1).split()
while pending:
    if (name := canonical(pending.pop())) not in present:
        present.add(name)
        try:
            pending += [re.match(r"[\\w.-]+", each)[0] for each in metadata.requires(name) or () if "extra" not in each]
        except metadata.PackageNotFoundError:
            pass
for module, owners in metadata.packages_distributions().items():
    if present.isdisjoint(map(canonical, owners)) and not module.startswith("inferloom"):
        sys.modules.setdefault(module, None)
sys.modules["torch"] = sys.modules["torch.nn"] = mock.MagicMock()
runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
"""


def start(*words, **variables):
    command = [sys.executable, "-c", _START, PRESENT, *words]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "CUDA_VISIBLE_DEVICES": ""} | variables
    done = subprocess.run(command, cwd=ROOT, env=environment, text=True, capture_output=True)
    return done.returncode, done.stdout + done.stderr


@pytest.mark.parametrize("module", ["tests.cuda.on_gpu", "benchmarks.gpu"])
def test_a_command_gets_as_far_as_looking_for_a_gpu(module):
    assert start(module)[1].splitlines()[-1].startswith("the cuda back end is not available")


def test_the_benchmark_of_cores_starts():
    status, text = start("benchmarks.cores", "--help")
    assert (status, "--batches" in text) == (0, True), text


def test_every_group_is_imported_and_a_test_runs(tmp_path):
    files = sorted({word.partition("::")[0] for group in GROUPS for word in group if word.startswith("tests/")})
    status, text = start("pytest", *files, "-k", "test_a_bad_index", INFERLOOM_TEST_CACHE=str(tmp_path))
    assert (status, "1 passed" in text) == (0, True), text
