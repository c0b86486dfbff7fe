"""Writes new standard nodes as expressions: `out.Where(x > 0, g, 0)`, `g * (1 - y * y)`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from inferloom.graph import sizes
from inferloom.graph.facts import fact
from inferloom.graph.layers import set_layers, tensors_by_name
from inferloom.graph.sizes import Atom, Size
from inferloom.graph.weights import from_numpy
from inferloom.ops.catalogue import OPSET

INDEX, BOOL = np.dtype(np.int64), np.dtype(bool)
_TESTS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")


def _binary(op_type: str, reflected: bool = False) -> Callable[[Expression, Any], Expression]:
    return lambda self, other: self.out.apply(op_type, *((other, self) if reflected else (self, other)))


class Expression:
    """A tensor, old or new. Only an old one knows its `shape` and whether it is `constant`."""

    def __init__(self, out: Emitter, value: ir.Value, dtype: Any = None) -> None:
        self.out, self.value, self.fact = out, value, fact(value)
        self.dtype: Any = self.fact.dtype if dtype is None else dtype

    @property
    def ranked(self) -> Any:
        """Its fact, if that has a shape."""
        if self.fact.shape is None:
            raise ValueError(f"the rank of {self.value.name!r} is not known; give the variables before it a shape")
        return self.fact

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.ranked.shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    __add__, __radd__ = _binary("Add"), _binary("Add", True)
    __sub__, __rsub__ = _binary("Sub"), _binary("Sub", True)
    __mul__, __rmul__ = _binary("Mul"), _binary("Mul", True)
    __truediv__, __rtruediv__ = _binary("Div"), _binary("Div", True)
    __lt__, __le__ = _binary("Less"), _binary("LessOrEqual")
    __gt__, __ge__ = _binary("Greater"), _binary("GreaterOrEqual")
    __and__, __or__ = _binary("And"), _binary("Or")

    def __neg__(self) -> Expression:
        return self.out.apply("Neg", self)

    def to(self, dtype: np.dtype) -> Expression:
        if dtype == self.dtype:
            return self
        return self.out.apply("Cast", self, to=int(ir.DataType.from_numpy(dtype)), dtype=dtype)

    def reshape(self, shape: Sequence[Size]) -> Expression:
        return self.out.apply("Reshape", self, self.out.sizes(shape), allowzero=1)

    def transpose(self, order: Iterable[int]) -> Expression:
        order = list(order)
        return self if order == sorted(order) else self.out.apply("Transpose", self, perm=order)

    def expand(self, shape: Sequence[Size]) -> Expression:
        return self.out.apply("Expand", self, self.out.sizes(shape))

    def sum(self, axes: Iterable[int], keep: bool = True) -> Expression:
        return self.reduce("ReduceSum", axes, keep)

    def mean(self, axes: Iterable[int]) -> Expression:
        return self.reduce("ReduceMean", axes)

    def reduce(self, op_type: str, axes: Iterable[int], keep: bool = True) -> Expression:
        axes = list(axes)
        return self.out.apply(op_type, self, self.out.sizes(axes), keepdims=int(keep)) if axes else self

    def cut(self, axes: Iterable[int], starts: Sequence[Size], ends: Sequence[Size], steps: Any = None) -> Expression:
        lists = [starts, ends, list(axes), *([steps] if steps else [])]
        return self.out.apply("Slice", self, *map(self.out.sizes, lists))

    def pad(self, margins: Sequence[tuple[Size, Size]], fill: Any = None) -> Expression:
        """`margins` are before and after each axis. A negative one removes elements."""
        if all(pair == (0, 0) for pair in margins):
            return self
        amounts = self.out.sizes([pair[side] for side in (0, 1) for pair in margins])
        return self.out.apply("Pad", self, amounts, *([] if fill is None else [self.out.constant(fill, self.dtype)]))


class Emitter:
    """Appends nodes to a graph whose tensors have facts. Their names start with `prefix`."""

    def __init__(self, graph: ir.Graph) -> None:
        self.prefix = ""
        self._graph = graph
        self._count = 0
        values = list(tensors_by_name(graph).values())
        self._taken = {each.name for each in (*values, *graph)}
        self._sizes: dict[Any, Expression] = {}
        # Where each symbol is first seen: as a tensor's dimension, or as one of its elements.
        self._sources: dict[Atom | None, tuple[ir.Value, int, bool]] = {}
        for value in values:
            known = fact(value)
            for axis, size in enumerate(known.shape or ()):
                self._sources.setdefault(sizes.as_symbol(size), (value, axis, False))
            for place, size in enumerate(known.sizes.flat if known.is_read and known.sizes is not None else ()):
                self._sources.setdefault(sizes.as_symbol(size), (value, place, True))

    def __getattr__(self, op_type: str) -> Callable[..., Expression]:
        return functools.partial(self.apply, op_type)

    def old(self, value: ir.Value) -> Expression:
        return Expression(self, value)

    def unused(self, name: str) -> str:
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def apply(self, op_type: str, *inputs: Any, dtype: Any = None, name: str = "", **attributes: Any) -> Expression:
        """Plain numbers take the type of the first tensor, and so does the result unless `dtype` says otherwise."""
        typed = [each.dtype for each in inputs[op_type == "Where" :] if isinstance(each, Expression)]
        like = typed[0] if typed else dtype
        values = [
            each if each is None or isinstance(each, Expression) else self.constant(each, like) for each in inputs
        ]
        self._count += 1
        name = self.unused(name or f"{self.prefix}_{op_type}{self._count}")
        node = ir.node(
            op_type, [None if each is None else each.value for each in values], attributes, version=OPSET, name=name
        )
        node.outputs[0].name = name
        set_layers(node, [name])
        self._graph.append(node)
        return Expression(self, node.outputs[0], BOOL if op_type in _TESTS else like if dtype is None else dtype)

    def constant(self, value: Any, dtype: np.dtype) -> Expression:
        return self.apply("Constant", dtype=dtype, value=from_numpy(np.array(value).astype(dtype)))

    def shape_of(self, x: Expression) -> Expression:
        is_static = x.fact.shape is not None and all(isinstance(size, int) for size in x.shape)
        return self.sizes(x.shape) if is_static else self.apply("Shape", x, dtype=INDEX)

    def filled(self, like: Expression, value: float, dtype: Any = None) -> Expression:
        return self.apply("Expand", self.constant(value, like.dtype if dtype is None else dtype), self.shape_of(like))

    def number(self, size: Size, dtype: np.dtype) -> Expression:
        """A size as a scalar."""
        return self.constant(size, dtype) if isinstance(size, int) else self.sizes([size]).reshape(()).to(dtype)

    def positions(self, count: Size) -> Expression:
        return self.apply("Range", 0, self.number(count, INDEX), 1)

    def sizes(self, items: Sequence[Size]) -> Expression:
        """Sizes as an int64 vector."""
        key = tuple(items)
        if key not in self._sizes:
            if all(isinstance(size, int) for size in key):
                self._sizes[key] = self.constant(key, INDEX)
            elif len(key) > 1:
                self._sizes[key] = self.apply("Concat", *(self.sizes([size]) for size in key), axis=0)
            else:
                self._sizes[key] = self._polynomial(key[0])
        return self._sizes[key]

    def _polynomial(self, size: Any) -> Expression:
        terms = [
            functools.reduce(
                operator.mul, [*map(self._atom, atoms), *[self.sizes([factor])][: factor != 1 or not atoms]]
            )
            for atoms, factor in size.terms.items()
        ]
        return functools.reduce(operator.add, terms)

    def _atom(self, atom: Atom) -> Expression:
        if atom not in self._sizes:
            self._sizes[atom] = self._function(atom) if atom.function else self._symbol(atom)
        return self._sizes[atom]

    def _symbol(self, atom: Atom) -> Expression:
        value, place, is_element = self._sources[atom]
        if is_element:
            return self.old(value).reshape([-1]).cut([0], [place], [place + 1]).to(INDEX)
        return self.apply("Shape", self.old(value), dtype=INDEX, start=place, end=place + 1)

    def _function(self, atom: Atom) -> Expression:
        arguments = [self.sizes([size]) for size in atom.arguments]
        a = arguments[0]
        match atom.function:
            case "floor_divide" if sizes.bounds(atom.arguments[0])[0] >= 0 and sizes.bounds(atom.arguments[1])[0] >= 0:
                return a / self.sizes([sizes.maximum(atom.arguments[1], 1)])
            case "floor_divide":
                b = self.Where(self.Equal(arguments[1], 0), 1, arguments[1])
                return (a - self.Mod(a, b)) / b
            case "is_negative":
                return (a < 0).to(INDEX)
            case "is_zero":
                return self.Equal(a, 0).to(INDEX)
            case "choose":
                return self.Where(a.to(BOOL), *arguments[1:])
            case "minimum" | "maximum":
                return self.apply(atom.function[:3].title(), *arguments)
            case "broadcast":
                return self.Max(*arguments) * self.Min(*arguments, 1)
        raise NotImplementedError(f"the size {atom} cannot be written with ONNX's operators")
