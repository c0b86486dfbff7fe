"""Reads the machine code of the tuned kernels of the real ResNet-50 and BERT-base in FP16. It needs no GPU.

For each kernel it prints the registers, the blocks that fit on a multiprocessor, the bytes that spill, and the
instructions of the main loop for each tensor-core one. It fails if any spills.
Usage: python -m benchmarks.sass [--arch sm_90] [--warps] [--largest]
"""

import argparse
import math
import re
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

from benchmarks import machine, networks
from inferloom.backends.cuda import nvrtc
from inferloom.backends.cuda.backend import CudaBackend
from inferloom.backends.cuda.kernels import Code, Family, Kernel, Unit, most_shared_bytes
from inferloom.graph.reader import Source
from tests.runtime.harness import load_with

_REGISTERS, _MOST_THREADS = 65536, 2048
_NETWORKS = ("resnet50", "bert")


def tuned_kernels(model: Source, architecture: str, on_warps: bool, only_largest: bool) -> dict[Code, str]:
    found: dict[Code, str] = {}

    class Collecting(CudaBackend):
        def _trusts(self, family: Family) -> bool:
            return not family.is_tf32 and not (on_warps and family.unit is Unit.WARPGROUP)

        def _build(self, kernels: Sequence[Kernel]) -> None:
            for kernel in (kernel for kernel in kernels if "(" in kernel.name):
                codes = [each.code for each in kernel.variants]
                largest = max(codes, key=lambda code: math.prod(tile_of(code)))
                found.update(dict.fromkeys([largest] if only_largest else codes, kernel.name))

    load_with(model, Collecting, architecture=architecture, precision="fp16")
    return found


def tile_of(code: Code) -> list[int]:
    found = re.search(r"Product<Step, \w+, (\d+), (\d+)", code.source)
    return [int(each) for each in found.groups()] if found else []


def disassemble(cubin: bytes) -> list[str]:
    """Labels and instructions."""
    (program,) = (file.locate() for file in metadata.files("nvidia-cuda-nvdisasm") or () if file.name == "nvdisasm")
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        text = subprocess.check_output([program, "--print-code", file.name], text=True, stderr=subprocess.DEVNULL)
    return [
        label or instruction for label, instruction in re.findall(r"^(\.L_\w+):|/\*\w{4,}\*/\s+(.*?) ?;", text, re.M)
    ]


def main_loop(lines: list[str]) -> list[str]:
    """The shortest loop that multiplies, with every branch inside it."""
    loops = []
    for end, line in enumerate(lines):
        if (target := re.search(r"BRA.*\((\.L_\w+)\)", line)) and target[1] in lines[:end]:
            loops.append([each for each in lines[lines.index(target[1]) : end + 1] if not each.startswith(".L_")])
    return min((loop for loop in loops if any("MMA" in each for each in loop)), key=len, default=[])


def cells(code: Code, architecture: int) -> list[object]:
    compiled = nvrtc.compile_source(code.source, architecture, "--ptxas-options=-v")
    registers, spilled = (int(re.findall(rf"(\d+) {what}", compiled.log)[0]) for what in ("registers", "bytes spill"))
    most = min(_REGISTERS // (-(-registers // 8) * 8 * code.threads), _MOST_THREADS // code.threads)
    blocks = max(count for count in range(1, most + 1) if code.shared_bytes <= most_shared_bytes(architecture, count))
    loop = main_loop(disassemble(compiled.cubin))
    products = [name for line in loop for name in re.findall(r"\b(HG?MMA)\.", line)]
    density = f"{len(loop) / len(products):.1f} for each {products[0]}" if products else "no tensor cores"
    taps, parts = ("".join(re.findall(rf"int {name} = (\d+)", code.source)) for name in ("TAPS", "PARTS"))
    return ["x".join(map(str, tile_of(code))), taps, parts, registers, blocks, spilled, density]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", default="sm_90")
    parser.add_argument(
        "--warps", action="store_true", help="on sm_90, the kernels that stand in for the warpgroup ones"
    )
    parser.add_argument("--largest", action="store_true", help="only the largest tile of each product")
    arguments = parser.parse_args()
    architecture = nvrtc.parse_architecture(arguments.arch)
    print("| Network | Step | Tile | Taps | Parts | Registers | Blocks | Spilled | Instructions |\n" + "|---" * 9 + "|")
    spilling = 0
    for name in _NETWORKS:
        kernels = tuned_kernels(networks.path(name), arguments.arch, arguments.warps, arguments.largest)
        with ThreadPoolExecutor(machine.cores()) as threads:
            rows = threads.map(lambda code: cells(code, architecture), kernels)
            for step, row in zip(kernels.values(), rows, strict=True):
                print(f"| {' | '.join(map(str, [name, step.partition(' ')[0], *row]))} |", flush=True)
                spilling += bool(row[-2])
    if spilling:
        raise SystemExit(f"{spilling} kernels spill")


if __name__ == "__main__":
    main()
