"""Signals to a server that is process 1, as it is in a container."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from tests.server.calls import eventually
from tests.server_process import INFERLOOM, environment, serve

ALONE = ("unshare", "--user", "--map-root-user", "--pid", "--fork", "--kill-child")


@pytest.fixture(scope="module", autouse=True)
def namespaces():
    if not shutil.which("unshare") or subprocess.run([*ALONE, "true"], capture_output=True).returncode:
        pytest.skip("this machine cannot give a process a PID namespace of its own")


def terminate_child(process):
    os.kill(int(Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text()), signal.SIGTERM)


def test_a_signal_during_the_imports_ends_it(tmp_path):
    (tmp_path / "typer.py").write_text("import os, time\nprint(os.getpid(), flush=True)\ntime.sleep(60)\n")
    with subprocess.Popen(
        [*ALONE, *INFERLOOM, "serve"], cwd=tmp_path, env=environment(), stdout=subprocess.PIPE
    ) as run:
        assert run.stdout.readline() == b"1\n"
        terminate_child(run)
    assert run.returncode == 128 + signal.SIGTERM


def test_a_second_signal_ends_it():
    with serve("--drain-delay", 60, program=(*ALONE, *INFERLOOM)) as server:
        terminate_child(server.process)
        eventually(lambda: "Stopping" in server.log())
        terminate_child(server.process)
        assert server.process.wait() == 128 + signal.SIGTERM
