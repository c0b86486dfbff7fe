"""One server with a model for each task."""

import pytest

from inferloom_client import Client
from tests.server import graphs
from tests.server.mock_hub import mock_hub
from tests.server_process import HTTP, serve
from tests.text import tiny


@pytest.fixture(scope="session")
def hub_files():
    """The mock hub's snapshots, which a test may add to."""
    return {}


@pytest.fixture(scope="session")
def text_server(tmp_path_factory, hub_files):
    folder = tmp_path_factory.mktemp("text")
    tiny.write(folder / "embedder", tiny.encoder())
    tiny.write(folder / "reranker", tiny.scorer(1), place="1/model.onnx")
    labels = {"id2label": dict(enumerate(tiny.LABELS)), "max_position_embeddings": tiny.POSITIONS}
    tiny.write(folder / "classifier", tiny.scorer(3), {"config.json": labels})
    graphs.save(graphs.scale(2), folder / "double.onnx")
    flags = [*HTTP, "--max-texts", 300, "--max-text-bytes", "100kB", "--max-text-json-bytes", "1MB", "--max-queue", 16]
    with (
        mock_hub(hub_files, tmp_path_factory.mktemp("hub")) as env,
        serve(folder, *flags, "--allow-hub", "--allow-folder", tmp_path_factory.getbasetemp(), env=env) as running,
    ):
        yield running
        running.require_clean_log()


@pytest.fixture
def client(text_server):
    with Client(text_server.address) as client:
        before = {model.name for model in client.list()}
        yield client
        for name in {model.name for model in client.list()} - before:
            client.unload(name)
