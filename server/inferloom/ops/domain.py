"""Declares operators of the domain `inferloom` to the onnx package, which then checks nodes and fills in defaults."""

from typing import Any

import onnx
from onnx.defs import OpSchema

DOMAIN = "inferloom"

_TENSORS = [f"tensor({name.lower()})" for name, number in onnx.TensorProto.DataType.items() if number]
_OPTIONS = {"?": OpSchema.FormalParameterOption.Optional, "*": OpSchema.FormalParameterOption.Variadic}


def declare(name: str, doc: str, inputs: str, outputs: str, **attributes: Any) -> str:
    """Gives the operator's qualified name.

    Slots are words; one that ends in `?` is optional and one that ends in `*` repeats. An attribute is its default or,
    if it is required, its `OpSchema.AttrType`.
    """

    def slots(words: str) -> list[OpSchema.FormalParameter]:
        return [
            OpSchema.FormalParameter(
                word.rstrip("?*"),
                f"T_{word.rstrip('?*')}",
                param_option=_OPTIONS.get(word[-1], OpSchema.FormalParameterOption.Single),
            )
            for word in words.split()
        ]

    def attribute(key: str, given: Any) -> OpSchema.Attribute:
        if isinstance(given, OpSchema.AttrType):
            return OpSchema.Attribute(key, given)
        return OpSchema.Attribute(key, onnx.helper.make_attribute(key, given))

    types = dict.fromkeys(each.type_str for each in slots(f"{inputs} {outputs}"))
    schema = OpSchema(
        name,
        DOMAIN,
        1,
        doc,
        inputs=slots(inputs),
        outputs=slots(outputs),
        type_constraints=[(type_, _TENSORS, "") for type_ in types],
        attributes=[attribute(*pair) for pair in attributes.items()],
    )
    if not onnx.defs.has(name, DOMAIN):
        onnx.defs.register_schema(schema)
    return f"{DOMAIN}.{name}"
