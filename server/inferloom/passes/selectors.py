"""Finds the Ifs that a request decides before anything runs: by its shapes, or by a small input such as a sample rate.

A plan can then be built for the way that a request goes, with no If left in it. Its guards say which requests it takes.
"""

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from inferloom.graph import sizes
from inferloom.graph.facts import MOST_SIZES, Guard, fact
from inferloom.graph.layers import all_graphs, label, layers_of, name_of, subgraphs
from inferloom.passes.base import DEFINES_SIZES, Context


class Selection(NamedTuple):
    # The Ifs, and the inputs whose elements their conditions read.
    layers: frozenset[str]
    selectors: frozenset[str]


def find_selection(graph: ir.Graph) -> Selection:
    """By the graph's structure alone, so some of the conditions may still turn out to depend on data."""
    layers: set[str] = set()
    selectors: set[str] = set()
    for node in (node for each in all_graphs(graph) for node in each):
        is_if = (node.domain, node.op_type) == ("", "If") and node.inputs and node.inputs[0] is not None
        if is_if and (found := _sources(node.inputs[0], graph)) is not None:  # type: ignore[arg-type]
            layers.update(layers_of(node))
            selectors |= found
    return Selection(frozenset(layers), frozenset(selectors))


def _sources(condition: ir.Value, root: ir.Graph) -> set[str] | None:
    """The inputs whose elements it depends on, or None if any of them cannot be followed as sizes."""
    found, seen, pending = set(), {condition}, [condition]
    while pending:
        value = pending.pop()
        if (node := value.producer()) is None:
            if value.is_initializer():
                continue
            if value.graph is not root or not _is_small(value):
                return None
            found.add(name_of(value))
        elif node.op_type not in ("Shape", "Size"):
            parts = [*node.inputs, *(output for body in subgraphs(node) for output in body.outputs)]
            pending += (fresh := {part for part in parts if part is not None} - seen)
            seen |= fresh
    return found


def _is_small(value: ir.Value) -> bool:
    is_whole = value.dtype in (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL)
    return (
        is_whole
        and value.shape is not None
        and value.shape.is_static()
        and math.prod(value.shape.numpy()) <= MOST_SIZES
    )


def read_selectors(graph: ir.Graph, selectors: frozenset[str]) -> None:
    """Make their elements symbols, which take their values from each request."""
    for value in graph.inputs:
        if value.name in selectors:
            known = fact(value)
            known.sizes = np.empty(known.shape, object)  # type: ignore[arg-type]
            for index in np.ndindex(known.sizes.shape):
                known.sizes[index] = sizes.symbol(signed=True)
            known.is_read = value.meta[DEFINES_SIZES] = True


def decide(node: ir.Node, context: Context) -> bool | None:
    """The branch that an If is sure to take. One that only the context's example takes becomes a guard."""
    if (node.domain, node.op_type) != ("", "If") or not node.inputs or node.inputs[0] is None:
        return None
    known = fact(node.inputs[0])
    if known.constant is not None:
        return bool(known.constant.any()) if known.constant.size == 1 else None
    if context.example is None or known.sizes is None or known.sizes.size != 1 or known.dtype != np.bool_:
        return None
    if not sizes.symbols_of([condition := known.sizes.flat[0]]) <= context.example.keys():
        return None
    is_false = sizes.equal(condition, 0)
    taken = not sizes.evaluate(is_false, context.example)
    guard = Guard(1 - is_false if taken else is_false, label(node))
    context.guards.append(guard)
    context.decisions.append(guard)
    return taken
