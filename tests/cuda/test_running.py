"""What surrounds the kernels: graphs, memory, replicas, placement and errors."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import inferloom
from inferloom import symbol as sym
from inferloom.backends.cuda import cupy_device, elements, staging
from inferloom.backends.cuda.backend import CudaBackend
from inferloom.backends.cuda.memory import Replicas
from inferloom.errors import (
    CancelledError,
    DeviceError,
    InvalidArgumentError,
    ResourceExhaustedError,
    UnsupportedError,
)
from inferloom.runtime import Engine, Options
from tests.cuda.emulator import EmulatedDevice, EmulatedDriver
from tests.cuda.loading import load_on, sentences, small_bert
from tests.layers.networks import WEIGHTS, classifier, image
from tests.runtime.harness import assert_close, assert_compiled, assert_same_bits, build, random_feeds, reference

SHIFT = build("s = Add(x, w); y = Softmax(s)", {"x": "float[n,64]"}, {"w": "float[64]"})


def rows(count):
    return random_feeds({"x": "float[n,64]"}, {"n": count}, count)


@pytest.fixture
def device(monkeypatch):
    """A new emulated device, which the product finds as it would a real one."""
    monkeypatch.setattr(CudaBackend, "driver", EmulatedDriver(EmulatedDevice(total_bytes=2**21)))
    return CudaBackend.driver.devices[0]


def test_replayed_graphs_give_the_bits_of_plain_launches(driver):
    model, requests = small_bert()
    network = load_on(driver, model, precision="fp16")
    network.run_batch(requests)
    first = [network.run(feeds) for feeds in requests]
    for _ in range(2):
        for feeds, expected in zip(requests, first, strict=True):
            assert_same_bits(network.run(feeds), expected)


def test_a_bad_index_fails_its_own_request(driver):
    network = load_on(driver, small_bert()[0])
    good, bad = sentences(1, 9), sentences(2, 4)
    bad["input_ids"][1, 2] = 10**12
    before, failed, after = network.run_batch([good, bad, good])
    assert isinstance(failed, InvalidArgumentError) and "index 1000000000000 is out of range" in str(failed)
    assert_same_bits(before, network.run(good))
    assert_same_bits(after, before)


def test_a_failure_leaves_nothing_behind_for_the_next_batch_of_its_shapes(driver):
    network = load_on(driver, small_bert()[0])
    good, bad = sentences(1, 9), sentences(1, 9)
    bad["input_ids"][0, 2] = 10**12
    for _ in range(2):
        first, again, failed, after = (network.run_batch([each])[0] for each in (good, good, bad, good))
        assert isinstance(failed, InvalidArgumentError)
        assert_same_bits(again, first)
        assert_same_bits(after, first)


def test_threads_share_a_network(driver):
    network = load_on(driver, SHIFT)
    requests = [rows(count) for count in range(1, 60)]
    with ThreadPoolExecutor(6) as threads:
        for results, feeds in zip(threads.map(network.run, requests), requests, strict=True):
            assert_same_bits(results, network.run(feeds))


def test_a_profile_times_each_step(driver):
    network = load_on(driver, small_bert()[0])
    timings = network.profile(sentences(1, 4), runs=1)
    assert [timing.step.kernel for timing in timings] == [step.kernel for step in network.steps]
    assert 2 * 4 * 64 * 256 in [timing.operations for timing in timings]


def test_inner_tensors_and_sessions(driver):
    network, feeds = load_on(driver, classifier()), {"image": image()}
    assert_close(network.run(feeds, ["j", "logits"]), reference(classifier()).run(feeds, ["j", "logits"]))
    with network.session() as session:
        session.set_input("image", image())
        session.set_weights("head", "B", -WEIGHTS["head_w"])
        session.bypass("gate")
        assert_close(session.run(), reference(session.save()).run(feeds))
        assert {session.layer(name).backend for name in ("stem", "head")} == {"cuda"}


def test_a_gradient(driver):
    y = sym.from_onnx(classifier())
    model = sym.gradient(y * y, y.internals()["image"])[0].to_onnx()
    network = load_on(driver, model)
    assert_compiled(network)
    assert_close(network.run({"image": image()}), reference(model).run({"image": image()}), 1e-4)


def test_cuda_is_chosen_when_present(device):
    assert {step.backend for step in inferloom.load(SHIFT).steps} == {"cuda"}


def test_one_graph_serves_many_shapes_with_one_launch_a_step(device):
    network = inferloom.load(SHIFT)
    for count in range(200, 190, -1):
        launches, batch = device.launches, [rows(count), rows(3), rows(count // 2)]
        for results, feeds in zip(network.run_batch(batch), batch, strict=True):
            assert_close(results, reference(SHIFT).run(feeds))
        assert device.launches - launches == len(network.steps)
    device.total_bytes, device.replays = 2**30, 0
    for count in range(210, 200, -1):
        network.run(rows(count))
    assert device.replays == 9


def test_tiles_are_timed_once_for_each_size_and_remembered(device, monkeypatch, tmp_path):
    model = build("y = MatMul(x, w)", {"x": "float[n,64]"}, {"w": "float[64,64]"})
    races, seconds = [], device.seconds
    monkeypatch.setattr(device, "seconds", lambda call: races.append(call) or seconds(call))
    for counts, is_timed in (((100, 110, 100), [True, False, False]), ((100, 200), [False, True])):
        network = inferloom.load(model, cache_dir=tmp_path)
        for count, expected in zip(counts, is_timed, strict=True):
            races.clear()
            assert_close(network.run(rows(count)), reference(model).run(rows(count)))
            assert bool(races) == expected


def test_large_batches_are_copied_in_pieces(driver, monkeypatch):
    monkeypatch.setattr(staging, "_PIECE_BYTES", 1000)
    batch = [rows(9), rows(0), {"x": rows(40)["x"][::-2]}, rows(1)]
    for results, feeds in zip(load_on(driver, SHIFT).run_batch(batch), batch, strict=True):
        assert_close(results, reference(SHIFT).run(feeds))


def test_out_of_memory_fails_one_request(device):
    network = inferloom.load(SHIFT)
    batch = [rows(2000), rows(5000), rows(2000), rows(1)]
    first, failed, *others = network.run_batch(batch)
    assert isinstance(failed, ResourceExhaustedError) and "out of memory: GPU 0" in str(failed)
    for results, feeds in zip([first, *others], [batch[0], *batch[2:]], strict=True):
        assert_close(results, reference(SHIFT).run(feeds))
    assert device.usage().used_bytes < device.total_bytes / 4, "a large arena is not kept"


def test_weights_that_do_not_fit_fail_the_load(device):
    with pytest.raises(ResourceExhaustedError, match="out of memory"):
        inferloom.load(build("y = Add(x, w)", {"x": "float[1]"}, {"w": "float[600000]"}))
    assert inferloom.load(SHIFT).run(rows(1))["y"].shape == (1, 64)


def test_plans_share_weights_and_unloading_returns_everything(device):
    network = inferloom.load(build("s = Add(x, w); y = Softmax(s)", {"x": "float[1]"}, {"w": "float[200000]"}))
    loaded = device.usage().used_bytes
    assert 800_000 <= loaded < 801_000
    device.total_bytes *= 2
    network.run({"x": [1]}, outputs=["s"])
    assert device.usage().used_bytes == loaded
    device.total_bytes *= 100
    network.run({"x": [1]})
    assert device.usage().used_bytes > loaded
    del network
    gc.collect()
    assert device.usage().used_bytes == 0


def test_a_lost_device_fails_every_request(device):
    network = inferloom.load(SHIFT)
    device.fault = "an illegal address"
    assert [type(each) for each in network.run_batch([rows(1), rows(2)])] == [DeviceError, DeviceError]


@pytest.mark.parametrize(("status", "kind"), [(2, MemoryError), (700, DeviceError), (1, inferloom.Error)])
def test_only_a_lasting_failure_is_fatal(status, kind):
    assert type(cupy_device.translated(status, "")) is kind


def test_a_cancelled_request_is_not_launched(device):
    engine = Engine(SHIFT, Options())
    request = engine.request(rows(3))
    request.cancel()
    engine.run([request])
    assert isinstance(request.error, CancelledError) and device.launches == 0


def test_a_request_that_is_cancelled_while_it_waits_for_a_stream_leaves_its_batch(device, monkeypatch):
    engine, take = Engine(SHIFT, Options()), Replicas.context
    first, dropped, *others = requests = [engine.request(rows(count)) for count in (3, 5, 3, 3, 2)]
    monkeypatch.setattr(Replicas, "context", lambda *arguments: dropped.cancel() or take(*arguments))
    engine.run(requests)
    assert isinstance(dropped.error, CancelledError) and not dropped.results
    for request in (first, *others):
        assert_close(request.results, reference(SHIFT).run(request.feeds))


def test_replicas_run_at_once_each_with_its_own_weights(monkeypatch):
    meeting = threading.Barrier(2, timeout=30)

    class Meeting(EmulatedDevice):
        def execute(self, calls):
            meeting.wait()
            super().execute(calls)

    driver = EmulatedDriver(EmulatedDevice(0), Meeting(1), Meeting(2))
    monkeypatch.setattr(CudaBackend, "driver", driver)
    network = inferloom.load(SHIFT, devices=[1, 2])
    with ThreadPoolExecutor(2) as threads:
        one, other = threads.map(network.run, [rows(5)] * 2)
    assert_close(one, reference(SHIFT).run(rows(5)))
    assert_same_bits(one, other)
    assert [device.launches for device in driver.devices] == [0, *[len(network.steps)] * 2]


@pytest.mark.parametrize(
    ("devices", "kind", "message"),
    [
        ((2,), InvalidArgumentError, "there is no GPU 2; this process sees 2"),
        ((0, 0), InvalidArgumentError, "expected different GPUs"),
        ((-1,), InvalidArgumentError, "expected different GPUs"),
        ((0, 1), UnsupportedError, "GPU 1 is sm_80"),
    ],
)
def test_wrong_devices(monkeypatch, devices, kind, message):
    monkeypatch.setattr(CudaBackend, "driver", EmulatedDriver(EmulatedDevice(0), EmulatedDevice(1, architecture=80)))
    with pytest.raises(kind, match=message):
        inferloom.load(SHIFT, devices=devices)


def test_a_refused_layer_runs_on_the_cpu(device, monkeypatch):
    monkeypatch.setattr(elements, "FUNCTIONS", elements.FUNCTIONS - {"sin"})
    model = build("a = Exp(x); b = Sin(a); y = Mul(b, x); z = Sin(u)", {"x": "float[n]", "u": "float[n]"})
    network = inferloom.load(model)
    feeds = random_feeds({"x": "float[n]", "u": "float[n]"}, {"n": 9})
    assert_close(network.run(feeds), reference(model).run(feeds))
    assert [step.backend for step in network.steps] == ["cuda", "cpu", "cuda", "cpu"]
    assert network.steps[1].reason == "cuda: it has no rendering of the function sin"
    for description in (network.describe(), network.describe({"x": (3,)})):
        placements = {each.tensor_name: each.mem_placement for each in description.inputs + description.outputs}
        assert placements == {"x": "GPU", "u": "CPU", "y": "GPU", "z": "CPU"}
