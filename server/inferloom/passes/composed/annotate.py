"""Runs loading's shape inference on a composed graph, filling in on the way what its variables leave unsaid.

Tensors that an operator requires to have one type form a group, and whatever has no type of its own takes its group's.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from inferloom.graph import sizes
from inferloom.graph.bodies import CAPTURES
from inferloom.graph.facts import Fact, declared, fact, input_facts, set_fact
from inferloom.graph.layers import fix, is_fixed, runs_after
from inferloom.graph.marks import LITERAL
from inferloom.graph.ordering import Ordered
from inferloom.graph.sizes import Size
from inferloom.graph.weights import from_numpy, to_numpy
from inferloom.ops.base import Call, qualified_name
from inferloom.ops.catalogue import signature_of
from inferloom.ops.contrib.base import CONTRIB
from inferloom.ops.mutation import Writes, is_write
from inferloom.passes.base import Context, apply_passes
from inferloom_client.arrays import to_array
from inferloom_client.descriptors import type_name

_FLOAT32, _INT64 = np.dtype(np.float32), np.dtype(np.int64)
_TYPES = {f"tensor({each.name.lower()})": each.numpy() for each in ir.DataType if each != ir.DataType.UNDEFINED}


def annotate(graph: ir.Graph, context: Context, expands: Callable[[ir.Node], bool], guesses: bool = True) -> None:
    """Give every tensor its fact. With `guesses`, a variable whose type nothing decides is float32.

    A node that `expands` may be replaced by the operators that define it. Its results keep their names.
    """
    for value, known in zip(graph.inputs, declared(list(graph.inputs)), strict=True):
        set_fact(value, known)
    _fix_ordered(graph)
    types = _Types(graph, guesses)
    unread = set(graph.inputs)

    def complete(node: ir.Node) -> list[Fact] | None:
        if node.graph is not graph:
            return None
        types.complete(node)
        _fill_shapes(node, unread)
        unread.difference_update(node.inputs)
        return [_written(node)] if is_write(node) else None

    # A symbol may be saved, and ONNX Runtime's operators expand to internal ones.
    context.complete = complete
    context.expands = lambda node: not is_fixed(node) and qualified_name(node) not in CONTRIB and expands(node)
    apply_passes(graph, ["infer_shapes"], context)
    for value in graph.inputs:
        if fact(value).dtype is None and guesses:
            fact(value).dtype = _FLOAT32


def is_opaque(node: ir.Node) -> bool:
    """Whether it is foreign to ONNX, so that only its expansion can tell what its results are."""
    return not node.domain.startswith("ai.onnx") and node.domain != ""


def _fix_ordered(graph: ir.Graph) -> None:
    """What has a control edge or touches a mutated variable may not be folded or fused."""
    mutated = Writes(list(graph)).by_variable
    waiting = [node for node in graph if runs_after(node)]
    controls = Ordered(graph).controls if waiting else None
    awaited = [each for node in waiting if controls for each in controls(node) if isinstance(each, ir.Node)]
    for node in (*waiting, *awaited, *(reader for value in mutated for reader in value.consumers())):
        fix(node)


def _written(node: ir.Node) -> Fact:
    variable, value = input_facts(node)
    if variable.shape is not None and value.shape is not None:
        problem = ("a value of shape {} cannot be written to a variable of shape {}", value.shape, variable.shape)
        Call(node).same(value.shape, variable.shape, *problem)
    return Fact(value.dtype, value.shape)


class _Types:
    def __init__(self, graph: ir.Graph, guesses: bool) -> None:
        self._guesses = guesses
        self._parents: dict[ir.Value, ir.Value] = {}
        self._parameters = {node: _parameters(node) for node in graph}
        for parameters in self._parameters.values():
            for (first, *rest), _ in parameters:
                for value in rest:
                    self._parents[self._group(value)] = self._group(first)

        # For each group: its type if that is certain; otherwise a weight's, and whether it has a variable.
        self._certain: dict[ir.Value, np.dtype] = {}
        self._likely: dict[ir.Value, np.dtype] = {}
        self._undeclared = {self._group(value) for value in graph.inputs if value.type is None}
        self._fractional: set[ir.Value] = set()
        for value in (*graph.inputs, *graph.initializers.values()):
            if value.dtype is not None:
                known = self._likely if LITERAL in value.metadata_props else self._certain
                known.setdefault(self._group(value), value.dtype.numpy())
        for node, parameters in self._parameters.items():
            for values, allowed in parameters:
                if len(allowed) == 1:
                    self._certain.setdefault(self._group(values[0]), allowed[0])
            if (dtype := _stated_type(node)) is None:
                continue
            if LITERAL not in node.metadata_props:
                self._certain.setdefault(self._group(node.outputs[0]), dtype)
            elif dtype.kind == "f":
                self._fractional.add(self._group(node.outputs[0]))

    def complete(self, node: ir.Node) -> None:
        # Asked again, since an expansion may have replaced its inputs.
        for values, allowed in _parameters(node) if node in self._parameters else ():
            inputs = [value for value in values if value.producer() is not node]
            loose = [value for value in dict.fromkeys(inputs) if _is_loose(value)]
            known = {fact(value).dtype for value in inputs if value not in loose} - {None}
            if len(known) > 1:
                names = " and ".join(sorted(type_name(each) for each in known if each is not None))
                raise ValueError(f"its inputs must have one type, but are {names}")
            dtype = known.pop() if known else self._choose(node, loose, allowed) if loose else None
            if dtype is not None and allowed and dtype not in allowed:
                raise ValueError(f"its input {inputs[0].name!r} cannot have the type {type_name(dtype)}")
            for value in loose:
                _settle(value, dtype)

    def _choose(self, node: ir.Node, loose: list[ir.Value], allowed: list[np.dtype]) -> np.dtype | None:
        group = self._group(loose[0])
        if group in self._certain:
            return self._certain[group]
        own = fact(loose[0]).dtype
        if group in self._undeclared and group not in self._likely:
            if not self._guesses:
                return None
            own = None
        # An exponent or a scale is as precise as the operator's first input.
        first, likely = node.inputs[0], self._likely.get(group)
        precise = None if first is None or _is_loose(first) else fact(first).dtype
        is_fractional = group in self._fractional or (likely is not None and likely.kind == "f")
        choices = [precise if is_fractional and precise is not None and precise.kind == "f" else None, likely]
        choices += [None if is_fractional else own, _FLOAT32, _INT64]
        return next(each for each in (*choices, *allowed) if each is not None and (not allowed or each in allowed))

    def _group(self, value: ir.Value) -> ir.Value:
        while (parent := self._parents.get(value, value)) is not value:
            self._parents[value] = self._parents.get(parent, parent)
            value = parent
        return value


def _parameters(node: ir.Node) -> list[tuple[list[ir.Value], list[np.dtype]]]:
    """The node's tensors in sets of one type, each with the types that it may have."""
    schema = signature_of(node).schema
    if schema is None:
        return [([value], []) for value in node.inputs if value is not None]
    allowed = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}
    sets: dict[tuple[str, int], list[ir.Value]] = {}
    own = node.inputs[: len(node.inputs) - len(node.meta.get(CAPTURES, ()))]
    for formals, values in ((schema.inputs, own), (schema.outputs, node.outputs)):
        for slot, value in enumerate(values if formals else ()):
            formal = formals[min(slot, len(formals) - 1)]
            if value is not None:
                sets.setdefault((formal.type_str, 0 if formal.is_homogeneous else id(value)), []).append(value)
    return [
        (values, [_TYPES[each] for each in allowed.get(name, [name]) if each in _TYPES])
        for (name, _), values in sets.items()
    ]


