"""Turns a plugin's account of an operator into an ONNX schema and a definition like those that are built in."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx.defs import OpSchema

from inferloom.errors import InvalidArgumentError
from inferloom.graph import sizes
from inferloom.graph.facts import Fact
from inferloom.graph.sizes import Expression, Shape, Size
from inferloom.ops import base
from inferloom.ops.pointwise import PLAIN_TYPES

FLOATS = ("float32", "float64", "float16", "bfloat16")

# The names of tensors, or a mapping from each name to a type of its own or to None for the operator's type.
Slots = Sequence[str] | Mapping[str, str | None]

_NAME = re.compile(r"[A-Za-z_][\w-]*(\.[A-Za-z_][\w-]*)*\.[A-Za-z_]\w*", re.ASCII)
_RESERVED = re.compile(r"(ai\.onnx|inferloom)\.")
_Kind = OpSchema.AttrType
_REQUIRED: dict[Any, Any] = {
    int: _Kind.INT,
    float: _Kind.FLOAT,
    str: _Kind.STRING,
    list[int]: _Kind.INTS,
    list[float]: _Kind.FLOATS,
    list[str]: _Kind.STRINGS,
}


@dataclass(frozen=True, eq=False)
class TensorInfo:
    """What is known of a tensor before a request arrives; None is not known.

    A size is an int, or an expression of the request's sizes that takes `+`, `-`, `*` and `//`.
    """

    dtype: np.dtype | None
    shape: tuple[Any, ...] | None
    constant: np.ndarray | None = None


class Call:
    """One use of an operator. `call[name]` is an attribute, or its default."""

    def __init__(self, call: base.Call) -> None:
        self._call = call

    def __getitem__(self, name: str) -> Any:
        if self._call.schema is None or name not in self._call.schema.attributes:
            raise KeyError(f"{self._call.name} has no attribute {name!r}")
        return self._call[name]

    def require_equal(self, a: Size | Sequence[Size], b: Size | Sequence[Size], message: str) -> None:
        """Refuse the layer, or each request, for which two sizes or shapes differ. `message` may show both by `{}`."""
        first, second = (each if isinstance(each, Sequence) else [each] for each in (a, b))
        message.format(a, b)  # A bad message is to fail now, and not when a request needs it.
        self._call.same(first, second, message, a, b)

    def broadcast(self, *shapes: Sequence[Size]) -> Shape:
        """The shape that these broadcast to, as in NumPy."""
        return self._call.broadcast(*map(tuple, shapes))


def split_name(name: str) -> tuple[str, str]:
    """The domain and the operator."""
    if not isinstance(name, str) or not _NAME.fullmatch(name) or _RESERVED.match(name):
        raise InvalidArgumentError(f"an operator is named by a domain of its own, as in 'example.Scale', not {name!r}")
    domain, _, op_type = name.rpartition(".")
    return domain, op_type


class Definition:
    """Checks its arguments, and whatever the plugin's functions give."""

    def __init__(
        self,
        name: str,
        doc: str,
        inputs: Slots,
        optional_inputs: Slots,
        outputs: Slots,
        attributes: Mapping[str, Any] | None,
        types: Sequence[str],
        shapes: Callable[..., Any],
    ) -> None:
        domain, op_type = split_name(name)
        self.name, self._shapes, self._allowed = name, shapes, list(_slots(types))
        required, optional, self._outputs = _slots(inputs), _slots(optional_inputs), _slots(outputs)
        self._inputs = required | optional
        if None not in required.values() or not self._outputs or not callable(shapes):
            raise InvalidArgumentError(f"{name} needs an input of the operator's type, an output, and a shape rule")
        self._typical = list(required.values()).index(None)
        self.attributes = [_attribute(key, value) for key, value in (attributes or {}).items()]

        def formal(slots: Mapping[str, str | None], option: Any = OpSchema.FormalParameterOption.Single) -> list[Any]:
            typed = {key: _type(dtype) if dtype else "T" for key, dtype in slots.items()}
            return [OpSchema.FormalParameter(key, each, param_option=option) for key, each in typed.items()]

        self.schema = OpSchema(
            op_type,
            domain,
            1,
            doc,
            inputs=formal(required) + formal(optional, OpSchema.FormalParameterOption.Optional),
            outputs=formal(self._outputs),
            type_constraints=[("T", [_type(each) for each in self._allowed], "")],
            attributes=self.attributes,
        )

    def operator(self, compute: Callable[..., Any] | None) -> base.Operator:
        def run(call: base.Call, *arrays: np.ndarray | None) -> list[np.ndarray]:
            assert compute is not None
            self._check_types(arrays)
            expected = self.results(call, *arrays)
            results = compute(Call(call), *map(read_only, self.filled(arrays)))
            results = list(results) if len(self._outputs) > 1 else [results]
            for slot, result, wanted in zip(self._outputs, results, expected, strict=True):
                if np.shape(result) != wanted.shape:
                    shown = list(np.shape(result)), list(wanted.shape or ())
                    raise ValueError("its plugin gave {!r} the shape {}; its shape rule says {}".format(slot, *shown))
            pairs = zip(results, expected, strict=True)
            return [np.asarray(result).astype(each.dtype, casting="same_kind", copy=False) for result, each in pairs]

        refusal = "" if compute else f"{self.name} has only a CUDA kernel"
        return base.Operator(run, self.shapes, facts=self._outline, refusal=refusal)

    def shapes(self, call: base.Call, *inputs: base.Tensor) -> list[Shape]:
        infos = [None if each is None else TensorInfo(each.dtype, each.shape) for each in self.filled(inputs)]
        try:
            found = self._shapes(Call(call), *infos)
            listed = list(found) if len(self._outputs) > 1 else [found]
            return [tuple(map(_size, shape)) for shape, _ in zip(listed, self._outputs, strict=True)]
        except ValueError:
            raise
        except Exception as error:  # It is a plugin's code.
            raise ValueError(f"its shape rule failed with {type(error).__name__}: {error}") from error

    def results(self, call: base.Call, *inputs: base.Tensor) -> list[Fact]:
        return [
            Fact(*pair) for pair in zip(self._types(self._outputs, inputs), self.shapes(call, *inputs), strict=True)
        ]

    def input_types(self, inputs: Sequence[base.Tensor]) -> list[np.dtype]:
        return self._types(self._inputs, inputs)

    def filled(self, inputs: Sequence[Any]) -> list[Any]:
        """With None for each optional input that is left out."""
        return [*inputs, *[None] * (len(self._inputs) - len(inputs))]

    def _outline(self, call: base.Call, *inputs: Fact | None) -> list[Fact]:
        self._check_types(inputs)
        return [Fact(dtype) for dtype in self._types(self._outputs, inputs)]

    def _check_types(self, inputs: Sequence[base.Tensor]) -> None:
        """Of those that are known."""
        for (slot, own), given in zip(self._inputs.items(), inputs, strict=False):
            typical = inputs[self._typical]
            follows = given is not typical and typical.dtype is not None
            allowed = [own] if own else [typical.dtype.name] if follows else self._allowed
            if given is not None and given.dtype is not None and given.dtype.name not in allowed:
                raise ValueError(f"its input {slot!r} is {given.dtype.name}; expected {' or '.join(allowed)}")

    def _types(self, slots: Mapping[str, str | None], inputs: Sequence[base.Tensor]) -> list[np.dtype]:
        return [np.dtype(each) if each else inputs[self._typical].dtype for each in slots.values()]


