"""Mish(x)   ->   Mul(x, Tanh(Softplus(x))), and If(true)   ->   its first branch.

A node is replaced by its composition, or by the function body that ONNX defines it with if it has no definition here.
What it expands to depends on the facts of its inputs, so `infer_shapes` asks for this as it reaches each node. The new
nodes inherit the layer's trail.
"""

import uuid
from collections.abc import Sequence

import onnx_ir as ir

from inferloom.graph.bodies import CAPTURES
from inferloom.graph.facts import input_facts
from inferloom.graph.layers import all_graphs, has_layers, layers_of, set_layers, subgraphs
from inferloom.graph.weights import to_numpy
from inferloom.ops import standard
from inferloom.ops.base import Call, DependsOnDataError, operator_for
from inferloom.ops.composing import COMPOSITIONS, Wire, Writer
from inferloom.ops.contrib.base import CONTRIB, DECLINED
from inferloom.passes.base import IS_INNER, substitute
from inferloom.passes.branches import branch_graph
from inferloom.passes.close_subgraphs import close

_Results = Sequence[ir.Value | None] | None


def expand(node: ir.Node, call: Call, taken: bool | None, may_fuse: bool) -> bool:
    """Whether `node` was replaced. What replaces it comes next in the graph, and has no facts yet.

    `taken` is the branch, for an If that is decided.
    """
    writer = Writer(may_fuse)
    if taken is not None:
        _splice(writer, node, _branch(writer, node, taken))
        return True
    for attempt in (_composition, _function_body):
        if (results := attempt(writer, node, call)) is not None:
            _splice(writer, node, results)
            return True
    return False


def _composition(writer: Writer, node: ir.Node, call: Call) -> _Results:
    # A plugin's operator has a schema, and takes the place of a contrib one.
    compose = (COMPOSITIONS if call.schema else CONTRIB).get(call.name)
    if compose is None:
        return None
    try:
        results = compose(writer, call, *writer.wires(node.inputs))
    except (DependsOnDataError, NotImplementedError) as reason:
        results, node.meta[DECLINED] = None, str(reason)
    if results is None:
        while writer.nodes:
            writer.nodes.pop().resize_inputs(0)
        return None
    return [wire and wire.value for wire in (results if isinstance(results, list) else [results])]


def _function_body(writer: Writer, node: ir.Node, call: Call) -> _Results:
    if not call.schema or operator_for(call):
        return None
    if (function := standard.function_body(node, call, input_facts(node))) is None:
        return None
    captured = node.meta.get(CAPTURES, [])
    own = len(node.inputs) - len(captured)
    actual = dict(zip(function.inputs, [*node.inputs[:own], *[None] * len(function.inputs)], strict=False))
    outer = dict(zip(captured, node.inputs[own:], strict=True))
    for inner in ir.traversal.RecursiveGraphIterator(function.graph):
        for slot, value in enumerate(inner.inputs):
            if value in actual:
                inner.replace_input_with(slot, actual[value])
            elif value is not None and value.graph is None:
                inner.replace_input_with(slot, outer[value.name])
    return _take_nodes(writer, function.graph)


def _branch(writer: Writer, node: ir.Node, taken: bool) -> Sequence[ir.Value | None]:
    graph, slots = branch_graph(node, taken)
    actual = dict(zip(graph.inputs, (node.inputs[slot] for slot in slots), strict=True))
    for value in graph.initializers.values():
        assert value.const_value is not None
        actual[value] = writer.constant(to_numpy(value.const_value)).value
    for value, given in actual.items():
        for user, slot in value.uses():
            user.replace_input_with(slot, given)
    return [actual.get(value, value) for value in _take_nodes(writer, graph)]


def _take_nodes(writer: Writer, graph: ir.Graph) -> list[ir.Value]:
    nodes, results = list(graph), list(graph.outputs)
    graph.outputs.clear()
    graph.remove(nodes)
    writer.nodes += nodes
    return results


def _splice(writer: Writer, node: ir.Node, results: Sequence[ir.Value | None]) -> None:
    made = {value for each in writer.nodes for value in each.outputs}
    replacements: dict[ir.Value, ir.Value] = {}
    for slot, old in enumerate(node.outputs):
        if not old.uses() and not old.is_graph_output():
            continue
        if slot >= len(results) or (new := results[slot]) is None:
            raise ValueError(f"it has no output {slot} with these inputs and attributes")
        if new not in made or new in replacements:
            new = writer.Identity(Wire(writer, new)).value
        replacements[new] = old

    graph = node.graph
    assert graph is not None
    for each in writer.nodes:
        _adopt(each, layers_of(node))
        if any(value in replacements for value in each.outputs):
            each.metadata_props.update(node.metadata_props | each.metadata_props)
        else:
            each.meta[IS_INNER] = True
        close(each)
    if writer.nodes:
        graph.insert_after(node, writer.nodes)
    for new, old in replacements.items():
        new.type, new.shape = old.type, old.shape
        substitute(old, new)
    graph.remove(node, safe=True)


def _adopt(node: ir.Node, layers: tuple[str, ...]) -> None:
    """Tensors and weights are told apart by name, across all the plans of a network, so each gets one of its own."""
    set_layers(node, (*layers, *(layers_of(node) if has_layers(node) else ())))
    values = list(node.outputs)
    for graph in (each for attribute in subgraphs(node) for each in all_graphs(attribute)):
        values += [*graph.inputs, *graph.initializers.values(), *(value for each in graph for value in each.outputs)]
        for each in graph:
            set_layers(each, layers_of(each) if has_layers(each) else layers)
    for value in values:
        if value.name != "":
            value.name = f"{layers[-1]} ({uuid.uuid4().hex})"
