"""LLVM IR to object code. Run as a script, it compiles what comes on its standard input until that ends.

It imports nothing of inferloom's, so that such a process starts in a moment.
"""

import contextlib
import functools
import pickle
import sys
from typing import NamedTuple

import llvmlite.binding as llvm

# Kernels are vectorised and unrolled by their generators. LLVM only has to tidy them and choose registers.
TUNING = {"loop_vectorization": False, "slp_vectorization": False, "loop_unrolling": False, "loop_interleaving": False}


class Processor(NamedTuple):
    triple: str
    cpu: str
    features: str


def generate(source: str, processor: Processor) -> bytes:
    machine, context = target_machine(processor), llvm.create_context()
    with llvm.parse_assembly(source, context) as module:
        module.triple, module.data_layout = processor.triple, str(machine.target_data)
        module.verify()
        tuning = llvm.create_pipeline_tuning_options(speed_level=2)
        for name, setting in TUNING.items():
            setattr(tuning, name, setting)
        passes = llvm.create_pass_builder(machine, tuning)
        passes.getModulePassManager().run(module, passes)
        code: bytes = machine.emit_object(module)
    return code


def target_machine(processor: Processor) -> llvm.TargetMachine:
    _initialise()
    family = llvm.Target.from_triple(processor.triple)
    return family.create_target_machine(cpu=processor.cpu, features=processor.features, opt=2, jit=True)


@functools.cache
def _initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()


if __name__ == "__main__":
    with contextlib.suppress(EOFError):
        while True:
            text, *names = pickle.load(sys.stdin.buffer)
            pickle.dump(generate(text, Processor(*names)), sys.stdout.buffer)
            sys.stdout.buffer.flush()
