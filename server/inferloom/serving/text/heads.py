"""The layers that turn a network's output into a task's answer, [batch, width]. They are compiled with the network.

No text is padded, so pooling needs no mask.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

ACTIVATIONS = {"Identity": "Identity", "Tanh": "Tanh", "ReLU": "Relu", "Sigmoid": "Sigmoid", "GELU": "Gelu"}

_NAME = "inferloom.head"
_SMALLEST_NORM = 1e-12
# The operator set from which reductions take their axes so.
_AXES_AS_INPUT = 18


class Head:
    """Adds layers to `graph`, in whichever operator set that has. Each method goes on from the one before."""

    def __init__(self, graph: ir.Graph, output: str) -> None:
        self._graph, self._opset = graph, graph.opset_imports.setdefault("", _AXES_AS_INPUT)
        source = next(value for value in graph.outputs if value.name == output)
        self._value = self._add("Cast", source, to=int(ir.DataType.FLOAT))

    def pool(self, modes: Sequence[str]) -> None:
        pooled = [self._pooled(self._value, mode) for mode in modes]
        self._value = pooled[0] if len(pooled) == 1 else self._add("Concat", *pooled, axis=1)

    def dense(self, weight: np.ndarray, bias: np.ndarray | None, activation: str) -> None:
        x = self._add("MatMul", self._value, np.ascontiguousarray(weight.T, np.float32))
        if bias is not None:
            x = self._add("Add", x, bias.astype(np.float32))
        if ACTIVATIONS[activation] == "Gelu":
            gate = self._add("Add", self._add("Erf", self._add("Div", x, np.float32(2**0.5))), np.float32(1))
            self._value = self._add("Mul", self._add("Mul", x, gate), np.float32(0.5))
        else:
            self._value = self._add(ACTIVATIONS[activation], x)

    def normalize(self) -> None:
        norm = self._reduce("ReduceL2", self._value, keepdims=1)
        self._value = self._add("Div", self._value, self._add("Max", norm, np.float32(_SMALLEST_NORM)))

    def sigmoid(self) -> None:
        self._value = self._add("Sigmoid", self._value)

    def softmax(self) -> None:
        self._value = self._add("Softmax", self._value, axis=1)

    def finish(self) -> None:
        self._graph.outputs.clear()
        self._graph.outputs.append(self._value)

    def _pooled(self, tokens: ir.Value, mode: str) -> ir.Value:
        if mode in ("cls", "lasttoken"):
            return self._add("Gather", tokens, np.int64(0 if mode == "cls" else -1), axis=1)
        if mode in ("max", "mean"):
            return self._reduce("ReduceMax" if mode == "max" else "ReduceMean", tokens)
        count = self._add("Gather", self._add("Shape", tokens), np.int64(1))
        length = self._add("Cast", count, to=int(ir.DataType.FLOAT))
        if mode == "mean_sqrt_len_tokens":
            return self._add("Mul", self._reduce("ReduceMean", tokens), self._add("Sqrt", length))
        # The weights are 1 to n, whose mean is (n + 1) / 2.
        positions = self._add("Range", np.int64(1), self._add("Add", count, np.int64(1)), np.int64(1))
        weights = self._add("Cast", self._add("Reshape", positions, np.array([-1, 1])), to=int(ir.DataType.FLOAT))
        mean_weight = self._add("Mul", self._add("Add", length, np.float32(1)), np.float32(0.5))
        return self._add("Div", self._reduce("ReduceMean", self._add("Mul", tokens, weights)), mean_weight)

    def _reduce(self, operator: str, x: ir.Value, keepdims: int = 0) -> ir.Value:
        if self._opset >= _AXES_AS_INPUT:
            return self._add(operator, x, np.array([1]), keepdims=keepdims)
        return self._add(operator, x, axes=[1], keepdims=keepdims)

    def _add(self, operator: str, *inputs: ir.Value | np.ndarray | np.generic, **attributes: Any) -> ir.Value:
        values = [each if isinstance(each, ir.Value) else self._constant(np.asarray(each)) for each in inputs]
        node = ir.node(operator, values, attributes, name=f"{_NAME}.{operator}_{len(self._graph)}")
        node.outputs[0].name = node.name
        self._graph.append(node)
        return node.outputs[0]

    def _constant(self, array: np.ndarray) -> ir.Value:
        name = f"{_NAME}.weight_{len(self._graph.initializers)}"
        self._graph.register_initializer(value := ir.Value(name=name, const_value=ir.Tensor(array, name=name)))
        return value


Stage = Callable[[Head], None]


def attach(graph: ir.Graph, output: str, stages: Sequence[Stage]) -> None:
    """Makes the result of `stages`, applied to `output`, the graph's only output."""
    head = Head(graph, output)
    for stage in stages:
        stage(head)
    head.finish()
