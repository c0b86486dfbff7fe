"""Holds the place of a stand-in that nothing has replaced. The network loads, and a request that needs it fails."""

from collections.abc import Sequence

import onnx_ir as ir

from inferloom.backends.base import Backend, Frame, Progress, Stage, Step
from inferloom.errors import UnsupportedError
from inferloom.graph.layers import label, layers_of, name_of
from inferloom.ops.base import qualified_name
from inferloom.ops.stand_ins import is_stand_in


class StandInBackend(Backend):
    name = "stand-in"
    compiles = False

    @staticmethod
    def survey() -> tuple[bool, str]:
        return True, "it runs nothing"

    def refusal(self, node: ir.Node) -> str | None:
        return None if is_stand_in(qualified_name(node)) else "it is not a stand-in"

    def compile(self, nodes: Sequence[ir.Node], outputs: Sequence[ir.Value], progress: Progress) -> Stage:
        (node,) = nodes
        return _Missing(node, outputs)


class _Missing(Stage):
    def __init__(self, node: ir.Node, outputs: Sequence[ir.Value]) -> None:
        self.inputs, self.outputs = [], [name_of(value) for value in outputs]
        self.steps = [Step(StandInBackend.name, layers_of(node), qualified_name(node))]
        self._message = (
            f"{label(node)} is a stand-in; load the network with a plugin that has an operator or a fusing rule "
            f"for {qualified_name(node)}"
        )

    def run(self, frames: Sequence[Frame]) -> None:
        for frame in frames:
            frame.error = UnsupportedError(self._message)
