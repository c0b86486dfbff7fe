"""Assign, the one operator that changes a variable, and how its reads and writes are told apart."""

import bisect
import contextlib
import json

import onnx_ir as ir
from onnx.defs import OpSchema

from inferloom.errors import InvalidArgumentError
from inferloom.graph.marks import set_versions, versions_of
from inferloom.ops.base import qualified_name

ASSIGN = "inferloom.Assign"
# In a model's metadata: a JSON object with each mutated input's name, and that of the output with its next value.
STATE = "inferloom.state"
SCHEMA = OpSchema(
    "Assign",
    "inferloom",
    1,
    "Writes a value to a variable. Whatever is composed with the variable afterwards reads the new value.",
    inputs=[
        OpSchema.FormalParameter("variable", "T", "The variable that is written."),
        OpSchema.FormalParameter("value", "T", "Its new value."),
    ],
    outputs=[OpSchema.FormalParameter("output", "T", "The value that was written.")],
    type_constraints=[("T", [f"tensor({each.name.lower()})" for each in list(ir.DataType)[1:17]], "Any tensor.")],
)


def declared_state(model: ir.Model) -> dict[str, str]:
    pairs = None
    with contextlib.suppress(ValueError):
        pairs = json.loads(model.metadata_props.get(STATE, "{}"))
    if not (isinstance(pairs, dict) and all(isinstance(output, str) for output in pairs.values())):
        raise InvalidArgumentError(f"its metadata {STATE!r} is not a JSON object of outputs by input")
    return pairs


def is_write(node: ir.Node) -> bool:
    return qualified_name(node) == ASSIGN


class Writes:
    """The writes among some nodes, for each variable in the order in which they were composed."""

    def __init__(self, nodes: list[ir.Node]) -> None:
        self.by_variable: dict[ir.Value, list[ir.Node]] = {}
        for node in sorted(filter(is_write, nodes), key=lambda node: versions_of(node)[0]):
            assert node.inputs[0] is not None
            self.by_variable.setdefault(node.inputs[0], []).append(node)
        self._versions = {value: [versions_of(each)[0] for each in nodes] for value, nodes in self.by_variable.items()}

    def around(self, node: ir.Node) -> list[tuple[int, ir.Node | None, ir.Node | None]]:
        """For each slot of `node` with a mutated variable: the last write composed before it, and the next one."""
        found = []
        for slot, (value, version) in enumerate(zip(node.inputs, versions_of(node), strict=True)):
            if value is not None and value in self.by_variable:
                writes = self.by_variable[value]
                count = bisect.bisect_right(self._versions[value], version - (is_write(node) and slot == 0))
                following = writes[count] if count < len(writes) and writes[count] is not node else None
                found.append((slot, writes[count - 1] if count else None, following))
        return found

    def resolve(self, nodes: list[ir.Node]) -> None:
        """Make each read of a variable a read of what was last written to it. Then order no longer matters."""
        for node in nodes if self.by_variable else ():
            versions = versions_of(node)
            for slot, last, _ in self.around(node):
                if not (is_write(node) and slot == 0):
                    versions[slot] = 0
                    if last is not None:
                        node.replace_input_with(slot, last.outputs[0])
            set_versions(node, versions)
