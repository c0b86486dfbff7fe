"""Symbols from ONNX models, and ONNX models from symbols."""

import json
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir

from inferloom.errors import InvalidArgumentError, InvalidModelError, UnsupportedError
from inferloom.graph import sizes
from inferloom.graph.bodies import CAPTURES, open_subgraphs
from inferloom.graph.facts import fact
from inferloom.graph.layers import forget_layers, label, name_everything, name_of, set_layers, tensors_by_name
from inferloom.graph.marks import LITERAL, set_versions
from inferloom.graph.ordering import Ordered
from inferloom.graph.variables import OPTIONAL, check_fits, declared_dtype, dimensions_of
from inferloom.graph.weights import from_numpy
from inferloom.ops.catalogue import OPSET, signature_of
from inferloom.ops.mutation import STATE, Writes, declared_state
from inferloom.passes.base import Context, apply_passes
from inferloom.passes.composed.annotate import annotate, is_opaque
from inferloom.passes.composed.unify_opsets import unify_opsets
from inferloom.passes.specialise import specialise
from inferloom.symbol.compose import listing, require_composed
from inferloom.symbol.conversion import Conversion, Names, to_entries
from inferloom.symbol.nodes import Entry, walk
from inferloom_client.arrays import to_array

# The first version of the format in which nodes have metadata, which is where control edges are kept.
_OLDEST_FORMAT = 10


def from_model(model: ir.Model) -> list[Entry]:
    """The outputs of a model that has been read. Its weights are shared, not copied."""
    for value in model.graph.inputs:
        if declared_dtype(value) is None:
            raise UnsupportedError(f"{value.name!r} is a {value.type}; inputs must be tensors")
    defaults = {name_of(value): value.const_value for value in model.graph.inputs if value.is_initializer()}
    graph = specialise(model, [name_of(value) for value in model.graph.outputs], defaults)
    for value in graph.inputs:
        if value.name in defaults:
            value.const_value, value.metadata_props[OPTIONAL] = defaults[value.name], "1"
    apply_passes(graph, ["close_subgraphs"], Context())
    for node in graph:
        set_versions(node, [])
        node.metadata_props.pop(LITERAL, None)
        captured = len(node.meta.get(CAPTURES, []))
        try:
            signature_of(node).check_counts([each is not None for each in node.inputs], len(node.outputs), captured)
        except ValueError as reason:
            raise InvalidModelError(f"{label(node)}: {reason}") from None
    _write_state(graph, declared_state(model))
    return to_entries(graph, list(graph.outputs), {})


def _write_state(graph: ir.Graph, pairs: Mapping[str, str]) -> None:
    """The output that an input takes its next value from becomes a write to that variable."""
    variables, names = {value.name: value for value in graph.inputs}, Names([])
    for name in (*tensors_by_name(graph), *(node.name for node in graph)):
        names.take(str(name))
    for input, output in pairs.items():
        value = next((each for each in graph.outputs if each.name == output), None)
        if input not in variables or value is None or value.producer() is None:
            raise InvalidModelError(f"its metadata {STATE!r} pairs {input!r} with {output!r}, which is no such output")
        value.name = names.take(output)
        write = ir.Node("inferloom", "Assign", [variables[input], value], name=names.take(output), version=1)
        write.outputs[0].name = output
        set_layers(write, [str(write.name)])
        set_versions(write, [1, 0])
        graph.append(write)
        graph.outputs[graph.outputs.index(value)] = write.outputs[0]


def to_model(
    entries: Sequence[Entry], weights: Mapping[str, np.ndarray], output_names: Sequence[str]
) -> onnx.ModelProto:
    """A mutated variable becomes an input, and its last value an output. The model's metadata pairs them."""
    if not entries:
        raise InvalidArgumentError("the symbol has no outputs")
    require_composed(walk(entries))
    graph = Conversion(entries).graph
    writes = Writes(list(graph))
    _bind(graph, weights, writes)
    writes.resolve(list(graph))
    graph.extend(Ordered(graph).nodes)
    annotate(graph, Context(), expands=is_opaque)

    for value in (*graph.inputs, *(value for node in graph for value in node.outputs)):
        _declare(value)
    _name_outputs(graph, output_names)
    state = _carry_state(graph, writes)
    for value in graph.inputs:
        if value.const_value is not None:
            graph.register_initializer(value)
        value.metadata_props.pop(OPTIONAL, None)
    for value in graph.initializers.values():
        value.metadata_props.pop(LITERAL, None)
    open_subgraphs(graph)
    name_everything(graph)
    unify_opsets(graph)
    for node in graph.all_nodes():
        forget_layers(node)
        node.metadata_props.pop(LITERAL, None)
        for value in node.outputs if node.graph is graph else ():
            if not value.is_graph_output():
                value.type = value.shape = None

    opsets = [onnx.helper.make_opsetid(*pair) for pair in graph.opset_imports.items()]
    version = max(_OLDEST_FORMAT, onnx.helper.find_min_ir_version_for(opsets, ignore_unknown=True))
    metadata = {STATE: json.dumps(state)} if state else {}
    return ir.to_proto(ir.Model(graph, ir_version=version, producer_name="inferloom", metadata_props=metadata))


