"""Answers the layer view's questions from a model's graph."""

import functools
import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from inferloom.errors import Error, InvalidArgumentError, InvalidModelError, NotFoundError
from inferloom.graph.facts import Fact
from inferloom.graph.layers import all_graphs, name_of, tensors_by_name
from inferloom.graph.weights import to_numpy
from inferloom.ops.base import schema_for
from inferloom.registry import remembered
from inferloom.runtime.isolation import captures, is_weight, isolate, reads, weight_of
from inferloom.runtime.signature import describe_fact, infer_facts
from inferloom_client.descriptors import UNKNOWN, IOMode, TensorDescriptor
from inferloom_client.formats import pack
from inferloom_client.layers import INPUT_OP, LayerRecord, Shape, SlotRecord


class ModelView:
    """`placed` gives the back end of each layer that has one. Call `forget` after changing the graph."""

    # Whether the layers of subgraphs are listed too.
    is_deep = False

    def __init__(
        self, model: ir.Model, name: str, backends: Sequence[str], placed: Callable[[], Mapping[str, str]] = dict
    ) -> None:
        self.model, self._backends, self._placed = model, backends, placed
        self._prefix = f"{name}: " if name else ""
        self.nodes = {str(node.name): node for node in self._listed()}
        graphs = all_graphs(model.graph) if self.is_deep else [model.graph]
        self.tensors = {name: value for graph in graphs for name, value in tensors_by_name(graph).items() if name}
        # A layer for each input, under the input's name unless a node has that.
        self.inputs = {name_of(value) + " (input)" * (value.name in self.nodes): value for value in model.graph.inputs}
        self._guids = {name: number for number, name in enumerate([*self.inputs, *self.nodes], 1)}
        self._records: list[LayerRecord] | None = None
        self._facts: dict[str, Fact] | None = None
        self.revision = 0

    def forget(self, records: bool = True, shapes: bool = True) -> None:
        if records:
            self._records, self.revision = None, self.revision + 1
        if shapes:
            self._facts = None

    @functools.cached_property
    def digest(self) -> str:
        """Of the layers and slots of a graph that does not change. Every process gives the same."""
        outline = [(each.name, each.op, each.domain, each.inputs, each.outputs) for each in self.records()]
        return hashlib.sha256(repr(outline).encode()).hexdigest()[:32]

    def refuse(self, message: str, is_missing: bool = False) -> Error:
        return (NotFoundError if is_missing else InvalidArgumentError)(f"{self._prefix}{message}")

    def records(self) -> Sequence[LayerRecord]:
        if self._records is None:
            placed = self._placed()
            inputs = [
                LayerRecord(
                    name,
                    self._guids[name],
                    INPUT_OP,
                    "",
                    {},
                    (),
                    (SlotRecord("output", name_of(value)),),
                    (),
                    None,
                    value.is_graph_output(),
                )
                for name, value in self.inputs.items()
            ]
            self._records = inputs + [self._record(node, placed.get(str(node.name))) for node in self._listed()]
        return self._records

    def descriptor(self, tensor: str) -> TensorDescriptor | None:
        value = self.tensor(tensor)
        known = self._known(value)
        mode = IOMode.INPUT if value.is_graph_input() else IOMode.OUTPUT if value.is_graph_output() else IOMode.NONE
        return None if known.dtype is None else describe_fact(tensor, known, mode, "LINEAR")

    def weights(self, layer: str, slot: int, backend: str | None, format: str) -> np.ndarray:
        descriptor = self.weights_descriptor(layer, slot, backend, format)
        return np.array(pack(self._weight(layer, slot), descriptor), order="C")

    def weights_descriptor(self, layer: str, slot: int, backend: str | None, format: str) -> TensorDescriptor:
        self.check_backend(backend)
        value = self.slot(layer, slot)
        if value is not None and value.is_initializer() and (tensor := value.const_value) is not None:
            known = Fact(tensor.dtype.numpy(), tuple(tensor.shape.numpy()))
        else:
            known = Fact.of(self._weight(layer, slot))
        try:
            return describe_fact(str(value and value.name), known, IOMode.NONE, format)
        except InvalidArgumentError as error:
            raise self.refuse(str(error)) from None

    def infer_output_shapes(self, layer: str, shapes: Sequence[Shape | None]) -> list[Shape | None]:
        if layer in self.inputs:
            results = [self._known(self.inputs[layer])]
        else:
            node = self.node(layer)
            if len(shapes) != len(node.inputs):
                raise self.refuse(f"layer {layer!r} has {len(node.inputs)} input slots, and {len(shapes)} shapes came")
            given = {value: self._known(value) for value in reads(node)}
            alone = isolate(self.model, node, given)
            self._reshape(alone.graph[0], shapes)
            try:
                found = infer_facts(alone)
            except InvalidModelError as error:
                raise self.refuse(str(error)) from None
            results = [found.get(name_of(value), Fact()) for value in node.outputs]
        return [
            None if each.shape is None else tuple(size if isinstance(size, int) else UNKNOWN for size in each.shape)
            for each in results
        ]

    def tensor(self, name: str) -> ir.Value:
        if name not in self.tensors:
            raise self.refuse(f"there is no tensor named {name!r}", True)
        return self.tensors[name]

    def node(self, layer: str) -> ir.Node:
        if layer in self.inputs:
            raise self.refuse(f"layer {layer!r} is an input of the network")
        if layer not in self.nodes:
            raise self.refuse(f"there is no layer named {layer!r}", True)
        return self.nodes[layer]

    def slot(self, layer: str, slot: int) -> ir.Value | None:
        inputs = self.node(layer).inputs
        if not 0 <= slot < len(inputs):
            raise self.refuse(f"layer {layer!r} has no input slot {slot}", True)
        return inputs[slot]

    def check_backend(self, name: str | None) -> None:
        if name is not None and name not in self._backends:
            raise self.refuse(f"it has no back end named {name!r}; it has {', '.join(self._backends)}", True)

    def _listed(self) -> Iterable[ir.Node]:
        return self.model.graph.all_nodes() if self.is_deep else self.model.graph

    def _reshape(self, node: ir.Node, shapes: Sequence[Shape | None]) -> None:
        """Each slot gets a tensor of its own, since one tensor may fill two slots and be given two shapes."""
        assert node.graph is not None
        for slot, (value, shape) in enumerate(zip(node.inputs, shapes, strict=False)):
            if value is None or shape is None or (value.const_value is not None and value.shape == ir.Shape(shape)):
                continue
            if not all(isinstance(size, int | np.integer) and UNKNOWN <= size < 2**63 for size in shape):
                raise self.refuse(f"layer {node.name!r}: {list(shape)} is not a shape")
            fresh = ir.Value(name=f"{value.name} (slot {slot})", type=value.type, shape=ir.Shape(shape))
            node.graph.inputs.append(fresh)
            node.replace_input_with(slot, fresh)

    def _weight(self, layer: str, slot: int) -> np.ndarray:
        value = self.slot(layer, slot)
        if value is None or not is_weight(value):
            raise self.refuse(f"slot {slot_name(self.nodes[layer], slot)} of layer {layer!r} holds no weight", True)
        return weight_of(value)

    def _known(self, value: ir.Value) -> Fact:
        if is_weight(value) and not value.is_graph_input():
            return Fact.of(weight_of(value))
        if self._facts is None:
            try:
                self._facts = infer_facts(self._as_it_runs())
            except Error:
                # Between two edits a graph need not make sense.
                self._facts = {}
        return self._facts.get(name_of(value), Fact())

    def _as_it_runs(self) -> ir.Model:
        return self.model

    def _record(self, node: ir.Node, backend: str | None) -> LayerRecord:
        inputs = [
            SlotRecord(slot_name(node, slot), "")
            if value is None
            else SlotRecord(slot_name(node, slot), name_of(value), is_weight(value))
            for slot, value in enumerate(node.inputs)
        ]
        return LayerRecord(
            str(node.name),
            self._guids[str(node.name)],
            node.op_type,
            node.domain,
            {name: _parameter(attribute) for name, attribute in node.attributes.items()},
            tuple(inputs),
            tuple(
                SlotRecord(slot_name(node, slot, "output"), name_of(value)) for slot, value in enumerate(node.outputs)
            ),
            tuple(map(name_of, captures(node))),
            backend,
            any(value.is_graph_output() for value in node.outputs),
        )


def slot_name(node: ir.Node, slot: int, side: str = "input") -> str:
    assert node.graph is not None
    names = _formal_names(node.op_type, node.graph.opset_imports.get(node.domain, node.version or 0), node.domain, side)
    return names[slot] if slot < len(names) else f"{names[-1]}_{slot - len(names) + 1}"


@remembered
def _formal_names(op_type: str, version: int, domain: str, side: str) -> list[str]:
    schema = schema_for(op_type, version, domain)
    return [each.name for each in getattr(schema, f"{side}s", ())] or [side]


def _parameter(attribute: ir.Attr) -> Any:
    """A number, a string, an array, or a list of them. Anything else, such as a subgraph, is given by its name."""
    if attribute.type == ir.AttributeType.TENSOR:
        return to_numpy(attribute.as_tensor())
    if isinstance(attribute.value, list | tuple):
        return [_plain(item) for item in attribute.value]
    return _plain(attribute.value)


def _plain(item: Any) -> int | float | str:
    if isinstance(item, bytes):
        return item.decode(errors="backslashreplace")
    return item if isinstance(item, int | float | str) else str(getattr(item, "name", item) or "")
