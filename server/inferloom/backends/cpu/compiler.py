"""LLVM IR to machine code in this process."""

import functools
from collections.abc import Sequence

import llvmlite
import llvmlite.binding as llvm

from inferloom.backends.cache import KernelCache
from inferloom.backends.cpu.target import Target

# Kernels are vectorised and unrolled by their generators. LLVM only has to tidy them and choose registers.
_TUNING = {"loop_vectorization": False, "slp_vectorization": False, "loop_unrolling": False, "loop_interleaving": False}


class Library:
    """Loaded functions. They are unmapped when the last reference to this goes."""

    def __init__(self, objects: Sequence[bytes], target: Target) -> None:
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(target))
        for code in objects:
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def address(self, name: str) -> int:
        address: int = self._engine.get_function_address(name)
        assert address, f"{name} was not compiled"
        return address

    def keep_for_ever(self) -> None:
        self._engine.detach()


def toolchain(target: Target) -> str:
    """All that object code depends on beyond its source."""
    return f"{llvmlite.__version__} {_TUNING} {target}"


def cached_object(source: str, target: Target, cache: KernelCache) -> bytes:
    return cache.get(f"{toolchain(target)}\n{source}", lambda: compile_object(source, target))


def compile_object(source: str, target: Target) -> bytes:
    machine, context = _machine(target), llvm.create_context()
    with llvm.parse_assembly(source, context) as module:
        module.triple, module.data_layout = target.triple, str(machine.target_data)
        module.verify()
        tuning = llvm.create_pipeline_tuning_options(speed_level=2)
        for name, setting in _TUNING.items():
            setattr(tuning, name, setting)
        passes = llvm.create_pass_builder(machine, tuning)
        passes.getModulePassManager().run(module, passes)
        code: bytes = machine.emit_object(module)
    return code


def _machine(target: Target) -> llvm.TargetMachine:
    _initialise()
    features = target.features or ",".join(f"+{name}" for name in target.needs)
    family = llvm.Target.from_triple(target.triple)
    return family.create_target_machine(cpu=target.cpu, features=features, opt=2, jit=True)


@functools.cache
def _initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
