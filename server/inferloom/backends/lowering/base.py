"""What a lowering is: one function that describes an operator for every compiling back end."""

from __future__ import annotations

import enum
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import onnx_ir as ir

from inferloom.backends.lowering.launches import Attention, Core, Product, Store
from inferloom.backends.lowering.terms import Term, load
from inferloom.backends.lowering.views import View
from inferloom.graph.facts import dtype_of, input_facts, shape_of
from inferloom.graph.sizes import Size
from inferloom.ops.base import Call
from inferloom.registry import Table


class Kind(enum.Enum):
    """How a lowering is called, and what it may share a launch with."""

    # (call, *terms) -> Term. Any number of these follow one another in a launch.
    POINTWISE = enum.auto()
    # (site) -> Formula, cheap enough that a launch may hold many.
    LIGHT = enum.auto()
    # (site) -> Formula, or a list with one per output. A launch holds at most one.
    HEAVY = enum.auto()
    # (site) -> View, or a list with one per output. It launches whatever it needs itself.
    WHOLE = enum.auto()


class Formula(NamedTuple):
    term: Term
    # The layout that suits the result, slowest axis first.
    order: Sequence[int] | None = None
    core: Product | Attention | None = None


# Gives the packed weights that a key stands for, of a shape and a type. If it has none, a function fills new zeros.
Keep = Callable[[Hashable, Sequence[int], np.dtype, Callable[[np.ndarray], None]], np.ndarray]


def keep_anew(key: Hashable, shape: Sequence[int], dtype: np.dtype, fill: Callable[[np.ndarray], None]) -> np.ndarray:
    fill(array := np.zeros(shape, dtype))
    return array


class Builder(Protocol):
    alignment: int
    # Whether the result being lowered leaves the stage, and so is stored in C order whatever would suit it.
    is_leaving: bool
    keep: Keep

    def view(self, value: ir.Value) -> View: ...

    def appended(self, node: ir.Node) -> tuple[View, Size] | None: ...

    def stored_type(self, value: ir.Value) -> np.dtype: ...

    def operand_type(self, node: ir.Node) -> np.dtype: ...

    def store(self, target: View, term: Term, name: str, core: Core | None = None) -> View: ...

    def sweep(self, name: str, lines: dict[int, Size], steps: dict[int, Size], *stores: Store, **more: Any) -> None: ...


class Site:
    """One node as its lowering sees it. `inputs` are facts, and only those whose `view` is asked for are read."""

    def __init__(self, node: ir.Node, builder: Builder) -> None:
        self.call = Call(node)
        self.inputs: list[Any] = input_facts(node)
        self.shape, self.dtype = shape_of(node.outputs[0]), dtype_of(node.outputs[0])
        # In reduced precision: the type that its result is kept in, and the type that it multiplies, if it does.
        self.stored_type, self.operand_type = builder.stored_type(node.outputs[0]), builder.operand_type(node)
        # Half-precision numbers that are kept in float32 are not to be rounded on the way there.
        self.dtype = max(self.dtype, self.stored_type, key=lambda dtype: dtype.itemsize)
        self.store, self.sweep, self.alignment = builder.store, builder.sweep, builder.alignment
        self.is_leaving = builder.is_leaving
        self.keep, self._node, self._builder = builder.keep, node, builder

    def has(self, slot: int) -> bool:
        return slot < len(self.inputs) and self.inputs[slot] is not None

    def view(self, slot: int) -> View:
        value = self._node.inputs[slot]
        assert value is not None
        return self._builder.view(value)

    def appended(self) -> tuple[View, Size] | None:
        """For a Concat that may append in place: its result, and how much of its first input still has to be copied."""
        return self._builder.appended(self._node)

    def spread(self, slot: int) -> Term:
        """An input, broadcast to the result."""
        return load(self.view(slot).broadcast(self.shape))

    def copy(self, view: View, order: Sequence[int] | None = None, dtype: np.dtype | None = None) -> View:
        return self.store(View.dense(view.dtype if dtype is None else dtype, view.shape, order), load(view), "copy")

    def arranged(self, view: View, order: Sequence[int] | None = None) -> View:
        """Like `copy`, but weights are copied once and for all."""
        if view.buffer.constant is None or not view.is_static or view.array().size > view.buffer.constant.size:
            return self.copy(view, order)
        order = tuple(range(len(view.shape)) if order is None else order)
        key = view.buffer.key and (view.buffer.key, view.shape, view.strides, view.offset, order)
        return View.of(view.array().transpose(order).copy().transpose(np.argsort(order)), key)

    def reshaped(self, view: View, shape: Sequence[Size]) -> View:
        """`view` under another shape, copied if it has to be."""
        result = view.reshaped(tuple(shape)) or self.arranged(view).reshaped(tuple(shape))
        assert result is not None
        return result

    def adjacent(self, view: View, axis: int, dtype: np.dtype) -> View:
        """`view`, or a copy of it, with this type and with neighbours along `axis` next to each other."""
        axis %= len(view.shape)
        if view.is_unit(axis) and view.dtype == dtype:
            return view
        return self.copy(view, [*(each for each in range(len(view.shape)) if each != axis), axis], dtype)


@dataclass(frozen=True)
class Lowering:
    kind: Kind
    function: Callable[..., Any]
    # Given the call and the facts of its inputs: why it cannot be lowered, if it cannot.
    refusal: Callable[..., str | None] = lambda call, *inputs: None
    # Whether its only kernel is a plugin's CUDA source.
    needs_cuda: bool = False


LOWERINGS: Table[Lowering] = Table("lowering")

_Function = TypeVar("_Function", bound=Callable[..., Any])


def lowers(kind: Kind, *names: str, **traits: Any) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        for name in names:
            LOWERINGS.add(name, Lowering(kind, function, **traits))
        return function

    return register


def floats_only(call: Call, x: Any, *others: Any) -> str | None:
    return f"it is compiled for floating-point numbers, not {x.dtype}" if x.dtype.kind in "biu" else None
