"""One layer of a model as a model of its own."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from inferloom.graph.facts import Fact
from inferloom.graph.layers import all_graphs, name_of, subgraphs
from inferloom.graph.weights import from_numpy, to_numpy
from inferloom.ops.base import Call
from inferloom.ops.creation import constant


def captures(node: ir.Node) -> list[ir.Value]:
    """What the node's subgraphs read from the graph that it is in."""
    inner = (each for body in subgraphs(node) for graph in all_graphs(body) for each in graph)
    used = (value for each in inner for value in each.inputs)
    return list(dict.fromkeys(value for value in used if value is not None and value.graph is node.graph))


def reads(node: ir.Node) -> list[ir.Value]:
    return list(dict.fromkeys([*(value for value in node.inputs if value is not None), *captures(node)]))


def is_weight(value: ir.Value) -> bool:
    maker = value.producer()
    return value.is_initializer() or (maker is not None and (maker.op_type, maker.domain) == ("Constant", ""))


def weight_of(value: ir.Value) -> np.ndarray:
    if (maker := value.producer()) is not None:
        return constant(Call(maker))
    assert value.const_value is not None
    return to_numpy(value.const_value)


def isolate(model: ir.Model, node: ir.Node, inputs: Mapping[ir.Value, Fact]) -> ir.Model:
    """`inputs` says what is known about each tensor that the node reads. A size that is no number may be anything."""
    graph = ir.GraphView(list(inputs), [value for value in node.outputs if value.name], nodes=[node]).clone()
    graph.opset_imports.update(model.graph.opset_imports)
    for value, known in zip(list(graph.inputs), inputs.values(), strict=True):
        value.const_value = None
        if known.dtype is not None:
            value.type = ir.TensorType(ir.DataType.from_numpy(known.dtype))
        sizes = [size if isinstance(size, int) else None for size in known.shape or ()]
        value.shape = None if known.shape is None else ir.Shape(sizes)
        if known.constant is not None:
            graph.inputs.remove(value)
            value.const_value = from_numpy(known.constant, name_of(value))
            graph.register_initializer(value)
    return ir.Model(graph, ir_version=model.ir_version, functions=list(model.functions.values()))
