"""Symbols and graphs as Python sees them, the same in process and in a server's workspace.

Each holds a handle, and the `calls` that understand it: `inferloom.symbol.calls.Calls`, or a stream to a server.
"""

from __future__ import annotations

import contextlib
import functools
import json
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from inferloom_client.arrays import to_array
from inferloom_client.operators import OperatorInfo
from inferloom_client.symbol_text import to_json, to_text, with_type


def _sugar(op: str, reflected: bool = False) -> Callable[[Symbol, Any], Symbol]:
    return lambda self, other: self._builder.op[op](*((other, self) if reflected else (self, other)))


class Symbol:
    """A list of outputs of a network that is being built. Symbols share their nodes, and are not thread-safe."""

    # So that `array * symbol` comes here, and is not tried on each of the array's elements.
    __array_ufunc__ = None

    def __init__(self, builder: Builder, handle: Any) -> None:
        self._builder, self._calls, self._handle = builder, builder._calls, handle

    def compose(self, /, *inputs: Any, name: str = "", **named: Any) -> Symbol:
        """Give an atomic symbol its inputs, or replace a composed one's variables by name. It changes, and is returned.

        Numbers, lists and arrays become constants of the type that is needed. None leaves an input out.
        """
        if inputs and named:
            raise self._calls.invalid("inputs are all positional or all keywords")
        symbols = [None if each is None else self._builder._operand(each) for each in inputs or named.values()]
        arguments = [None if each is None else each._handle for each in symbols]
        self._calls.compose(symbol=self._handle, name=self._builder._name(name), arguments=arguments, keys=list(named))
        return self

    def __call__(self, /, *inputs: Any, name: str = "", **named: Any) -> Symbol:
        """`compose` on a copy."""
        return self.copy().compose(*inputs, name=name, **named)

    def add_control_deps(self, dependencies: Symbol | Iterable[Symbol]) -> None:
        """They run before this symbol's node, whether or not anything reads them."""
        self._calls.add_control_deps(symbol=self._handle, dependencies=self._builder.group(dependencies)._handle)

    def copy(self) -> Symbol:
        """A symbol with nodes of its own. Weights are shared, since nothing changes them."""
        return self._new(self._calls.copy_symbol(symbol=self._handle))

    def attr(self, key: str) -> str | None:
        """An attribute as text, or None. `name` and `op_name` are the node's own."""
        return self._calls.get_attr(symbol=self._handle, key=key)

    def set_attrs(self, /, **attrs: Any) -> None:
        """Set the operator's attributes, or any others, such as `device`. Every symbol with this node sees them."""
        self._calls.set_attrs(symbol=self._handle, attrs=self._builder._texts(attrs))

    def list_attrs(self, recursive: bool = False) -> dict[str, str]:
        """The node's attributes. With `recursive`, those of every node, under `node$key`."""
        return dict(sorted(self._calls.list_attrs(symbol=self._handle, recursive=recursive).items()))

    def list_input_names(self, kind: str = "all") -> list[str]:
        """The variables: `all`, `read_only`, `mutated`, or `required`, which are those that have no value."""
        return self._calls.list_input_names(symbol=self._handle, kind=kind)

    def list_input_variables(self, kind: str = "all") -> list[Symbol]:
        return [self._new(each) for each in self._calls.list_input_variables(symbol=self._handle, kind=kind)]

    def list_output_names(self) -> list[str]:
        return self._calls.list_output_names(symbol=self._handle)

    def internals(self) -> Symbol:
        """Every variable and every operator's outputs. Pick one by name to cut the network there."""
        return self._new(self._calls.get_internals(symbol=self._handle))

    def children(self) -> Symbol:
        return self._new(self._calls.get_children(symbol=self._handle))

    def output(self, which: int | str) -> Symbol:
        """One output, by its index or its name."""
        if isinstance(which, str):
            return self._new(self._calls.find_output(symbol=self._handle, name=which))
        if not isinstance(which, int | np.integer) or abs(which) >= 2**63:
            raise self._calls.invalid(f"an output is picked by its index or name, not {which!r}; op.Slice cuts tensors")
        return self._new(self._calls.get_output(symbol=self._handle, index=operator.index(which)))

    __getitem__ = output

    def __len__(self) -> int:
        return self._calls.count_outputs(symbol=self._handle)

    def __iter__(self) -> Iterator[Symbol]:
        return map(self.output, range(len(self)))

    def to_onnx(self, weights: Mapping[str, Any] | None = None, output_names: Sequence[str] | None = None) -> Any:
        """A ModelProto, or from a server its bytes. Variables with no value, here or of their own, are its inputs."""
        return self._calls.to_onnx(symbol=self._handle, **self._builder._export(weights, output_names))

    def to_json(self) -> str:
        return Graph(self).apply_passes(["SaveJSON"]).attr("json")

    def __str__(self) -> str:
        return self._calls.print_symbol(symbol=self._handle)

    def __bool__(self) -> bool:
        raise TypeError("a symbol has no value yet; op.Where chooses between tensors")

    __add__, __radd__ = _sugar("Add"), _sugar("Add", True)
    __sub__, __rsub__ = _sugar("Sub"), _sugar("Sub", True)
    __mul__, __rmul__ = _sugar("Mul"), _sugar("Mul", True)
    __truediv__, __rtruediv__ = _sugar("Div"), _sugar("Div", True)
    __pow__, __rpow__ = _sugar("Pow"), _sugar("Pow", True)
    __matmul__, __rmatmul__ = _sugar("MatMul"), _sugar("MatMul", True)
    __lt__, __le__ = _sugar("Less"), _sugar("LessOrEqual")
    __gt__, __ge__ = _sugar("Greater"), _sugar("GreaterOrEqual")

    def __neg__(self) -> Symbol:
        return self._builder.op.Neg(self)

    def __abs__(self) -> Symbol:
        return self._builder.op.Abs(self)

    def _new(self, handle: Any) -> Symbol:
        return Symbol(self._builder, handle)


