"""A node's subgraphs in three forms.

Open: they read outer tensors, as in a file. Closed (see the pass `close_subgraphs`): the node's last inputs are what
they read, through stand-ins. Detached: each is a graph of its own whose last inputs are those stand-ins, and so can be
copied and saved.
"""

import onnx_ir as ir

from inferloom.graph.layers import all_graphs, name_of, subgraphs

# On a closed node: the names under which its subgraphs read its last inputs. On each subgraph: the stand-ins by name.
CAPTURES = "captures"


def detached_attributes(node: ir.Node) -> tuple[dict[str, ir.Attr], int]:
    """The attributes of a closed node, and how many of its inputs are for its subgraphs."""
    names = node.meta.get(CAPTURES, [])

    def detach(body: ir.Graph) -> ir.Graph:
        stand_ins = [body.meta[CAPTURES].get(name) or ir.Value(name=name) for name in names]
        weights = list(body.initializers.values())
        return ir.GraphView([*body.inputs, *stand_ins], body.outputs, nodes=body, initializers=weights).clone()

    attributes = dict(node.attributes)
    for name, attribute in attributes.items():
        if attribute.type == ir.AttributeType.GRAPH:
            attributes[name] = ir.AttrGraph(name, graph := detach(attribute.as_graph()))
            graph.name = name
    return attributes, len(names)


def attach(node: ir.Node, captured: int) -> None:
    """Make a node whose attributes are detached a closed one, with copies of its own."""
    for name, attribute in list(node.attributes.items()):
        if attribute.type != ir.AttributeType.GRAPH:
            continue
        body = attribute.as_graph().clone()
        if not 0 <= captured <= min(len(body.inputs), len(node.inputs)):
            raise ValueError(f"its subgraph {name!r} cannot read {captured} outer tensors")
        stand_ins = [body.inputs.pop() for _ in range(captured)][::-1]
        body.meta[CAPTURES] = {name_of(value): value for value in stand_ins}
        if node.meta.setdefault(CAPTURES, list(body.meta[CAPTURES])) != list(body.meta[CAPTURES]):
            raise ValueError("its subgraphs read different outer tensors")
        for inner in (inner for graph in all_graphs(body) for inner in graph):
            inner.version = inner.version or (node.version if inner.domain == node.domain else 1)
        node.attributes[name] = ir.AttrGraph(name, body)


def open_subgraphs(graph: ir.Graph) -> None:
    for node in graph:
        if CAPTURES not in node.meta:
            continue
        names = node.meta.pop(CAPTURES)
        own = len(node.inputs) - len(names)
        outer = dict(zip(names, node.inputs[own:], strict=True))
        for body in subgraphs(node):
            for name, stand_in in body.meta.pop(CAPTURES).items():
                stand_in.replace_all_uses_with(outer[name])
        node.resize_inputs(own)
