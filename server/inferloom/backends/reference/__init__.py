"""Runs each layer by its NumPy function, one request at a time. It is the oracle for the other back ends."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from inferloom.backends.base import BACKENDS, Backend, Frame, Progress, Stage, Step
from inferloom.errors import Error
from inferloom.graph.layers import layers_of, name_of
from inferloom.ops.base import Call, operator_for
from inferloom.ops.evaluate import numpy_function


class ReferenceBackend(Backend):
    name = "reference"
    compiles = False

    @staticmethod
    def survey() -> tuple[bool, str]:
        return True, f"NumPy {np.__version__}"

    @property
    def fingerprint(self) -> str:
        return self.name

    def refusal(self, node: ir.Node) -> str | None:
        try:
            numpy_function(node)
        except NotImplementedError as reason:
            return str(reason)
        return None

    def compile(self, nodes: Sequence[ir.Node], outputs: Sequence[ir.Value], progress: Progress) -> Stage:
        (node,) = nodes
        return _Layer(node, outputs, self.settings.max_request_bytes)


class _Layer(Stage):
    def __init__(self, node: ir.Node, outputs: Sequence[ir.Value], max_bytes: int) -> None:
        self._function = numpy_function(node, max_bytes)
        self._arguments = [None if value is None else name_of(value) for value in node.inputs]
        self._results = [(value.index(), name_of(value)) for value in outputs]
        self.inputs = [name for name in self._arguments if name is not None]
        self.outputs = [name for _, name in self._results]
        source = "numpy" if operator_for(Call(node)) else "onnx.reference"
        self.steps = [Step(ReferenceBackend.name, layers_of(node), f"{node.op_type} ({source})")]

    def run(self, frames: Sequence[Frame]) -> None:
        for frame in frames:
            try:
                results = self._function(*(name and frame.tensors[name] for name in self._arguments))
            except Error as error:
                frame.error = error
                continue
            for slot, name in self._results:
                result = results[slot or 0]
                frame.tensors[name] = np.asarray(result) if isinstance(result, np.generic) else result


BACKENDS.add(ReferenceBackend.name, ReferenceBackend)
