"""InferShape and InferType: loading's own inference, written out for each entry."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from inferloom.errors import InvalidArgumentError
from inferloom.graph import sizes
from inferloom.graph.attribute_text import Dimensions, parse_dtype, to_dimensions
from inferloom.graph.facts import fact
from inferloom.graph.layers import tensors_by_name
from inferloom.graph.ordering import Ordered
from inferloom.graph.variables import declared_dtype, dimensions_of
from inferloom.passes.composed.annotate import annotate
from inferloom.passes.composed.base import ComposedContext, analysis
from inferloom_client.descriptors import type_name


@analysis("InferShape", provides=("shape", "shape_num_unknown_nodes"))
def infer_shape(graph: ir.Graph, context: ComposedContext) -> None:
    entries = _annotated(graph, context, guesses=True)
    shapes = [None if (shape := fact(value).shape) is None else list(map(_shown, shape)) for value in entries]
    context.attributes["shape"] = shapes
    context.attributes["shape_num_unknown_nodes"] = sum(shape is None or None in shape for shape in shapes)


@analysis("InferType", provides=("dtype", "dtype_num_unknown_nodes"))
def infer_type(graph: ir.Graph, context: ComposedContext) -> None:
    entries = _annotated(graph, context, guesses=False)
    types = [None if (dtype := fact(value).dtype) is None else type_name(dtype) for value in entries]
    context.attributes["dtype"] = types
    context.attributes["dtype_num_unknown_nodes"] = types.count(None)


def _shown(size: sizes.Size) -> int | str | None:
    if isinstance(size, int):
        return size
    return str(size) if all(symbol.name for symbol in sizes.symbols_of([size])) else None


def _annotated(graph: ir.Graph, context: ComposedContext, guesses: bool) -> list[ir.Value]:
    ordered = Ordered(graph)
    for value, shape in _given(ordered, context, "shape_inputs", to_dimensions):
        value.shape = ir.Shape(_merged(value, shape))
    for value, dtype in _given(ordered, context, "dtype_inputs", parse_dtype):
        if (known := declared_dtype(value)) is not None and known != dtype:
            raise InvalidArgumentError(f"dtype_inputs makes {value.name!r} {dtype}, but it is {known}")
        value.dtype = ir.DataType.from_numpy(dtype)
    names = [value.name for value in ordered.entries]
    annotate(graph, context, lambda node: True, guesses)
    tensors = tensors_by_name(graph)
    return [tensors.get(name, value) for name, value in zip(names, ordered.entries, strict=True)]


def _given(
    ordered: Ordered, context: ComposedContext, key: str, parse: Callable[[Any], Any]
) -> list[tuple[ir.Value, Any]]:
    """An attribute that speaks of variables: by name, or as a list in their order with null for no word."""
    given, variables = context.attributes.get(key, {}), {value.name: value for value in ordered.variables}
    if isinstance(given, list) and len(given) <= len(variables):
        given = dict(zip(variables, given, strict=False))
    if not isinstance(given, dict):
        raise InvalidArgumentError(f"{key} is a dict by variable, or a list of at most {len(variables)} items")
    found = []
    for name, item in given.items():
        try:
            if name not in variables:
                raise ValueError("there is no such variable")
            found += [] if item is None else [(variables[name], parse(item))]
        except ValueError as reason:
            raise InvalidArgumentError(f"{key}: {name!r}: {reason}") from None
    return found


def _merged(value: ir.Value, shape: Dimensions) -> Dimensions:
    if (known := dimensions_of(value)) is None:
        return shape
    pairs = list(zip(known, shape, strict=False))
    if len(known) != len(shape) or any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs):
        raise InvalidArgumentError(f"shape_inputs makes {value.name!r} {list(shape)}, but it is {list(known)}")
    return tuple(a if isinstance(a, int) or b is None else b for a, b in pairs)
