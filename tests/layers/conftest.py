"""A test that takes `open_network` or `network` runs twice: in this process, and through a server."""

import itertools

import grpc
import onnx
import pytest

import inferloom
from inferloom_client import Client, InferloomError
from tests.layers.networks import classifier
from tests.server_process import serve

_NUMBERS = itertools.count()


@pytest.fixture(scope="session")
def layers_server(tmp_path_factory):
    with serve("--allow-folder", tmp_path_factory.getbasetemp()) as running:
        yield running
        running.require_clean_log()


@pytest.fixture(scope="session")
def remote(layers_server):
    with Client(layers_server.address) as client:
        yield client


@pytest.fixture(scope="session")
def layers_channel(layers_server):
    with grpc.insecure_channel(layers_server.address) as channel:
        yield channel


@pytest.fixture(scope="session", params=["local", "remote"])
def where(request):
    return request.param


@pytest.fixture(scope="session")
def open_network(request, where, tmp_path_factory):
    """Takes a ModelProto and the arguments of a load, and gives its network."""
    if where == "local":
        return inferloom.load
    client, folder = request.getfixturevalue("remote"), tmp_path_factory.mktemp("uploads")

    def upload(model, weights=None, **settings):
        name = f"network{next(_NUMBERS)}"
        onnx.save(model, path := folder / f"{name}.onnx")
        client.load(name, path, weights=weights and str(weights), **settings)
        return client.network(name)

    return upload


@pytest.fixture(scope="session")
def refusal(where):
    """What a bad call raises."""
    return inferloom.Error if where == "local" else InferloomError


@pytest.fixture(scope="session")
def network(open_network):
    """One for all tests, since nothing can change it."""
    return open_network(classifier())
