"""A session's own copy of the user's graph, and the edits that it takes. An edit that raises has changed nothing."""

import itertools
from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from inferloom.errors import InvalidModelError
from inferloom.graph.facts import Fact
from inferloom.graph.layers import all_graphs, forget_layers, label, name_of
from inferloom.graph.weights import from_numpy
from inferloom.runtime.isolation import captures, is_weight, weight_of
from inferloom.runtime.signature import infer_facts
from inferloom.runtime.view import ModelView, slot_name
from inferloom_client.arrays import to_array
from inferloom_client.layers import copy_name


class EditedGraph:
    def __init__(self, view: ModelView) -> None:
        self.view, self.graph = view, view.model.graph
        self.edited: set[ir.Node] = set()
        self.bypassed: set[ir.Node] = set()
        # Slots that were disconnected, and for each mapped slot the weight that it had.
        self._loose: set[tuple[ir.Node, int]] = set()
        self._unmapped: dict[tuple[ir.Node, int], ir.Value] = {}
        self._captors: dict[ir.Value, list[ir.Node]] = {}
        for node in self.graph:
            for value in captures(node):
                self._captors.setdefault(value, []).append(node)

    def downstream(self, values: Iterable[ir.Value]) -> set[ir.Node]:
        reached: set[ir.Node] = set()
        pending = list(values)
        while pending:
            value = pending.pop()
            for node in (*value.consumers(), *self._captors.get(value, ())):
                if node.graph is self.graph and node not in reached:
                    reached.add(node)
                    pending += node.outputs
        return reached

    def alias(self, node: ir.Node) -> ir.Value:
        """What a bypassed layer passes on."""
        given = [value for value in node.inputs if value is not None]
        return next((value for value in given if not is_weight(value)), given[0])

    def check_connected(self, nodes: Iterable[ir.Node]) -> None:
        needed = set(nodes)
        loose = [f"slot {slot_name(node, slot)} of {label(node)}" for node, slot in self._loose if node in needed]
        if loose:
            raise self.view.refuse(f"nothing is connected to {', '.join(sorted(loose))}")

    def set_weights(self, node: ir.Node, slot: int, given: object, reshape: bool) -> None:
        old = self._unmapped.get((node, slot)) or self._weight_in(node, slot)
        before, about = weight_of(old), f"weight {slot_name(node, slot)} of {label(node)}"
        try:
            array = np.array(to_array(given, before.dtype))
        except ValueError as reason:
            raise self.view.refuse(f"{about}: {reason}") from None
        if array.shape != before.shape and not reshape:
            shapes = f"has the shape {list(before.shape)}, not {list(array.shape)}"
            raise self.view.refuse(f"{about} {shapes}; to change that, pass reshape=True")
        self._unmapped.pop((node, slot), None)
        is_shared = set(old.uses()) - {(node, slot)} or old in self._aside(node, slot)
        if is_shared or old.is_graph_input() or old.is_graph_output() or not old.is_initializer():
            copies = (copy_name(name_of(old), number) for number in itertools.count(1))
            name = next(name for name in copies if name not in self.view.tensors)
            self.view.tensors[name] = old = ir.Value(name=name, const_value=from_numpy(array, name))
            self.graph.register_initializer(old)
        old.const_value = from_numpy(array, old.name)
        if old.shape is not None:
            old.shape = ir.Shape(array.shape)
        if node.inputs[slot] is not old:
            self._rewire(node, slot, old)
        # Even a weight's values may decide a shape.
        self.view.forget(records=False)

    def map_weights(self, node: ir.Node, slot: int, source: ir.Value | None) -> None:
        if source is None:
            self._rewire(node, slot, self._unmapped.pop((node, slot), None) or self._weight_in(node, slot))
            return
        original = self._unmapped.get((node, slot)) or self._weight_in(node, slot)
        self._rewire(node, slot, source)
        self._unmapped[node, slot] = original

    def connect(self, node: ir.Node, slot: int, source: ir.Value | None) -> None:
        present = node.inputs[slot]
        if (present is None) == (source is None):
            state = "is not connected" if present is None else f"is already connected to {present.name!r}"
            raise self.view.refuse(f"slot {slot_name(node, slot)} of {label(node)} {state}")
        self._rewire(node, slot, source)
        self._unmapped.pop((node, slot), None)
        (self._loose.add if source is None else self._loose.discard)((node, slot))

    def bypass(self, node: ir.Node, is_bypassed: bool) -> None:
        if not any(value is not None for value in node.inputs):
            raise self.view.refuse(f"{label(node)} has no input to pass on")
        if any(value.uses() or value.is_graph_output() for value in node.outputs[1:]):
            raise self.view.refuse(f"{label(node)} cannot be bypassed, since more than its first output is used")
        (self.bypassed.add if is_bypassed else self.bypassed.discard)(node)
        self.view.forget(records=False)

    def applied(self) -> ir.Model:
        """A copy in which bypassed layers are Identity, and no inner tensor claims a shape that it may have lost."""
        self.check_connected(self.graph)
        model = self.view.model.clone()
        graph = model.graph
        for original, node in list(zip(self.graph, graph, strict=True)):
            if original in self.bypassed:
                node.resize_outputs(1)
                passed = node.inputs[original.inputs.index(self.alias(original))]
                node.resize_inputs(1)
                node.replace_input_with(0, passed)
                node.op_type, node.domain, node.overload = "Identity", "", ""
                node.attributes.clear()
            for value in node.outputs if self.edited or self.bypassed else ():
                if not value.is_graph_output():
                    value.type = value.shape = None
        return model

    def save(self) -> ir.Model:
        model = self.applied()
        graph = model.graph
        for name, value in list(graph.initializers.items()):
            if not (value.uses() or value.is_graph_output() or value.is_graph_input()):
                del graph.initializers[name]
        self._restate_shapes(model)
        for root in (graph, *(function.graph for function in model.functions.values())):
            for inner in all_graphs(root):
                for node in inner:
                    forget_layers(node)
        return model

    def _restate_shapes(self, model: ir.Model) -> None:
        """What the file said of its inner tensors and outputs may no longer hold."""
        try:
            facts = infer_facts(model)
        except InvalidModelError as error:
            raise self.view.refuse(str(error)) from None
        for value in (value for node in model.graph for value in node.outputs):
            known = facts.get(name_of(value), Fact()) if value.is_graph_output() else Fact()
            sizes = [size if isinstance(size, int) else None for size in known.shape or ()]
            if known.shape is None or value.shape is None or len(value.shape) != len(sizes):
                value.shape = None if known.shape is None else ir.Shape(sizes)
            else:
                pairs = zip(sizes, value.shape, strict=True)
                value.shape = ir.Shape([old if new is None and not isinstance(old, int) else new for new, old in pairs])
            if known.dtype is not None:
                value.type = ir.TensorType(ir.DataType.from_numpy(known.dtype))
            elif not value.is_graph_output():
                value.type = None

    def _aside(self, node: ir.Node, slot: int) -> list[ir.Value]:
        """The weights that other slots get back when they are unmapped."""
        return [value for place, value in self._unmapped.items() if place != (node, slot)]

    def _weight_in(self, node: ir.Node, slot: int) -> ir.Value:
        value = node.inputs[slot]
        if value is None or not is_weight(value):
            raise self.view.refuse(f"slot {slot_name(node, slot)} of {label(node)} holds no weight", True)
        return value

    def _rewire(self, node: ir.Node, slot: int, source: ir.Value | None) -> None:
        maker = None if source is None else source.producer()
        if maker is not None and (maker is node or maker in self.downstream(node.outputs)):
            raise self.view.refuse(f"feeding {label(node)} from {label(maker)} would make a cycle")
        if maker in self.bypassed and source is not None and source.index():
            raise self.view.refuse(f"{source.name!r} does not exist while its layer is bypassed")
        node.replace_input_with(slot, source)
        if maker is not None:
            self.graph.sort()
        self.edited.add(node)
        self.view.forget()
