"""x * (1 + Erf(x / sqrt 2)) * 0.5, with the three factors in any order   ->   Gelu(x)."""

import math

import onnx_ir as ir

from inferloom.passes.base import Context, fusing_rule, replace
from inferloom.passes.matching import is_near, number, operands, other_operand, read_by, unscale


@fusing_rule("Erf")
def recognise_gelu(erf: ir.Node, context: Context) -> str | None:
    argument = unscale(operands(erf)[0])
    if not is_near(argument.factor, math.sqrt(0.5)):
        return f"its argument is scaled by {argument.factor:.6g}, not by 1 / sqrt(2)"
    for add in read_by(erf.outputs[0], "Add"):
        if number(other_operand(add, erf.outputs[0]), erf.outputs[0]) != 1:
            continue
        # The product ends one or two multiplications later.
        first = read_by(add.outputs[0], "Mul", "Div")
        for last in (*first, *(node for each in first for node in read_by(each.outputs[0], "Mul", "Div"))):
            outer = unscale(last.outputs[0])
            product = outer.value.producer()
            if product is None or product.op_type != "Mul":
                continue
            a, b = (unscale(value) for value in operands(product))
            if {a.value, b.value} == {argument.value, add.outputs[0]} and is_near(
                outer.factor * a.factor * b.factor, 0.5
            ):
                covered = [*argument.nodes, erf, add, *a.nodes, *b.nodes, product, *outer.nodes]
                replace(last.outputs[0], "Gelu", [argument.value], {}, covered, version=20)
                return None
    return "its result is not used as in x * (1 + erf) / 2"
