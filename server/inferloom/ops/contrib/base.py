"""How an operator that ONNX Runtime adds to ONNX is defined: by a composition, whose signature is also its schema.

    @contrib("BiasGelu")
    def _bias_gelu(g, call, x, bias): ...

Positional parameters are the inputs, and keyword-only ones the attributes. A call with any other input or attribute, or
one for which the composition raises `NotImplementedError`, stays as it is and may go to another back end. What cannot
be composed of ONNX's operators is written as an internal one, so that a plugin is free to define the same name.
"""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from inferloom.ops.base import Call
from inferloom.ops.composing import Wire, Writer
from inferloom.registry import Table

CONTRIB: Table[Callable[..., Any]] = Table("contrib operator")
# On a node: why it was not composed.
DECLINED = "declined"

_Function = TypeVar("_Function", bound=Callable[..., Any])


def contrib(*op_types: str, domain: str = "com.microsoft") -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        _, _, *parameters = inspect.signature(function).parameters.values()
        inputs = [each for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
        attributes = {each.name: each for each in parameters if each.kind is each.KEYWORD_ONLY}
        is_variadic = len(inputs) + len(attributes) < len(parameters)

        def compose(g: Writer, call: Call, *wires: Wire | None) -> Any:
            if strange := sorted(call.attributes.keys() - attributes.keys()):
                raise NotImplementedError(f"its attribute {strange[0]} is not supported")
            if not is_variadic and any(wires[len(inputs) :]):
                raise NotImplementedError(f"only its first {len(inputs)} inputs are supported")
            given = {each.name for each, wire in zip(inputs, wires, strict=False) if wire} | call.attributes.keys()
            for each in (*inputs, *attributes.values()):
                if each.default is each.empty and each.name not in given and "None" not in str(each.annotation):
                    raise ValueError(f"it lacks its {'attribute' if each.name in attributes else 'input'} {each.name}")
            filled = [*wires, *[None] * (len(inputs) - len(wires))]
            return function(g, call, *(filled if is_variadic else filled[: len(inputs)]), **call.attributes)

        for op_type in op_types:
            CONTRIB.add(f"{domain}.{op_type}" if domain else op_type, compose)
        return function

    return register


def refuse_unless(**attributes: tuple[Any, Any]) -> None:
    """Each is what the call has, and the one value that is supported."""
    for name, (given, supported) in attributes.items():
        if given != supported:
            raise NotImplementedError(f"its attribute {name} is {given!r}, and only {supported!r} is supported")
