"""One server on a folder laid out as Triton's, called through Triton's own client."""

import pytest
from tritonclient.grpc import InferenceServerClient

from tests.protocol import models
from tests.server_process import HTTP, serve


@pytest.fixture(scope="session")
def triton_folder(tmp_path_factory):
    return models.write_repository(tmp_path_factory.mktemp("repository"))


@pytest.fixture(scope="session")
def open_server(triton_folder):
    with serve(triton_folder, *HTTP, "--allow-shared-memory", "--backends", "reference") as running:
        yield running
        assert running.process.poll() is None
        running.require_clean_log()


@pytest.fixture
def triton(open_server):
    with InferenceServerClient(open_server.address) as client:
        yield client
