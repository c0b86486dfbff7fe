"""From symbols to the runtime's IR, and back. What a pass leaves alone comes back as the very same nodes."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import onnx_ir as ir

from inferloom.errors import InvalidArgumentError
from inferloom.graph.bodies import attach, detached_attributes
from inferloom.graph.layers import name_of, run_after, set_layers
from inferloom.graph.marks import LITERAL, notes_of, set_notes, set_versions, versions_of
from inferloom.graph.ordering import Member, Ordered, entries_of, member_of
from inferloom.graph.variables import OPTIONAL, declared_dtype, dimensions_of, fill_graph, make_variable
from inferloom.graph.weights import to_numpy
from inferloom.ops.catalogue import signature_of
from inferloom.symbol.nodes import Entry, Node, walk


class Names:
    """Hands out names that are not yet taken, keeping clear of those that others will ask for."""

    def __init__(self, reserved: Iterable[str]) -> None:
        self._reserved = set(reserved)
        self._counts: dict[str, int] = {}

    def take(self, wanted: str) -> str:
        name = wanted
        while name in self._counts or (name != wanted and name in self._reserved):
            self._counts[wanted] += 1
            name = f"{wanted}_{self._counts[wanted]}"
        self._counts[name] = 0
        return name


class Conversion:
    """`graph` has `outputs`, holds the nodes of `more` too, and has closed subgraphs.

    Variables of one name are one variable, unless their values differ. Other names that repeat get a number, with
    inputs and then outputs first in line for their own.
    """

    def __init__(self, outputs: Sequence[Entry], more: Iterable[Entry] = ()) -> None:
        nodes = walk([*outputs, *more])
        self._members: dict[Node, Member] = {}
        self._originals: dict[Member, Node] = {}
        written = {node.written for node in nodes}
        layers = Names(node.name for node in nodes)
        tensors = Names(name for node in nodes for name in node.output_names(node.name))
        self._add_variables([node for node in nodes if node.operator is None], written, layers, tensors)

        operators = [node for node in nodes if node.operator is not None]
        first_in_line = dict.fromkeys([*(entry.node for entry in outputs if entry.node.operator), *operators])
        names = {node: layers.take(node.name) for node in first_in_line}
        results = {node: list(map(tensors.take, node.output_names(name))) for node, name in names.items()}
        made = [self._add_node(node, names[node], results[node]) for node in operators]

        variables = dict.fromkeys(member for node in nodes if isinstance(member := self._members[node], ir.Value))
        mutated = {self.value(Entry(node)) for node in written if node}
        self.graph = ir.Graph([], [], nodes=[], name="symbol")
        fill_graph(self.graph, variables, made, [self.value(entry) for entry in outputs], mutated)

    def value(self, entry: Entry) -> ir.Value:
        member = self._members[entry.node]
        return member if isinstance(member, ir.Value) else member.outputs[entry.output]

    def entries(self, values: Sequence[ir.Value]) -> list[Entry]:
        return to_entries(self.graph, values, self._originals)

    def _add_variables(self, nodes: list[Node], written: set[Node | None], layers: Names, tensors: Names) -> None:
        merged: dict[tuple[str, int], list[Node]] = {}
        for node in sorted(nodes, key=lambda node: node.value is not None and not node.is_optional):
            merged.setdefault((node.name, id(node.value)), []).append(node)
        for (name, _), (first, *others) in merged.items():
            shapes = {node.shape for node in (first, *others)} - {None}
            types = {node.dtype for node in (first, *others)} - {None}
            if len(shapes) > 1 or len(types) > 1 or (others and not written.isdisjoint([first, *others])):
                raise InvalidArgumentError(f"two different variables are named {name!r}; replace one by composing")
            unique = layers.take(tensors.take(name))
            value = make_variable(
                unique, next(iter(shapes), None), next(iter(types), None), first.value, first.is_optional
            )
            for node in (*others, first):
                set_notes(value, node.notes)
                self._members[node] = value
            self._originals[value] = first

    def _add_node(self, node: Node, name: str, results: list[str]) -> ir.Node:
        assert node.operator is not None
        made = ir.Node(
            node.operator.domain,
            node.operator.op_type,
            [entry and self.value(entry) for entry in node.inputs],
            list(node.attributes.values()),
            outputs=[ir.Value(name=each) for each in results],
            version=node.operator.version,
            name=name,
        )
        attach(made, node.captured)
        set_layers(made, [name])
        set_notes(made, node.notes)
        set_versions(made, [entry.version if entry else 0 for entry in node.inputs])
        run_after(made, (str(self._members[each].name) for each in node.controls))
        if node.is_literal:
            made.metadata_props[LITERAL] = "1"
        self._members[node], self._originals[made] = made, node
        return made


def to_entries(graph: ir.Graph, values: Sequence[ir.Value], originals: dict[Member, Node]) -> list[Entry]:
    """`values` as symbols. A member in `originals` that still reads the same things is that node again."""
    ordered = Ordered(graph, values)
    nodes: dict[Member, Node] = {}

    def entry(value: ir.Value, version: int = 0) -> Entry:
        node = nodes[member_of(value)]
        node.writes = max(node.writes, version)
        return Entry(node, value.index() or 0, version)

    for member in ordered.members:
        original = originals.get(member)
        if isinstance(member, ir.Value):
            nodes[member] = original or _variable(member)
            continue
        inputs = tuple(
            None if value is None else entry(value, version)
            for value, version in zip(member.inputs, versions_of(member), strict=True)
        )
        controls = tuple(nodes[each] for each in ordered.controls(member))
        if original is None:
            nodes[member] = _operator(member, inputs, controls)
        elif (original.inputs, original.controls) == (inputs, controls):
            nodes[member] = original
        else:
            nodes[member] = replace(original, inputs=inputs, controls=controls)
    return [entry(value) for value in values]


def _variable(value: ir.Value) -> Node:
    array = None if value.const_value is None else to_numpy(value.const_value)
    is_optional = OPTIONAL in value.metadata_props
    shape, dtype = (
        (dimensions_of(value), declared_dtype(value)) if array is None or is_optional else (array.shape, array.dtype)
    )
    return Node(
        None, name_of(value), notes=notes_of(value), shape=shape, dtype=dtype, value=array, is_optional=is_optional
    )


def _operator(member: ir.Node, inputs: tuple[Entry | None, ...], controls: tuple[Node, ...]) -> Node:
    attributes, captured = detached_attributes(member)
    names = [name_of(value) for value in entries_of(member)]
    while len(names) > 1 and not names[-1]:
        names.pop()
    node = Node(signature_of(member), str(member.name), inputs, controls, attributes, notes_of(member), len(names))
    declared = node.declared_names(node.name)
    # A file may leave out a result before one that it uses.
    given = tuple(name or f"{node.name}_output{place}" for place, name in enumerate(names))
    node.tensor_names = None if list(given) == declared else given
    node.captured, node.is_literal = captured, LITERAL in member.metadata_props
    return node
