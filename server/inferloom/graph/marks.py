"""What a composed graph says about its nodes and variables beyond ONNX. It is kept in `metadata_props`."""

import json
from collections.abc import Mapping, Sequence

import onnx_ir as ir

_NOTE = "inferloom.note."
_VERSIONS = "inferloom.versions"
# On a Constant that stands for a plain number or list: it takes the type that its reader needs.
LITERAL = "inferloom.literal"


def notes_of(holder: ir.Node | ir.Value) -> dict[str, str]:
    """The attributes that belong to no operator, such as `device`."""
    return {key.removeprefix(_NOTE): text for key, text in holder.metadata_props.items() if key.startswith(_NOTE)}


def set_notes(holder: ir.Node | ir.Value, notes: Mapping[str, str]) -> None:
    holder.metadata_props.update({_NOTE + key: text for key, text in notes.items()})


def versions_of(node: ir.Node) -> list[int]:
    """For each input that is a variable, how many writes to it had been composed by then. A write counts itself."""
    text = node.metadata_props.get(_VERSIONS)
    return json.loads(text) if text else [0] * len(node.inputs)


def set_versions(node: ir.Node, versions: Sequence[int]) -> None:
    node.metadata_props.pop(_VERSIONS, None)
    if any(versions):
        node.metadata_props[_VERSIONS] = json.dumps(list(versions))
