"""PlaceDevice: a(cpu) -> b(cuda), c(cuda)   ->   a(cpu) -> Identity(cuda) -> b, c.

A node is where its attribute says. Otherwise it is where loading would put it, if the graph names `backends`;
otherwise with its first placed input, or else its last placed reader, or else on the CPU.
"""

import onnx_ir as ir

from inferloom.errors import InvalidArgumentError
from inferloom.graph.layers import label
from inferloom.graph.marks import notes_of
from inferloom.graph.ordering import Member, Ordered, member_of
from inferloom.ops.mutation import is_write
from inferloom.passes.composed.annotate import annotate
from inferloom.passes.composed.base import Adapters, ComposedContext, composed_pass, option

# On a copy: the device that it copies to.
_COPY = "copy_to"


@composed_pass("PlaceDevice", provides=("device",))
def place_device(graph: ir.Graph, context: ComposedContext) -> None:
    ordered = Ordered(graph)
    devices = _marked(ordered, context)
    if backends := option(context, "backends", "list_str", []):
        annotate(graph, context, lambda node: False)
        placed = context.place(graph, backends)
        devices = {node: placed[node] for node in ordered.nodes if node in placed and not is_write(node)} | devices
    for node in filter(is_write, ordered.nodes):
        variable = _sources(node)[0]
        if node in devices and devices.setdefault(variable, devices[node]) != devices[node]:
            raise InvalidArgumentError(
                f"{label(node)} is on {devices[node]}, but its variable is on {devices[variable]}"
            )
    for node in ordered.nodes:
        # A write stays with its variable.
        sources = _sources(node)[: 1 if is_write(node) else None]
        if device := next((devices[each] for each in sources if each in devices), None):
            devices.setdefault(node, device)
    for node in reversed(ordered.nodes):
        for source in _sources(node) if node in devices else ():
            devices.setdefault(source, devices[node])
    for node in filter(is_write, ordered.nodes):
        devices[node] = devices.get(_sources(node)[0], "cpu")

    adapters = Adapters(graph)
    for node in ordered.nodes:
        device = devices.get(node, "cpu")
        for slot, value in enumerate(() if _COPY in notes_of(node) else node.inputs):
            if value is not None and devices.get(member_of(value), "cpu") != device:
                devices[adapters.insert(node, slot, f"to_{device}", "Identity", {_COPY: device})] = device
    context.attributes["device"] = [devices.get(member, "cpu") for member in Ordered(graph).members]


def _sources(node: ir.Node) -> list[Member]:
    return [member_of(value) for value in node.inputs if value is not None]


def _marked(ordered: Ordered, context: ComposedContext) -> dict[Member, str]:
    key, groups = (
        option(context, "device_group_attr_key", "str", "device"),
        option(context, "device_assign_map", "dict", {}),
    )
    devices = {}
    for member in ordered.members:
        notes = notes_of(member)
        if _COPY in notes:
            devices[member] = notes[_COPY]
        elif key in notes:
            if groups and notes[key] not in groups:
                raise InvalidArgumentError(
                    f"{member.name!r} is in the group {notes[key]!r}, which device_assign_map lacks"
                )
            devices[member] = str(groups.get(notes[key], notes[key]))
    return devices
