"""Lowers runs of layers in the chosen precision, picks their kernels, and puts a replica on each device."""

from collections.abc import Sequence
from typing import ClassVar

import ml_dtypes
import numpy as np
import onnx_ir as ir

from inferloom.backends import lowering
from inferloom.backends.base import Backend, Frame, Progress, Settings, Stage, Step
from inferloom.backends.cache import KernelCache
from inferloom.backends.cuda import nvrtc, selection
from inferloom.backends.cuda.cupy_device import CupyDriver
from inferloom.backends.cuda.device import Device, Driver, Usage
from inferloom.backends.cuda.joining import joined
from inferloom.backends.cuda.kernels import Family, Kernel, codes_of
from inferloom.backends.cuda.memory import CONTEXTS_PER_DEVICE, Replicas
from inferloom.backends.cuda.stage import CudaStage
from inferloom.backends.cuda.trials import is_trusted, trials_of
from inferloom.backends.lowering.launches import Jump
from inferloom.backends.lowering.terms import FLOAT32
from inferloom.errors import Error, InvalidArgumentError, UnsupportedError

_OPERAND_TYPES = {"fp32": FLOAT32, "tf32": FLOAT32, "fp16": np.dtype(np.float16), "bf16": np.dtype(ml_dtypes.bfloat16)}


class CudaBackend(Backend):
    """With an architecture in its settings it opens no device, and only compiles into the cache."""

    name = "cuda"
    compiles = True
    driver: ClassVar[Driver] = CupyDriver()

    def __init__(self, settings: Settings, driver: Driver | None = None) -> None:
        super().__init__(settings)
        self._cache = KernelCache(settings.cache_dir)
        if settings.architecture:
            self._architecture, devices = nvrtc.parse_architecture(settings.architecture), []
        else:
            devices = _open(driver or self.driver, settings.devices)
            self._architecture = devices[0].architecture
        self._replicas = Replicas(devices)
        self._built: set[Family] = set()
        self.concurrency = CONTEXTS_PER_DEVICE * len(devices)

    @staticmethod
    def survey() -> tuple[bool, str]:
        return CudaBackend.driver.survey()

    @property
    def cache_type(self) -> np.dtype:
        return _OPERAND_TYPES[self.settings.precision]

    def refusal(self, node: ir.Node) -> str | None:
        if reason := lowering.refusal(node, has_cuda=True):
            return reason
        return next(filter(None, map(selection.refusal, self._lower([node], []).launches)), None)

    def compile(self, nodes: Sequence[ir.Node], outputs: Sequence[ir.Value], progress: Progress) -> Stage:
        program, chosen = self._lower(nodes, outputs), []
        for done, launch in enumerate(program.launches):
            progress("compiling", done, len(program.launches) + 1)
            assert not isinstance(launch, Jump)
            chosen += [(launch, kernel) for kernel in selection.kernels_for(launch, self._architecture, self._trusts)]
            chosen[-1][1].cost = launch.cost
        kernels, steps = [], []
        for layers, kernel in joined(chosen):
            kernels.append(kernel)
            steps.append(Step(self.name, layers, kernel.name))
        stage: Stage
        if self._replicas.devices:
            stage = CudaStage(program, steps, kernels, self._replicas, self._cache, self.settings.max_request_bytes)
        else:
            self._build(kernels)
            stage = _Built(program, steps)
        self._cache.trim()
        progress("compiling", len(program.launches) + 1, len(program.launches) + 1)
        return stage

    def _lower(self, nodes: Sequence[ir.Node], outputs: Sequence[ir.Value]) -> lowering.Program:
        narrow = _OPERAND_TYPES[self.settings.precision]
        return lowering.lower(nodes, outputs, lambda dtype: narrow if dtype == FLOAT32 else dtype, alignment=16)

    def _trusts(self, family: Family) -> bool:
        if family.is_tf32 and self.settings.precision != "tf32":
            return False
        if not self._replicas.devices and family not in self._built:
            self._built.add(family)
            self._build([kernel for trial in trials_of(family, self._architecture) for kernel in trial.kernels])
        return all(is_trusted(device, family, self._cache) for device in self._replicas.devices)

    def _build(self, kernels: Sequence[Kernel]) -> None:
        nvrtc.cubins(codes_of(kernels), self._architecture, self._cache)


def gpu_usage() -> dict[int, Usage]:
    """Of each device that this process has opened and that still answers."""
    usage = {}
    for number, device in list(CudaBackend.driver.opened.items()):
        try:
            usage[number] = device.usage()
        except (Error, MemoryError):
            continue
    return usage


def _open(driver: Driver, numbers: Sequence[int]) -> list[Device]:
    count = driver.count()
    if strays := [number for number in numbers if number >= count]:
        raise InvalidArgumentError(f"there is no GPU {strays[0]}; this process sees {count}, numbered from 0")
    devices = [driver.open(number) for number in numbers]
    if len({device.architecture for device in devices}) > 1:
        listed = ", ".join(f"GPU {device.number} is sm_{device.architecture}" for device in devices)
        raise UnsupportedError(f"{listed}; replicas must give the same answers, so name GPUs of one architecture")
    return devices


class _Built(Stage):
    is_exact = True
    is_on_gpu = True

    def __init__(self, program: lowering.Program, steps: list[Step]) -> None:
        self.inputs, self.outputs, self.steps = list(program.inputs), list(program.outputs), steps

    def run(self, frames: Sequence[Frame]) -> None:
        for frame in frames:
            frame.error = UnsupportedError("it was compiled for a named architecture, with no GPU to run on")
