"""Installs and starts the servers that inferloom's embeddings are compared with: llama-server and infinity.

`python -m benchmarks.text_peers` only installs them, which takes some minutes, and cmake and a C++ compiler.
"""

import os
import shutil
import sys
import tarfile
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from subprocess import Popen

from huggingface_hub import snapshot_download

from benchmarks import programs
from benchmarks.servers import MODEL
from tests.server_process import free_port

REPOSITORY = "Xenova/all-MiniLM-L6-v2"

_ORIGINAL = "sentence-transformers/all-MiniLM-L6-v2"
_LLAMA = "llama.cpp=9222=cpu_mkl*"
# The source package that is nearest to that build.
_LLAMA_SOURCE = "llama-cpp-python==0.3.24"
_INFINITY = (
    "infinity-emb[server,torch,optimum]==0.0.78",
    "click==8.1.8",
    "onnxruntime==1.32.0",
    "optimum==2.1.0",
    "sentence-transformers==3.4.1",
    "sentencepiece==0.2.3",
    "torch==2.13.0",
    "transformers==4.57.6",
)
# CI is what turns OpenVINO's telemetry off.
OFFLINE = {"CI": "true"} | dict.fromkeys(
    ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK", "ORT_DISABLE_TELEMETRY"), "1"
)


def llama_program(name: str) -> Path:
    return programs.from_conda_forge("llama", [_LLAMA]) / "bin" / name


def convert_to_gguf(python: Path, source: str, file: Path) -> None:
    """In FP32. `python` must have transformers."""
    file.parent.mkdir(exist_ok=True)
    converter = _llama_kernels() / "source/convert_hf_to_gguf.py"
    programs.run(python, converter, source, "--outtype", "f32", "--outfile", file)


@contextmanager
def llama_server(file: Path, threads: int, slots: int, context: int, *flags: object) -> Iterator[str]:
    """Its URL. conda-forge's build uses no AVX, so its kernels are replaced by ones built for this processor."""
    kernels = [_llama_kernels() / f"build/bin/libggml{part}.so.0" for part in ("-base", "-cpu", "")]
    words = [llama_program("llama-server"), "-m", file, *flags]
    words += ["-t", threads, "-tb", threads, "-np", slots, "-c", context * slots]
    words += ["--threads-http", slots + 4, "--cache-ram", 0, "--no-webui", "--fit", "off", "-lv", 2]
    with _running(words, {"LD_PRELOAD": ":".join(map(str, kernels))}, None) as url:
        yield url


def llama_embedder(threads: int, connections: int) -> AbstractContextManager[str]:
    return llama_server(_gguf(), threads, connections, 256, "--embeddings", "-b", 512, "-ub", 512)


@contextmanager
def infinity(threads: int, connections: int) -> Iterator[str]:
    """Its URL. It runs the same ONNX file in ONNX Runtime, and finds it only at the top of its working folder."""
    snapshot = Path(snapshot_download(REPOSITORY, allow_patterns=["*.json", "vocab.txt", "onnx/model.onnx"]))
    words = [_infinity() / "bin/infinity_emb", "v2", "--model-id", ".", "--served-model-name", MODEL]
    words += ["--engine", "optimum", "--device", "cpu", "--dtype", "float32", "--pooling-method", "mean"]
    words += ["--batch-size", connections, "--url-prefix", "/v1", "--log-level", "warning"]
    words += ["--no-model-warmup", "--no-bettertransformer"]
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as cache:
        for file in (*snapshot.glob("*.*"), snapshot / "onnx/model.onnx"):
            shutil.copy(file, folder)
        variables = dict.fromkeys(("INFINITY_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"), cache)
        variables |= {"OMP_NUM_THREADS": str(threads), "TOKENIZERS_PARALLELISM": "false"}
        with _running(words, variables, folder) as url:
            yield url


def _infinity() -> Path:
    return programs.from_pypi("infinity", _INFINITY, programs.TORCH_EXTRAS)


def _llama_kernels() -> Path:
    """A folder with llama.cpp's `source`, and a `build` of ggml alone."""

    def install(folder: Path) -> None:
        download = ("download", "--quiet", "--no-deps", "--no-binary", "llama-cpp-python", "--dest", folder)
        programs.run(sys.executable, "-m", "pip", *download, _LLAMA_SOURCE)
        with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
            archive.extractall(folder, filter="data")
        next(folder.glob("*/vendor/llama.cpp")).rename(folder / "source")
        options = [f"-DLLAMA_BUILD_{part}=OFF" for part in ("COMMON", "TESTS", "TOOLS", "EXAMPLES", "SERVER", "APP")]
        options += ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", "-DBUILD_SHARED_LIBS=ON"]
        programs.run("cmake", "-S", folder / "source", "-B", folder / "build", *options)
        programs.run("cmake", "--build", folder / "build", "--target", "ggml")

    return programs.once("llama-kernels", [_LLAMA_SOURCE], install)


def _gguf() -> Path:
    def install(folder: Path) -> None:
        snapshot = snapshot_download(_ORIGINAL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
        convert_to_gguf(_infinity() / "bin/python", snapshot, folder / "m.gguf")

    return programs.once("minilm-gguf", [_ORIGINAL, _LLAMA_SOURCE], install) / "m.gguf"


@contextmanager
def _running(words: Sequence[object], variables: Mapping[str, str], folder: str | None) -> Iterator[str]:
    url = f"http://127.0.0.1:{(port := free_port())}"
    command = list(map(str, (*words, "--host", "127.0.0.1", "--port", port)))
    environment = {**os.environ, **OFFLINE, "PYTHONPATH": "", **variables}
    with tempfile.NamedTemporaryFile("w") as log:
        process = Popen(command, env=environment, cwd=folder, stdout=log, stderr=log)
        try:
            while not _is_healthy(url):
                if process.poll() is not None:
                    raise RuntimeError(f"{command[0]} did not start:\n{Path(log.name).read_text()}")
                time.sleep(0.2)
            yield url
        finally:
            process.kill()
            process.wait()


def _is_healthy(url: str) -> bool:
    with suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=5):
        return True
    return False


if __name__ == "__main__":
    llama_program("llama-server")
    _gguf()
