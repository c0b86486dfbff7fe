"""ONNX's standard back-end interface: `prepare(model).run([inputs])`. The module itself may be used as the back end."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from inferloom.errors import Error, InvalidArgumentError, UnsupportedError
from inferloom.runtime import survey_backends
from inferloom.runtime.network import Network, load

__all__ = ["Backend", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]

_PREFERENCES = {"CPU": ("cpu", "reference"), "CUDA": ("cuda", "cpu", "reference")}


class _Prepared(base.BackendRep):
    def __init__(self, network: Network, outputs: list[str]) -> None:
        self._network, self._outputs = network, outputs
        self._inputs = [each.tensor_name for each in network.describe().inputs]

    def run(self, inputs: Any, **options: Any) -> tuple[Any, ...]:
        """`inputs` is a dict, a list in the graph's order, or the one array. Results go by position and by name."""
        if not isinstance(inputs, Mapping):
            listed = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(listed) > len(self._inputs):
                raise InvalidArgumentError(f"{len(listed)} inputs were given, and the model has {len(self._inputs)}")
            inputs = dict(zip(self._inputs, listed, strict=False))
        results = self._network.run(inputs)
        return base.namedtupledict("Outputs", self._outputs)(*(results[name] for name in self._outputs))


class Backend(base.Backend):
    """Keyword arguments are those of `inferloom.load`."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return _PREFERENCES.get(device.removesuffix(":0"), [""])[0] in _present()

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> bool:
        try:
            cls.prepare(model, device, **options)
        except Error:
            return False
        return True

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> base.BackendRep:
        if not cls.supports_device(device):
            raise UnsupportedError(f"the device {device!r} is not available")
        # ONNX's test runner passes each case's tolerances along.
        options = {name: value for name, value in options.items() if name not in ("rtol", "atol")}
        options.setdefault("backends", _PREFERENCES[device.removesuffix(":0")])
        return _Prepared(load(model, **options), [each.name for each in model.graph.output])

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype, tuple[int, ...]]] | None = None,
        **options: Any,
    ) -> tuple[Any, ...]:
        """`opset_version` is that of the node's domain, and the newest by default."""
        names = [name for name in node.input if name]
        arrays = {
            name: np.asarray(each)
            for name, each in (inputs.items() if isinstance(inputs, Mapping) else zip(names, inputs, strict=True))
        }
        graph = onnx.GraphProto(name=node.op_type, node=[node])
        for name, array in arrays.items():
            type_ = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            graph.input.append(onnx.helper.make_tensor_value_info(name, type_, array.shape))
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in node.output if name)
        versions = {domain: newest for domain, (_, newest) in onnx.defs.C.schema_version_map().items()}
        versions[node.domain] = options.pop("opset_version", versions.get(node.domain, 1))
        imports = [onnx.helper.make_opsetid(*pair) for pair in versions.items()]
        return cls.prepare(onnx.helper.make_model(graph, opset_imports=imports), device, **options).run(arrays)


def _present() -> list[str]:
    return [report.name for report in survey_backends() if report.available]


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
