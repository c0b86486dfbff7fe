"""Every kernel of the cases compiles for real GPUs, and takes the arguments that it is launched with."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from inferloom.backends.cuda import nvrtc
from inferloom.backends.cuda.backend import CudaBackend
from inferloom.backends.cuda.kernels import codes_of, kernel_arguments
from tests.cuda.cases import OWN_CASES
from tests.cuda.loading import small_bert, small_resnet
from tests.runtime.harness import load_with
from tests.runtime.kernel_cases import CASES
from tests.runtime.random_graphs import random_graph
from tests.runtime.trees import stumps

# NVRTC takes longer to start than to compile a loop kernel.
_TOGETHER = 16


def kernels_of(models, architecture, precisions):
    codes = {}

    class Collecting(CudaBackend):
        def _build(self, kernels):
            codes.update(dict.fromkeys(codes_of(kernels)))

    for model in models:
        for precision in precisions:
            load_with(model, Collecting, architecture=f"sm_{architecture}", precision=precision)
    return list(codes)


def check_compiled(codes, architecture):
    spilling = []

    def check(group):
        includes = dict.fromkeys(code.source.partition("\n")[0] for code in group)
        parts = [f"namespace of_{code.entry} {{\n{code.source}}}" for code in group]
        compiled = nvrtc.compile_source("\n".join([*includes, *parts]), architecture, "--ptxas-options=-v")
        assert compiled.cubin.startswith(b"\x7fELF")
        for code in group:
            parameters = re.search(rf"\.entry {code.entry}\((.*?)\)", compiled.ptx, re.DOTALL)[1]
            # PTX spells every integer and pointer as unsigned.
            types = re.findall(r"\.param \.([a-z])(\d+)", parameters)
            passed = [(np.dtype(type(each)).kind, 8 * each.itemsize) for each in kernel_arguments(0, 0, 0, 0)]
            assert [("f" if kind == "f" else "u", str(bits)) for kind, bits in passed] == types
            frame = re.search(
                rf"properties for {code.entry}\n\D*(\d+) bytes stack frame, (\d+) bytes spill", compiled.log
            )
            if code.entry.startswith(("product", "attention")) and frame[2] != "0":
                spilling.append(f"{frame[2]} bytes spill in\n{code.source}")

    count = -(-len(codes) // _TOGETHER)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(check, [codes[start::count] for start in range(count)]))
    assert not spilling, f"{len(spilling)} kernels spill. {spilling[0]}"


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [75, 80, 90])
def test_every_kernel_compiles(architecture):
    codes = kernels_of([case.model for case in CASES + OWN_CASES], architecture, ["fp32", "fp16"])
    codes += kernels_of([small_resnet()[0], small_bert()[0]], architecture, ["bf16"])
    codes += kernels_of([stumps(), *(random_graph(seed)[0] for seed in range(8))], architecture, ["fp32"])
    assert len(codes) > len(CASES)
    check_compiled(list(dict.fromkeys(codes)), architecture)
