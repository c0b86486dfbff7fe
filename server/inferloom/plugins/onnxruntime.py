"""The optional `onnxruntime` back end, for layers that ours refuse. It is a plugin, and uses only what plugins may."""

import importlib.util
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from inferloom.plugins import Backend, Registry, TensorInfo

PLUGIN_API = 1

_FATAL_ONLY = 4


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

        options = onnxruntime.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        options.intra_op_num_threads = (self.threads or 0) if optimise else 1
        # Its idle workers would otherwise spin on the cores that our next stage needs.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        # A network has many sessions, and each arena would keep the most that its session ever used.
        options.enable_cpu_mem_arena = False
        if not optimise:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def register(registry: Registry) -> None:
    registry.add_backend("onnxruntime", OnnxRuntime)


def _dtype(type_name: str) -> np.dtype | None:
    match = re.fullmatch(r"tensor\((bool|string|double|float|float16|u?int(?:8|16|32|64))\)", type_name)
    return onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.DataType.Value(match[1].upper())) if match else None


def _brief(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].removeprefix("[ONNXRuntimeError] : ")[:300]
