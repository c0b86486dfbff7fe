"""Finds patterns by what they compute, whichever way round an exporter wrote the operands."""

import math
from typing import NamedTuple

import onnx_ir as ir

from inferloom.graph.facts import fact, shape_of
from inferloom.graph.layers import is_fixed
from inferloom.passes.base import APART, UNDECIDED


def is_plain(node: ir.Node | None, *op_types: str) -> bool:
    """Whether `node` is one of these standard operators, with known shapes and nothing against fusing it."""
    return (
        node is not None
        and not node.domain
        and node.op_type in op_types
        and UNDECIDED not in node.meta
        and is_free(node)
    )


def is_free(node: ir.Node) -> bool:
    """Whether `node` is still in use, and may be fused."""
    is_used = bool(node.outputs[0].uses()) or node.outputs[0].is_graph_output()
    return is_used and not is_fixed(node) and APART not in node.meta


def made_by(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    node = None if value is None else value.producer()
    return node if is_plain(node, *op_types) else None


def read_by(value: ir.Value, *op_types: str) -> list[ir.Node]:
    return [node for node in value.consumers() if is_plain(node, *op_types)]


def operands(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def other_operand(node: ir.Node, value: ir.Value) -> ir.Value:
    first, second = operands(node)
    return second if first is value else first


def number(value: ir.Value, like: ir.Value) -> float | None:
    """The one number that `value` holds, if combining it with `like` leaves the shape of `like` as it is."""
    array = fact(value).constant
    if array is None or array.size != 1 or array.ndim > len(shape_of(like)):
        return None
    return float(array.reshape(()))


def is_near(value: float | None, expected: float) -> bool:
    """As near as float32 constants, printed and multiplied by an exporter, come."""
    return value is not None and math.isclose(value, expected, rel_tol=1e-6)


class Scaled(NamedTuple):
    """`factor * value`, and the nodes that did the scaling."""

    factor: float
    value: ir.Value
    nodes: list[ir.Node]


def unscale(value: ir.Value) -> Scaled:
    """Look through multiplications and divisions by ordinary numbers."""
    factor = 1.0
    nodes: list[ir.Node] = []
    while node := made_by(value, "Mul", "Div"):
        a, b = operands(node)
        if node.op_type == "Mul" and number(b, a) is None:
            a, b = b, a
        by = number(b, a)
        if by is None or not 1e-6 < abs(by) < 1e6:
            break
        factor, value = factor * by if node.op_type == "Mul" else factor / by, a
        nodes.insert(0, node)
    return Scaled(factor, value, nodes)


def is_floating(value: ir.Value) -> bool:
    return str(fact(value).dtype) in ("float16", "bfloat16", "float32", "float64")
