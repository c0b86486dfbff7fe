"""Starts Triton and inferloom on loopback, side by side, and drives them with perf_analyzer."""

import csv
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from tritonclient.grpc import InferenceServerClient, InferInput
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from benchmarks import programs
from benchmarks.inputs import Tensors
from benchmarks.settings import Settings
from benchmarks.timing import in_turns
from tests.server_process import free_port, serve

TRITON, OURS = "Triton", "inferloom"
MODEL = "measured"

_PYTRITON = "nvidia-pytriton==0.7.0"
_PAUSE_SECONDS = 0.2
_WINDOW_MILLISECONDS = 1000


class Figures(NamedTuple):
    """Of one run. Times are seconds."""

    per_second: float
    median: float
    p99: float


@contextmanager
def side_by_side(settings: Settings, ours: Path, theirs: Path | None, config: str) -> Iterator[dict[str, str]]:
    """The address of each. Triton gets `config` and runs the file `theirs`, or with none, returns its input."""
    threads = max(settings.threads)
    flags = settings.server_flags
    config += f'\nbackend: "python" parameters {{ key: "threads" value {{ string_value: "{threads}" }} }}'
    with _triton(theirs, config) as address, serve(f"{MODEL}={ours}", *flags, "--allow-shared-memory") as server:
        yield {TRITON: address, OURS: server.address}


def infer(address: str, feeds: Tensors) -> Tensors:
    inputs = [
        InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for name, array in feeds.items()
    ]
    with InferenceServerClient(address) as client:
        result = client.infer(MODEL, inputs)
    return {output.name: result.as_numpy(output.name) for output in result.get_response().outputs}


def drive_in_turns(addresses: Mapping[str, str], options: Sequence[object], rounds: int) -> dict[str, list[Figures]]:
    return in_turns(addresses, lambda address: drive(address, options), rounds)


def drive(address: str, options: Sequence[object]) -> Figures:
    """Three windows, whether or not they agree: the rounds show how steady the machine was. A URL is for HTTP."""
    protocol, _, address = address.rpartition("://")
    time.sleep(_PAUSE_SECONDS)
    with tempfile.NamedTemporaryFile("r") as report:
        windows = ("--measurement-interval", _WINDOW_MILLISECONDS, "--stability-percentage", 999)
        words = (*programs.perf_analyzer(), "-i", protocol or "grpc", "-u", address, "-m", MODEL, "-f", report.name)
        done = subprocess.run(list(map(str, (*words, *windows, *options))), capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"perf_analyzer failed:\n{done.stdout}{done.stderr}")
        (row,) = csv.DictReader(report)
    return Figures(float(row["Inferences/Second"]), int(row["p50 latency"]) / 1e6, int(row["p99 latency"]) / 1e6)


def typical(runs: Sequence[Figures]) -> Figures:
    return Figures(*map(statistics.median, zip(*runs, strict=True)))


@contextmanager
def _triton(file: Path | None, config: str) -> Iterator[str]:
    environment = programs.from_pypi("triton", [_PYTRITON, f"onnxruntime=={version('onnxruntime')}"])
    (home,) = environment.glob("lib/*/site-packages/pytriton/tritonserver")
    variables = {
        "PATH": f"{environment}/bin:{os.environ['PATH']}",
        "LD_LIBRARY_PATH": f"{home.parents[1]}/nvidia_pytriton.libs:{sys.base_prefix}/lib",
        "PYTHONPATH": "",
    }
    with tempfile.TemporaryDirectory() as folder:
        model, backend, port = Path(folder, "models", MODEL, "1"), Path(folder, "python"), free_port()
        model.mkdir(parents=True)
        model.with_name("config.pbtxt").write_text(config)
        shutil.copy(Path(__file__).with_name("triton_model.py"), model / "model.py")
        if file:
            (model / "model.onnx").symlink_to(file)
        shutil.copytree(home / "backends/python", backend)
        shutil.copy(home / "python_backend_stubs/{}.{}/triton_python_backend_stub".format(*sys.version_info), backend)

        words = [home / "bin/tritonserver", f"--model-repository={folder}/models", f"--backend-directory={folder}"]
        words += ["--grpc-address=127.0.0.1", f"--grpc-port={port}", "--allow-http=false", "--allow-metrics=false"]
        with _running(words, variables, address := f"127.0.0.1:{port}"):
            yield address


@contextmanager
def empty_server(other_address: str) -> Iterator[str]:
    """The address of one that only repeats another's first answer."""
    address = f"127.0.0.1:{free_port()}"
    with _running([sys.executable, "-m", "benchmarks.empty_server", address, other_address], {}, address):
        yield address


@contextmanager
def _running(words: Sequence[str | Path], variables: Mapping[str, str], address: str) -> Iterator[None]:
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(words, env={**os.environ, **variables}, stdout=log, stderr=log)
        try:
            while not _is_ready(address):
                if process.poll() is not None:
                    log.seek(0)
                    raise RuntimeError(f"{words[0]} did not start:\n{log.read()}")
                time.sleep(0.2)
            yield
        finally:
            process.terminate()
            process.wait()


def _is_ready(address: str) -> bool:
    with suppress(InferenceServerException), InferenceServerClient(address) as client:
        return client.is_model_ready(MODEL)
    return False
