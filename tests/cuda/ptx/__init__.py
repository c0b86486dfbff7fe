"""A GPU for tests, on which the back end runs as it does for users, down to the PTX that NVRTC makes.

    cupy_device.py -> CuPy and cuda-bindings -> cuda_api.py -> parser.py -> machine.cpp

NVRTC assembles each kernel too, but the device is handed its PTX in place of the machine code.
"""

import contextlib
import re
from collections.abc import Iterator, Sequence
from unittest import mock

from inferloom.backends.cuda import nvrtc
from inferloom.backends.cuda.cupy_device import CupyDriver
from inferloom.backends.cuda.device import Memory
from tests.cuda.ptx import cuda_api, machine
from tests.cuda.ptx.cuda_api import Gpu

# CuPy counts them once, so there are always this many.
_GPU_COUNT = 3
_compile_source = nvrtc.compile_source


class PtxDriver(CupyDriver):
    def __init__(self, *gpus: Gpu) -> None:
        super().__init__()
        self.gpus = [*gpus, *(Gpu(gpus[-1].architecture) for _ in range(_GPU_COUNT - len(gpus)))]

    def survey(self) -> tuple[bool, str]:
        """There is no library to find."""
        with mock.patch("inferloom.backends.cuda.cupy_device.ctypes"):
            return super().survey()

    @contextlib.contextmanager
    def attached(self) -> Iterator["PtxDriver"]:
        """Meanwhile CUDA sees these GPUs. No call may be misused, and no ldmatrix may have a bank conflict."""
        cuda_api.install()
        cuda_api.attach(self.gpus)
        conflicts = machine.counters().bank_conflicts
        # With other options, these modules also have other names in the cache.
        options = (*nvrtc._OPTIONS, "--ptxas-options=-v")
        with (
            mock.patch.multiple(nvrtc, compile_source=_compile_to_ptx, _OPTIONS=options),
            mock.patch.object(Memory, "divide", _divide),
        ):
            yield self
        assert not cuda_api.misuses, cuda_api.misuses
        assert machine.counters().bank_conflicts == conflicts, "an ldmatrix has a bank conflict"


def _compile_to_ptx(source: str, architecture: int) -> nvrtc.Compiled:
    compiled = _compile_source(source, architecture)
    assert compiled.cubin.startswith(b"\x7fELF")
    if re.search(r"\.entry (product|attention)_", compiled.ptx):
        assert " 0 bytes spill stores" in compiled.log and "serialized" not in compiled.log, compiled.log + source
    return compiled._replace(cubin=compiled.ptx.encode() + b"\0")


def _divide(memory: Memory, offsets: Sequence[int], sizes: Sequence[int], constant: int) -> None:
    (allocation,) = (gpu.memory[memory.address] for gpu in cuda_api.gpus if memory.address in gpu.memory)
    allocation.divide(offsets, sizes, constant)
