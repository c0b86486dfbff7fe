"""Reduced precision: the type of what products multiply, and which tensors are therefore stored in that type.

Only a tensor that a product, a convolution or attention reads is narrowed, since it would be rounded there anyway.
Masks, the sums that enter a norm, and a run's own inputs and outputs keep their type. Terms are always computed, and
products summed, in at least float32.

In a half-precision file, the tensors inside a run are widened to float32 on a back end that multiplies in float32.
Elsewhere only squares and their sums are, which overflow from 256 up.
"""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from inferloom.backends.lowering.terms import FLOAT32, working_type
from inferloom.graph.facts import dtype_of, shape_of
from inferloom.ops.base import INTERNAL, qualified_name

# From the type of a product's result to the type of its operands.
OperandType = Callable[[np.dtype], np.dtype]

# How many of its first inputs each multiplies.
_PRODUCTS = {"MatMul": 2, "Gemm": 2, "Conv": 2, "ConvTranspose": 2, f"{INTERNAL}.Attention": 3}
_PRODUCTS[f"{INTERNAL}.BlockMatMul"] = 1
# These pass elements on unchanged, so it makes no difference whether rounding comes before or after.
_MOVERS = {"Concat", "Dropout", "Expand", "Flatten", "Identity", "MaxPool", "Reshape", "Slice", "Split", "Squeeze"}
_MOVERS |= {"Transpose", "Unsqueeze"}
# What a square goes through on its way to a root.
_SUMMING = {"Add", "Clip", "Max", "ReduceMean", "ReduceSum", "Sub"}


def stays_exact(node: ir.Node) -> bool:
    # An outer product has no sum to speed up, and is how rotary embeddings multiply positions, which must stay exact.
    is_outer = qualified_name(node) == "MatMul" and node.inputs[0] is not None and shape_of(node.inputs[0])[-1] == 1
    # The quiet bins of a spectrum would drown in the rounding of the loud ones.
    return is_outer or qualified_name(node) == "STFT"


def operand_type_of(node: ir.Node, operand_type: OperandType) -> np.dtype:
    dtype = dtype_of(node.outputs[0])
    # Attention rounds its weights to this type too, which only reduced precision allows.
    is_full_attention = qualified_name(node) == f"{INTERNAL}.Attention" and operand_type(FLOAT32) == FLOAT32
    return working_type(dtype) if is_full_attention or stays_exact(node) else operand_type(dtype)


def stored_types(
    nodes: Sequence[ir.Node], outputs: Sequence[ir.Value], operand_type: OperandType
) -> dict[ir.Value, np.dtype]:
    """The tensors that are stored in another type than their own."""
    stored: dict[ir.Value, np.dtype] = {}
    kept = set(outputs)
    for node in reversed(nodes):
        name, own = qualified_name(node), dtype_of(node.outputs[0])
        if name in _MOVERS and kept.intersection(node.outputs):
            kept.update(filter(None, node.inputs))
        elif name in _MOVERS and (types := [stored[value] for value in node.outputs if value in stored]):
            stored |= {value: types[0] for value in node.inputs if value is not None and dtype_of(value) == own}
        elif name in _PRODUCTS and (dtype := operand_type_of(node, operand_type)).itemsize < own.itemsize:
            stored |= dict.fromkeys(filter(None, node.inputs[: _PRODUCTS[name]]), dtype)
    squares: set[ir.Value] = set()
    for node in nodes:
        if _is_square(node) or (qualified_name(node) in _SUMMING and not squares.isdisjoint(node.inputs)):
            squares.update(node.outputs)
        for value in (value for value in node.outputs if value.name):
            own = dtype_of(value)
            if own != working_type(own) and (operand_type(own) == FLOAT32 or value in squares):
                stored[value] = FLOAT32
    return {value: dtype for value, dtype in stored.items() if value not in kept}


def _is_square(node: ir.Node) -> bool:
    name = qualified_name(node)
    return name in ("Pow", "ReduceSumSquare") or (name == "Mul" and node.inputs[0] is node.inputs[1])
