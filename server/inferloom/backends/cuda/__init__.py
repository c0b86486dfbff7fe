"""Compiles runs of layers to CUDA kernels, and runs them on NVIDIA GPUs. Importing this registers the back end."""

from inferloom.backends.base import BACKENDS
from inferloom.backends.cuda.backend import CudaBackend

BACKENDS.add(CudaBackend.name, CudaBackend)
