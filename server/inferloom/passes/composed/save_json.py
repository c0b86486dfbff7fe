"""SaveJSON: the graph, its weights and its attributes as the text in the attribute `json`."""

import json
from typing import Any

import onnx_ir as ir

from inferloom.graph.attribute_text import attribute_text
from inferloom.graph.bodies import detached_attributes
from inferloom.graph.marks import LITERAL, notes_of, versions_of
from inferloom.graph.ordering import Member, Ordered, entries_of, member_of
from inferloom.graph.variables import OPTIONAL, declaration_text, declared_dtype, dimensions_of
from inferloom.graph.weights import to_numpy
from inferloom.ops.catalogue import signature_of
from inferloom.passes.composed.base import ComposedContext, analysis
from inferloom_client.symbol_text import to_text, with_type


@analysis("SaveJSON", provides=("json",))
def save_json(graph: ir.Graph, context: ComposedContext) -> None:
    ordered = Ordered(graph)
    rows = [0]
    for member in ordered.members:
        rows.append(rows[-1] + len(entries_of(member)))
    saved = {
        "nodes": [_member(member, ordered) for member in ordered.members],
        "arg_nodes": [ordered.ids[value] for value in ordered.variables],
        "node_row_ptr": rows,
        "heads": [_entry(value, 0, ordered) for value in graph.outputs],
        "attrs": {key: with_type(value) for key, value in sorted(context.attributes.items()) if key != "json"},
    }
    context.attributes["json"] = json.dumps(saved)


def _entry(value: ir.Value | None, version: int, ordered: Ordered) -> list[int] | None:
    return None if value is None else [ordered.ids[member_of(value)], value.index() or 0, version]


def _member(member: Member, ordered: Ordered) -> dict[str, Any]:
    if isinstance(member, ir.Value):
        texts = declaration_text(dimensions_of(member), declared_dtype(member))
        saved: dict[str, Any] = {
            "op": "null",
            "name": member.name,
            "attrs": dict(sorted((notes_of(member) | texts).items())),
            "inputs": [],
        }
        value = None if member.const_value is None else to_text(to_numpy(member.const_value))
        extras: dict[str, Any] = {"value": value, "optional": OPTIONAL in member.metadata_props}
        return saved | {key: item for key, item in extras.items() if item}

    signature, (attributes, captured) = signature_of(member), detached_attributes(member)
    texts = {name: attribute_text(attribute) for name, attribute in attributes.items()}
    saved = {
        "op": signature.name,
        "name": member.name,
        "attrs": dict(sorted((notes_of(member) | texts).items())),
        "inputs": [_entry(*pair, ordered) for pair in zip(member.inputs, versions_of(member), strict=True)],
        "control_deps": [ordered.ids[each] for each in ordered.controls(member)],
        "opset": signature.version,
        "outputs": [value.name for value in member.outputs],
    }
    kinds = signature.attribute_kinds
    unlisted = {name: each.type.name for name, each in sorted(attributes.items()) if kinds.get(name) != each.type}
    if unlisted or signature.schema is None:
        saved["attr_types"] = unlisted
    extras = {"captured": captured, "literal": LITERAL in member.metadata_props}
    return saved | {key: item for key, item in extras.items() if item}
