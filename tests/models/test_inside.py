"""Inner tensors, sessions and checkpoints of real networks."""

import subprocess
import threading

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.numpy
from huggingface_hub import hf_hub_download

import inferloom
from benchmarks import inputs, networks
from benchmarks.accuracy import require_close
from inferloom_client import Client
from tests.server_process import serve

pytestmark = pytest.mark.models

TORCH = """
import sys, numpy, torch, transformers
model = transformers.AutoModel.from_pretrained(sys.argv[1]).eval()
with torch.no_grad():
    results = model(**{name: torch.tensor(rows) for name, rows in numpy.load(sys.argv[1] + "/inputs.npz").items()})
numpy.savez(sys.argv[1] + "/outputs.npz", **{name: results[name].numpy() for name in results})
"""


@pytest.fixture(scope="module", params=["local", "remote"])
def open_network(request):
    if request.param == "local":
        yield lambda name: inferloom.load(networks.path(name))
        return
    with serve("--allow-folder", networks.CACHE) as server, Client(server.address) as client:

        def load(name):
            client.load(name, str(networks.path(name)))
            return client.network(name)

        yield load


def assert_alike(found, expected):
    """Some inner tensors are sizes, or all zeros, or a mask whose values are the lowest that a float has."""
    for name, wanted in expected.items():
        if wanted.dtype.kind == "f" and wanted.any():
            require_close(found, {name: wanted})
            ordinary = np.abs(wanted) < 1e30
            if wanted[ordinary].any():
                require_close({name: found[name][ordinary]}, {name: wanted[ordinary]})
        else:
            np.testing.assert_array_equal(found[name], wanted, name, strict=True)


def test_every_inner_tensor_of_minilm_is_onnx_runtimes(open_network):
    model, feeds = onnx.load(networks.path("minilm")), inputs.text(2, 19, padded=True)
    names = [name for node in model.graph.node for name in node.output]
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    expected = dict(zip(names, onnxruntime.InferenceSession(model.SerializeToString()).run(names, feeds), strict=True))
    assert len(expected) > 500

    network = open_network("minilm")
    assert_alike(network.run(feeds, names), expected)
    # With few asked for, the rest of the plan is still fused round them.
    for few in (names[37::101], [name for name in names if "Softmax" in name or "Erf" in name][:2]):
        assert_alike(network.run(feeds, few), {name: expected[name] for name in few})
    with network.session() as session:
        for name, rows in feeds.items():
            session.set_input(name, rows)
        assert_alike(session.run(names), expected)


def edit_at_random(session, random):
    def any_of(op):
        return random.choice([layer.name for layer in session.layers if layer.op == op])

    kind = random.choice(["weights", "head", "bypass", "cut", "hint"])
    if kind in ("weights", "head"):
        layer, slot = (any_of("Conv"), random.choice(["W", "B"])) if kind == "weights" else (any_of("Gemm"), "B")
        old = session.weights(layer, slot)
        session.set_weights(layer, slot, old * random.uniform(0.5, 1.5, old.shape).astype(np.float32))
    elif kind == "bypass":
        session.bypass(any_of(random.choice(["Relu", "Add"])))
    elif kind == "cut":
        # The residual sum takes one of its branches twice.
        first, second = session.layer(any_of("Add")).input_slots
        session.disconnect(first)
        session.connect(second.connection, first)
    else:
        session.hint(any_of("Relu"), "reference")


def test_a_resnet_session_under_random_edits_while_plain_requests_go_on(open_network):
    network, feeds, stop, answers = open_network("resnet50"), inputs.images(1), threading.Event(), set()
    (head,) = network.output_layers
    plain = network.run(feeds)

    def request_plainly():
        while not stop.wait(0.3):
            answers.add(network.run(feeds)["logits"].tobytes())

    thread = threading.Thread(target=request_plainly)
    thread.start()
    try:
        for seed in range(3):
            with network.session() as session:
                session.set_input("pixel_values", feeds["pixel_values"])
                require_close(session.run(), plain)
                session.set_weights(head, "B", -head.constants["B"])
                require_close(session.run(), {"logits": 2 * head.constants["C"] - plain["logits"]})
                assert session.executed == [head.name]
                random = np.random.default_rng(seed)
                for _ in range(10):
                    edit_at_random(session, random)
                    if random.random() < 0.4:
                        session.run()
                results, saved = session.run(), session.save()
            require_close(results, inferloom.load(saved).run(feeds))
            require_close(
                results, {"logits": onnxruntime.InferenceSession(saved.SerializeToString()).run(None, feeds)[0]}
            )
    finally:
        stop.set()
        thread.join()
    assert answers == {plain["logits"].tobytes()}


def test_a_changed_hugging_face_checkpoint_goes_into_the_exported_bert(tmp_path):
    """Every weight is changed, so one that was skipped or not transposed would show."""
    file, repository, random = networks.path("bert"), "google-bert/bert-base-uncased", np.random.default_rng(0)
    weights = safetensors.numpy.load_file(hf_hub_download(repository, "model.safetensors"))
    for array in weights.values():
        array *= 0.9 + 0.2 * random.random(array.shape, np.float32)
    safetensors.numpy.save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    del weights
    (tmp_path / "config.json").symlink_to(hf_hub_download(repository, "config.json"))
    np.savez(tmp_path / "inputs.npz", **(feeds := inputs.text(2, 24, padded=True)))
    subprocess.run([networks.CACHE / "export-environment" / "bin" / "python", "-c", TORCH, tmp_path], check=True)

    network = inferloom.load(file, weights=inferloom.Checkpoint(tmp_path / "model.safetensors"))
    require_close(network.run(feeds), dict(np.load(tmp_path / "outputs.npz")))
    (tmp_path / "model.safetensors").unlink()
