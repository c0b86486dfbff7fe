"""Find(Gather(Concat(a, b), 1))   ->   Find(Gather(Find(Concat(a, b)), 1)), on integers but for the inner one.
Reshape(Gather(labels, i))      ->   Gather(vocabulary, Reshape(Gather(codes, i))).

No kernel takes strings, so each layer that moves them would cut the compiled code in two. Here a string becomes its
place in the sorted vocabulary of all that the graph knows, as early as it can, and is looked up again as late as it
can. A tabular network is then one compiled stage, with a few steps in Python before and after it.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from inferloom.graph.facts import Fact, fact
from inferloom.graph.layers import is_fixed
from inferloom.graph.weights import from_numpy
from inferloom.ops.base import INTERNAL, Call, qualified_name
from inferloom.ops.lookups import FIND
from inferloom.ops.text import MOVERS
from inferloom.passes.base import DEFINES_SIZES, UNDECIDED, Context, Draft, graph_pass, substitute
from inferloom.passes.matching import is_free, is_plain, operands
from inferloom.passes.prune import prune

_CODE = np.dtype(np.int64)


@graph_pass
def encode_text(graph: ir.Graph, context: Context) -> None:
    nodes = [node for node in graph if any(map(_is_text, node.inputs))]
    if not nodes:
        return
    finds = {node: Call(node) for node in nodes if qualified_name(node) == FIND and UNDECIDED not in node.meta}
    constants = set(filter(_is_text, graph.initializers.values()))
    known: list[Any] = [*(call["keys"] for call in finds.values()), *(fact(each).constant for each in constants)]
    if any(each.size for each in known):
        coder = _Coder(np.unique(np.concatenate([each.ravel() for each in known])), constants)
        for node in nodes:
            if node in finds and is_free(node):
                coder.find(node, finds[node])
            elif is_plain(node, "Equal"):
                coder.compare(node)
            elif is_plain(node, *MOVERS) and DEFINES_SIZES not in node.outputs[0].meta:
                coder.move(node)
        coder.decode()
        prune(graph, context)
    _set_text_apart(graph)


def _is_text(value: ir.Value | None) -> bool:
    return value is not None and fact(value).dtype == object


class _Coder:
    """It only adds nodes. Those that then have no readers are left for pruning."""

    def __init__(self, vocabulary: np.ndarray, constants: set[ir.Value]) -> None:
        self._vocabulary, self._keys = vocabulary, from_numpy(vocabulary)
        # The tensors whose every string is in the vocabulary. In any other, all strangers share one code.
        self._closed = constants
        self._codes: dict[ir.Value, ir.Value] = {}
        self._moved: dict[ir.Value, ir.Node] = {}

    def move(self, node: ir.Node) -> None:
        texts = [value for value in operands(node) if _is_text(value)]
        if self._closed.issuperset(texts):
            self._closed.add(node.outputs[0])
        # Columns are joined faster than they are looked up one by one.
        elif node.op_type == "Concat" and all(value.is_graph_input() for value in texts):
            return
        self._moved[node.outputs[0]] = node
        self._twin(node, _CODE)

    def compare(self, node: ir.Node) -> None:
        if not self._closed.isdisjoint(operands(node)):
            self._twin(node, np.dtype(bool))
            substitute(node.outputs[0], self._codes.pop(node.outputs[0]))

    def find(self, node: ir.Node, call: Call) -> None:
        (x,) = operands(node)
        if x in self._moved:
            keys = from_numpy(np.searchsorted(self._vocabulary, call["keys"]))
            attributes = {"keys": keys, "is_strict": call.get("is_strict", 0), "is_coded": 1}
            places = Draft(node).add("Find", [self._codes[x]], fact(node.outputs[0]), attributes, INTERNAL)
            substitute(node.outputs[0], places)

    def decode(self) -> None:
        for value, node in self._moved.items():
            if value in self._closed:
                draft = Draft(self._codes[value].producer() or node)
                substitute(
                    value, draft.add("Gather", [draft.constant(self._vocabulary), self._codes[value]], fact(value))
                )

    def _twin(self, node: ir.Node, dtype: np.dtype) -> None:
        draft, result = Draft(node, before=True), node.outputs[0]
        inputs = [self._coded(draft, value) if value and _is_text(value) else value for value in node.inputs]
        self._codes[result] = draft.add(node.op_type, inputs, Fact(dtype, fact(result).shape), node.attributes)
        twin = self._codes[result].producer()
        assert twin is not None
        twin.version = node.version

    def _coded(self, draft: Draft, value: ir.Value) -> ir.Value:
        if value not in self._codes:
            if (array := fact(value).constant) is not None:
                self._codes[value] = draft.constant(np.asarray(np.searchsorted(self._vocabulary, array)))
            else:
                known = Fact(_CODE, fact(value).shape)
                self._codes[value] = draft.add("Find", [value], known, {"keys": self._keys}, INTERNAL)
        return self._codes[value]


def _set_text_apart(graph: ir.Graph) -> None:
    """Layers on text go first if they need nothing else, and last if only the caller needs them."""
    first: dict[ir.Node, None] = {}
    last = []
    for node in graph:
        if any(map(_is_text, node.inputs)) and not is_fixed(node):
            if all(each in first for each in node.predecessors()):
                first[node] = None
            elif not any(value.uses() or DEFINES_SIZES in value.meta for value in node.outputs):
                last.append(node)
    graph.extend([*first, *(node for node in graph if node not in first and node not in last), *last])
