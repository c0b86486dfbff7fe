"""MatMul(x, Dequantize(weights))   ->   BlockMatMul(x, weights); Gemm and the Gather of an embedding too.

Such weights are never turned into floating point at load, so `infer_shapes` asks `stays_packed` before it folds them.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from inferloom.graph.facts import fact, input_facts
from inferloom.graph.layers import is_fixed, layers_of
from inferloom.ops.base import INTERNAL, Call, qualified_name
from inferloom.ops.blocks import Quantised, of_integers
from inferloom.ops.quantisation import scale_axis
from inferloom.passes.base import Context, Draft, graph_pass, substitute

_PACKED = "packed"


def stays_packed(node: ir.Node, context: Context) -> bool:
    """For a node whose inputs are all constant. Its readers have no facts yet."""
    if qualified_name(node) != "DequantizeLinear" or not context.may_fuse or node.outputs[0].is_graph_output():
        return False
    codes, scales = input_facts(node)[:2]
    if codes.dtype.name not in ("int4", "uint4", "int8", "uint8") or len(codes.shape) != 2 or 0 in codes.shape:
        return False
    if scales.dtype.name not in ("float32", "float16", "bfloat16") or Call(node)["output_dtype"]:
        return False
    found = [(reader, None if axis is None else _matrix(node, axis)) for reader, axis in _readers(node.outputs[0])]
    for reader, matrix in found:
        if not matrix or not matrix.kernel_block or is_fixed(reader) or not context.apart.isdisjoint(layers_of(reader)):
            return False
    node.meta[_PACKED] = True
    return True


def _readers(value: ir.Value, is_swapped: bool = False) -> Iterator[tuple[ir.Node, int | None]]:
    """Each with the axis of the weights that counts its lines, or with None if it cannot read them packed."""
    for reader, slot in value.uses():
        call, left = Call(reader), reader.inputs[0]
        # Beside 8-bit activations they go to the integer kernels.
        is_product = slot == 1 and not (left and (maker := left.producer()) and maker.op_type == "DequantizeLinear")
        if call.name == "Transpose" and call["perm"] in (None, [1, 0]) and not reader.outputs[0].is_graph_output():
            yield from _readers(reader.outputs[0], not is_swapped)
        elif call.name == "MatMul" and is_product:
            yield reader, int(not is_swapped)
        elif call.name == "Gemm" and is_product and (call["alpha"], call["beta"], call["transA"]) == (1, 1, 0):
            yield reader, int(bool(call["transB"]) == is_swapped)
        else:
            yield reader, int(is_swapped) if (call.name, slot, call["axis"]) == ("Gather", 0, 0) else None


def _matrix(node: ir.Node, line_axis: int) -> Quantised | None:
    call, facts = Call(node), [*input_facts(node), None][:3]
    arrays: Any = [each and (each.constant.T if line_axis else each.constant) for each in facts]
    axis, (codes, *parameters) = scale_axis(call, *facts[:2]), arrays
    if call["block_size"]:
        return None if axis == line_axis else of_integers(codes, parameters[0], parameters[1], call["block_size"])
    if axis not in (None, line_axis):
        return None
    by_line: Any = [
        each if each is None else np.broadcast_to(each.reshape(-1, 1), (len(codes), 1)) for each in parameters
    ]
    return of_integers(codes, by_line[0], by_line[1], codes.shape[1])


@graph_pass
def keep_packed(graph: ir.Graph, context: Context) -> None:
    for node in [node for node in graph if _PACKED in node.meta]:
        for reader, axis in list(_readers(node.outputs[0])):
            known, is_embedding = fact(reader.outputs[0]), reader.op_type == "Gather"
            if axis is None or known.shape is None or not (matrix := _matrix(node, axis)):
                continue
            draft = Draft(reader, [node])
            inputs = [
                reader.inputs[is_embedding],
                *(each if each is None else draft.constant(each) for each in matrix[:3]),
            ]
            y = draft.add("BlockGather" if is_embedding else "BlockMatMul", inputs, known, matrix.attributes, INTERNAL)
            if len(reader.inputs) > 2 and reader.inputs[2] is not None:
                y = draft.add("Add", [y, reader.inputs[2]], known)
            substitute(reader.outputs[0], y)
