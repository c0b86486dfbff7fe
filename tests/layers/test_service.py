"""What only a served network has: a stream that can end, limits, scopes, settings files, and plain stubs."""

import gc
import queue
import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import safetensors.numpy

import inferloom
from inferloom.serving.stamps import stamp
from inferloom_client import Client
from inferloom_client.v1 import network_pb2
from inferloom_client.v1.network_pb2 import NetworkRef, SessionRequest
from inferloom_client.v1.network_pb2_grpc import NetworkServiceStub
from tests.layers.networks import WEIGHTS, classifier, image
from tests.runtime.harness import assert_same_bits, build
from tests.server import graphs
from tests.server.calls import eventually, refused, tensor
from tests.server.gated import HOLD, Gate
from tests.server_process import serve

STREAMS = "inferloom_open_streams"
SETTINGS = """
disabled_rules = ["recognise_gelu"]
weights = { file = "tuned/head.safetensors", only = ["head_*"] }

[hints]
"ga*" = "reference"

[pins]
pool = "reference"

[profiles.small]
image = { min = [1, 3, 4, 4], opt = [2, 3, 6, 5], max = [2, 3, 8, 8] }
"""


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    return Gate(tmp_path_factory.mktemp("gate"))


@pytest.fixture(scope="module")
def strict(gate, tmp_path_factory):
    """A server with small limits and two tokens."""
    folder = tmp_path_factory.mktemp("strict")
    graphs.save(graphs.table(2000), folder / "table.onnx")
    graphs.save(build("slow = Neg(x); fast = Abs(slow); y = Neg(fast)", {"x": "float[1]"}), folder / "chain.onnx")
    tokens = {"INFERLOOM_TOKEN": "use", "INFERLOOM_ADMIN_TOKEN": "manage"}
    launch = gate.launch | {"env": gate.launch["env"] | tokens}
    with serve(folder, "--max-streams", 1, "--max-message-bytes", "1MB", **launch) as server:
        yield server
        server.require_clean_log()


@pytest.fixture
def admin(strict):
    with Client(strict.address, "manage") as client:
        yield client
    eventually(lambda: strict.metric(STREAMS) == 0)


def test_every_call_needs_the_manage_scope(strict):
    with grpc.insecure_channel(strict.address) as channel:
        stub, token = NetworkServiceStub(channel), [("authorization", "Bearer use")]
        for method in network_pb2.DESCRIPTOR.services_by_name["NetworkService"].methods:
            request = getattr(network_pb2, method.input_type.name)()
            with refused("PERMISSION_DENIED", "admin token"):
                reply = getattr(stub, method.name)(
                    iter([request]) if method.client_streaming else request, metadata=token
                )
                next(reply)


def test_a_session_counts_as_a_stream_until_it_is_closed_or_dropped(strict, admin):
    network = admin.network("table")
    with network.session(), refused("UNAVAILABLE", "--max-streams"):
        network.session()
    eventually(lambda: strict.metric(STREAMS) == 0)
    network.session().set_input("ids", [1])
    gc.collect()
    eventually(lambda: strict.metric(STREAMS) == 0)


def test_a_request_that_is_too_large_leaves_the_session_and_a_large_model_is_saved(admin):
    with admin.network("table").session() as session:
        with refused("RESOURCE_EXHAUSTED", "--max-message-bytes"):
            session.set_weights("embed", "data", np.zeros((2000, 256), np.float32))
        # Small enough as bytes, and converted by the server.
        rows = np.random.default_rng(0).integers(0, 100, (2000, 256), np.int8)
        session.set_weights("embed", "data", rows)
        saved = session.save()
    assert saved.ByteSize() > 2_000_000
    np.testing.assert_array_equal(inferloom.load(saved).run({"ids": np.arange(2000)})["y"], rows)


