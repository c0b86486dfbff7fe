"""The optional `onnxruntime` back end, for layers that ours refuse, and its two forms for NVIDIA's libraries.

It is a plugin, and uses only what plugins may.
"""

import importlib.util
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.parser

from inferloom.plugins import Backend, Registry, TensorInfo

PLUGIN_API = 1

_FATAL_ONLY = 4
_CUDA, _TENSORRT = "CUDAExecutionProvider", "TensorrtExecutionProvider"
_PROBE = '<ir_version: 10, opset_import: ["": 17]> probe (float[1] x) => (float[1] y) { y = Relu(x) }'


class OnnxRuntime(Backend):
    """Runs layers on ONNX Runtime's CPU provider."""

    @staticmethod
    def survey() -> tuple[bool, str]:
        if importlib.util.find_spec("onnxruntime") is None:
            return False, 'ONNX Runtime is not installed; in a clone of inferloom, run: pip install ".[onnxruntime]"'
        return True, "ONNX Runtime on the CPU, for layers that the others refuse"

    def refusal(self, model: onnx.ModelProto) -> str | None:
        try:
            session = self._open(model, optimise=False)
        except Exception as error:  # Its errors share no base class.
            return _brief(error)
        for each in (*session.get_inputs(), *session.get_outputs()):
            if _dtype(each.type) is None:
                return f"it cannot exchange a {each.type} with NumPy"
        return None

    def infer_outputs(self, model: onnx.ModelProto) -> Sequence[TensorInfo]:
        # An unknown rank is reported as no dimensions, like a scalar's.
        outputs = self._open(model, optimise=False).get_outputs()
        return [TensorInfo(_dtype(each.type), tuple(each.shape) or None) for each in outputs]

    def compile(self, model: onnx.ModelProto) -> Callable[[dict[str, np.ndarray]], Mapping[str, np.ndarray]]:
        session, names = self._open(model, optimise=True), [each.name for each in model.graph.output]
        return lambda feeds: dict(zip(names, session.run(names, feeds), strict=True))

    def _open(self, model: onnx.ModelProto, optimise: bool) -> Any:
        import onnxruntime

        return onnxruntime.InferenceSession(
            model.SerializeToString(), self._options(optimise), ["CPUExecutionProvider"]
        )

    def _options(self, optimise: bool) -> Any:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        options.intra_op_num_threads = (self.threads or 0) if optimise else 1
        # Its idle workers would otherwise spin on the cores that our next stage needs.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        # A network has many sessions, and each arena would keep the most that its session ever used.
        options.enable_cpu_mem_arena = False
        if not optimise:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        return options


class OnnxRuntimeCuda(OnnxRuntime):
    """Runs layers on ONNX Runtime's CUDA provider. Left to itself, that would use the CPU wherever it cannot run."""

    library = "cuda"

    def __init__(self, threads: int | None, precision: str) -> None:
        import onnxruntime

        super().__init__(threads, precision)
        onnxruntime.preload_dlls()
        # A provider that cannot start fails the load. As a refusal, it would hand every layer to the next back end.
        self._session(onnx.parser.parse_model(_PROBE), self._options(optimise=False), self._providers())

    @classmethod
    def survey(cls) -> tuple[bool, str]:
        # Importing it would cost every caller of a survey its time and memory.
        spec = importlib.util.find_spec("onnxruntime")
        if (
            spec
            and Path(str(spec.origin)).with_name("capi").joinpath(f"libonnxruntime_providers_{cls.library}.so").exists()
        ):
            return True, f"ONNX Runtime's {cls.library} provider, which is started only when it is named"
        return False, f"ONNX Runtime has no {cls.library} provider; install onnxruntime-gpu in place of onnxruntime"

    def _providers(self) -> dict[str, dict[str, object]]:
        return {_CUDA: {"use_tf32": int(self.precision != "fp32")}}

    def _open(self, model: onnx.ModelProto, optimise: bool) -> Any:
        options = self._options(optimise)
        if optimise:
            # Each layer has a kernel on the GPU. ONNX Runtime still keeps the arithmetic of shapes on the host.
            return self._session(model, options, self._providers())
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        # TensorRT would build an engine for each layer, and leaves what it lacks to CUDA anyway.
        return self._session(model, options, {_CUDA: {}})

    def _session(self, model: onnx.ModelProto, options: Any, providers: dict[str, dict[str, object]]) -> Any:
        import onnxruntime

        session = onnxruntime.InferenceSession(model.SerializeToString(), options, list(providers.items()))
        session.disable_fallback()
        if missing := [name for name in providers if name not in session.get_providers()]:
            raise RuntimeError(f"{missing[0]} did not start; it needs a GPU, and NVIDIA's libraries for it")
        return session


class OnnxRuntimeTensorRt(OnnxRuntimeCuda):
    """Runs layers on ONNX Runtime's TensorRT provider, and on its CUDA provider where TensorRT has no kernel."""

    library = "tensorrt"

    def _providers(self) -> dict[str, dict[str, object]]:
        halves: dict[str, object] = {f"trt_{self.precision}_enable": True} if "16" in self.precision else {}
        return {_TENSORRT: halves, **super()._providers()}


def register(registry: Registry) -> None:
    registry.add_backend("onnxruntime", OnnxRuntime)
    registry.add_backend("onnxruntime_cuda", OnnxRuntimeCuda)
    registry.add_backend("onnxruntime_tensorrt", OnnxRuntimeTensorRt)


def _dtype(type_name: str) -> np.dtype | None:
    match = re.fullmatch(r"tensor\((bool|string|double|float|float16|u?int(?:8|16|32|64))\)", type_name)
    return onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.DataType.Value(match[1].upper())) if match else None


def _brief(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].removeprefix("[ONNXRuntimeError] : ")[:300]
