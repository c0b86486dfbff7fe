"""One node as plain data, with all that is known of its tensors, so that it can be stored without its graph."""

from typing import Any, NamedTuple

import onnx_ir as ir

from inferloom.graph.facts import fact
from inferloom.graph.weights import from_numpy, to_numpy


class _Tensor(NamedTuple):
    name: str | None
    meta: dict[str, Any]
    is_wanted: bool

    @staticmethod
    def of(value: ir.Value) -> "_Tensor":
        return _Tensor(value.name, dict(value.meta), bool(value.uses()) or value.is_graph_output())

    def value(self) -> ir.Value:
        value = ir.Value(name=self.name)
        value.meta.update(self.meta)
        return value


class Detached(NamedTuple):
    domain: str
    op_type: str
    version: int | None
    name: str | None
    attributes: list[tuple[str, ir.AttributeType, Any]]
    notes: dict[str, str]
    meta: dict[str, Any]
    inputs: list[_Tensor | None]
    outputs: list[_Tensor]

    @staticmethod
    def of(node: ir.Node) -> "Detached":
        attributes = [
            (name, each.type, to_numpy(each.value) if each.type == ir.AttributeType.TENSOR else each.value)
            for name, each in node.attributes.items()
        ]
        inputs = [None if value is None else _Tensor.of(value) for value in node.inputs]
        about = node.domain, node.op_type, node.version, node.name
        outputs = list(map(_Tensor.of, node.outputs))
        return Detached(*about, attributes, dict(node.metadata_props), dict(node.meta), inputs, outputs)

    def node(self) -> ir.Node:
        """In a graph of its own, whose outputs are the results that were in use."""
        attributes = [
            ir.Attr(name, kind, from_numpy(value) if kind == ir.AttributeType.TENSOR else value)
            for name, kind, value in self.attributes
        ]
        inputs, outputs = [each and each.value() for each in self.inputs], [each.value() for each in self.outputs]
        for value in inputs:
            if value is not None and (constant := fact(value).constant) is not None and not constant.ndim:
                value.const_value = from_numpy(constant)
        node = ir.Node(self.domain, self.op_type, inputs, attributes, outputs=outputs, version=self.version)
        node.meta.update(self.meta)
        node.metadata_props.update(self.notes)
        ir.Graph([], [value for value, each in zip(outputs, self.outputs, strict=True) if each.is_wanted], nodes=[])
        node.name = self.name
        return node
