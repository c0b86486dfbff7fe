"""Variables as the IR holds them. One with a value is an initializer, unless a request or a write may change it."""

from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir

from inferloom.graph.attribute_text import Dimensions
from inferloom.graph.weights import from_numpy
from inferloom_client.symbol_text import to_text

# On a variable with a value: a request may supply another.
OPTIONAL = "inferloom.optional"


def make_variable(
    name: str, shape: Dimensions | None, dtype: np.dtype | None, array: np.ndarray | None, optional: bool
) -> ir.Value:
    if array is not None:
        shape, dtype = shape if optional else array.shape, array.dtype
    value = ir.Value(name=name, shape=None if shape is None else ir.Shape(shape))
    if dtype is not None:
        value.dtype = ir.DataType.from_numpy(dtype)
    if array is not None:
        value.const_value = from_numpy(array, name)
        if optional:
            value.metadata_props[OPTIONAL] = "1"
    return value


def dimensions_of(value: ir.Value) -> Dimensions | None:
    if value.shape is None:
        return None
    return tuple((size if size >= 0 else None) if isinstance(size, int) else size.value for size in value.shape)


def declared_dtype(value: ir.Value) -> np.dtype | None:
    return value.type.dtype.numpy() if isinstance(value.type, ir.TensorType) else None


def declaration_text(shape: Dimensions | None, dtype: np.dtype | None) -> dict[str, str]:
    """A variable's shape and type, as its attributes."""
    return {key: to_text(item) for key, item in (("shape", shape), ("dtype", dtype)) if item is not None}


def check_fits(array: np.ndarray, shape: Dimensions | None, dtype: np.dtype | None) -> None:
    """Raises ValueError unless `array` could be the value of a variable so declared."""
    if dtype is not None and array.dtype != dtype:
        raise ValueError(f"its value is {array.dtype}, but its type is {dtype}")
    if shape is not None and (
        len(shape) != array.ndim or any(isinstance(a, int) and a != b for a, b in zip(shape, array.shape, strict=True))
    ):
        raise ValueError(f"its value has the shape {list(array.shape)}, but its shape is {list(shape)}")


def fill_graph(
    graph: ir.Graph,
    variables: Iterable[ir.Value],
    nodes: Sequence[ir.Node],
    outputs: Sequence[ir.Value],
    mutated: set[ir.Value],
) -> None:
    for value in variables:
        if value.const_value is None or OPTIONAL in value.metadata_props or value in mutated:
            graph.inputs.append(value)
        else:
            graph.register_initializer(value)
    graph.extend(nodes)
    graph.outputs.extend(outputs)
