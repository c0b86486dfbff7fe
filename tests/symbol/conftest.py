"""`sym` is the in-process module and then a workspace on a real server, so a test that takes it runs against both."""

import pytest

import inferloom.symbol
from inferloom_client import Client
from tests.server_process import serve


@pytest.fixture(scope="session")
def workshop():
    with serve("--max-workspace-handles", 2000, "--max-workspace-nodes", 5000) as running:
        yield running
        assert running.process.poll() is None
        running.require_clean_log()


@pytest.fixture(scope="session")
def remote(workshop):
    with Client(workshop.address) as client:
        yield client


@pytest.fixture(params=["local", "remote"])
def sym(request):
    if request.param == "local":
        yield inferloom.symbol
        return
    with request.getfixturevalue("remote").workspace() as workspace:
        yield workspace
