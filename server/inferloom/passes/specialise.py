"""Makes the private copy of the user's graph that one plan rewrites.

Functions are inlined, the outputs become those that were asked for, and the weights that requests will supply become
inputs. Every other initializer is a constant from here on.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from inferloom.errors import InvalidModelError
from inferloom.graph.facts import Fact, declared, set_fact
from inferloom.graph.layers import name_everything, name_of
from inferloom.ops.base import schema_for
from inferloom.passes.gather_branches import gather_branches


class Slot(NamedTuple):
    """One layer's use of a weight. Layers share initializers, so an initializer's name would not say which."""

    layer: str
    position: int

    @property
    def input_name(self) -> str:
        return f"{self.layer} (weight {self.position})"


def specialise(
    model: ir.Model, outputs: Sequence[str], supplied: Collection[str | Slot], untied: Collection[str] = ()
) -> ir.Graph:
    """`supplied` holds optional inputs by name, and slots, each of which becomes the input `slot.input_name`.

    Dimensions that share one of the `untied` names are not taken to be equal.
    """
    graph = model.graph.clone()
    tensors = {value.name: value for value in (*graph.inputs, *graph.initializers.values())}
    tensors |= {value.name: value for node in graph for value in node.outputs}
    graph.outputs.clear()
    graph.outputs.extend(tensors[name] for name in outputs)

    for value in [value for value in graph.inputs if value.is_initializer()]:
        if value.name in supplied:
            del graph.initializers[name_of(value)]
            value.const_value = None
        else:
            graph.inputs.remove(value)
    for value, known in zip(graph.inputs, declared(list(graph.inputs), untied), strict=True):
        set_fact(value, known)
    for slot in sorted(each for each in supplied if isinstance(each, Slot)):
        _open_slot(graph, slot)

    if model.functions:
        functions = [function.clone() for function in model.functions.values()]
        for function in functions:
            _align_versions(function, graph)
        try:
            InlinePass()(ir.Model(graph, ir_version=model.ir_version, functions=functions))
        except (ValueError, ir.passes.PassError, ir.passes.InvariantError) as error:
            raise InvalidModelError(f"its functions cannot be inlined: {error.__cause__ or error}") from None
        name_everything(graph)
    for node in ir.traversal.RecursiveGraphIterator(graph):
        node.version = graph.opset_imports.get(node.domain)
    gather_branches(graph)
    return graph


def _align_versions(function: ir.Function, graph: ir.Graph) -> None:
    """A function may import another version of an operator set, if its own operators are the same in both."""
    nodes = list(ir.traversal.RecursiveGraphIterator(function.graph))
    for domain, own in list(function.opset_imports.items()):
        versions = own, graph.opset_imports.get(domain, own)
        pairs = (
            [schema_for(node.op_type, each, domain) for each in versions] for node in nodes if node.domain == domain
        )
        if all((a and a.since_version) == (b and b.since_version) for a, b in pairs):
            function.opset_imports[domain] = versions[1]


def _open_slot(graph: ir.Graph, slot: Slot) -> None:
    node = graph.node(slot.layer)
    weight = node.inputs[slot.position]
    assert weight is not None and weight.const_value is not None
    value = ir.Value(name=slot.input_name)
    set_fact(value, Fact(weight.const_value.dtype.numpy(), tuple(weight.const_value.shape.numpy())))
    graph.inputs.append(value)
    node.replace_input_with(slot.position, value)
