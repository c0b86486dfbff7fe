"""Every call on symbols and graphs, on plain values. `GraphService` has one request for each, of the same name."""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir

from inferloom.errors import Error, InvalidArgumentError, NotFoundError, ResourceExhaustedError
from inferloom.graph.attribute_text import parse_json, typed_value
from inferloom.graph.limits import check_size
from inferloom.graph.reader import Source, read
from inferloom.graph.weights import from_numpy
from inferloom.ops.catalogue import find_operator, operator_names
from inferloom.passes.base import PASSES
from inferloom.runtime import Options
from inferloom.symbol import compose, onnx_files
from inferloom.symbol.compose import listing
from inferloom.symbol.graphs import Graph
from inferloom.symbol.nodes import Entry, Heads, Node, deep_copy, walk
from inferloom_client.arrays import to_array
from inferloom_client.operators import OperatorInfo
from inferloom_client.symbol_text import with_type

_KINDS = ("all", "read_only", "mutated", "required")
_MOST_OUTPUTS = 2**20
_MOST_NODE_OUTPUTS = 2**12


class Calls:
    def __init__(self, options: Options | None = None) -> None:
        self._options = options
        self._serials: dict[str, Iterator[int]] = defaultdict(itertools.count)

    def invalid(self, message: str) -> Error:
        return InvalidArgumentError(message)

    def list_operators(self, aliases: bool) -> list[str]:
        return operator_names(aliases)

    def describe_operator(self, name: str) -> OperatorInfo:
        return find_operator(name).describe()

    def list_passes(self) -> list[str]:
        return sorted(PASSES)

    def create_variable(self, name: str, attrs: Mapping[str, str], value: np.ndarray | None) -> Heads:
        if not name:
            raise InvalidArgumentError("a variable needs a name")
        node = Node(None, name)
        node.set_texts(dict(attrs))
        if value is not None:
            try:
                node.value = to_array(value, node.dtype).copy()
            except ValueError as reason:
                raise InvalidArgumentError(f"the value of {name!r}: {reason}") from None
            node.set_texts({"shape": json.dumps(node.value.shape if node.shape is None else node.shape)})
            node.shape, node.dtype = node.value.shape, node.value.dtype
        return Heads(node.entries)

    def create_constant(self, value: np.ndarray | None, name: str, literal: bool) -> Heads:
        if value is None:
            raise InvalidArgumentError("a constant needs a value")
        attributes = {"value": ir.AttrTensor("value", from_numpy(value.copy()))}
        node = Node(
            find_operator("Constant"), name or self._name("Constant"), attributes=attributes, is_literal=literal
        )
        return Heads(node.entries)

    def create_atomic(self, op: str, attrs: Mapping[str, str], outputs: int) -> Heads:
        operator = find_operator(op)
        node = Node(operator, self._name(operator.op_type), is_atomic=True)
        kinds = operator.attribute_kinds
        if operator.schema is None:
            node.attributes = {key: _guess_attribute(key, text) for key, text in attrs.items()}
        elif unknown := [key for key in attrs if key not in kinds]:
            inputs = listing(each.name for each in operator.inputs)
            raise InvalidArgumentError(
                f"{operator.name} has no attribute {unknown[0]!r}; "
                f"its attributes are {listing(kinds)}, and its inputs {inputs}"
            )
        node.set_texts(dict(attrs))
        for each in operator.describe().attributes:
            if each.required and each.name not in attrs:
                raise InvalidArgumentError(f"{operator.name} needs the attribute {each.name!r}")
        stated = node.attributes["num_outputs"].value if "num_outputs" in node.attributes else 0
        node.output_count = outputs or stated or operator.output_range[0]
        if node.output_count not in operator.output_range[:_MOST_NODE_OUTPUTS]:
            raise InvalidArgumentError(f"{operator.name} cannot have {node.output_count} outputs")
        return Heads(node.entries)

    def create_group(self, symbols: Sequence[Heads]) -> Heads:
        if sum(len(symbol.entries) for symbol in symbols) > _MOST_OUTPUTS:
            raise ResourceExhaustedError(f"a group has at most {_MOST_OUTPUTS:,} outputs")
        return Heads([entry for symbol in symbols for entry in symbol.entries])

    def compose(self, symbol: Heads, name: str, arguments: Sequence[Heads | None], keys: Sequence[str]) -> None:
        compose.compose(symbol, name, arguments, keys)

    def add_control_deps(self, symbol: Heads, dependencies: Heads) -> None:
        compose.add_control_deps(symbol, dependencies)

    def copy_symbol(self, symbol: Heads) -> Heads:
        return Heads(deep_copy(symbol.entries))

    def print_symbol(self, symbol: Heads) -> str:
        return Graph(symbol.entries).apply("PrintGraphIR").attributes["graphir"]

    def get_attr(self, symbol: Heads, key: str) -> str | None:
        if len({entry.node for entry in symbol.entries}) != 1:
            return None
        node = symbol.entries[0].node
        return {"name": node.name, "op_name": node.operator.name if node.operator else "null"}.get(
            key
        ) or node.texts().get(key)

    def set_attrs(self, symbol: Heads, attrs: Mapping[str, str]) -> None:
        node, texts = symbol.only_node("setting attributes"), dict(attrs)
        name = texts.pop("name", node.name)
        if not name or "op_name" in texts:
            raise InvalidArgumentError("a node's operator cannot be changed" if name else "a node needs a name")
        node.set_texts(texts)
        node.name = name

    def list_attrs(self, symbol: Heads, recursive: bool) -> dict[str, str]:
        if not recursive:
            return symbol.only_node("listing attributes").texts()
        return {f"{node.name}${key}": text for node in walk(symbol.entries) for key, text in node.texts().items()}

    def list_input_variables(self, symbol: Heads, kind: str) -> list[Heads]:
        return [Heads(node.entries) for node in _variables(symbol, kind)]

    def list_input_names(self, symbol: Heads, kind: str) -> list[str]:
        return [node.name for node in _variables(symbol, kind)]

    def list_output_names(self, symbol: Heads) -> list[str]:
        names = {node: node.output_names(node.name) for node in {entry.node for entry in symbol.entries}}
        return [names[entry.node][entry.output] for entry in symbol.entries]

    def count_outputs(self, symbol: Heads) -> int:
        return len(symbol.entries)

    def get_output(self, symbol: Heads, index: int) -> Heads:
        if not -len(symbol.entries) <= index < len(symbol.entries):
            raise InvalidArgumentError(f"output {index} is out of range; the symbol has {len(symbol.entries)}")
        return Heads([symbol.entries[index]])

    def find_output(self, symbol: Heads, name: str) -> Heads:
        names = self.list_output_names(symbol)
        found = {entry for entry, each in zip(symbol.entries, names, strict=True) if each == name}
        found = found or {
            entry for entry in symbol.entries if entry.node.declared_names(entry.node.name)[entry.output] == name
        }
        if len(found) > 1:
            raise InvalidArgumentError(f"{len(found)} outputs are named {name!r}; pick one by its index")
        if not found:
            raise NotFoundError(f"no output is named {name!r}; the last are {listing(reversed(names))}")
        return Heads([found.pop()])

    def get_internals(self, symbol: Heads) -> Heads:
        return Heads([entry for node in walk(symbol.entries) for entry in node.entries])

    def get_children(self, symbol: Heads) -> Heads:
        nodes = dict.fromkeys(entry.node for entry in symbol.entries)
        return Heads([Entry(entry.node, entry.output) for node in nodes for entry in node.inputs if entry])

    def from_onnx(self, model: Source) -> Heads:
        # Making options imports the installed plugins, which importing this module must not do.
        options = self._options or Options()
        user = read(model, options.cache_folder, lambda done, total: None)
        check_size(user.model, options.max_layers, options.max_nesting)
        return Heads(onnx_files.from_model(user.model))

    def to_onnx(self, symbol: Heads, weights: Mapping[str, np.ndarray], output_names: Sequence[str]) -> onnx.ModelProto:
        return onnx_files.to_model(symbol.entries, weights, output_names)

    def create_graph(self, symbol: Heads) -> Graph:
        return Graph(list(symbol.entries))

    def get_graph_symbol(self, graph: Graph) -> Heads:
        return Heads(list(graph.outputs))

    def set_json_attr(self, graph: Graph, key: str, json: str) -> None:
        try:
            graph.attributes[key] = typed_value(parse_json(json))
        except ValueError as reason:
            raise InvalidArgumentError(f"graph attribute {key!r}: {reason}") from None
        graph.entry_lists.pop(key, None)

    def get_json_attr(self, graph: Graph, key: str) -> str | None:
        if key in graph.entry_lists:
            raise InvalidArgumentError(f"graph attribute {key!r} is a list of entries, which JSON does not hold")
        return json.dumps(with_type(graph.attributes[key])) if key in graph.attributes else None

    def set_entries_attr(self, graph: Graph, key: str, symbol: Heads) -> None:
        graph.entry_lists[key] = list(symbol.entries)
        graph.attributes.pop(key, None)

    def apply_passes(self, graph: Graph, passes: Sequence[str]) -> Graph:
        return graph.apply_passes(passes)

    def _name(self, op_type: str) -> str:
        return f"{op_type.lower()}{next(self._serials[op_type])}"


def _variables(symbol: Heads, kind: str) -> list[Node]:
    if (kind := kind or "all") not in _KINDS:
        raise InvalidArgumentError(f"the kind of input is {kind!r}; expected one of {', '.join(_KINDS)}")
    nodes = walk(symbol.entries)
    written = {node.written for node in nodes}
    variables = [node for node in nodes if node.operator is None]
    if kind == "required":
        return [node for node in variables if node.value is None]
    return [node for node in variables if kind == "all" or (node in written) == (kind == "mutated")]


def _guess_attribute(key: str, text: str) -> ir.Attr:
    """For an operator with no schema: a number or a list of numbers if the text is one, and otherwise a string."""
    try:
        value = parse_json(text)
    except ValueError:
        value = text
    kinds = {
        "int": "INT",
        "bool": "INT",
        "float": "FLOAT",
        "list_int": "INTS",
        "list_float": "FLOATS",
        "list_str": "STRINGS",
    }
    return (
        ir.Attr(key, ir.AttributeType[kinds[name]], value)
        if (name := with_type(value)[0]) in kinds
        else ir.AttrString(key, text)
    )
