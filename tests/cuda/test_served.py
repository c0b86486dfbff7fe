"""Networks on emulated GPUs, through a real server."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnx
import onnxruntime
import pytest

from inferloom_client import Client, InferloomError
from tests.cuda.loading import small_bert, small_resnet
from tests.cuda.program import EMULATED
from tests.runtime.harness import assert_close, assert_same_bits, build
from tests.server.calls import command, eventually, health
from tests.server_process import serve

ROOT = Path(__file__).parents[2]
NETWORKS = {"resnet": small_resnet, "bert": small_bert}
TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, make in NETWORKS.items():
        for precision in TOLERANCES:
            onnx.save(make()[0], folder / f"{name}-{precision}.onnx")
        (folder / f"{name}-fp32.toml").write_text('precision = "fp32"\ndevices = [1]')
    flags = ("--precision", "fp16", "--devices", "0,1", "--max-batch-ms", 10**6)
    with serve(folder, *flags, program=EMULATED, cwd=ROOT) as running:
        yield running


@pytest.fixture
def client(server):
    with Client(server.address) as client:
        yield client


def upload(client, folder, name, *arguments):
    onnx.save(build(*arguments), folder / "model.onnx")
    return client.load(name, folder / "model.onnx")


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("network", NETWORKS)
def test_mixed_shapes_are_batched_and_keep_their_bits(server, client, network, precision):
    (model, requests), name = NETWORKS[network](), f"{network}-{precision}"
    assert [list(each.steps_by_backend) for each in client.list() if each.name == name] == [["cuda"]]
    peer = onnxruntime.InferenceSession(model.SerializeToString())

    def infer(feeds):
        return {"y": client.infer(name, feeds, timeout=120)["y"]}

    alone = list(map(infer, requests))
    for results, feeds in zip(alone, requests, strict=True):
        assert_close(results, {"y": peer.run(None, feeds)[0]}, TOLERANCES[precision])
    with ThreadPoolExecutor(12) as threads:
        for results, expected in zip(threads.map(infer, requests * 3), alone * 3, strict=True):
            assert_same_bits(results, expected)
    served, batches = (server.metric(f"inferloom_batch_size_{part}", model=name) for part in ("sum", "count"))
    assert served > batches


def test_metrics_follow_the_memory_of_each_gpu(server, client, tmp_path):
    def used():
        return [server.metric("inferloom_gpu_memory_used_bytes", device=number) for number in "01"]

    before = used()
    upload(client, tmp_path, "large", "s = Add(x, w); y = ReduceMax(s)", {"x": "float[1]"}, {"w": "float[250000]"})
    assert all(now >= then + 10**6 for now, then in zip(used(), before, strict=True))
    assert server.metric("inferloom_model_memory_bytes", model="large") == 10**6
    client.unload("large")
    assert used() == before
    assert server.metric("inferloom_gpu_memory_total_bytes", device="1") == 2**33
    assert server.metric("inferloom_gpu_utilization_ratio", device="0") == 0.25


def test_describe_shows_a_mixed_placement(server, client, tmp_path):
    upload(client, tmp_path, "mixed", "e = Exp(x); y = Cos(e)", {"x": "float[n]"})
    shown = json.loads(command("describe", "mixed", "--json", "--server", server.address).stdout)
    assert shown["steps_by_backend"] == {"cpu": 1, "cuda": 1}
    assert [each["mem_placement"] for each in shown["inputs"] + shown["outputs"]] == ["GPU", "CPU"]
    assert "mixed runs some layers on cpu, since cuda: it has no rendering of the function cos" in server.log()


def test_a_fault_on_the_device_fails_health(server, client, tmp_path):
    """It is the last, since the server does not recover."""
    assert health(server.address) == "SERVING"
    with pytest.raises(InferloomError, match="an access outside every buffer"):
        upload(client, tmp_path, "faulty", "y = Sin(x)", {"x": "float[2]"})
    eventually(lambda: server.process.poll() or health(server.address) == "NOT_SERVING")
    assert "The device has failed" in server.log()
