"""What symbols are made of. A node knows only what it reads, so any number of symbols can share it."""

from __future__ import annotations

from collections.abc import Container, Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from inferloom.errors import InvalidArgumentError
from inferloom.graph.attribute_text import Dimensions, attribute_text, parse_attribute, parse_dtype, parse_shape
from inferloom.graph.ordering import post_order
from inferloom.graph.variables import check_fits, declaration_text
from inferloom.ops.catalogue import Signature
from inferloom.ops.mutation import ASSIGN


class Entry(NamedTuple):
    """One output of a node. As an input, a variable's also has the number of writes composed before the read."""

    node: Node
    output: int = 0
    version: int = 0

    @property
    def name(self) -> str:
        return self.node.output_names(self.node.name)[self.output]


@dataclass(eq=False, repr=False)
class Node:
    """A variable if it has no `operator`. Its lists and dicts are replaced, never changed, so copies share them."""

    operator: Signature | None
    name: str
    inputs: tuple[Entry | None, ...] = ()
    controls: tuple[Node, ...] = ()
    attributes: dict[str, ir.Attr] = field(default_factory=dict)
    # Attributes that are not the operator's.
    notes: dict[str, str] = field(default_factory=dict)
    output_count: int = 1
    # What a file calls the outputs.
    tensor_names: tuple[str, ...] | None = None
    # How many of the last inputs are read by subgraphs.
    captured: int = 0
    is_atomic: bool = False
    is_literal: bool = False
    # Whether any node has ever depended on it. If not, no cycle can pass through it.
    is_used: bool = False

    shape: Dimensions | None = None
    dtype: np.dtype | None = None
    value: np.ndarray | None = None
    is_optional: bool = False
    writes: int = 0

    def __post_init__(self) -> None:
        self.connect(self.inputs, self.controls)

    def connect(self, inputs: Iterable[Entry | None], controls: Iterable[Node]) -> None:
        self.inputs, self.controls = tuple(inputs), tuple(dict.fromkeys(controls))
        for node in self.before():
            node.is_used = True

    def before(self) -> list[Node]:
        return [*(entry.node for entry in self.inputs if entry), *self.controls]

    @property
    def entries(self) -> list[Entry]:
        return [Entry(self, output) for output in range(self.output_count)]

    @property
    def written(self) -> Node | None:
        """The variable that it mutates."""
        is_write = self.operator is not None and self.operator.name == ASSIGN
        return self.inputs[0].node if is_write and self.inputs and self.inputs[0] else None

    def output_names(self, name: str) -> list[str]:
        return list(self.tensor_names or self.declared_names(name))

    def declared_names(self, name: str) -> list[str]:
        return [name] if self.operator is None else self.operator.output_names(name, self.output_count)

    def texts(self) -> dict[str, str]:
        if self.operator is None:
            return self.notes | declaration_text(self.shape, self.dtype)
        return self.notes | {key: attribute_text(attribute) for key, attribute in self.attributes.items()}

    def set_texts(self, texts: dict[str, str]) -> None:
        """Sets all or, if one is wrong, none."""
        kinds = self.operator.attribute_kinds if self.operator else {}
        kinds |= {key: attribute.type for key, attribute in self.attributes.items()}
        attributes, notes, shape, dtype = dict(self.attributes), dict(self.notes), self.shape, self.dtype
        for key, text in texts.items():
            try:
                if not key:
                    raise ValueError("it has no name")
                if key in kinds:
                    attributes[key] = parse_attribute(key, kinds[key], text)
                elif self.operator is None and key in ("shape", "dtype"):
                    shape, dtype = (parse_shape(text), dtype) if key == "shape" else (shape, parse_dtype(text))
                    if self.value is not None:
                        check_fits(self.value, shape, dtype)
                else:
                    notes[key] = text
            except ValueError as reason:
                raise InvalidArgumentError(f"attribute {key!r} of {self.name!r}: {reason}") from None
        self.attributes, self.notes, self.shape, self.dtype = attributes, notes, shape, dtype


@dataclass(eq=False, repr=False)
class Heads:
    """A symbol: the outputs that it stands for."""

    entries: list[Entry]

    def only_node(self, action: str) -> Node:
        nodes = {entry.node for entry in self.entries}
        if len(nodes) != 1:
            raise InvalidArgumentError(f"{action} needs a symbol of one node, and this is a group of {len(nodes)}")
        return nodes.pop()


def walk(entries: Iterable[Entry], skip: Container[Node] = ()) -> list[Node]:
    return post_order((entry.node for entry in entries), Node.before, skip)


def deep_copy(entries: list[Entry]) -> list[Entry]:
    copies: dict[Node, Node] = {}
    for node in walk(entries):
        inputs = tuple(entry and entry._replace(node=copies[entry.node]) for entry in node.inputs)
        copies[node] = replace(node, inputs=inputs, controls=tuple(copies[each] for each in node.controls))
    return [entry._replace(node=copies[entry.node]) for entry in entries]