class Graph:
    """A symbol's outputs, with attributes that passes read and write."""

    def __init__(self, symbol: Symbol) -> None:
        self._builder, self._calls = symbol._builder, symbol._calls
        self._handle = self._calls.create_graph(symbol=symbol._handle)

    @property
    def symbol(self) -> Symbol:
        return Symbol(self._builder, self._calls.get_graph_symbol(graph=self._handle))

    def attr(self, key: str) -> Any:
        """An attribute's value, or None."""
        text = self.json_attr(key)
        return None if text is None else json.loads(text)[1]

    def set_attr(self, key: str, value: Any) -> None:
        """`value` is anything that JSON holds, or symbols, whose outputs are kept as a list of entries."""
        if isinstance(value, Symbol) or (isinstance(value, list | tuple) and any(isinstance(v, Symbol) for v in value)):
            self._calls.set_entries_attr(graph=self._handle, key=key, symbol=self._builder.group(value)._handle)
            return
        with self._builder._explaining(f"graph attribute {key!r}"):
            text = json.dumps(with_type(json.loads(to_json(value))))
        self.set_json_attr(key, text)

    def json_attr(self, key: str) -> str | None:
        """An attribute as the text `[type name, value]`, or None."""
        return self._calls.get_json_attr(graph=self._handle, key=key)

    def set_json_attr(self, key: str, text: str) -> None:
        self._calls.set_json_attr(graph=self._handle, key=key, json=text)

    def apply_passes(self, names: str | Iterable[str]) -> Graph:
        """A new graph. This one stays as it is."""
        result = object.__new__(Graph)
        result._builder, result._calls = self._builder, self._calls
        result._handle = self._calls.apply_passes(graph=self._handle, passes=_listed(names))
        return result


class Operators:
    """`op.Gemm(x, name="fc", transB=1)` makes an atomic symbol and composes it. So does `op["inferloom.Assign"](...)`.

    Keywords are attributes or inputs. `outputs` is how many results it has, and `attrs` are the user's own attributes.
    """

    def __init__(self, builder: Builder) -> None:
        self._builder = builder

    def __getattr__(self, op: str) -> Callable[..., Symbol]:
        if op.startswith("_"):
            raise AttributeError(op)
        return self[op]

    def __getitem__(self, op: str) -> Callable[..., Symbol]:
        info = self._builder.operator_info(op)
        function = functools.partial(self._apply, info)
        function.__doc__ = info.description
        return function

    def __dir__(self) -> list[str]:
        return [name for name in self._builder.list_operators(aliases=True) if name.isidentifier()]

    def _apply(
        self, info: OperatorInfo, /, *inputs: Any, name: str = "", outputs: int = 0, attrs: Any = None, **given: Any
    ) -> Symbol:
        slots = {each.name: slot for slot, each in enumerate(info.inputs) if not each.variadic}
        named = {key: given.pop(key) for key in list(given) if key in slots or isinstance(given[key], Symbol)}
        symbol = self._builder.atomic(info.name, outputs=outputs, **given)
        if attrs:
            symbol.set_attrs(**attrs)
        positional = list(inputs)
        # `ReduceSum(x, axes=[1])`: a constant may be named like an attribute, as older operator sets had it.
        for key in [key for key, value in named.items() if inputs and not isinstance(value, Symbol)]:
            if slots[key] >= len(inputs):
                positional += [None] * (slots[key] + 1 - len(positional))
                positional[slots[key]] = named.pop(key)
        return symbol.compose(*positional, name=name, **named)


