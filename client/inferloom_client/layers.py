"""The layers of a network as its file has them, whatever was fused, and the queries on their graph.

The same classes serve a network in this process and one on a server. They are built from plain records, and ask their
`GraphSource` only for what needs weights or shape rules.
"""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from inferloom_client.descriptors import UNKNOWN, TensorDescriptor

INPUT_OP = "Input"
Shape = tuple[int, ...]


def copy_name(tensor: str, number: int) -> str:
    """For the copy that one layer gets when a session changes a weight that others read too."""
    return f"{original_name(tensor)} (copy {number})"


def original_name(tensor: str) -> str:
    return re.sub(r" \(copy \d+\)$", "", tensor)


@dataclass(frozen=True)
class SlotRecord:
    # As in the operator's schema. The slots of a variadic input are numbered: `inputs`, `inputs_1`.
    name: str
    # The tensor in it, or "" if it is empty.
    tensor: str
    # Whether the tensor is a weight: an initializer, or the result of a Constant.
    is_constant: bool = False


@dataclass(frozen=True)
class LayerRecord:
    name: str
    guid: int
    op: str
    domain: str
    parameters: Mapping[str, Any]
    inputs: tuple[SlotRecord, ...]
    outputs: tuple[SlotRecord, ...]
    # The tensors that its subgraphs read from outside.
    captures: tuple[str, ...] = ()
    backend: str | None = None
    is_declared_output: bool = False


class GraphSource(Protocol):
    def records(self) -> Sequence[LayerRecord]:
        """In topological order. The same object for as long as nothing has changed."""

    def descriptor(self, tensor: str) -> TensorDescriptor | None: ...

    def weights(self, layer: str, slot: int, backend: str | None, format: str) -> np.ndarray: ...

    def weights_descriptor(self, layer: str, slot: int, backend: str | None, format: str) -> TensorDescriptor: ...

    def infer_output_shapes(self, layer: str, shapes: Sequence[Shape | None]) -> list[Shape | None]:
        """`shapes` has an entry for each input slot. None stands for an empty slot, or for the weight that is there."""

    def refuse(self, message: str, is_missing: bool = False) -> Exception:
        """The error for a bad argument."""


class Visitor(Protocol):
    def visit(
        self, layer: Layer, parameters: Mapping[str, Any], constants: Mapping[str, np.ndarray], name: str
    ) -> None: ...

    def finish(self) -> None: ...


@dataclass(frozen=True)
class InputSlot:
    layer: Layer
    index: int
    name: str
    tensor: str
    is_constant: bool

    @property
    def connection(self) -> OutputSlot | None:
        """What feeds it. There is none for an initializer or an empty slot."""
        return self.layer._index.producers.get(self.tensor)


@dataclass(frozen=True)
class OutputSlot:
    layer: Layer
    index: int
    name: str
    tensor: str

    @property
    def descriptor(self) -> TensorDescriptor | None:
        """None for what is not a tensor, or has a type that is only known when it runs."""
        return self.layer._index.source.descriptor(self.tensor) if self.tensor else None

    @property
    def connections(self) -> list[InputSlot]:
        return list(self.layer._index.readers.get(self.tensor, ()))


class Layer:
    """One node of the file, or one input of the graph. It shows the graph as it was when it was asked for."""

    def __init__(self, record: LayerRecord, index: _Index) -> None:
        self._record, self._index = record, index
        self.name, self.guid, self.op, self.domain = record.name, record.guid, record.op, record.domain
        self.parameters: Mapping[str, Any] = dict(record.parameters)
        # Where it runs. None if it needs no step: an input, shape arithmetic, or a layer that is folded or unused.
        self.backend = record.backend
        self.input_slots = [
            InputSlot(self, number, each.name, each.tensor, each.is_constant)
            for number, each in enumerate(record.inputs)
        ]
        self.output_slots = [
            OutputSlot(self, number, each.name, each.tensor) for number, each in enumerate(record.outputs)
        ]
        self.constants: Mapping[str, np.ndarray] = _Constants(self)

    def __repr__(self) -> str:
        return f"Layer({self.name!r}, {self.op})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layer) and (self.name, self.guid, self.op) == (other.name, other.guid, other.op)

    def __hash__(self) -> int:
        return hash(self.name)

    def slot(self, name: str) -> InputSlot:
        """An input slot, by its own name or by that of the tensor in it."""
        names = [(slot.name, slot.tensor, original_name(slot.tensor)) for slot in self.input_slots]
        for kind in zip(*names, strict=True):
            if name and name in kind:
                return self.input_slots[kind.index(name)]
        listed = ", ".join(f"{slot.name} ({slot.tensor!r})" for slot in self.input_slots) or "none"
        raise self._index.source.refuse(f"layer {self.name!r} has no slot {name!r}; it has {listed}", True)

    def infer_output_shapes(self, shapes: Sequence[Sequence[int]]) -> list[Shape | None]:
        """Give a shape for each slot that is not empty, or for each that holds no weight. An unknown size is -1."""
        filled = [slot.index for slot in self.input_slots if slot.tensor]
        varying = [index for index in filled if not self.input_slots[index].is_constant]
        if len(shapes) not in (len(filled), len(varying)):
            counts = " or ".join(map(str, sorted({len(varying), len(filled)})))
            raise self._index.source.refuse(f"layer {self.name!r} takes {counts} shapes, not {len(shapes)}")
        for shape in shapes:
            sizes = shape if isinstance(shape, Sequence | np.ndarray) else [None]
            if not all(isinstance(size, int | np.integer) and UNKNOWN <= size < 2**63 for size in sizes):
                raise self._index.source.refuse(f"layer {self.name!r}: {shape!r} is not a shape")
        given = dict(zip(filled if len(shapes) == len(filled) else varying, map(tuple, shapes), strict=True))
        return self._index.source.infer_output_shapes(self.name, [given.get(slot.index) for slot in self.input_slots])

    def accept(self, visitor: Visitor) -> None:
        visitor.visit(self, self.parameters, self.constants, self.name)


