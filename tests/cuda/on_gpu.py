"""`make test-gpu`: the tests that take any device, on a real GPU, with the most basic first.

A fault in a kernel ends a process's use of the GPU, so each group has a process of its own.
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

from inferloom.backends.cuda.backend import CudaBackend

_FAMILIES = ("product", "convolution", "attention", "random_graph")
GROUPS = [
    ["test_instructions.py"],
    *(["test_kernels.py", "-k", family] for family in _FAMILIES),
    ["test_kernels.py", "-k", " and ".join(f"not {family}" for family in _FAMILIES)],
    ["test_running.py", "tests/cuda/test_trees.py"],
    ["test_whole_networks.py"],
    *([f"test_nodes.py::test_node_cases[{share}]"] for share in range(8)),
]


def run(group):
    command = [sys.executable, "-m", "pytest", "-m", "on_gpu", "--tb=short", "--maxfail=5", f"tests/cuda/{group[0]}"]
    environment = os.environ | {"INFERLOOM_TEST_DEVICE": "gpu"}
    return subprocess.run([*command, *group[1:]], env=environment, text=True, capture_output=True)


def main():
    names = sorted({each.name.lower(): each.version for each in metadata.distributions()}.items())
    print(sys.version, *(f"{name} {version}" for name, version in names if name.startswith(("cupy", "cuda-", "onnx"))))
    available, detail = CudaBackend.survey()
    if not available:
        sys.exit(f"the cuda back end is not available: {detail}")
    print(detail, flush=True)
    failed = []
    with ThreadPoolExecutor(min(8, len(os.sched_getaffinity(0)))) as threads:
        for group, done in zip(GROUPS, threads.map(run, GROUPS), strict=True):
            print(f"\n{' '.join(group)}\n{done.stdout}{done.stderr}", flush=True)
            failed += [" ".join(group)] * bool(done.returncode)
    sys.exit(f"failed: {'; '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
