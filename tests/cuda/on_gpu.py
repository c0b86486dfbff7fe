"""`make test-gpu`: the tests that take any device, on a real GPU, with the most basic first.

A fault in a kernel ends a process's use of the GPU, so each group has a process of its own. Their lines are printed as
they come, so a run that is cut short has told all that it found.
"""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

from inferloom.backends.cuda.backend import CudaBackend

_FAMILIES = ("product", "convolution", "attention", "random_graph", "bits")
GROUPS = [
    ["tests/cuda/test_instructions.py"],
    *([f"tests/cuda/test_whole_networks.py::test_whole_network[{name}]"] for name in ("resnet50", "bert")),
    *(["tests/cuda/test_kernels.py", "-k", family] for family in _FAMILIES),
    ["tests/cuda/test_kernels.py", "-k", " and ".join(f"not {family}" for family in _FAMILIES)],
    ["tests/cuda/test_running.py", "tests/cuda/test_trees.py", "tests/cuda/test_generation.py"],
    ["tests/cuda/test_quantised.py"],
    ["tests/runtime/test_state.py", "-k", "cuda"],
    *([f"tests/cuda/test_nodes.py::test_node_cases[{share}]"] for share in range(8)),
]


def run(group, cache):
    """Whether it passed."""
    command = [sys.executable, "-u", "-m", "pytest", "-m", "on_gpu", "--tb=short", "--maxfail=5", *group]
    environment = os.environ | {"INFERLOOM_TEST_DEVICE": "gpu", "INFERLOOM_TEST_CACHE": cache}
    number, start = GROUPS.index(group), time.monotonic()
    print(f"[{number}] {' '.join(group)}", flush=True)
    with subprocess.Popen(
        command, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as child:
        for line in child.stdout:
            print(f"[{number}, {time.monotonic() - start:.0f} s] {line}", end="", flush=True)
    return child.returncode == 0


def main():
    names = sorted({each.name.lower(): each.version for each in metadata.distributions()}.items())
    print(sys.version, *(f"{name} {version}" for name, version in names if name.startswith(("cupy", "cuda-", "onnx"))))
    available, detail = CudaBackend.survey()
    if not available:
        sys.exit(f"the cuda back end is not available: {detail}")
    print(detail, flush=True)
    with tempfile.TemporaryDirectory() as cache, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        passed = list(threads.map(run, GROUPS, [cache] * len(GROUPS)))
    failed = [" ".join(group) for group, has_passed in zip(GROUPS, passed, strict=True) if not has_passed]
    sys.exit(f"failed: {'; '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
