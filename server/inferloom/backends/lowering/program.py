"""Groups nodes into launches, and lowers each group.

A group is one result and the nodes that only serve it: pointwise ones of the result's shape, and at their start any
light ones and at most one heavy one. Everything else that a group reads is already in memory.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from inferloom.backends.lowering.base import LOWERINGS, Formula, Keep, Kind, Site, keep_anew
from inferloom.backends.lowering.control_flow import lower_control_flow
from inferloom.backends.lowering.launches import Core, Jump, Launch, Product, Store, Sweep
from inferloom.backends.lowering.precision import OperandType, operand_type_of, stays_exact, stored_types
from inferloom.backends.lowering.terms import (
    INDEX,
    Constant,
    Position,
    Reduce,
    SizeOf,
    Term,
    load,
    walk,
    where,
    working_type,
)
from inferloom.backends.lowering.views import Buffer, View
from inferloom.graph import sizes
from inferloom.graph.facts import dtype_of, fact, input_facts, shape_of
from inferloom.graph.identity import Identity
from inferloom.graph.layers import is_fixed, layers_of, name_of
from inferloom.graph.sizes import Shape, Size
from inferloom.ops.base import Call, operator_for, qualified_name
from inferloom.ops.pointwise import PLAIN_TYPES
from inferloom.passes.base import UNDECIDED
from inferloom.passes.compile_bodies import BODIES, Body
from inferloom.passes.fold_sizes import holds_sizes
from inferloom.passes.mark_growth import APPENDS, GROWS

# These bound the size of a kernel, and the depth to which rendering one recurses.
_LARGEST_GROUP = 24
_MOST_OPERANDS = 32


class Room(NamedTuple):
    """An input or output is the first part of its buffer, which is `capacity` long on one axis."""

    axis: int
    capacity: Size


class Append(NamedTuple):
    """An output starts with the input `source`, and may be in its memory. `copied` is then 0, and else its length."""

    source: str
    copied: Size
    shape: Shape
    dtype: np.dtype


@dataclass
class Program:
    """Inputs and outputs are in C order, and dense unless they have room. No two of them share a buffer."""

    launches: list[Launch | Sweep | Jump] = field(default_factory=list)
    inputs: dict[str, Buffer] = field(default_factory=dict)
    outputs: dict[str, tuple[Buffer, Shape]] = field(default_factory=dict)
    # Capacities and what is copied are symbols, which a stage sets for each request.
    rooms: dict[str, Room] = field(default_factory=dict)
    appends: dict[str, Append] = field(default_factory=dict)


def refusal(node: ir.Node, has_cuda: bool = False) -> str | None:
    if BODIES in node.meta and not has_cuda:
        return _type_refusal(node)
    call = Call(node)
    lowering = LOWERINGS.get(call.name)
    if lowering is None or (lowering.needs_cuda and not has_cuda):
        return f"it has no kernel for {call.name}"
    if operator_for(call) is None:
        return f"its kernel for {call.name} does not cover these attributes or this operator set"
    if UNDECIDED in node.meta:
        return str(node.meta[UNDECIDED])
    if reason := _type_refusal(node):
        return reason
    if lowering.kind is Kind.POINTWISE and len(node.inputs) > _MOST_OPERANDS:
        return f"it has more than {_MOST_OPERANDS} inputs"
    return lowering.refusal(call, *input_facts(node))


def _type_refusal(node: ir.Node) -> str | None:
    for value in (*node.inputs, *node.outputs):
        if value is not None and value.name and str(fact(value).dtype) not in PLAIN_TYPES:
            return f"it has no kernels for the type {fact(value).dtype}"
    return None


def lower(
    nodes: Sequence[ir.Node],
    outputs: Sequence[ir.Value],
    operand_type: OperandType = working_type,
    alignment: int = 1,
    keep: Keep = keep_anew,
) -> Program:
    """Products are fastest on rows that start at multiples of `alignment` bytes."""
    builder = _Builder(outputs, operand_type, alignment, keep)
    builder.add_all(nodes, outputs)
    return builder.finish(outputs)


def _kind(node: ir.Node) -> Kind:
    return Kind.WHOLE if BODIES in node.meta else LOWERINGS[qualified_name(node)].kind


def _wanted(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.outputs if value.index() == 0 or value.uses() or value.is_graph_output()]


def _groups(nodes: Sequence[ir.Node], outputs: set[ir.Value]) -> dict[ir.Node, list[ir.Node]]:
    """Each group in the graph's order, under its last node."""
    groups: dict[ir.Node, list[ir.Node]] = {}
    last_of: dict[ir.Node, ir.Node] = {}
    for node in reversed(nodes):
        value, kind = node.outputs[0], _kind(node)
        readers = value.consumers()
        last = last_of.get(readers[0]) if readers else None
        if (
            last is None
            or kind is Kind.WHOLE
            or value in outputs
            or len(_wanted(node)) > 1
            or is_fixed(node)
            or any(last_of.get(reader) is not last or _kind(reader) is not Kind.POINTWISE for reader in readers)
            or shape_of(value) != shape_of(last.outputs[0])
            or len(groups[last]) >= _LARGEST_GROUP
            or (kind is Kind.HEAVY and any(_kind(member) is Kind.HEAVY for member in groups[last]))
        ):
            last = node
        last_of[node] = last
        groups.setdefault(last, []).insert(0, node)
    return groups


