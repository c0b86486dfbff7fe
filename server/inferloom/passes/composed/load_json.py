"""LoadJSON: the graph and its attributes become those of the text in the attribute `json`. It trusts none of it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import onnx_ir as ir

from inferloom.errors import InvalidArgumentError, NotFoundError
from inferloom.graph.attribute_text import (
    parse_attribute,
    parse_dtype,
    parse_json,
    parse_shape,
    parse_tensor,
    typed_value,
)
from inferloom.graph.bodies import attach
from inferloom.graph.layers import run_after, set_layers
from inferloom.graph.marks import LITERAL, set_notes, set_versions
from inferloom.graph.ordering import Member, entries_of
from inferloom.graph.variables import check_fits, fill_graph, make_variable
from inferloom.ops.catalogue import Signature, find_operator
from inferloom.ops.mutation import Writes, is_write
from inferloom.passes.composed.base import ComposedContext, composed_pass, option

_REQUIRED = object()


@composed_pass("LoadJSON", needs=("json",))
def load_json(graph: ir.Graph, context: ComposedContext) -> None:
    with _reading(""):
        saved = parse_json(option(context, "json", "str").removeprefix("\ufeff"))
        members: list[Member] = []
        for number, each in enumerate(_field(saved, "nodes", list)):
            with _reading(f"node {number}: "):
                members.append(_variable(each) if _field(each, "op", str) == "null" else _node(each, members))
        _check_whole(saved, members)
        heads = [_entry(each, members)[0] for each in _field(saved, "heads", list)]
        attributes = {key: typed_value(pair) for key, pair in _field(saved, "attrs", dict, {}).items()}

    graph.outputs.clear()
    graph.remove(list(graph), safe=True)
    graph.inputs.clear()
    graph.initializers.clear()
    nodes = [each for each in members if isinstance(each, ir.Node)]
    variables = [each for each in members if isinstance(each, ir.Value)]
    fill_graph(graph, variables, nodes, heads, set(Writes(nodes).by_variable))
    context.attributes, context.entries = attributes, {}


@contextlib.contextmanager
def _reading(where: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, NotFoundError) as reason:
        raise InvalidArgumentError(f"the JSON is not a graph: {where}{reason}") from None


def _field(holder: Any, key: str, kind: type, default: Any = _REQUIRED) -> Any:
    if not isinstance(holder, dict):
        raise ValueError(f"expected an object, not {holder!r:.60}")
    if key not in holder and default is _REQUIRED:
        raise ValueError(f"it has no {key!r}")
    if key in holder and type(holder[key]) is not kind:
        raise ValueError(f"{key!r} is {holder[key]!r:.60}; expected a {kind.__name__}")
    return holder.get(key, default)


def _name(name: Any) -> str:
    if not isinstance(name, str) or not name.encode():
        raise ValueError(f"{name!r:.60} is not a name")
    return name


def _texts(holder: Any, key: str) -> dict[str, str]:
    texts = _field(holder, key, dict, {})
    return {_name(name): _field(texts, name, str).encode().decode() for name in texts}


def _index(number: Any, count: int, what: str) -> int:
    if type(number) is not int or not 0 <= number < count:
        raise ValueError(f"{what} {number!r:.60} is out of range; expected a whole number below {count}")
    return number


def _entry(entry: Any, members: list[Member]) -> tuple[ir.Value, int]:
    if not isinstance(entry, list) or len(entry) not in (2, 3):
        raise ValueError(f"{entry!r:.60} is not [node, index, version]")
    member = members[_index(entry[0], len(members), "the node id")]
    values = entries_of(member)
    version = _index([*entry, 0][2], 2**31 if isinstance(member, ir.Value) else 1, "the version")
    return values[_index(entry[1], len(values), "the output index")], version


def _variable(saved: Any) -> ir.Value:
    if _field(saved, "inputs", list, []) or _field(saved, "control_deps", list, []):
        raise ValueError("a variable has no inputs")
    notes, text = _texts(saved, "attrs"), _field(saved, "value", str, None)
    shape = parse_shape(notes.pop("shape")) if "shape" in notes else None
    dtype = parse_dtype(notes.pop("dtype")) if "dtype" in notes else None
    array = None if text is None else parse_tensor(text)
    if array is not None:
        check_fits(array, shape, dtype)
    value = make_variable(
        _name(_field(saved, "name", str)), shape, dtype, array, _field(saved, "optional", bool, False)
    )
    set_notes(value, notes)
    return value


def _signature(saved: Any) -> Signature:
    name = _name(saved["op"])
    if "attr_types" not in saved and "opset" not in saved:
        return find_operator(name)
    domain, _, op_type = name.rpartition(".")
    signature = Signature(domain, _name(op_type), _index(_field(saved, "opset", int, 1), 2**31, "the opset"))
    if signature.schema is None and "attr_types" not in saved:
        raise ValueError(f"there is no operator {name!r} in operator set {signature.version}")
    return signature


def _node(saved: Any, members: list[Member]) -> ir.Node:
    signature, name, notes = _signature(saved), _name(_field(saved, "name", str)), _texts(saved, "attrs")
    kinds = signature.attribute_kinds
    for key, kind in _texts(saved, "attr_types").items():
        if kind not in ir.AttributeType.__members__:
            raise ValueError(f"{kind!r} is not a type of attribute")
        kinds[key] = ir.AttributeType[kind]
    attributes = [parse_attribute(key, kinds[key], notes.pop(key)) for key in list(notes) if key in kinds]
    inputs = [(None, 0) if each is None else _entry(each, members) for each in _field(saved, "inputs", list)]
    outputs = _field(saved, "outputs", list, signature.output_names(name, signature.output_range[0]))
    signature.check_counts([value is not None for value, _ in inputs], len(outputs), _field(saved, "captured", int, 0))

    values = [ir.Value(name=_name(each)) for each in outputs]
    operands = [value for value, _ in inputs]
    node = ir.Node(
        signature.domain, signature.op_type, operands, attributes, outputs=values, version=signature.version, name=name
    )
    if is_write(node) and (operands[0] is None or operands[0].producer() is not None or not inputs[0][1]):
        raise ValueError("it must write to a variable, in a version from 1 up")
    attach(node, _field(saved, "captured", int, 0))
    set_layers(node, [name])
    set_notes(node, notes)
    set_versions(node, [version for _, version in inputs])
    controls = _field(saved, "control_deps", list, [])
    run_after(node, (str(members[_index(each, len(members), "the node id")].name) for each in controls))
    if _field(saved, "literal", bool, False):
        if signature.name != "Constant" or "value" not in node.attributes or kinds["value"] != ir.AttributeType.TENSOR:
            raise ValueError("only a Constant with a value is a literal")
        node.metadata_props[LITERAL] = "1"
    return node


def _check_whole(saved: Any, members: list[Member]) -> None:
    for things in (members, [value for member in members for value in entries_of(member)]):
        names: set[str | None] = set()
        for thing in things:
            if thing.name in names:
                raise ValueError(f"the name {thing.name!r} is used twice")
            names.add(thing.name)
    rows = [0]
    for member in members:
        rows.append(rows[-1] + len(entries_of(member)))
    variables = [number for number, member in enumerate(members) if isinstance(member, ir.Value)]
    for key, expected in (("arg_nodes", variables), ("node_row_ptr", rows)):
        if _field(saved, key, list, expected) != expected:
            raise ValueError(f"{key!r} does not agree with the nodes")
