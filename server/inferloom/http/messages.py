"""Protobuf messages as Triton writes them in JSON. Unlike protobuf's own mapping, that leaves no integer in quotes."""

from collections.abc import Mapping
from typing import Any

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import Message

_TYPES = {
    FieldDescriptor.CPPTYPE_BOOL: "boolean",
    **dict.fromkeys((FieldDescriptor.CPPTYPE_STRING, FieldDescriptor.CPPTYPE_ENUM), "string"),
    **dict.fromkeys((FieldDescriptor.CPPTYPE_FLOAT, FieldDescriptor.CPPTYPE_DOUBLE), "number"),
}


def to_plain(message: Message) -> dict[str, Any]:
    """Every field, but for those that can be unset and are."""
    return {
        field.name: _value(getattr(message, field.name), field)
        for field in message.DESCRIPTOR.fields
        if not field.has_presence or message.HasField(field.name)
    }


def schema_of(kind: Any) -> dict[str, Any] | None:
    """The JSON schema of what `to_plain` gives, for the descriptor of a message or of a field. Otherwise None."""
    if isinstance(kind, Descriptor):
        return {"type": "object", "properties": {field.name: _schema(field) for field in kind.fields}}
    return _schema(kind) if isinstance(kind, FieldDescriptor) else None


def _value(value: Any, field: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _element(each, field.message_type.fields_by_name["value"]) for key, each in value.items()}
    return [_element(each, field) for each in value] if field.is_repeated else _element(value, field)


def _element(value: Any, field: Any) -> Any:
    if field.enum_type and value in field.enum_type.values_by_number:
        return field.enum_type.values_by_number[value].name
    return to_plain(value) if field.message_type else value


def _schema(field: Any) -> Any:
    if (inner := field.message_type) and inner.GetOptions().map_entry:
        return {"type": "object", "additionalProperties": _schema(inner.fields_by_name["value"])}
    element = schema_of(inner) if inner else {"type": _TYPES.get(field.cpp_type, "integer")}
    return {"type": "array", "items": element} if field.is_repeated else element