def _needs_its_order(formula: Formula) -> bool:
    """Whether it reads so much for each element that it is faster in its own layout, and transposed afterwards."""
    return formula.core is None and any(
        isinstance(term, Reduce) and len(term.extents) > 1 and term.axes for term in walk(formula.term)
    )


def _with_room(value: ir.Value) -> tuple[View, Room]:
    shape, room = shape_of(value), Room(value.meta[GROWS], sizes.symbol())
    roomy = (*shape[: room.axis], room.capacity, *shape[room.axis + 1 :])
    return replace(View.dense(dtype_of(value), roomy), shape=shape), room


class _Builder:
    def __init__(self, outputs: Sequence[ir.Value], operand_type: OperandType, alignment: int, keep: Keep) -> None:
        self.alignment, self.keep, self._is_exact, self.is_leaving = alignment, keep, False, False
        self._program = Program()
        self._outputs, self._operand_type = set(outputs), operand_type
        self._stored: dict[ir.Value, np.dtype] = {}
        self._views: dict[ir.Value, View] = {}
        # For the inputs of subgraphs that stand for outer tensors, and for the results that are appended to.
        self._outer: dict[ir.Value, ir.Value] = {}
        self._appended: dict[Buffer, tuple[Room, Append]] = {}
        # The layers being lowered, and before them those that needed no launch and are credited to the next.
        self._layers: list[str] = []
        self._uncredited: list[str] = []
        # Those of the Ifs and loops round them.
        self._enclosing: list[str] = []
        self._inner_sizes: set[ir.Value] = set()

    @property
    def position(self) -> int:
        return len(self._program.launches)

    def view(self, value: ir.Value) -> View:
        if value in self._outer:
            return self.view(self._outer[value])
        if value in self._inner_sizes:
            return self._stored_sizes(value)
        if value not in self._views:
            if (array := fact(value).constant) is not None:
                self._views[value] = View.of(array, Identity(array))
                return self._views[value]
            self._views[value] = View.dense(dtype_of(value), shape_of(value))
            if GROWS in value.meta:
                self._views[value], self._program.rooms[name_of(value)] = _with_room(value)
            self._program.inputs[name_of(value)] = self._views[value].buffer
        return self._views[value]

    def _stored_sizes(self, value: ir.Value) -> View:
        """Anew for each reader, since the last one may have been in a branch that is not taken."""
        elements: Any = fact(value).sizes
        term: Term = Constant(0, INDEX)
        for index, size in enumerate(elements.flat):
            term = where(Position(0).equals(index), SizeOf(size), term)
        flat = self.store(View.dense(dtype_of(value), (elements.size,)), term.to(dtype_of(value)), "sizes")
        return replace(View.dense(flat.dtype, shape_of(value)), buffer=flat.buffer)

    def appended(self, node: ir.Node) -> tuple[View, Size] | None:
        first: Any = node.inputs[0]
        if APPENDS not in node.meta or not self._outputs.intersection(node.meta[APPENDS]):
            return None
        value = node.outputs[0]
        (view, room), copied = _with_room(value), sizes.symbol()
        self._appended[view.buffer] = room, Append(name_of(first), copied, view.shape, view.dtype)
        return view, copied

    def stored_type(self, value: ir.Value) -> np.dtype:
        return self._stored.get(value, dtype_of(value))

    def operand_type(self, node: ir.Node) -> np.dtype:
        return operand_type_of(node, self._operand_type)

    def store(self, target: View, term: Term, name: str, core: Core | None = None) -> View:
        if isinstance(core, Product):
            core = replace(core, is_exact=self._is_exact)
        if 0 not in target.shape:
            self._program.launches.append(Launch(self._credit(), name, target, term, core))
        return target

    def sweep(self, name: str, lines: dict[int, Size], steps: dict[int, Size], *stores: Store, **more: Any) -> None:
        if 0 not in (*lines.values(), *steps.values()):
            self._program.launches.append(Sweep(self._credit(), name, lines, steps, stores, **more))

    def jump(self, condition: Term, name: str, target: int = -1) -> Jump:
        self._program.launches.append(jump := Jump(self._credit(), name, condition, target))
        return jump

    def body(self, node: ir.Node, body: Body, inputs: Sequence[View]) -> list[View]:
        graph, layers, enclosing = body.graph, self._layers, self._enclosing
        self._views |= zip(graph.inputs, inputs, strict=False)
        captured: Any = [node.inputs[slot] for slot in body.captured]
        self._outer |= zip(graph.inputs[len(inputs) :], captured, strict=True)
        self._inner_sizes |= {each.outputs[0] for each in graph if holds_sizes(each)}
        self._enclosing = layers
        self.add_all([each for each in graph if not holds_sizes(each)], graph.outputs)
        self._layers, self._enclosing = layers, enclosing
        return [self.view(value) for value in graph.outputs]

    def add_all(self, nodes: Sequence[ir.Node], outputs: Sequence[ir.Value]) -> None:
        self._stored |= stored_types(nodes, outputs, self._operand_type)
        groups = _groups(nodes, set(outputs))
        for node in nodes:
            if node in groups:
                self._add(groups[node])

    def _credit(self) -> tuple[str, ...]:
        layers, self._uncredited = tuple(dict.fromkeys(self._uncredited + self._layers)), []
        return layers

    def _add(self, group: list[ir.Node]) -> None:
        last, before = group[-1], len(self._program.launches)
        self._layers = [*self._enclosing, *(name for node in group for name in layers_of(node))]
        self._is_exact, self.is_leaving = any(map(stays_exact, group)), last.outputs[0] in self._outputs
        results: Any
        if BODIES in last.meta:
            results = lower_control_flow(last, self)
        elif _kind(last) is Kind.POINTWISE:
            results = [self._fused(group)]
        else:
            results = LOWERINGS[qualified_name(last)].function(Site(last, self))
        for value in _wanted(last):
            result = results[value.index() or 0] if isinstance(results, list) else results
            if isinstance(result, Formula):
                order = None if value in self._outputs and not _needs_its_order(result) else result.order
                target = View.dense(self.stored_type(value), shape_of(value), order)
                result = self.store(target, result.term, "+".join(node.op_type for node in group), result.core)
            self._views[value] = result
        if len(self._program.launches) == before:
            self._uncredited += self._layers

    def finish(self, outputs: Sequence[ir.Value]) -> Program:
        program, self._layers = self._program, []
        taken = set(program.inputs.values())
        for value in outputs:
            view, dtype = self._views[value], dtype_of(value)
            if GROWS in value.meta and view.buffer in self._appended:
                program.rooms[name_of(value)], program.appends[name_of(value)] = self._appended.pop(view.buffer)
            elif view.buffer in taken or view.buffer.constant is not None or not view.is_whole or view.dtype != dtype:
                self._layers = list(layers_of(value.producer()))  # type: ignore[arg-type]
                view = self.store(View.dense(dtype, view.shape), load(view), "copy")
            taken.add(view.buffer)
            program.outputs[name_of(value)] = (view.buffer, shape_of(value))
        if program.launches:
            last = program.launches[-1]
            program.launches[-1] = replace(last, layers=tuple(dict.fromkeys([*last.layers, *self._uncredited])))
        return program

    def _fused(self, group: list[ir.Node]) -> Formula:
        shape = shape_of(group[-1].outputs[0])
        terms: dict[ir.Value, Term] = {}
        orders, core = [], None
        for node in group:
            lowering = LOWERINGS[qualified_name(node)]
            if lowering.kind is Kind.POINTWISE:
                for value in node.inputs:
                    if value is not None and value not in terms:
                        terms[value] = self._spread(value, shape)
                        if len(terms[value].axes) == sum(size != 1 for size in shape) and value in self._views:
                            orders.append(self._views[value].broadcast(shape).order)
                terms[node.outputs[0]] = lowering.function(Call(node), *(each and terms[each] for each in node.inputs))
                continue
            result = lowering.function(Site(node, self))
            formula = result[0] if isinstance(result, list) else result
            terms[node.outputs[0]], core = formula.term, core or formula.core
            if formula.order is not None:
                orders.insert(0 if lowering.kind is Kind.HEAVY else len(orders), formula.order)
        return Formula(terms[group[-1].outputs[0]], orders[0] if orders else None, core)

    def _spread(self, value: ir.Value, shape: Shape) -> Term:
        known = fact(value)
        if sizes.product(shape_of(value)) == 1:
            if known.constant is not None:
                return Constant(known.constant.reshape(()), dtype_of(value))
            if known.sizes is not None and not known.is_read:
                return SizeOf(known.sizes.flat[0]).to(dtype_of(value))
        return load(self.view(value).broadcast(shape))
