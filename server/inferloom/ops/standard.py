"""What the onnx package knows about a node: its types, and for operators with no definition here, the rest too."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import onnx
import onnx_ir as ir

from inferloom.graph.bodies import CAPTURES
from inferloom.graph.facts import MOST_SIZES, Fact
from inferloom.graph.layers import name_of, subgraphs
from inferloom.graph.sizes import Size, symbol
from inferloom.graph.weights import from_numpy
from inferloom.ops.base import Call, Operator
from inferloom.registry import remembered

_INVALID = (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, RuntimeError)
_SCALARS, _INTS = (ir.AttributeType.INT, ir.AttributeType.FLOAT), ir.AttributeType.INTS
_MOST_FORMS = 4096

_Answer = TypeVar("_Answer")


def _once_for_each_form(ask: Callable[..., _Answer]) -> Callable[..., _Answer]:
    """A network has thousands of nodes, but few that differ in their attributes or the types of their inputs."""
    answers: Callable[[], dict[Any, tuple[_Answer]]] = remembered(lambda: {})

    @functools.wraps(ask)
    def asking(node: ir.Node, call: Call, *given: Sequence[Fact | None]) -> _Answer:
        attributes = tuple((name, each.type, each.value) for name, each in node.attributes.items())
        if not all(kind in _SCALARS or (kind == _INTS and len(value) <= MOST_SIZES) for _, kind, value in attributes):
            return ask(node, call, *given)
        slots = [*(value is None for value in node.inputs), None, *(not value.name for value in node.outputs)]
        types = [each and (each.dtype,) for inputs in given for each in inputs]
        form = (call.name, call.version, attributes, tuple(slots), tuple(types))
        if (found := (known := answers()).get(form)) is None:
            if len(known) >= _MOST_FORMS:
                known.clear()
            found = known[form] = (ask(node, call, *given),)
        return found[0]

    return asking


@_once_for_each_form
def result_types(node: ir.Node, call: Call, inputs: Sequence[Fact | None]) -> list[np.dtype | None]:
    """Raises ValueError if the node's attributes or the types of its inputs break its schema."""
    assert call.schema is not None
    proto, names = _anonymous(node)
    types = {name: _type(Fact(each.dtype), {}) for name, each in zip(names, inputs, strict=True) if each}
    try:
        found = onnx.shape_inference.infer_node_outputs(call.schema, proto, types)
    except _INVALID as error:
        raise ValueError(_brief(error)) from None
    return [_fact(found[name], {}).dtype if name in found else None for name in proto.output]


@_once_for_each_form
def check_schema(node: ir.Node, call: Call) -> None:
    """Raises ValueError if the node's attributes or its number of inputs or outputs break its schema."""
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {node.domain: call.version}
    try:
        onnx.checker.check_node(_anonymous(node)[0], context)
    except _INVALID as error:
        raise ValueError(_brief(error)) from None


def outline(node: ir.Node, call: Call, operator: Operator | None, inputs: Sequence[Fact | None]) -> list[Fact]:
    """The results as far as they are known without the operator's shape rule."""
    return (operator and operator.facts and operator.facts(call, *inputs)) or result_facts(node, inputs)


def function_body(node: ir.Node, call: Call, inputs: Sequence[Fact | None]) -> ir.Function | None:
    """A new copy of the nodes that ONNX defines the operator by, with the attributes filled in, if it has any."""
    schema: Any = call.schema
    versions = sorted(schema.all_function_opset_versions)
    if not versions or any(each and each.dtype is None and each.contents is None for each in inputs):
        return None
    version = max(each for each in versions if each <= call.version or each == versions[0])
    if version in schema.context_dependent_function_opset_versions:
        proto = _anonymous(node)[0]
        types = [_type(each or Fact(), {}).SerializeToString() for each in inputs[: len(proto.input)]]
        try:
            body = schema.get_context_dependent_function_with_opset_version(version, proto.SerializeToString(), types)
        except (*_INVALID, ValueError):  # Some bodies can only be written for known shapes.
            return None
    else:
        body = schema.get_function_with_opset_version(version)
    if not body:
        return None

    parsed = onnx.FunctionProto.FromString(body)
    del parsed.output[len(node.outputs) :]  # A body lists optional outputs that it does not compute.
    function = ir.serde.deserialize_function(parsed)
    # A body outside the default domain names its own version as that of the default domain too.
    versions_used = {"": onnx.defs.onnx_opset_version(), node.domain: version}
    versions_used |= {} if node.domain else function.opset_imports
    defaults = {name: each.default_value for name, each in schema.attributes.items() if each.default_value.type}
    given = {name: ir.serde.deserialize_attribute(value) for name, value in defaults.items()} | dict(node.attributes)
    for inner in ir.traversal.RecursiveGraphIterator(function.graph):
        inner.version = versions_used.get(inner.domain)
        for name, reference in [each for each in inner.attributes.items() if each[1].is_ref()]:
            del inner.attributes[name]
            if (attribute := given.get(reference.ref_attr_name or "")) is not None:
                inner.attributes[name] = ir.Attr(name, attribute.type, attribute.value)
    return function


