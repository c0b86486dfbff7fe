"""What is known about a tensor before a request arrives, and the conditions on which that knowledge rests."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from inferloom.graph.sizes import Atom, Known, Shape, Size, evaluate, symbol, symbols_of

# Integer tensors up to this many elements are followed element by element, since they may hold a shape.
MOST_SIZES = 64


class Contents(NamedTuple):
    """What a "sequence" or an "optional" holds."""

    kind: str
    element: Fact
    is_empty: bool = False


@dataclass(eq=False)
class Fact:
    """A tensor's type and shape. None stands for an unknown rank, and for the type of what may not be a tensor."""

    dtype: np.dtype | None = None
    shape: Shape | None = None
    constant: np.ndarray | None = None
    # The elements as an object array of sizes, where they follow from shapes.
    sizes: np.ndarray | None = None
    # Whether `sizes` are symbols that take their values from this very tensor, once it has been computed.
    is_read: bool = False
    # Where only some elements follow from shapes: those as sizes, and None for the rest.
    some_sizes: np.ndarray | None = None
    contents: Contents | None = None

    @staticmethod
    def of(array: np.ndarray) -> Fact:
        return Fact(array.dtype, array.shape, array)

    def detached(self) -> Fact:
        """The same knowledge with symbols of its own, for use in another graph."""
        if self.shape is None:
            return Fact(self.dtype, contents=self.contents)
        fresh = {size: size if isinstance(size, int) else symbol() for size in self.shape}
        return Fact(self.dtype, tuple(fresh[size] for size in self.shape), self.constant)

    def merged(self, other: Fact) -> Fact:
        """What holds for a value that may be either. Each size that is not static gets a new symbol."""
        a, b = self.contents, other.contents
        if a and b and a.kind == b.kind:
            filled = [each.element for each in (a, b) if not each.is_empty] or [a.element]
            return Fact(contents=Contents(a.kind, filled[0].merged(filled[-1]), a.is_empty and b.is_empty))
        if self.dtype is None or str(self.dtype) != str(other.dtype):
            return Fact()
        if self.shape is None or other.shape is None or len(self.shape) != len(other.shape):
            return Fact(self.dtype)
        pairs = zip(self.shape, other.shape, strict=True)
        return Fact(self.dtype, tuple(x if isinstance(x, int) and x == y else symbol() for x, y in pairs))

    @property
    def outline(self) -> tuple[Any, ...]:
        """Equal for facts that agree in type, rank and static sizes."""
        shape = None if self.shape is None else [size if isinstance(size, int) else None for size in self.shape]
        return str(self.dtype), shape, self.contents and (self.contents.is_empty, self.contents.element.outline)


@dataclass(frozen=True)
class Guard:
    """A condition on sizes, checked before anything that relies on it runs.

    With a `message`, a request that breaks it is invalid. Without one, the request is valid but the optimised plan
    does not cover it.
    """

    condition: Size
    layer: str
    message: str = ""
    details: tuple[Any, ...] = ()


def fact(value: ir.Value) -> Fact:
    return value.meta.get("fact") or Fact()


def input_facts(node: ir.Node) -> list[Any]:
    """With None for an input that is left out."""
    return [None if value is None else fact(value) for value in node.inputs]


def set_fact(value: ir.Value, known: Fact) -> None:
    value.meta["fact"] = known


def shape_of(value: ir.Value) -> Shape:
    """The shape of a value whose rank is known."""
    shape = fact(value).shape
    assert shape is not None, f"{value.name} has no known rank"
    return shape


def dtype_of(value: ir.Value) -> np.dtype:
    """The type of a value that is known to be a tensor."""
    dtype = fact(value).dtype
    assert dtype is not None, f"{value.name} has no known type"
    return dtype


def symbols_in(values: Iterable[ir.Value | None]) -> frozenset[Atom]:
    """Those of their shapes, and of their elements where these are sizes."""
    facts = [fact(value) for value in values if value is not None]
    return symbols_of(
        size for each in facts for size in (*(each.shape or ()), *(() if each.sizes is None else each.sizes.flat))
    )


def declared(values: list[ir.Value], untied: Collection[str] = ()) -> list[Fact]:
    """What a file declares about its inputs. Dimensions of one name share a symbol, unless that name is `untied`."""
    named: dict[str, Size] = {}

    def size(dimension: int | ir.SymbolicDim) -> Size:
        if isinstance(dimension, int):
            return dimension if dimension >= 0 else symbol()
        if (name := dimension.value or "") in untied:
            return symbol(name)
        # Some exporters write these for every unknown dimension, with no claim that they are equal.
        return symbol() if not name or name in ("?", "-1", "None") else named.setdefault(name, symbol(name))

    return [
        Fact(
            value.type.dtype.numpy() if isinstance(value.type, ir.TensorType) else None,
            None if value.shape is None else tuple(size(dimension) for dimension in value.shape),
        )
        for value in values
    ]


def explain(message: str, details: tuple[Any, ...], known: Known | None = None) -> str:
    """Fill a guard's message with its sizes and shapes, as numbers where `known` decides them."""

    def show(detail: Any) -> str:
        if isinstance(detail, tuple | list):
            return f"[{', '.join(show(size) for size in detail)}]"
        return str(evaluate(detail, known) if known and symbols_of([detail]) <= known.keys() else detail)

    return message.format(*(show(detail) for detail in details))
