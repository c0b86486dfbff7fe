"""Reshape([b*h, s, d]) -> Transpose(0, 2, 1) -> Reshape([b, h, d, s])   ->   Transpose(0, 1, 3, 2).

Merging axes only to split them again would force a copy of a tensor that is itself a transposed view.
"""

import onnx_ir as ir

from inferloom.graph.facts import fact, shape_of
from inferloom.ops.base import Call
from inferloom.ops.views import permutation
from inferloom.passes.base import Context, fusing_rule, replace
from inferloom.passes.matching import made_by, operands


@fusing_rule("Reshape")
def skip_reshapes(split: ir.Node, context: Context) -> None:
    swap = made_by(split.inputs[0], "Transpose")
    if not swap or not (merge := made_by(swap.inputs[0], "Reshape")):
        return
    x, merged = operands(merge)[0], merge.outputs[0]
    order = permutation(Call(swap), fact(merged))
    moved = len(order) - 1
    kept = len(shape_of(x)) - moved
    if moved < 2 or order[0] != 0 or kept < 0 or shape_of(x)[kept:] != shape_of(merged)[1:]:
        return
    whole = [*range(kept), *(axis + kept - 1 for axis in order[1:])]
    if tuple(shape_of(x)[axis] for axis in whole) == shape_of(split.outputs[0]):
        replace(split.outputs[0], "Transpose", [x], {"perm": whole}, [merge, swap], version=13)
