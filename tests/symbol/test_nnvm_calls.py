"""Each function of NNVM's C API, as its counterpart here, with what it must give.

Left out as C housekeeping: NNAPISetLastError and NNGetLastError (errors are raised), NNSymbolFree and NNGraphFree
(handles go with their last reference; see test_workspace.py).
"""

from types import SimpleNamespace

import pytest


def after(change, look):
    return lambda it: (change(it), look(it))[1]


def with_gradient_request(it):
    it.graph.set_attr("grad_ys", it.y)
    it.graph.set_attr("grad_xs", [it.x])


def names(symbols):
    return [name for symbol in symbols for name in symbol.list_output_names()]


COUNTERPARTS = {
    "NNListAllOpNames": (lambda it: {"Relu", "ai.onnx.Relu", "Assign"} <= set(it.sym.list_operators(True)), True),
    "NNListUniqueOps": (lambda it: [n for n in it.sym.list_operators() if n.endswith("Assign")], ["inferloom.Assign"]),
    "NNGetOpHandle": (lambda it: it.sym.op["ai.onnx.Relu"](it.x).attr("op_name"), "Relu"),
    "NNGetOpInfo": (lambda it: [each.name for each in it.sym.operator_info("Gemm").inputs], ["A", "B", "C"]),
    "NNSymbolCreateAtomicSymbol": (lambda it: it.sym.atomic("Gemm", alpha=2).list_attrs(), {"alpha": "2.0"}),
    "NNSymbolCreateVariable": (lambda it: it.sym.variable("v").list_output_names(), ["v"]),
    "NNSymbolCreateGroup": (lambda it: it.sym.group([it.y, it.x]).list_output_names(), ["act_Y", "x"]),
    "NNAddControlDeps": (
        after(lambda it: it.y.add_control_deps(-it.sym.variable("z")), lambda it: it.y.list_input_names()),
        ["x", "fc_B", "z"],
    ),
    "NNSymbolCopy": (after(lambda it: it.y.copy().set_attrs(mood="good"), lambda it: it.y.attr("mood")), None),
    "NNSymbolPrint": (lambda it: str(it.y).splitlines()[2], "%fc_Y = fc: Gemm(%x, %fc_B, transB=1)"),
    "NNSymbolGetAttr": (lambda it: it.fc.attr("transB"), "1"),
    "NNSymbolSetAttrs": (after(lambda it: it.y.set_attrs(mood="good"), lambda it: it.y.attr("mood")), "good"),
    "NNSymbolListAttrs": (
        lambda it: it.y.list_attrs(recursive=True),
        {"fc$transB": "1", "x$dtype": "float32", "x$shape": '["batch", 4]'},
    ),
    "NNSymbolListInputVariables": (lambda it: names(it.y.list_input_variables()), ["x", "fc_B"]),
    "NNSymbolListInputNames": (lambda it: it.sym.op.Assign(it.x, it.y).list_input_names("mutated"), ["x"]),
    "NNSymbolListOutputNames": (lambda it: it.y.list_output_names(), ["act_Y"]),
    "NNSymbolGetNumOutputs": (lambda it: len(it.sym.op.TopK(it.y, [1])), 2),
    "NNSymbolGetInternals": (lambda it: it.y.internals().list_output_names(), ["x", "fc_B", "fc_Y", "act_Y"]),
    "NNSymbolGetChildren": (lambda it: it.fc.children().list_output_names(), ["x", "fc_B"]),
    "NNSymbolGetOutput": (lambda it: it.y.internals().output(2).list_output_names(), ["fc_Y"]),
    "NNSymbolCompose": (lambda it: it.sym.atomic("Add").compose(B=it.x, name="s").list_input_names(), ["s_A", "x"]),
    "NNGraphCreate": (lambda it: it.sym.Graph(it.y).attr("shape"), None),
    "NNGraphGetSymbol": (lambda it: it.graph.symbol.list_output_names(), ["act_Y"]),
    "NNGraphSetJSONAttr": (
        after(lambda it: it.graph.set_json_attr("k", '["list_int", [1, 2]]'), lambda it: it.graph.attr("k")),
        [1, 2],
    ),
    "NNGraphGetJSONAttr": (
        after(lambda it: it.graph.set_attr("k", "text"), lambda it: it.graph.json_attr("k")),
        '["str", "text"]',
    ),
    "NNGraphSetNodeEntryListAttr_": (
        after(with_gradient_request, lambda it: it.graph.apply_passes(["Gradient"]).symbol.list_output_names()),
        ["x_grad"],
    ),
    "NNGraphApplyPasses": (lambda it: it.graph.apply_passes(["InferType"]).attr("dtype"), ["float32"] * 4),
}


@pytest.mark.parametrize("function", COUNTERPARTS)
def test_counterpart(sym, function):
    x = sym.variable("x", shape=("batch", 4), dtype="float32")
    fc = sym.op.Gemm(x, name="fc", transB=1)
    y = sym.op.Relu(fc, name="act")
    use, expected = COUNTERPARTS[function]
    assert use(SimpleNamespace(sym=sym, x=x, fc=fc, y=y, graph=sym.Graph(y))) == expected