def test_requests_that_have_a_plan_do_not_wait_while_another_is_built(gate, admin):
    network = admin.network("chain")
    network.run({"x": [2]}, ["fast"])
    with ThreadPoolExecutor() as threads:
        with gate.closed():
            waiting = threads.submit(network.run, {"x": [2]}, ["slow"])
            eventually(lambda: gate.batches() == [[HOLD]])
            assert network.run({"x": [3]})["y"].tolist() == [-3]
            assert network.run({"x": [3]}, ["fast"])["fast"].tolist() == [3]
            unloading = threads.submit(admin.unload, "chain")
            eventually(lambda: "chain" not in [model.name for model in admin.list()])
            assert not waiting.done()
        assert (waiting.result()["slow"].tolist(), unloading.result()) == ([-2], None)


def test_a_session_keeps_its_model_and_a_network_notices_another_graph(remote, tmp_path):
    remote.load("changing", graphs.save(graphs.scale(2), tmp_path / "first.onnx"))
    network = remote.network("changing")
    with network.session() as session:
        remote.load("changing", graphs.save(graphs.scale(3), tmp_path / "same.onnx"))
        assert network.weights("Mul_0", "B").tolist() == [3]
        remote.load("changing", graphs.save(graphs.dense(), tmp_path / "other.onnx"))
        with refused("FAILED_PRECONDITION", "replaced by another graph"):
            network.weights("Mul_0", "B")
        remote.unload("changing")
        session.set_input("x", [5])
        assert session.run()["y"].tolist() == [10]
    with refused("NOT_FOUND", "changing"):
        network.session()


def test_a_stopping_server_ends_its_sessions_and_keeps_the_settings_of_uploads(tmp_path):
    path, kept = graphs.save(classifier(), tmp_path / "net.onnx"), ("--keep-uploads", tmp_path / "kept")
    with serve(*kept, "--drain-timeout", 600) as server, Client(server.address) as client:
        client.load("net", path, pins={"gate": "reference"})
        session = client.network("net").session()
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0
        with refused("UNAVAILABLE", "stopping"):
            session.run()
        with refused("FAILED_PRECONDITION", "its edits and state are lost"):
            session.run()
    with serve(*kept) as server, Client(server.address) as client:
        assert client.network("net").layer("gate").backend == "reference"


def test_plain_stubs_query_the_graph_and_survive_their_mistakes(remote, layers_channel, tmp_path):
    remote.load("plain", graphs.save(classifier(), tmp_path / "plain.onnx"))
    stub, ref, requests = NetworkServiceStub(layers_channel), NetworkRef(model="plain"), queue.SimpleQueue()
    answers = {
        "INPUT_LAYERS": ["image"],
        "OUTPUT_LAYERS": ["softmax", "spare"],
        "ACCEPTORS": ["softmax"],
        "DEPENDENTS": ["head", "softmax"],
        "INFLUENCES": [layer.name for layer in remote.network("plain").layers[:-2]],
    }
    for query, expected in answers.items():
        request = network_pb2.QueryLayersRequest(network=ref, query=f"LAYER_QUERY_{query}", layer="head")
        assert stub.QueryLayers(request).layers == expected
    with refused("INVALID_ARGUMENT", "begins with `open`"):
        next(stub.Session(iter([SessionRequest(run={})])))

    replies = stub.Session(iter(requests.get, None))

    def ask(**fields):
        requests.put(SessionRequest(**fields))
        return next(replies)

    assert ask(open=ref).open.description.inputs[0].tensor_name == "image"
    for fields, phrase in [
        ({}, "no call"),
        ({"open": ref}, "already open"),
        ({"set_input": {}}, "takes 1 tensors, not 0"),
        ({"set_input": {}, "tensors": [tensor("image", image(), data=b"short")]}, "but 5 came"),
        ({"connect": {"slot": {"layer": "head", "index": 9}}}, "no input slot 9"),
        ({"infer_shapes": {"layer": "head"}}, "3 input slots, and 0 shapes"),
        ({"query_layers": {"layer": "head"}}, "query is 0"),
        ({"read": {"tensor": "nothing"}}, "no tensor named 'nothing'"),
    ]:
        assert phrase in ask(**fields).error.message
    assert not ask(set_input={}, tensors=[tensor("image", image())]).HasField("error")
    assert ask(run={"outputs": ["r"]}).run.executed == ["stem", "relu"]
    requests.put(SessionRequest(save={}))
    requests.put(None)
    saved = inferloom.load(b"".join(reply.save.chunk for reply in replies))
    assert_same_bits(saved.run({"image": image()}), inferloom.load(classifier()).run({"image": image()}))


