"""BatchNormalization(x) with constant statistics   ->   (x - mean) * factor + bias.

These are pointwise, so they join the launch of the convolution before them.
"""

import numpy as np
import onnx_ir as ir

from inferloom.graph.facts import Fact, dtype_of, fact, input_facts, set_fact, shape_of
from inferloom.graph.layers import layers_of, name_of, set_layers
from inferloom.graph.weights import from_numpy
from inferloom.ops.base import Call
from inferloom.passes.base import Context, fusing_rule, replace
from inferloom.passes.matching import operands


@fusing_rule("BatchNormalization")
def open_batch_norm(norm: ir.Node, context: Context) -> str | None:
    x, y, statistics = operands(norm)[0], norm.outputs[0], input_facts(norm)[1:]
    if any(each.constant is None for each in statistics):
        return "its statistics are not constant"
    if dtype_of(x).itemsize < 4:
        return "its steps would be rounded to half precision"
    scale, bias, mean, variance = (each.constant.astype(np.float64) for each in statistics)
    with np.errstate(all="ignore"):
        factor = scale / np.sqrt(variance + Call(norm)["epsilon"])

    def by_channel(array: np.ndarray, role: str) -> ir.Value:
        array = array.astype(dtype_of(y)).reshape(-1, *[1] * (len(shape_of(y)) - 2))
        value = ir.Value(name=f"{name_of(y)} ({role})", const_value=from_numpy(array))
        set_fact(value, Fact.of(array))
        assert norm.graph is not None
        norm.graph.register_initializer(value)
        return value

    for op_type, operand in (("Sub", by_channel(mean, "mean")), ("Mul", by_channel(factor, "factor"))):
        norm.prepend(step := ir.node(op_type, [x, operand], version=14))
        set_layers(step, layers_of(norm))
        x = step.outputs[0]
        x.name = f"{name_of(y)} (after {op_type})"
        set_fact(x, Fact(fact(y).dtype, fact(y).shape))
    replace(y, "Add", [x, by_channel(bias, "bias")], {}, [], version=14)
    return None
