"""`inferloom build`, and what users without a GPU are told."""

import json

import onnx
import pytest

import inferloom
from inferloom.backends.cache import KernelCache, cache_counts
from inferloom.backends.cuda import nvrtc
from inferloom.backends.cuda.backend import CudaBackend
from inferloom.cli.commands import app
from inferloom.errors import UnsupportedError
from tests.cuda.emulator import EmulatedDevice, EmulatedDriver
from tests.cuda.loading import load_on
from tests.runtime.harness import build
from tests.server.calls import command

without_gpu = pytest.mark.skipif(CudaBackend.survey()[0], reason="this machine has a GPU")
MODEL = build("r = Relu(x); p = MatMul(r, w); y = Det(p)", {"x": "float[n,8,8]"}, {"w": "float[8,8]"})


@pytest.fixture
def file(tmp_path):
    onnx.save(MODEL, tmp_path / "net.onnx")
    return tmp_path / "net.onnx"


def test_after_a_build_a_gpu_compiles_nothing(file, tmp_path):
    done = command("build", file, "--arch", "sm_90", "--precision", "fp16", "--cache-dir", tmp_path, "--json")
    steps = json.loads(done.stdout)["steps"]
    assert [(step["backend"], len(step["layers"])) for step in steps] == [("cuda", 1), ("cuda", 1), ("reference", 1)]
    assert "cuda: it has no kernel for Det" in steps[-1]["reason"]

    class AsksNvrtc(EmulatedDevice):
        def load(self, codes, cache):
            assert all(cubin.startswith(b"\x7fELF") for cubin in nvrtc.cubins(codes, 90, KernelCache(tmp_path)))
            return super().load(codes, cache)

    hits, misses = cache_counts()
    load_on(EmulatedDriver(AsksNvrtc()), MODEL, precision="fp16")
    assert cache_counts()[0] > hits and cache_counts()[1] == misses


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--arch", "sm_70"], "expected one of sm_75, sm_80"),
        (["--arch", "sm_90", "--backends", "cuda"], "it has no kernel for Det"),
        (["--arch", "sm_90", "--backends", "cpu"], "cuda is not among the back ends"),
        (["--cache-dir", "/dev/null/cache"], "cannot make the cache folder"),
        pytest.param(["--backends", "cuda"], "the cuda back end is not available", marks=without_gpu),
    ],
)
def test_a_build_that_cannot_be_done(file, flags, message):
    with pytest.raises(inferloom.Error, match=message):
        app(["build", str(file), *flags])


@without_gpu
@pytest.mark.parametrize("options", [{"backends": ["cuda", "cpu"]}, {"devices": [0]}])
def test_asking_for_a_gpu_that_is_not_there_gives_the_reason_of_doctor(options):
    with pytest.raises(UnsupportedError) as raised:
        inferloom.load(MODEL, **options)
    assert str(raised.value) == f"the cuda back end is not available: {CudaBackend.survey()[1]}"
