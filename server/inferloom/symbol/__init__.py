"""Builds networks by composition, and transforms them with passes.

x = sym.variable("x", shape=("batch", 4), dtype="float32")
y = sym.op.Relu(sym.op.Gemm(x, name="fc", transB=1))
network = inferloom.load(y.to_onnx(weights={"fc_B": w}))

A server's workspace has the same names: see `Client.workspace`.
"""

from inferloom.symbol.calls import Calls
from inferloom_client.operators import OperatorInfo
from inferloom_client.symbols import Builder, Graph, Symbol

_builder = Builder(Calls())

atomic = _builder.atomic
constant = _builder.constant
from_json = _builder.from_json
from_onnx = _builder.from_onnx
gradient = _builder.gradient
group = _builder.group
list_operators = _builder.list_operators
list_passes = _builder.list_passes
op = _builder.op
operator_info = _builder.operator_info
variable = _builder.variable

__all__ = [
    "Graph",
    "OperatorInfo",
    "Symbol",
    "atomic",
    "constant",
    "from_json",
    "from_onnx",
    "gradient",
    "group",
    "list_operators",
    "list_passes",
    "op",
    "operator_info",
    "variable",
]