class Builder:
    """Where symbols start."""

    Graph = Graph

    def __init__(self, calls: Any) -> None:
        self._calls = calls
        self._operators: dict[str, OperatorInfo] = {}
        self.op = Operators(self)

    def list_operators(self, aliases: bool = False) -> list[str]:
        """Each operator once, or with `aliases` under all its names."""
        return self._calls.list_operators(aliases=aliases)

    def operator_info(self, name: str) -> OperatorInfo:
        if name not in self._operators:
            self._operators[name] = self._calls.describe_operator(name=name)
        return self._operators[name]

    def list_passes(self) -> list[str]:
        return self._calls.list_passes()

    def variable(self, name: str, shape: Any = None, dtype: Any = None, value: Any = None, **attrs: Any) -> Symbol:
        """An input, or with a `value` a weight. A size in `shape` may be a name, or None."""
        texts = self._texts({"shape": shape, "dtype": dtype, **attrs})
        array = None if value is None else self._array(value, f"the value of {name!r}", dtype is None)
        return Symbol(self, self._calls.create_variable(name=self._name(name), attrs=texts, value=array))

    def constant(self, value: Any, dtype: Any = None, name: str = "") -> Symbol:
        """A tensor of a fixed type. Python's floats are float32 unless `dtype` says otherwise."""
        array = self._array(value, "the constant", dtype is None)
        with self._explaining("the constant"):
            array = to_array(array, None if dtype is None else np.dtype(object if dtype in (str, "string") else dtype))
        return Symbol(self, self._calls.create_constant(value=array, name=self._name(name), literal=False))

    def atomic(self, op: str, /, outputs: int = 0, **attrs: Any) -> Symbol:
        """An operator with its attributes and no inputs yet. It has only its required outputs unless told more."""
        if not isinstance(outputs, int) or not 0 <= outputs < 2**31:
            raise self._calls.invalid(f"outputs is {outputs!r}; expected how many there are")
        return Symbol(self, self._calls.create_atomic(op=op, attrs=self._texts(attrs), outputs=outputs))

    def group(self, symbols: Symbol | Iterable[Symbol]) -> Symbol:
        """One symbol with all their outputs."""
        listed = [self._own(each) for each in ([symbols] if isinstance(symbols, Symbol) else symbols)]
        return Symbol(self, self._calls.create_group(symbols=[each._handle for each in listed]))

    def gradient(self, ys: Symbol | Iterable[Symbol], xs: Symbol | Iterable[Symbol], seeds: Any = None) -> list[Symbol]:
        """For each x, the gradient of the sum of every y times its seed. Seeds are ones unless they are given."""
        graph = Graph(outputs := self.group(ys))
        graph.set_attr("grad_ys", outputs)
        graph.set_attr("grad_xs", self.group(xs))
        if seeds is not None:
            listed = seeds if isinstance(seeds, list | tuple) else [seeds]
            graph.set_attr("grad_ys_out_grad", self.group([self._operand(each) for each in listed]))
        return list(graph.apply_passes(["Gradient"]).symbol)

    def from_onnx(self, source: Any) -> Symbol:
        """The outputs of a model given as a path, bytes or a ModelProto. Its weights are variables with values."""
        return Symbol(self, self._calls.from_onnx(model=source))

    def from_json(self, text: str | bytes) -> Symbol:
        graph = Graph(self.group([]))
        graph.set_attr("json", text)
        return graph.apply_passes(["LoadJSON"]).symbol

    def _own(self, symbol: Any) -> Symbol:
        if not isinstance(symbol, Symbol):
            raise self._calls.invalid(f"expected a symbol, not a {type(symbol).__name__}")
        if symbol._calls is not self._calls:
            raise self._calls.invalid(
                "a symbol belongs to the process or the workspace that made it, and this is another"
            )
        return symbol

    def _operand(self, value: Any) -> Symbol:
        if isinstance(value, Symbol):
            return self._own(value)
        if isinstance(value, list | tuple) and any(isinstance(each, Symbol) for each in value):
            raise self._calls.invalid("an input is a list of symbols; pass them one by one, as in op.Concat(*parts)")
        array = self._array(value, "an input", False)
        return Symbol(self, self._calls.create_constant(value=array, name="", literal=True))

    def _array(self, value: Any, what: str, narrows: bool) -> np.ndarray:
        with self._explaining(what):
            array = to_array(value, None)
            is_plain = array.dtype == np.float64 and isinstance(value, float | list | tuple)
            return to_array(array, np.dtype(np.float32)) if narrows and is_plain else array

    def _name(self, name: Any) -> str:
        if not isinstance(name, str):
            raise self._calls.invalid(f"a name is a string, not a {type(name).__name__}")
        return name

    def _texts(self, attrs: Mapping[str, Any]) -> dict[str, str]:
        texts = {}
        for key, value in attrs.items():
            with self._explaining(f"attribute {key!r}"):
                if value is not None:
                    texts[key] = to_text(value)
        return texts

    def _export(self, weights: Mapping[str, Any] | None, output_names: Sequence[str] | None) -> dict[str, Any]:
        arrays = {name: self._array(value, f"weight {name!r}", False) for name, value in (weights or {}).items()}
        return {"weights": arrays, "output_names": _listed(output_names or [])}

    @contextlib.contextmanager
    def _explaining(self, what: str) -> Iterator[None]:
        try:
            yield
        except (ValueError, TypeError) as reason:
            raise self._calls.invalid(f"{what}: {reason}") from None


def _listed(names: str | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