def read_only(array: Any) -> Any:
    """A plugin may not write to what other layers, and other requests, also read."""
    if not isinstance(array, np.ndarray):
        return array
    view = array.view()
    view.flags.writeable = False
    return view


def _size(size: Any) -> Size:
    if not isinstance(size, int | np.integer | Expression) or sizes.bounds(size)[1] < 0:  # type: ignore[arg-type]
        raise ValueError(f"its shape rule gave the size {size!r}")
    return size if isinstance(size, Expression) else int(size)


def _slots(slots: Slots) -> dict[str, str | None]:
    return dict(slots) if isinstance(slots, Mapping) else dict.fromkeys([slots] if isinstance(slots, str) else slots)


def _type(dtype: str) -> str:
    if dtype not in PLAIN_TYPES:
        raise InvalidArgumentError(f"the type is {dtype!r}; expected one of {', '.join(sorted(PLAIN_TYPES))}")
    return f"tensor({ir.DataType.from_numpy(np.dtype(dtype)).name.lower()})"


def _attribute(name: str, value: Any) -> OpSchema.Attribute:
    for kind, attribute_kind in _REQUIRED.items():
        if value == kind:
            return OpSchema.Attribute(name, attribute_kind)
    items = value if isinstance(value, list | tuple) else [value]
    if not items or not all(isinstance(item, int | float | str) for item in items):
        raise InvalidArgumentError(f"attribute {name!r} is {value!r}; expected a default, or a type such as list[int]")
    return OpSchema.Attribute(name, onnx.helper.make_attribute(name, value))
