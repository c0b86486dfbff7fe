"""Compiles runs of layers to machine code for this processor, through LLVM. Importing this registers the back end."""

from inferloom.backends.base import BACKENDS
from inferloom.backends.cpu.backend import CpuBackend

BACKENDS.add(CpuBackend.name, CpuBackend)
