"""One of each kind of thing that a plugin can add."""

import json

import numpy as np
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from inferloom.plugins import Backend

PLUGIN_API = 1


class Evaluator(Backend):
    """Runs Relu and Neg by the onnx package."""

    @staticmethod
    def survey():
        return True, "onnx.reference"

    def refusal(self, model):
        return None if model.graph.node[0].op_type in ("Relu", "Neg") else "it knows only Relu and Neg"

    def compile(self, model):
        evaluator = ReferenceEvaluator(model)
        return lambda feeds: dict(zip(evaluator.output_names, evaluator.run(None, feeds), strict=True))


def is_small(network):
    return len(network.layers) < 5 or f"{network.name} has {len(network.layers)} layers"


def softsign_as_formula(graph):
    """Softsign(x)   ->   x / (1 + |x|)."""
    for node in [node for node in graph if node.op_type == "Softsign"]:
        (x,) = node.inputs
        size, one = ir.node("Abs", [x]), ir.node("Constant", [], {"value_float": 1.0})
        total = ir.node("Add", [*size.outputs, *one.outputs])
        result = ir.node("Div", [x, *total.outputs])
        nodes = [size, one, total, result]
        ir.convenience.replace_nodes_and_values(graph, node, [node], nodes, node.outputs, result.outputs)


def read_json(path):
    """Nested lists by name."""
    return {name: np.array(lists, np.float32) for name, lists in json.loads(path.read_bytes()).items()}


def register(registry):
    registry.add_operator(
        "test.Sort",
        doc="Sorts each row.",
        inputs=["x"],
        outputs={"sorted": None, "order": "int64"},
        attributes={"descending": 0},
        shapes=lambda call, x: [x.shape, x.shape],
        compute=lambda call, x: [
            each[..., :: -1 if call["descending"] else 1] for each in (np.sort(x), np.argsort(x, stable=True))
        ],
    )
    registry.add_activation(
        "test.Snake",
        lambda call, x: x + (x * call["alpha"]).sin() * (x * call["alpha"]).sin() / call["alpha"],
        attributes={"alpha": 1.0},
        doc="x + sin(alpha x)^2 / alpha",
    )
    registry.add_prototype(
        "test.Twice",
        inputs=["x"],
        shapes=lambda call, x: x.shape,
        loops=lambda call, loop, x: 2 * x[loop.index],
        validator=is_small,
    )
    registry.add_fusing_rule("fuse_twice", pattern="Add(x, x)", replacement="test.Twice(x)")
    registry.add_stand_in("test.Secret", inputs=2, outputs=1)
    registry.add_pass("softsign_as_formula", softsign_as_formula)
    registry.add_weights_loader("json", read_json)
    registry.add_backend("evaluator", Evaluator)