@pytest.fixture
def configured(tmp_path):
    (tmp_path / "tuned").mkdir()
    safetensors.numpy.save_file({name: -WEIGHTS[name] for name in WEIGHTS}, tmp_path / "tuned" / "head.safetensors")
    (tmp_path / "net.toml").write_text(SETTINGS)
    return graphs.save(classifier(), tmp_path / "net.onnx")


def test_settings_come_from_the_models_file_and_then_from_the_load(remote, configured):
    remote.load("set", str(configured))
    network = remote.network("set")
    assert [layer.name for layer in network.layers if layer.backend == "reference"] == ["gate", "pool"]
    assert network.weights_loader.name == "safetensors"
    np.testing.assert_array_equal(network.weights("head", "B"), -WEIGHTS["head_w"])
    np.testing.assert_array_equal(network.weights("stem", "W"), WEIGHTS["stem_w"])
    assert remote.describe("set", profile="small").outputs[0].user_shape == (2, 4)
    remote.load("set", str(configured), pins={"head": "reference"})
    assert [layer.name for layer in remote.network("set").layers if layer.backend == "reference"] == ["gate", "head"]


@pytest.mark.parametrize(
    ("text", "code", "phrase"),
    [
        ('[hints]\nencoder.layer = "cpu"', "INVALID_ARGUMENT", "each pattern in quotes"),
        ('disabled_rules = ["gelu"]', "INVALID_ARGUMENT", "no fusing rule is named 'gelu'"),
        ("[profiles.p]\nimage = [1, 3, 4, 4]", "INVALID_ARGUMENT", "three shapes"),
        ('weights = "missing.npz"', "NOT_FOUND", "missing.npz"),
        ('weights = "tuned.bin"', "INVALID_ARGUMENT", "is not a checkpoint"),
        ('weights = { path = "tuned.npz" }', "INVALID_ARGUMENT", "file, only and names"),
    ],
)
def test_bad_settings_are_named(remote, configured, text, code, phrase):
    configured.with_suffix(".toml").write_text(text)
    with refused(code, phrase):
        remote.load("bad", str(configured))


def test_a_client_names_only_checkpoints_in_allowed_folders(admin, configured):
    with refused("PERMISSION_DENIED", "--allow-folder"):
        admin.load("net", configured, weights=str(configured.parent / "tuned" / "head.safetensors"))
    with refused("INVALID_ARGUMENT", "is not uploaded"):
        admin.load("net", configured, weights=configured)


def test_a_new_checkpoint_counts_as_a_change_to_the_model(configured):
    before = stamp(configured)
    (configured.parent / "tuned" / "head.safetensors").write_bytes(b"")
    assert stamp(configured) != before


def test_warm_up_runs_every_profile(remote, tmp_path):
    path = graphs.save(build("y = Reshape(x, pairs)", {"x": "float[n]"}, {"pairs": [-1, 2]}), tmp_path / "pairs.onnx")
    even, odd = {"x": [(2,), (4,), (8,)]}, {"x": [(2,), (5,), (8,)]}
    remote.load("pairs", path, profiles={"a": even})
    with refused("INVALID_ARGUMENT", "while warming up"):
        remote.load("pairs", path, profiles={"a": even, "b": odd})