def _bind(graph: ir.Graph, weights: Mapping[str, np.ndarray], writes: Writes) -> None:
    variables = {name_of(value): value for value in (*graph.inputs, *graph.initializers.values())}
    for name, given in weights.items():
        if name not in variables:
            raise InvalidArgumentError(f"there is no variable {name!r}; expected one of {listing(variables)}")
        value = variables[name]
        try:
            array = to_array(given, declared_dtype(value))
            check_fits(array, dimensions_of(value), None)
        except ValueError as reason:
            raise InvalidArgumentError(f"weight {name!r}: {reason}") from None
        if value.type is None:
            value.metadata_props[LITERAL] = "1"
        value.const_value, value.dtype = from_numpy(array, name), ir.DataType.from_numpy(array.dtype)
        is_input = value in writes.by_variable or OPTIONAL in value.metadata_props
        if value.shape is None or not is_input:
            value.shape = ir.Shape(array.shape)
        if value.is_graph_input() and not is_input:
            graph.inputs.remove(value)
            graph.register_initializer(value)


def _declare(value: ir.Value) -> None:
    def dimension(size: sizes.Size) -> int | str | None:
        symbol = sizes.as_symbol(size)
        return size if isinstance(size, int) else (symbol and symbol.name) or None

    known = fact(value)
    if known.dtype is not None:
        value.dtype = ir.DataType.from_numpy(known.dtype)
        value.shape = None if known.shape is None else ir.Shape(map(dimension, known.shape))


def _identity(graph: ir.Graph, value: ir.Value, name: str) -> ir.Value:
    version = max((node.version or 1 for node in graph if not node.domain), default=OPSET)
    node = ir.node(
        "Identity", [value], outputs=[ir.Value(name=name, type=value.type, shape=value.shape)], version=version
    )
    graph.append(node)
    return node.outputs[0]


def _name_outputs(graph: ir.Graph, wanted: Sequence[str]) -> None:
    """Make the outputs different tensors, with the `wanted` names if there are any."""
    if wanted and (len(wanted) != len(graph.outputs) or len(set(wanted)) != len(wanted) or not all(wanted)):
        raise InvalidArgumentError(f"the symbol has {len(graph.outputs)} outputs, and needs as many different names")
    for value in graph.inputs:
        if value.name in wanted:
            raise InvalidArgumentError(f"{value.name!r} is the name of an input, and cannot be an output's too")
    values = list(tensors_by_name(graph).values())
    names = Names([])
    for name in dict.fromkeys([*wanted, *map(name_of, values)]):
        names.take(name)
    for value in values:
        if value.name in wanted:
            value.name = names.take(name_of(value))
    seen: set[ir.Value] = set()
    for place, value in enumerate(list(graph.outputs)):
        if value in seen or (wanted and value.producer() is None):
            graph.outputs[place] = _identity(graph, value, wanted[place] if wanted else names.take(name_of(value)))
        elif wanted:
            value.name = wanted[place]
        seen.add(value)


def _carry_state(graph: ir.Graph, writes: Writes) -> dict[str, str]:
    """Turn the writes into Identity. Gives each mutated variable's name, and that of its last value."""
    version = max((node.version or 1 for node in graph if not node.domain), default=OPSET)
    for nodes in writes.by_variable.values():
        for node in nodes:
            node.replace_input_with(0, node.inputs[1])
            node.resize_inputs(1)
            node.domain, node.op_type, node.version = "", "Identity", version
            set_versions(node, [])
        if not nodes[-1].outputs[0].is_graph_output():
            graph.outputs.append(nodes[-1].outputs[0])
    return {name_of(variable): name_of(nodes[-1].outputs[0]) for variable, nodes in writes.by_variable.items()}
