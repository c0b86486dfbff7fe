"""cupy_device.py on real CuPy, over the PTX device: graphs, timing, memory, failures and two GPUs."""

import contextlib
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest

import inferloom
from inferloom.backends.cuda.backend import CudaBackend, gpu_usage
from inferloom.errors import DeviceError, InvalidArgumentError, ResourceExhaustedError, UnsupportedError
from tests.cuda.loading import ARCHITECTURES
from tests.cuda.ptx import Gpu, PtxDriver
from tests.cuda.test_running import SHIFT, rows
from tests.runtime.harness import assert_close, assert_same_bits, build, reference

pytestmark = pytest.mark.slow
every_architecture = pytest.mark.parametrize("architecture", ARCHITECTURES)


@pytest.fixture
def attach(monkeypatch):
    """The product then finds these GPUs as it would real ones."""
    with contextlib.ExitStack() as stack:

        def attach(*gpus):
            # What earlier tests left would be freed on these.
            gc.collect()
            monkeypatch.setattr(CudaBackend, "driver", stack.enter_context(PtxDriver(*gpus).attached()))
            return gpus

        yield attach


def test_a_survey_starts_no_context(attach):
    gpus = attach(Gpu(70), Gpu(86))
    available, detail = CudaBackend.survey()
    assert available and "GPU 1: PTX interpreter, sm_86, 8 GiB" in detail
    with pytest.raises(UnsupportedError, match="is sm_70, and the kernels need sm_75"):
        inferloom.load(SHIFT)
    assert not any(gpu.has_context for gpu in gpus)


@every_architecture
def test_a_graph_is_replayed_with_the_bits_of_plain_launches(attach, architecture):
    (gpu,) = attach(Gpu(architecture))
    network = inferloom.load(model := build("s = Softmax(x); t = Transpose(s); y = Softmax(t)", {"x": "float[n,64]"}))
    first, *others = (network.run(rows(9)) for _ in range(3))
    assert_close(first, reference(model).run(rows(9)))
    for results in others:
        assert_same_bits(results, first)
    assert gpu.counts["replays"] == 2 and gpu.counts["launches"] == 3 * len(network.steps) > 3
    assert gpu.counts["overlapped"] == (gpu.counts["launches"] - 3 if architecture == 90 else 0)


def test_tiles_and_steps_are_timed_by_events_in_a_graph(attach):
    (gpu,) = attach(Gpu(90))
    model = build("y = MatMul(x, w)", {"x": "float[n,64]"}, {"w": "float[64,32]"})
    network = inferloom.load(model, precision="fp16")
    gpu.counts.clear()
    assert_close(network.run(rows(5)), reference(model).run(rows(5)), 1e-2)
    assert gpu.counts["replays"] > 1, "the first run times each tile"
    assert all(timing.seconds > 0 for timing in network.profile(rows(5), runs=1))


@every_architecture
def test_a_bad_index_and_a_lack_of_memory_fail_only_their_requests(attach, architecture):
    attach(Gpu(architecture, total_bytes=2**20))
    network = inferloom.load(build("y = Gather(w, i)", {"i": "int64[n]"}, {"w": "float[3,64]"}))
    good, stray, large = network.run_batch([{"i": [2]}, {"i": [0, 3]}, {"i": [0] * 5000}])
    assert isinstance(stray, InvalidArgumentError) and isinstance(large, ResourceExhaustedError)
    assert_same_bits(good, network.run({"i": [-1]}))
    with pytest.raises(ResourceExhaustedError, match="out of memory"):
        inferloom.load(build("y = Add(x, w)", {"x": "float[1]"}, {"w": "float[300000]"}))


@every_architecture
def test_an_illegal_address_fails_every_later_request(attach, architecture):
    attach(Gpu(architecture, edit=lambda ptx: ptx.replace("st.global", "st.shared")))
    network = inferloom.load(SHIFT)
    for _ in range(2):
        with pytest.raises(DeviceError, match="an access outside shared memory"):
            network.run(rows(1))
    assert gpu_usage() == {}


@every_architecture
def test_replicas_keep_to_their_gpus_and_give_everything_back(attach, architecture):
    unused, *used = attach(*(Gpu(architecture) for _ in range(3)))
    held = [inferloom.load(SHIFT, devices=[1, 2])]
    expected = held[0].run(rows(300))
    assert_close(expected, reference(SHIFT).run(rows(300)))
    with ThreadPoolExecutor(4) as threads:
        while not all(gpu.counts["launches"] for gpu in used):
            for results in threads.map(held[0].run, [rows(300)] * 4):
                assert_same_bits(results, expected)
    assert [usage.used_bytes for usage in gpu_usage().values()] == [gpu.used_bytes for gpu in used] != [0, 0]
    # A thread with no context of its own frees them.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(lambda: (held.clear(), gc.collect())).result()
    assert [(gpu.memory, gpu.objects) for gpu in used] == [({}, {})] * 2
    assert not unused.has_context
