"""Makes a network of one layer from an operator's name."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from inferloom.errors import InvalidArgumentError
from inferloom.graph.layers import name_everything
from inferloom.ops import catalogue
from inferloom.passes.patterns import make_node
from inferloom.runtime.signature import infer_facts

_IR_VERSION = 10


def one_layer(name: str, inputs: Sequence[tuple[np.dtype, Sequence[int]]], attributes: Mapping[str, Any]) -> bytes:
    """The ONNX file. It has the outputs that the operator requires. Nothing is run."""
    signature = catalogue.find_operator(name)
    info = signature.describe()
    slots = [each.name for each in info.inputs] or ["input"]
    names = [*slots, *(f"{slots[-1]}_{number + 1}" for number in range(len(inputs)))]
    try:
        values = [
            ir.val(slot, ir.DataType.from_numpy(dtype), [size if size >= 0 else None for size in shape])
            for slot, (dtype, shape) in zip(names, inputs, strict=False)
        ]
        node = make_node(signature.name, values, attributes, signature.output_range[0], signature.version)
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidArgumentError(f"{signature.name}: {error}") from None
    node.name = signature.op_type
    for value, each in zip(node.outputs, info.outputs, strict=False):
        value.name = each.name
    versions = {"": catalogue.OPSET, signature.domain: signature.version}
    graph = ir.Graph(values, node.outputs, nodes=[node], opset_imports=versions, name=signature.op_type)
    name_everything(graph)
    model = ir.Model(graph, ir_version=_IR_VERSION)
    try:
        ir.to_proto(model)
    except ir.serde.SerdeError:
        raise InvalidArgumentError(f"{signature.name}: an attribute is outside the range of its type") from None

    facts = infer_facts(model)
    for value in node.outputs:
        if (known := facts[str(value.name)]).dtype is None:
            raise InvalidArgumentError(f"{signature.name}: the type of its output {value.name!r} is not known")
        value.type = ir.TensorType(ir.DataType.from_numpy(known.dtype))
        if known.shape is not None:
            value.shape = ir.Shape([size if isinstance(size, int) else None for size in known.shape])
    node.metadata_props.clear()
    return ir.to_proto(model).SerializeToString()