def _stated_type(node: ir.Node) -> np.dtype | None:
    attribute = node.attributes.get({"Cast": "to", "Constant": "value"}.get(node.op_type, ""))
    if attribute is None or node.domain:
        return None
    if attribute.type == ir.AttributeType.TENSOR:
        return attribute.as_tensor().dtype.numpy()
    return ir.DataType(attribute.value).numpy() if attribute.value in list(ir.DataType)[1:] else None


def _is_loose(value: ir.Value) -> bool:
    producer = value.producer()
    if producer is not None:
        return LITERAL in producer.metadata_props
    return LITERAL in value.metadata_props or fact(value).dtype is None


def _settle(value: ir.Value, dtype: np.dtype | None) -> None:
    holder: Any = value.producer() or value
    if dtype is None or LITERAL not in holder.metadata_props:
        set_fact(value, Fact(dtype, fact(value).shape))
        return
    del holder.metadata_props[LITERAL]
    tensor = value.const_value if holder is value else holder.attributes["value"].as_tensor()
    assert tensor is not None
    try:
        array = to_array(to_numpy(tensor), dtype)
    except ValueError as reason:
        raise ValueError(f"{value.name!r} must be {type_name(dtype)}, but {reason}") from None
    if holder is value:
        value.const_value, value.dtype = from_numpy(array, value.name), ir.DataType.from_numpy(dtype)
    else:
        holder.attributes["value"] = ir.AttrTensor("value", from_numpy(array))
    set_fact(value, Fact(dtype, array.shape) if value.is_graph_input() else Fact.of(array))