def result_facts(node: ir.Node, inputs: Sequence[Fact | None]) -> list[Fact]:
    """The results as ONNX's shape inference sees them. They are compared with the real ones on every run."""
    dimensions: dict[Size, str] = {}
    graph = onnx.shape_inference.infer_shapes(_alone(node, inputs, dimensions)).graph
    known = {name: size for size, name in dimensions.items()}
    found = {each.name: each.type for each in (*graph.value_info, *graph.output) if each.type.ListFields()}
    return [_fact(found[name], known) if name in found else Fact() for name in graph.node[0].output]


def implementation(node: ir.Node, inputs: Sequence[Fact | None]) -> Callable[..., list[Any]]:
    """The node as a function of its inputs, by `onnx.reference`. Raises NotImplementedError if it has none."""
    from onnx.reference import ReferenceEvaluator  # Slow to import, and most networks never need it.

    model = _alone(node, [each and Fact(each.dtype, each.shape) for each in inputs], {})
    names, outputs = _anonymous(node)[1], list(model.graph.node[0].output)
    try:
        evaluator = ReferenceEvaluator(model)
    except Exception as error:  # It reports a missing operator with several unrelated types.
        raise NotImplementedError(_brief(error)) from None

    # Before operator set 7, a second operand could be lined up with any axis of the first. The evaluator ignores that.
    axis = node.attributes.get_int("axis") if not node.domain and node.attributes.get_int("broadcast") else None

    def compute(*arrays: Any) -> list[Any]:
        if axis is not None:
            a, b = arrays
            arrays = a, b.reshape(b.shape + (1,) * (a.ndim - b.ndim - axis % max(a.ndim, 1)))
        results = iter(evaluator.run(None, {name: array for name, array in zip(names, arrays, strict=True) if name}))
        return [_as_ours(next(results)) if name else None for name in outputs]

    return compute


def _as_ours(result: Any) -> Any:
    if result is None or isinstance(result, list | dict):
        return result
    array = np.asarray(result)
    return array.astype(object) if array.dtype.kind == "U" else array


def _anonymous(node: ir.Node) -> tuple[onnx.NodeProto, list[str]]:
    """The node with positional names, and the name of each input. Captured inputs are left off the node itself."""
    captures = node.meta.get(CAPTURES, [])
    own = len(node.inputs) - len(captures)
    names = [f"inferloom input {slot}" if value is not None else "" for slot, value in enumerate(node.inputs[:own])]
    outputs = [f"inferloom output {slot}" if name_of(value) else "" for slot, value in enumerate(node.outputs)]
    proto = onnx.NodeProto(op_type=node.op_type, domain=node.domain, input=names, output=outputs)
    for attribute in node.attributes.values():
        ir.serde.serialize_attribute_into(proto.attribute.add(), attribute)
    return proto, names + captures


def _alone(node: ir.Node, inputs: Sequence[Fact | None], dimensions: dict[Size, str]) -> onnx.ModelProto:
    proto, names = _anonymous(node)
    graph = onnx.GraphProto(name="alone", node=[proto])
    for name, each in zip(names, inputs, strict=True):
        if each is not None:
            graph.input.add(name=name, type=_type(each, dimensions))
            if each.constant is not None and each.constant.size <= MOST_SIZES:
                graph.initializer.append(ir.serde.serialize_tensor(from_numpy(each.constant, name)))
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in proto.output if name)
    nested = [inner for each in subgraphs(node) for inner in ir.traversal.RecursiveGraphIterator(each)]
    versions = {"": 17} | {each.domain: each.version or 1 for each in (*nested, node)}
    imports = [onnx.helper.make_opsetid(domain, version) for domain, version in versions.items()]
    return onnx.ModelProto(ir_version=onnx.IR_VERSION, graph=graph, opset_import=imports)


def _type(known: Fact, dimensions: dict[Size, str]) -> onnx.TypeProto:
    if known.contents and known.contents.kind == "sequence":
        return onnx.helper.make_sequence_type_proto(_type(known.contents.element, {}))
    if known.dtype is None:
        return onnx.TypeProto()
    shape = None
    if known.shape is not None:
        shape = [
            size if isinstance(size, int) else dimensions.setdefault(size, f"size {len(dimensions)}")
            for size in known.shape
        ]
    return onnx.helper.make_tensor_type_proto(ir.DataType.from_numpy(known.dtype), shape)


def _fact(type_: onnx.TypeProto, dimensions: dict[str, Size]) -> Fact:
    tensor = type_.tensor_type
    if not tensor.elem_type:
        return Fact()
    shape = tuple(
        each.dim_value
        if each.HasField("dim_value") and each.dim_value >= 0
        else dimensions.get(each.dim_param, symbol())
        for each in tensor.shape.dim
    )
    return Fact(ir.DataType(tensor.elem_type).numpy(), shape if tensor.HasField("shape") else None)


def _brief(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300]
