"""What a pass needs from a graph's attributes and what it leaves there."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import onnx_ir as ir

from inferloom.errors import FailedPreconditionError, InvalidArgumentError, NotFoundError
from inferloom.graph.layers import set_layers, tensors_by_name
from inferloom.graph.marks import set_notes, set_versions, versions_of
from inferloom.ops.catalogue import OPSET
from inferloom.passes.base import PASSES, Context, Pass
from inferloom_client.symbol_text import JSON_TYPES


@dataclass
class ComposedContext(Context):
    """For the passes that users apply to a composed graph."""

    # The graph's attributes: values that JSON holds, and lists of tensors.
    attributes: dict[str, Any] = field(default_factory=dict)
    entries: dict[str, list[ir.Value]] = field(default_factory=dict)
    # The back end that loading would give each node, from those named.
    place: Callable[[ir.Graph, Sequence[str]], Mapping[ir.Node, str]] = lambda graph, backends: {}


ComposedPass = Callable[[ir.Graph, ComposedContext], object]


class Contract(NamedTuple):
    needs: tuple[str, ...] = ()
    # Each describes the graph as it is then, and is dropped when a later pass changes the graph.
    provides: tuple[str, ...] = ()
    # If not, only the attributes that it leaves count.
    rewrites: bool = True


CONTRACTS: dict[str, Contract] = {}


def composed_pass(name: str, **contract: Any) -> Callable[[ComposedPass], ComposedPass]:
    def register(function: ComposedPass) -> ComposedPass:
        CONTRACTS[name] = Contract(**contract)
        return PASSES.add(name, cast(Pass, function))

    return register


analysis = functools.partial(composed_pass, rewrites=False)


def check_names(names: Sequence[str]) -> None:
    for name in names:
        if name not in PASSES:
            raise NotFoundError(f"no pass is named {name!r}; expected one of {', '.join(sorted(PASSES))}")


def check_present(name: str, key: str, present: Collection[str]) -> None:
    if key not in present:
        provider = next((other for other, contract in CONTRACTS.items() if key in contract.provides), None)
        advice = f"apply {provider} first" if provider else "set it first"
        raise FailedPreconditionError(f"{name} needs the graph attribute {key!r}; {advice}")


def option(context: ComposedContext, key: str, type_name: str, default: Any = None) -> Any:
    if key not in context.attributes:
        if default is None:
            raise InvalidArgumentError(f"the graph attribute {key!r} must be a {type_name}")
        return default
    if not JSON_TYPES[type_name](value := context.attributes[key]):
        raise InvalidArgumentError(f"the graph attribute {key!r} is {value!r:.80}; expected a {type_name}")
    return value


def listed(context: ComposedContext, key: str, count: int, things: str) -> list[Any]:
    """An attribute with one item for each node or each entry."""
    if len(items := option(context, key, "list")) != count:
        raise InvalidArgumentError(f"the graph attribute {key!r} has {len(items)} items, for {count} {things}")
    return items


class Adapters:
    """Puts new nodes on edges: one for each tensor and purpose, however many read it."""

    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph
        self._made: dict[tuple[ir.Value, int, str], ir.Node] = {}
        values = list(tensors_by_name(graph).values())
        self._taken = {each.name for each in (*values, *graph)}

    def insert(self, reader: ir.Node, slot: int, purpose: str, op_type: str, notes: Any, **attributes: Any) -> ir.Node:
        value, versions = reader.inputs[slot], versions_of(reader)
        assert value is not None
        key = (value, versions[slot], purpose)
        if key not in self._made:
            name = f"{value.name}_{purpose}"
            while name in self._taken:
                name += "_"
            self._taken.add(name)
            node = self._made[key] = ir.node(op_type, [value], attributes, version=OPSET, name=name)
            node.outputs[0].name = name
            set_layers(node, [name])
            set_notes(node, notes)
            set_versions(node, [versions[slot]])
            self._graph.insert_before(reader, node)
        versions[slot] = 0
        set_versions(reader, versions)
        reader.replace_input_with(slot, self._made[key].outputs[0])
        return self._made[key]
