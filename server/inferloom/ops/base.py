"""The shape of an operator's definition.

Both functions of an operator take a `Call` and then the inputs, with None for one that is left out. Helpers that
only ask for `.shape`, `call.integers` and `call.sizes` work on arrays and on facts alike, so an operator's arguments
are interpreted in one place for the NumPy function, the shape rule and the lowering.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import onnx
import onnx_ir as ir

from inferloom.graph import sizes
from inferloom.graph.facts import MOST_SIZES, Fact, Guard, explain
from inferloom.graph.layers import label
from inferloom.graph.sizes import Shape, Size
from inferloom.graph.weights import to_numpy
from inferloom.registry import Table, remembered

# The operators that passes put in place of the user's layers.
INTERNAL = "inferloom.internal"

# An array, or a fact whose rank is known.
Tensor = Any
_Prepared = TypeVar("_Prepared")


class DependsOnDataError(Exception):
    """A shape rule needs the value of an input that is only known at run time."""


@dataclass(frozen=True)
class Operator:
    compute: Callable[..., Any]
    # Gives one shape, or a list with one per output. It is called only when the rank of every input is known.
    shapes: Callable[..., Shape | list[Shape]]
    # Gives the elements of a small integer result as sizes, or None if they do not follow from its inputs.
    on_sizes: Callable[..., Any] | None = None
    # Whether this definition covers a call. The onnx package's own implementation takes the rest.
    covers: Callable[[Call], bool] = lambda call: True
    # Whether each result depends on one element of each input, whatever order the axes are in.
    is_pointwise: bool = False
    # Gives a fact for each result from facts that may say little, where the onnx package cannot. It may give None.
    facts: Callable[..., list[Fact] | None] | None = None
    # Why `compute` may not be called, for an operator that has only kernels.
    refusal: str = ""


OPERATORS: Table[Operator] = Table("operator")


def define(name: str, *parts: Any, **traits: Any) -> None:
    OPERATORS.add(name, Operator(*parts, **traits))


def qualified_name(node: ir.Node) -> str:
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def operator_for(call: Call) -> Operator | None:
    operator = OPERATORS.get(call.name)
    return operator if operator and (call.version >= 7 or _is_current(call)) and operator.covers(call) else None


def _is_current(call: Call) -> bool:
    """Before operator set 7, broadcasting and several attributes meant something else. The rest did not change."""
    later = None if call.domain else schema_for(call.name, 7, "")
    return bool(call.domain) or (later is not None and later.since_version <= call.version)


def is_random(node: ir.Node) -> bool:
    """Whether two runs of `node` on the same inputs may differ."""
    if node.op_type != "Dropout":
        return node.op_type.startswith("Random") or node.op_type in ("Bernoulli", "Multinomial")
    training = node.inputs[2] if len(node.inputs) > 2 else None
    if training is None:
        return False
    switch = ir.convenience.get_const_tensor(training)
    return switch is None or bool(switch.numpy().any())


@remembered
def schema_for(op_type: str, version: int, domain: str) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, version, domain)
    except (onnx.defs.SchemaError, TypeError):
        return None


class Call:
    """One node's attributes, defaults included. Conditions that are not yet decided are appended to `guards`."""

    def __init__(self, node: ir.Node, guards: list[Guard] | None = None) -> None:
        self.name, self.domain, self.version = qualified_name(node), node.domain, node.version or 0
        self.label = label(node)
        self.output_count = len(node.outputs)
        self.wanted = [bool(value.uses()) or value.is_graph_output() for value in node.outputs]
        self.schema = schema_for(node.op_type, self.version, node.domain)
        self.attributes = {name: _plain(attribute) for name, attribute in node.attributes.items()}
        self._guards = guards
        self.is_random = is_random(node)
        # What one request may use.
        self.max_bytes = sys.maxsize
        self._prepared: dict[Callable[[Call], Any], Any] = {}

    def get(self, name: str, default: Any = None) -> Any:
        if name in self.attributes:
            return self.attributes[name]
        return _defaults(self.schema).get(name, default) if self.schema else default

    __getitem__ = get

    def prepared(self, make: Callable[[Call], _Prepared]) -> _Prepared:
        """What `make` builds from the attributes, such as a vocabulary. It is kept for later runs."""
        if make not in self._prepared:
            self._prepared[make] = make(self)
        return self._prepared[make]

    def reserve(self, count: int) -> None:
        """Before a result of so many bytes is made."""
        if count > self.max_bytes:
            raise MemoryError(f"it needs {count:,} bytes, and one request may use {self.max_bytes:,}")

    @functools.cached_property
    def generator(self) -> np.random.Generator:
        """Thread-safe. With a `seed` it draws what NumPy's legacy seeding does, which never changes."""
        if self["seed"] is None:
            return np.random.default_rng()
        bits: Any = np.random.MT19937()
        bits.state = np.random.RandomState(int(self["seed"]) % 2**32).get_state(legacy=False)
        return np.random.Generator(bits)

    def require(self, condition: Size, message: str, *details: Size | Sequence[Size]) -> None:
        """The call is invalid unless `condition` holds. Each `{}` in `message` shows a size or a shape."""
        if condition == 0:
            raise ValueError(explain(message, details))
        if condition != 1 and self._guards is not None:
            self._guards.append(Guard(condition, self.label, message, details))

    def assume(self, condition: Size) -> None:
        """The rule's answer is right only if `condition` holds. Other requests take the unoptimised plan."""
        if condition == 0:
            raise DependsOnDataError("its arguments are a special case")
        if condition != 1 and self._guards is not None:
            self._guards.append(Guard(condition, self.label))

    def integers(self, tensor: Tensor, attribute: str = "") -> Any:
        """The list held by an input that must be constant, or by the attribute that older operator sets use."""
        if tensor is None:
            return self.get(attribute)
        array = tensor.constant if isinstance(tensor, Fact) else tensor
        if array is None:
            if tensor.shape == (0,):
                return []
            raise DependsOnDataError(f"its {attribute or 'arguments'} are only known at run time")
        return [int(item) for item in array.flat]

    def sizes(self, tensor: Tensor, attribute: str = "") -> Any:
        """Like `integers`, but elements that are not constant become sizes, and so join the key of a binding."""
        if not isinstance(tensor, Fact) or tensor.constant is not None:
            return self.integers(tensor, attribute)
        if tensor.sizes is None:
            shape: Any = tensor.shape
            count = sizes.product(shape)
            if not isinstance(count, int) or count > MOST_SIZES or tensor.dtype is None or tensor.dtype.kind != "i":
                raise DependsOnDataError("the shape of its result depends on data")
            known = [None] * count if tensor.some_sizes is None else tensor.some_sizes.flat
            read = [sizes.symbol(signed=True) if size is None else size for size in known]
            tensor.sizes = np.array(read, dtype=object).reshape(shape)
            tensor.is_read = True
        return list(tensor.sizes.flat)

    def axis(self, axis: int, rank: int) -> int:
        self.require(int(-rank <= axis < rank), "axis {} is out of range for rank {}", axis, rank)
        return axis % rank

    def axes(self, axes: Sequence[int], rank: int) -> list[int]:
        result = [self.axis(axis, rank) for axis in axes]
        self.require(int(len(set(result)) == len(result)), "the axes {} repeat", axes)
        return result

    def broadcast(self, *shapes: Shape) -> Shape:
        result: Shape = ()
        for shape in shapes:
            rank = max(len(result), len(shape))
            pairs = list(zip(*((1,) * (rank - len(each)) + tuple(each) for each in (result, shape)), strict=True))
            for a, b in (pair for pair in pairs if pair[0] != pair[1] and 1 not in pair):
                fits = sizes.either(sizes.equal(a, b), sizes.either(sizes.equal(a, 1), sizes.equal(b, 1)))
                self.require(fits, "shapes {} and {} do not broadcast", result, shape)
            result = tuple(sizes.broadcast(a, b) for a, b in pairs)
        return result

    def broadcast_to(self, shape: Shape, target: Shape) -> None:
        message = "shape {} does not broadcast to {}"
        self.require(int(len(shape) <= len(target)), message, shape, target)
        for size, wanted in zip(reversed(shape), reversed(target), strict=False):
            self.require(sizes.either(sizes.equal(size, wanted), sizes.equal(size, 1)), message, shape, target)

    def same(self, shape: Sequence[Size], expected: Sequence[Size], message: str, *details: Any) -> None:
        self.require(int(len(shape) == len(expected)), message, *details)
        for a, b in zip(shape, expected, strict=True):
            self.require(sizes.equal(a, b), message, *details)


