"""PrintGraphIR: the graph as text in `graphir`, with the attributes in `join_node_attrs` and `join_entry_attrs`."""

import onnx_ir as ir

from inferloom.graph.attribute_text import attribute_text
from inferloom.graph.layers import subgraphs
from inferloom.graph.marks import notes_of, versions_of
from inferloom.graph.ordering import Member, Ordered, entries_of
from inferloom.graph.variables import declaration_text, declared_dtype, dimensions_of
from inferloom.ops.base import qualified_name
from inferloom.passes.composed.base import ComposedContext, analysis, check_present, listed, option
from inferloom_client.symbol_text import to_text

_LONGEST = 80


@analysis("PrintGraphIR", provides=("graphir",))
def print_graph(graph: ir.Graph, context: ComposedContext) -> None:
    ordered = Ordered(graph)
    joined: dict[Member, list[str]] = {}
    for things, members in (("node", ordered.members), ("entry", ordered.entries)):
        for key in option(context, f"join_{things}_attrs", "list_str", []):
            check_present("PrintGraphIR", key, context.attributes)
            for member, item in zip(members, listed(context, key, len(members), f"{things} ids"), strict=True):
                joined.setdefault(member, []).append(f"{key}={to_text(item)}")
    lines = []
    for member in ordered.members:
        remarks = [each for thing in dict.fromkeys([member, *entries_of(member)]) for each in joined.get(thing, [])]
        lines.append(_line(member, ordered) + (f"  # {', '.join(remarks)}" if remarks else ""))
    context.attributes["graphir"] = "\n".join(
        [*lines, f"return {', '.join(f'%{value.name}' for value in graph.outputs)}"]
    )


def _line(member: Member, ordered: Ordered) -> str:
    results = ", ".join(f"%{value.name}" for value in entries_of(member))
    if isinstance(member, ir.Value):
        texts = declaration_text(dimensions_of(member), declared_dtype(member))
        head, arguments = "variable" if member.const_value is None else "weight", []
    else:
        has_bodies = any(True for _ in subgraphs(member))
        texts = {name: "..." if has_bodies else attribute_text(each) for name, each in member.attributes.items()}
        head = f"{member.name}: {qualified_name(member)}"
        pairs = zip(member.inputs, versions_of(member), strict=True)
        arguments = [
            "_" if value is None else f"%{value.name}" + (f"@{version}" if version else "") for value, version in pairs
        ]
    for key, text in sorted((notes_of(member) | texts).items()):
        arguments.append(f"{key}={text if len(text) <= _LONGEST else text[:_LONGEST] + '...'}")
    after = ", ".join(str(each.name) for each in ordered.controls(member))
    return f"{results} = {head}({', '.join(arguments)})" + (f" after {after}" if after else "")