class _Constants(Mapping[str, np.ndarray]):
    """A layer's weights by slot. Each is fetched when it is read."""

    def __init__(self, layer: Layer) -> None:
        self._layer = layer
        self._slots = {slot.name: slot.index for slot in layer.input_slots if slot.is_constant}

    def __getitem__(self, name: str) -> np.ndarray:
        return self._layer._index.source.weights(self._layer.name, self._slots[name], None, "LINEAR")

    def __contains__(self, name: object) -> bool:
        return name in self._slots

    def __iter__(self) -> Iterator[str]:
        return iter(self._slots)

    def __len__(self) -> int:
        return len(self._slots)


class _Index:
    def __init__(self, records: Sequence[LayerRecord], source: GraphSource) -> None:
        self.records, self.source = records, source
        self.layers = {record.name: Layer(record, self) for record in records}
        self.producers = {
            slot.tensor: slot for each in self.layers.values() for slot in each.output_slots if slot.tensor
        }
        self.readers: dict[str, list[InputSlot]] = {}
        self.before: dict[Layer, set[Layer]] = {layer: set() for layer in self.layers.values()}
        self.after: dict[Layer, set[Layer]] = {layer: set() for layer in self.layers.values()}
        for layer in self.layers.values():
            for slot in layer.input_slots:
                if slot.tensor:
                    self.readers.setdefault(slot.tensor, []).append(slot)
            for tensor in self.producers.keys() & {
                *(slot.tensor for slot in layer.input_slots),
                *layer._record.captures,
            }:
                self.before[layer].add(self.producers[tensor].layer)
                self.after[self.producers[tensor].layer].add(layer)


class LayerGraph:
    """Queries take a layer or its name, and give layers in topological order."""

    def __init__(self, name: str, source: GraphSource) -> None:
        self.name = name
        self._graph_source = source
        self._known: _Index | None = None

    @property
    def layers(self) -> list[Layer]:
        return list(self._index.layers.values())

    def layer(self, name: Layer | str) -> Layer:
        layers, wanted = self._index.layers, name.name if isinstance(name, Layer) else name
        if wanted not in layers:
            near = difflib.get_close_matches(str(wanted)[:200], layers, 1)
            hint = f"; did you mean {near[0]!r}?" if near else ""
            raise self._graph_source.refuse(f"there is no layer named {wanted!r}{hint}", True)
        return layers[wanted]

    @property
    def input_layers(self) -> list[Layer]:
        return [layer for layer in self.layers if (layer.op, layer.domain) == (INPUT_OP, "")]

    @property
    def output_layers(self) -> list[Layer]:
        """Those that give a declared output, and those that nothing consumes."""
        index = self._index
        return [layer for layer in self.layers if layer._record.is_declared_output or not index.after[layer]]

    def acceptors(self, layer: Layer | str) -> list[Layer]:
        """Its direct consumers."""
        consumers = self._index.after[self.layer(layer)]
        return [each for each in self.layers if each in consumers]

    def dependents(self, layer: Layer | str) -> list[Layer]:
        """Itself and everything downstream."""
        return self._reach(layer, self._index.after.__getitem__)

    def influences(self, layer: Layer | str) -> list[Layer]:
        """Everything upstream, and itself."""
        return self._reach(layer, self._index.before.__getitem__)

    def accept(self, visitor: Visitor) -> None:
        for layer in self.layers:
            layer.accept(visitor)
        visitor.finish()

    def weights(self, layer: Layer | str, name: str, backend: str | None = None, format: str = "LINEAR") -> np.ndarray:
        """A copy of one weight, laid out in `format`. `name` is its slot's, or its initializer's."""
        slot = self.layer(layer).slot(name)
        return self._graph_source.weights(slot.layer.name, slot.index, backend, format)

    def weights_descriptor(
        self, layer: Layer | str, name: str, backend: str | None = None, format: str = "LINEAR"
    ) -> TensorDescriptor:
        """The shape, type and layout of what `weights` gives, without fetching it."""
        slot = self.layer(layer).slot(name)
        return self._graph_source.weights_descriptor(slot.layer.name, slot.index, backend, format)

    @property
    def _index(self) -> _Index:
        records = self._graph_source.records()
        if self._known is None or self._known.records is not records:
            self._known = _Index(records, self._graph_source)
        return self._known

    def _reach(self, start: Layer | str, neighbours: Callable[[Layer], set[Layer]]) -> list[Layer]:
        pending = [self.layer(start)]
        reached = set(pending)
        while pending:
            fresh = neighbours(pending.pop()) - reached
            reached |= fresh
            pending += fresh
        return [layer for layer in self.layers if layer in reached]
