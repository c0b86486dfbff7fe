"""The NEON kernels and the server, run under qemu. That shows nothing about speed or the ordering of memory."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import pytest

from benchmarks.accuracy import require_close
from benchmarks.peers import onnx_runtime
from inferloom_client import Client
from tests.deploy.outside import DIGITS, MARKS, ROOT, run
from tests.deploy.qemu import aarch64_python
from tests.runtime.harness import random_feeds
from tests.runtime.kernel_cases import CASES
from tests.server_process import serve

pytestmark = MARKS

# qemu is too slow for every case, so one is taken in so many.
STRIDE = int(os.environ.get("AARCH64_STRIDE", 6))


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """The words that start it, with inferloom installed."""
    program, folder = aarch64_python(), tmp_path_factory.mktemp("aarch64")
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", folder, ROOT)
    return ["env", f"PYTHONPATH={folder}", program]


def test_kernel_cases(python, tmp_path):
    tests = [f"tests/runtime/test_kernels.py::test_case[{case.name}-NEON]" for case in CASES[::STRIDE]]
    shares = min(len(os.sched_getaffinity(0)), 4)

    def passed(share):
        report = tmp_path / f"{share}.xml"
        options = ("--timeout=0", "-p", "no:cacheprovider", f"--junit-xml={report}")
        run(*python, "-m", "pytest", *options, *tests[share::shares], cwd=ROOT)
        return sum(case.find("skipped") is None for case in ElementTree.parse(report).iter("testcase"))

    with ThreadPoolExecutor(shares) as pool:
        assert sum(pool.map(passed, range(shares))) == len(tests)


def test_the_server_agrees_with_onnx_runtime_on_the_host(python):
    feeds = random_feeds({"image": "float[64,1,8,8]"}, {})
    program = [*python, "-m", "inferloom"]
    with serve(DIGITS, "--backends", "cpu", program=program) as server, Client(server.address) as client:
        require_close(client.infer("digits", feeds), onnx_runtime(DIGITS, threads=1)(feeds))
    assert server.process.returncode == 0
