"""Reads a pattern or a replacement, which is written as a Python expression and never evaluated.

Mul(x, Sigmoid(Mul(x, 1.702)))            layers, named tensors and numbers
(mean := ReduceMean(x, ..., keepdims=1))  a named layer, any further inputs, and an attribute
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from inferloom.errors import InvalidArgumentError


@dataclass(frozen=True)
class Layer:
    operator: str
    inputs: tuple[Part, ...]
    attributes: dict[str, Any]
    # Whether inputs after these are allowed.
    is_open: bool = False
    name: str = ""


# A layer, the name of a tensor, or a number.
Part = Layer | str | float


def parse(text: str) -> Layer:
    try:
        root = _part(ast.parse(f"({text}\n)", mode="eval").body)
    except (SyntaxError, ValueError) as error:
        raise InvalidArgumentError(f"{text!r} cannot be read: {getattr(error, 'msg', error)}") from None
    if not isinstance(root, Layer):
        raise InvalidArgumentError(f"{text!r} has no operator; expected something like Relu(x)")
    return root


def parts(part: Part) -> Iterator[Part]:
    yield part
    for each in part.inputs if isinstance(part, Layer) else ():
        yield from parts(each)


def layers(part: Part) -> list[Layer]:
    return [each for each in parts(part) if isinstance(each, Layer)]


def _part(tree: ast.expr) -> Part:
    match tree:
        case ast.Name(name):
            return name
        case ast.Constant(int() | float()) | ast.UnaryOp(ast.USub(), ast.Constant(int() | float())):
            return float(ast.literal_eval(tree))
        case ast.NamedExpr(ast.Name(name), value) if isinstance(layer := _part(value), Layer):
            return replace(layer, name=name)
        case ast.Call(function, inputs, keywords):
            is_open = bool(inputs) and ast.unparse(inputs[-1]) == "..."
            operator = function.value if isinstance(function, ast.Constant) else ast.unparse(function)
            attributes = {str(each.arg): ast.literal_eval(each.value) for each in keywords}
            return Layer(str(operator), tuple(map(_part, inputs[: len(inputs) - is_open])), attributes, is_open)
    raise ValueError(f"{ast.unparse(tree)} is not an operator, a name or a number")