def elements(tensor: Fact | None) -> np.ndarray | None:
    """The elements of a small integer or boolean tensor as an object array of sizes, if they are known."""
    if tensor is None:
        return None
    if tensor.constant is not None and tensor.constant.size <= MOST_SIZES and tensor.constant.dtype.kind in "ib":
        return tensor.constant.astype(np.int64).astype(object)
    return tensor.sizes


def moving_sizes(compute: Callable[..., Any]) -> Callable[..., Any]:
    """`on_sizes` for an operator that only rearranges its first input."""

    def on_sizes(call: Call, data: Fact, *arguments: Fact | None) -> Any:
        if data.sizes is None or any(each is not None and each.constant is None for each in arguments):
            return None
        return compute(call, data.sizes, *(each and each.constant for each in arguments))

    return on_sizes


def widened(array: np.ndarray) -> np.ndarray:
    """Half-precision numbers as float32, which is what they are computed in."""
    return array.astype(np.float32) if array.dtype.name in ("float16", "bfloat16") else array


def lowest(dtype: np.dtype) -> Any:
    return np.iinfo(dtype).min if dtype.kind in "iu" else False if dtype.kind == "b" else -np.inf


def highest(dtype: np.dtype) -> Any:
    return np.iinfo(dtype).max if dtype.kind in "iu" else True if dtype.kind == "b" else np.inf


def _plain(attribute: ir.Attr) -> Any:
    if attribute.type == ir.AttributeType.TENSOR:
        return to_numpy(attribute.value)
    return list(attribute.value) if isinstance(attribute.value, tuple) else attribute.value


@functools.cache
def _defaults(schema: onnx.defs.OpSchema) -> dict[str, Any]:
    given = {name: each.default_value for name, each in schema.attributes.items() if each.default_value.type}
    return {name: _plain(ir.serde.deserialize_attribute(value)) for name, value in given.items()}
