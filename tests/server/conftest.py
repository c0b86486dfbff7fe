"""One server with default settings, shared by the tests that need no other."""

import grpc
import pytest

from inferloom_client import Client
from inferloom_client.v1.inference_pb2_grpc import InferenceServiceStub
from tests.server import graphs
from tests.server_process import HTTP, serve


@pytest.fixture(scope="session")
def served_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    models = {
        "identity": graphs.identity(),
        "double": graphs.scale(2),
        "dense": graphs.dense(),
        "add": graphs.add(),
        "table": graphs.table(10, 2),
    }
    for name, model in models.items():
        graphs.save(model, folder / f"{name}.onnx")
    return folder


@pytest.fixture(scope="session")
def shared_server(served_folder):
    with serve(served_folder, *HTTP) as running:
        yield running
        assert running.process.poll() is None
        running.require_clean_log()


@pytest.fixture(scope="session")
def server(shared_server):
    """A file that needs other flags has its own."""
    return shared_server


@pytest.fixture
def client(server):
    with Client(server.address) as client:
        yield client


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(server.address) as channel:
        yield channel


@pytest.fixture
def stub(channel):
    return InferenceServiceStub(channel)


@pytest.fixture
def upload(client, tmp_path):
    """Serves a ModelProto until the test ends, and gives its name."""
    before = {model.name for model in client.list()}

    def upload(model, name="uploaded", **options):
        client.load(name, graphs.save(model, tmp_path / "upload.onnx"), **options)
        return name

    yield upload
    for name in {model.name for model in client.list()} - before:
        client.unload(name)
