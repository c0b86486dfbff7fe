"""One server with a decoder of each kind."""

import pytest

from inferloom_client import Client
from tests.chat import tiny
from tests.server import graphs
from tests.server_process import HTTP, serve


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("chat")


@pytest.fixture(scope="session")
def server(folder):
    tiny.write(folder / "optimum")
    tiny.write(folder / "genai", "grouped")
    tiny.write(folder / "cramped", settings="max_cache_tokens = 384")
    tiny.write(folder / "narrow", settings="max_generations = 1\nmax_queue = 2")
    tiny.write(folder / "reloaded", settings="max_generations = 1")
    tiny.write(folder / "bare", "unfused", {"tokenizer.json": None})
    graphs.save(graphs.scale(2), folder / "double.onnx")
    with serve(folder, *HTTP, "--threads", 1) as running:
        yield running
        running.require_clean_log()


@pytest.fixture
def client(server):
    with Client(server.address) as client:
        yield client
