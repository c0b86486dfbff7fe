"""Files as mainstream tools write them, through a server, against ONNX Runtime."""

import pytest

from benchmarks.tools import FILES
from inferloom_client import Client
from tests.server_process import serve

# The first file of a tool installs it.
pytestmark = [pytest.mark.models, pytest.mark.timeout(1800)]


@pytest.mark.parametrize("name", FILES)
def test_answers(name):
    file = FILES[name].path()
    with serve(f"{name}={file}", "--backends", "cpu,reference") as server, Client(server.address) as client:
        for feeds in FILES[name].workloads(file).values():
            FILES[name].judge(file, feeds, client.infer(name, feeds, timeout=120))
