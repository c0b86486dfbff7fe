"""Finds the axes along which a network grows a state, such as the length of a KV cache. They start empty."""

import onnx_ir as ir

from inferloom.graph import sizes
from inferloom.graph.facts import fact
from inferloom.graph.layers import name_of
from inferloom.ops.base import Call
from inferloom.passes.base import INFERRING, Context, apply_passes
from inferloom.passes.specialise import specialise


def growing_axes(model: ir.Model, input: str, output: str) -> frozenset[int]:
    """Those on which `output` is longer than an `input` of 0 or 1. Where its size is unknown, those of a Concat."""
    source = next(value for value in model.graph.inputs if value.name == input)
    if source.shape is None or source.shape.is_static():
        return frozenset()
    graph = specialise(model, [output], [input])
    apply_passes(graph, INFERRING, Context())
    inputs = {name_of(value): fact(value).shape or () for value in graph.inputs}
    given, after = sizes.symbols_of(size for shape in inputs.values() for size in shape), fact(graph.outputs[0]).shape
    rank, axes = len(inputs[input]), set()
    joined = {Call(node).get("axis", 0) % rank for node in source.consumers() if node.op_type == "Concat"}
    for axis, size in enumerate(inputs[input]):
        if (own := sizes.as_symbol(size)) is None:
            continue
        if after is None or len(after) != rank or not sizes.symbols_of([after[axis]]) <= given:
            axes |= {axis} & joined
        elif own in sizes.symbols_of([after[axis]]):
            longer = [
                sizes.evaluate(after[axis], dict.fromkeys(given, 1) | {own: before}) > before for before in (0, 1)
            ]
            axes |= {axis} if all(longer) else set()
    return frozenset(axes)
