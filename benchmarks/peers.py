"""The engines that inferloom is compared with, each loaded into a function from inputs to outputs."""

import sys
from collections.abc import Callable
from pathlib import Path

import onnxruntime

from benchmarks.inputs import Tensors

Run = Callable[[Tensors], Tensors]


def onnx_runtime(file: Path | bytes, threads: int, optimise: bool = True) -> Run:
    """ONNX Runtime on the CPU, with its default settings, which turn on every graph optimisation."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(names, inputs), strict=True))


def open_vino(file: Path, threads: int, precision: str = "f32") -> Run:
    """OpenVINO on the CPU, tuned for latency. Left to itself it would use BF16 where the processor has it."""
    # Without this package it reports nothing to its makers.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    config = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": precision}
    model = openvino.Core().compile_model(file, "CPU", config)
    request, outputs = model.create_infer_request(), {output.any_name: output for output in model.outputs}

    def run(inputs: Tensors) -> Tensors:
        results = request.infer(inputs, share_inputs=True)
        return {name: results[output] for name, output in outputs.items()}

    return run


PEERS: dict[str, Callable[[Path, int], Run]] = {"ONNX Runtime": onnx_runtime, "OpenVINO": open_vino}