_Partial = Sequence[Size | None]


def _fill_shapes(node: ir.Node, unread: set[ir.Value]) -> None:
    rule, first = _WEIGHT_SHAPES.get(signature_of(node).name), node.inputs[0] if node.inputs else None
    if rule is None or first is None:
        return
    for slot, value in enumerate(node.inputs):
        if value is None or not value.is_graph_input() or (value not in unread and fact(value).shape is not None):
            continue
        shapes = [each and each.shape for each in input_facts(node)]
        if slot and shapes[0] is None:
            return
        if (decided := rule(Call(node), slot, *shapes[:2])) is not None:
            given = fact(value).shape
            given = tuple(sizes.symbol() for _ in decided) if given is None else given
            if len(given) == len(decided):
                fact(value).shape = tuple(map(_better, given, decided))


def _better(given: Size, decided: Size | None) -> Size:
    symbol = sizes.as_symbol(given)
    return decided if decided is not None and symbol is not None and not symbol.name else given


def _convolution(call: Call, slot: int, x: Any, weights: Any) -> _Partial | None:
    if slot == 0:
        return None
    kernel, groups = call["kernel_shape"] or [None] * (len(x) - 2), max(call["group"], 1)
    if call.name == "ConvTranspose":
        return (x[1], None, *kernel) if slot == 1 else (weights[1] * groups,)
    return (None, sizes.floor_divide(x[1], groups), *kernel) if slot == 1 else weights[:1]


def _gemm(call: Call, slot: int, a: Any, b: Any) -> _Partial | None:
    if slot != 1 or len(a) != 2:
        return None
    return (a[0 if call["transA"] else 1], None)[:: -1 if call["transB"] else 1]


def _per_channel(call: Call, slot: int, x: Any, weights: Any) -> _Partial | None:
    return (x[1:2] or (1,)) if slot and (call.name != "GroupNormalization" or call.version >= 21) else None


def _last_axes(call: Call, slot: int, x: Any, weights: Any) -> _Partial | None:
    return x[call["axis"] :] if slot else None


# Given a slot and the shapes of the first two inputs: that slot's shape, with None where it is free.
_WEIGHT_SHAPES: dict[str, Callable[..., _Partial | None]] = {
    "Conv": _convolution,
    "ConvTranspose": _convolution,
    "Gemm": _gemm,
    "BatchNormalization": _per_channel,
    "InstanceNormalization": _per_channel,
    "GroupNormalization": _per_channel,
    "LayerNormalization": _last_axes,
    "RMSNormalization": _last_axes,
    "inferloom.Assign": lambda call, slot, variable, value: None if slot else value,
}
