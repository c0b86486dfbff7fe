"""Reshape([n, groups, -1]) -> InstanceNormalization -> Reshape(back)   ->   GroupNormalization.

Where channels are adjacent in memory, each of the reshapes would be a transposing copy.
"""

import onnx_ir as ir

from inferloom.graph import sizes
from inferloom.graph.facts import shape_of
from inferloom.ops.base import Call
from inferloom.passes.base import Context, fusing_rule, replace
from inferloom.passes.matching import made_by, operands, read_by


@fusing_rule("InstanceNormalization")
def recognise_group_norm(norm: ir.Node, context: Context) -> str | None:
    grouped, *parameters = operands(norm)
    if not (before := made_by(grouped, "Reshape")):
        return None
    x, (batch, groups) = operands(before)[0], shape_of(grouped)[:2]
    shape = shape_of(x)
    if (
        len(shape) < 2
        or shape[0] != batch
        or not isinstance(groups, int)
        or sizes.exact_quotient(shape[1], groups) is None
    ):
        return "the reshape before it does not divide channels into groups"
    for after in read_by(norm.outputs[0], "Reshape"):
        if shape_of(after.outputs[0]) == shape:
            # This version has one scale and bias for each group.
            attributes = {"num_groups": groups, "epsilon": Call(norm)["epsilon"]}
            replace(after.outputs[0], "GroupNormalization", [x, *parameters], attributes, [before, norm], version=18)
    return None
