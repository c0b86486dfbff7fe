"""Brings the nodes of a joined graph to one version of each operator set, since a file has room for only one."""

from typing import Any

import onnx
import onnx.version_converter
import onnx_ir as ir

from inferloom.errors import UnsupportedError
from inferloom.graph.layers import label, name_everything, subgraphs
from inferloom.ops.base import schema_for
from inferloom.ops.catalogue import OPSET


def unify_opsets(graph: ir.Graph) -> None:
    """Subgraphs must be open, and tensors must have what is known of their types and shapes."""
    newest = graph.opset_imports
    for node in graph.all_nodes():
        newest[node.domain] = max(newest.get(node.domain, 1), node.version or 1)
    newest.setdefault("", OPSET)
    outdated: dict[int, list[ir.Node]] = {}
    for node in graph:
        inner = [each for body in subgraphs(node) for each in body.all_nodes()]
        if any(_has_changed(each, newest[each.domain]) for each in (node, *inner)):
            if node.domain:
                raise UnsupportedError(f"{label(node)} cannot be brought to version {newest[node.domain]} of its set")
            outdated.setdefault(node.version or 1, []).append(node)
    for version, nodes in outdated.items():
        _convert(graph, nodes, version)
        name_everything(graph)


def _has_changed(node: ir.Node, version: int) -> bool:
    old, new = (schema_for(node.op_type, each, node.domain) for each in (node.version or 1, version))
    return old is not None and new is not None and old.since_version != new.since_version


def _convert(graph: ir.Graph, nodes: list[ir.Node], version: int) -> None:
    """Replace `nodes` by what ONNX's converter makes of them. It is shown no weights."""
    bodies = [body for node in nodes for each in subgraphs(node) for body in (each, *each.subgraphs())]
    everything = [*nodes, *(node for body in bodies for node in body)]
    inside = {value for node in everything for value in node.outputs}
    inside |= {value for body in bodies for value in (*body.inputs, *body.initializers.values())}
    inputs = list(
        {value: None for node in everything for value in node.inputs if value is not None and value not in inside}
    )
    outputs = [value for node in nodes for value in node.outputs]
    view: Any = ir.GraphView(inputs, outputs, nodes=nodes, name="part")
    part = ir.serde.serialize_graph(view)
    imports = [onnx.helper.make_opsetid(*pair) for pair in (graph.opset_imports | {"": version}).items()]
    target = graph.opset_imports[""]
    try:
        model = onnx.version_converter.convert_version(onnx.helper.make_model(part, opset_imports=imports), target)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        reason = str(error).strip()[-300:]
        raise UnsupportedError(
            f"layers of operator set {version} cannot be brought to set {target}: {reason}"
        ) from None

    converted = ir.serde.deserialize_graph(model.graph)
    results, added, weights = list(converted.outputs), list(converted), list(converted.initializers.values())
    for stand_in, value in zip(converted.inputs, inputs, strict=False):
        stand_in.replace_all_uses_with(value)
    converted.outputs.clear()
    converted.inputs.clear()
    converted.initializers.clear()
    converted.remove(added)
    for old, new in zip(outputs, results, strict=True):
        new.name, new.type, new.shape = old.name, old.type, old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        before, after = old.producer(), new.producer()
        assert before is not None and after is not None
        after.name = before.name
        after.metadata_props.update(before.metadata_props)
    for node in added:
        node.version = target
        if not node.metadata_props:
            node.name = None
    graph.remove(nodes)
    graph.extend(added)
    for weight in weights:
        while weight.name in graph.initializers:
            weight.name = f"{weight.name}_"
        graph.register_initializer(weight)
    graph.sort()
