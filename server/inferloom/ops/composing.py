"""Operators that are defined by writing them as other operators, so that every back end has them.

A composition takes a `Writer`, the `Call` and the inputs as `Wire`s, with None for one that is left out. It gives the
result or a list of them, or None if the call is to stay as it is. Asking a wire for what is not known before a request
arrives also leaves the call as it is.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from inferloom.graph.facts import fact
from inferloom.graph.sizes import Shape
from inferloom.graph.weights import from_numpy
from inferloom.ops.base import DependsOnDataError
from inferloom.registry import Table

# The operator set that compositions are written in, whichever one the file uses.
_VERSION = 23
_UNKNOWN = "the type or rank of an input is only known at run time"

COMPOSITIONS: Table[Callable[..., Any]] = Table("composition")

_Function = TypeVar("_Function", bound=Callable[..., Any])


def composes(*names: str) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        for name in names:
            COMPOSITIONS.add(name, function)
        return function

    return register


class Wire:
    """A tensor in a composition. Only the composition's own inputs have a known type and shape."""

    def __init__(self, writer: Writer, value: ir.Value) -> None:
        self._writer, self.value = writer, value

    @property
    def dtype(self) -> np.dtype:
        if (dtype := fact(self.value).dtype) is None:
            raise DependsOnDataError(_UNKNOWN)
        return dtype

    @property
    def shape(self) -> Shape:
        if (shape := fact(self.value).shape) is None:
            raise DependsOnDataError(_UNKNOWN)
        return shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def constant(self) -> np.ndarray:
        if (array := fact(self.value).constant) is None:
            raise DependsOnDataError("an input that must be constant is only known at run time")
        return array

    def __add__(self, other: Any) -> Wire:
        return self._writer.Add(self, other)

    def __sub__(self, other: Any) -> Wire:
        return self._writer.Sub(self, other)

    def __rsub__(self, other: Any) -> Wire:
        return self._writer.Sub(other, self)

    def __mul__(self, other: Any) -> Wire:
        return self._writer.Mul(self, other)

    def __truediv__(self, other: Any) -> Wire:
        return self._writer.Div(self, other)

    def to(self, dtype: Any) -> Wire:
        known = fact(self.value).dtype
        if known is not None and known == dtype:
            return self
        return self._writer.Cast(self, to=ir.DataType.from_numpy(np.dtype(dtype)).value)

    def size(self, axis: int) -> Wire:
        """The length of one axis, as a tensor of one element."""
        return self._writer.Shape(self, start=axis, end=axis + 1 or None)

    def reshaped(self, *parts: Wire | int) -> Wire:
        """Each part is one size or a tensor of several."""
        return self._writer.Reshape(self, self._writer.joined(*parts), allowzero=1)

    def transposed(self, *order: int) -> Wire:
        return self._writer.Transpose(self, perm=list(order))

    def cut(self, axis: int, start: Wire | int, stop: Wire | int = 2**63 - 1, step: int = 1) -> Wire:
        return self._writer.Slice(self, self._writer.joined(start), self._writer.joined(stop), [axis], [step])


class Writer:
    """`writer.Gather(x, [0], axis=1)` writes a node.

    An input may be an array, an int or a list of them (int64), or a float, which takes the type of the last wire beside
    it. An attribute that is None is left out.
    """

    def __init__(self, may_fuse: bool = False) -> None:
        # Whether it may write an internal operator for what ONNX's own could say too.
        self.may_fuse = may_fuse
        self.nodes: list[ir.Node] = []

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        return functools.partial(self.write, op_type)

    def write(
        self, op_type: str, *inputs: Any, outputs: int = 0, domain: str = "", version: int = _VERSION, **attributes: Any
    ) -> Any:
        """Gives the one result, or a list if `outputs` says how many there are."""
        like = next((each for each in reversed(inputs) if isinstance(each, Wire)), None)
        values = [None if each is None else self._wire(each, like).value for each in inputs]
        given = {name: value for name, value in attributes.items() if value is not None}
        node = ir.node(op_type, values, given, domain=domain, version=version, num_outputs=outputs or 1)
        self.nodes.append(node)
        results = [Wire(self, value) for value in node.outputs]
        return results if outputs else results[0]

    def wires(self, values: Iterable[ir.Value | None]) -> list[Any]:
        return [None if value is None else Wire(self, value) for value in values]

    def constant(self, value: Any, dtype: Any = None) -> Wire:
        return self.write("Constant", value=ir.AttrTensor("value", from_numpy(np.asarray(value, dtype))))

    def subgraph(self, inputs: int, body: Callable[..., list[Wire]]) -> ir.Graph:
        """`body` is given the subgraph's inputs, and may also read any wire from outside."""
        outer, self.nodes = self.nodes, []
        formal = [ir.Value() for _ in range(inputs)]
        results = [self.write("Identity", wire).value for wire in body(*self.wires(formal))]
        inner, self.nodes = self.nodes, outer
        return ir.Graph(formal, results, nodes=inner)

    def joined(self, *parts: Wire | int) -> Wire:
        """Sizes and tensors of sizes as one list."""
        lists = [each if isinstance(each, Wire) else self.constant([each], np.int64) for each in parts]
        return lists[0] if len(lists) == 1 else self.write("Concat", *lists, axis=0)

    def positions(self, length: Wire) -> Wire:
        """0, 1, 2 and so on, as many as the one element of `length` says."""
        return self.write("Range", 0, self.write("Squeeze", length, [0]), 1)

    def _wire(self, given: Any, like: Wire | None) -> Wire:
        if isinstance(given, Wire):
            return given
        if isinstance(given, np.ndarray | np.generic):
            return self.constant(given)
        if isinstance(given, float):
            return self.write("CastLike", self.constant(given, np.float64), like)
        return self.constant(given, np.int64)
