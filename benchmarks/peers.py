"""The engines that inferloom is compared with, each loaded into a function from inputs to outputs."""

from collections.abc import Callable
from pathlib import Path

import onnxruntime

from benchmarks.inputs import Tensors

Run = Callable[[Tensors], Tensors]


def onnx_runtime(file: Path, threads: int) -> Run:
    """ONNX Runtime on the CPU, with its default settings, which turn on every graph optimisation."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(names, inputs), strict=True))


PEERS: dict[str, Callable[[Path, int], Run]] = {"ONNX Runtime": onnx_runtime}
