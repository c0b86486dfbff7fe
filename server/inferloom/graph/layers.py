"""How a node of a rewritten graph relates to the layers of the user's file.

Marks that must outlast cloning and inlining are kept in `metadata_props`.
"""

import functools
import json
from collections.abc import Iterable, Iterator
from typing import Any

import onnx_ir as ir

_LAYERS = "inferloom.layers"
_AFTER = "inferloom.after"
_FIXED = "inferloom.fixed"
_NESTING = (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)


def layers_of(node: ir.Node) -> tuple[str, ...]:
    """The names of the user's layers whose work `node` does."""
    return _names(node.metadata_props[_LAYERS])


@functools.lru_cache(maxsize=256)
def _names(text: str) -> tuple[str, ...]:
    return tuple(json.loads(text))


def has_layers(node: ir.Node) -> bool:
    return _LAYERS in node.metadata_props


def set_layers(node: ir.Node, names: Iterable[str]) -> None:
    node.metadata_props[_LAYERS] = json.dumps(list(dict.fromkeys(names)))


def nodes_by_layer(nodes: Iterable[ir.Node]) -> dict[str, list[ir.Node]]:
    doing: dict[str, list[ir.Node]] = {}
    for node in nodes:
        for name in layers_of(node):
            doing.setdefault(name, []).append(node)
    return doing


def label(node: ir.Node) -> str:
    """`layer 'encoder/fc1' (MatMul)`: a node as messages name it."""
    return f"layer {layers_of(node)[-1]!r} ({node.op_type})"


def runs_after(node: ir.Node) -> list[str]:
    """The layers that must run before `node` though it reads nothing from them: its control edges."""
    return list(_names(node.metadata_props.get(_AFTER, "[]")))


def add_control_edge(first: ir.Node, then: ir.Node) -> None:
    run_after(then, layers_of(first))


def run_after(node: ir.Node, names: Iterable[str]) -> None:
    if all_names := list(dict.fromkeys([*runs_after(node), *names])):
        node.metadata_props[_AFTER] = json.dumps(all_names)


def is_fixed(node: ir.Node) -> bool:
    """Whether `node` has a side effect or a control edge, and so may not be folded, fused, moved or dropped."""
    return _FIXED in node.metadata_props


def fix(node: ir.Node) -> None:
    node.metadata_props[_FIXED] = ""


def subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    for attribute in node.attributes.data.values():
        if attribute.type in _NESTING and not attribute.is_ref():
            yield from [attribute.value] if attribute.type == ir.AttributeType.GRAPH else attribute.value


def all_graphs(graph: ir.Graph) -> Iterator[ir.Graph]:
    """`graph` and every graph nested in it, outer ones first."""
    pending = [graph]
    while pending:
        yield (current := pending.pop())
        pending += [inner for node in current for inner in subgraphs(node)]


def name_of(value: ir.Value) -> str:
    assert value.name is not None
    return value.name


def tensors_by_name(graph: ir.Graph) -> dict[str | None, ir.Value]:
    values = [*graph.inputs, *graph.initializers.values(), *(value for node in graph for value in node.outputs)]
    return {value.name: value for value in values}


def name_everything(graph: ir.Graph) -> None:
    """Give every node and value, nested ones too, a name that no other has. The first to hold a name keeps it."""
    graphs = list(all_graphs(graph))
    nodes = [node for inner in graphs for node in inner]
    _make_unique(nodes, [f"{node.op_type}_{position}" for position, node in enumerate(nodes)])
    values: list[ir.Value] = []
    for inner in graphs:
        values += [*inner.inputs, *inner.initializers.values(), *(value for node in inner for value in node.outputs)]
    # An optional output that the file leaves out has an empty name, and keeps it.
    values = [value for value in dict.fromkeys(values) if value.name != ""]
    _make_unique(values, ["tensor"] * len(values))
    for node in nodes:
        if not has_layers(node):
            set_layers(node, [str(node.name)])


def forget_layers(node: ir.Node) -> None:
    """Drop a trail that came with the file, which would speak of some other graph."""
    node.metadata_props.pop(_LAYERS, None)


def _make_unique(things: list[Any], defaults: list[str]) -> None:
    reserved = {thing.name for thing in things}
    seen: set[str] = set()
    for position, (thing, default) in enumerate(zip(things, defaults, strict=True)):
        name = thing.name
        if not name or name in seen:
            name = f"{name}_{position}" if name else default
            while name in reserved or name in seen:
                name += "_"
            thing.name = name
        seen.add(name)
