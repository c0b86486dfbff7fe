"""Reads the machine code of the tuned kernels of ResNet-50 and BERT-base in FP16. It needs no GPU.

For each kernel it prints the registers, the blocks that fit on a multiprocessor, the bytes that spill, and the
instructions of the main loop for each tensor-core one. Usage: python -m benchmarks.sass [--arch sm_90] [--warps]
"""

import argparse
import re
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

from benchmarks import seeded
from inferloom.backends.cuda import nvrtc
from inferloom.backends.cuda.backend import CudaBackend
from inferloom.backends.cuda.kernels import Code, Family, Kernel, Unit, most_shared_bytes
from tests.runtime.harness import load_with

_REGISTERS, _MOST_THREADS = 65536, 2048


def tuned_kernels(name: str, architecture: str, on_warps: bool) -> dict[Code, str]:
    found: dict[Code, str] = {}

    class Collecting(CudaBackend):
        def _trusts(self, family: Family) -> bool:
            return not family.is_tf32 and not (on_warps and family.unit is Unit.WARPGROUP)

        def _build(self, kernels: Sequence[Kernel]) -> None:
            found.update(
                {each.code: kernel.name for kernel in kernels if "(" in kernel.name for each in kernel.variants}
            )

    load_with(seeded.NETWORKS[name].model(), Collecting, architecture=architecture, precision="fp16")
    return found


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
    form = "x".join(re.findall(r"Product<Step, \w+, (\d+), (\d+)", code.source)[0]) if "Product<" in code.source else ""
    taps = "".join(re.findall(r"TAPS = (\d+)", code.source))
    return [form, taps, registers, blocks, spilled, density]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", default="sm_90")
    parser.add_argument(
        "--warps", action="store_true", help="on sm_90, the kernels that stand in for the warpgroup ones"
    )
    arguments = parser.parse_args()
    architecture = nvrtc.parse_architecture(arguments.arch)
    print("| Network | Step | Tile | Taps | Registers | Blocks | Spilled | Instructions |\n" + "|---" * 8 + "|")
    for name in seeded.NETWORKS:
        kernels = tuned_kernels(name, arguments.arch, arguments.warps)
        with ThreadPoolExecutor() as threads:
            for step, row in zip(
                kernels.values(), threads.map(lambda code: cells(code, architecture), kernels), strict=True
            ):
                print(f"| {' | '.join(map(str, [name, step.partition(' ')[0], *row]))} |", flush=True)


if __name__ == "__main__":
    main()
