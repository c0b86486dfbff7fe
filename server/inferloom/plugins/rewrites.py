"""Turns a plugin's fusing rules and passes into those that a plan applies."""

from collections.abc import Callable, Mapping
from typing import Any

import onnx_ir as ir

from inferloom.errors import InvalidArgumentError, InvalidModelError
from inferloom.graph.layers import has_layers, layers_of, name_everything, set_layers
from inferloom.ops.base import Call
from inferloom.passes.base import Context, Pass
from inferloom.passes.pattern_text import Layer, layers, parse, parts
from inferloom.passes.patterns import Found, Known, PatternRule
from inferloom.plugins.operators import TensorInfo, read_only


class Match:
    """Where a pattern fits. `match[name]` is a named tensor, or the result of a named layer."""

    def __init__(self, found: Found, known: Known) -> None:
        self._found, self._known = found, known

    def __getitem__(self, name: str) -> TensorInfo:
        known = self._known(self._found.tensors[name])
        return TensorInfo(known.dtype, known.shape, read_only(known.constant))

    def parameter(self, layer: str, name: str) -> Any:
        """An attribute of a named layer, or the constant input that later operator sets have in its place, or None."""
        node = {part.name: node for part, node in self._found.nodes}[layer]
        call = Call(node)
        for formal, value in zip(call.schema.inputs if call.schema else (), node.inputs, strict=False):
            if formal.name == name and value is not None and (array := self._known(value).constant) is not None:
                return array.tolist()
        return call[name]


def pattern_rule(
    name: str,
    pattern: str,
    replacement: str,
    conditions: Mapping[str, Callable[[Match], Any]],
    attributes: Callable[[Match], Mapping[str, Any]] | None,
) -> PatternRule:
    before, after = parse(pattern), parse(replacement)
    named = {each for each in parts(before) if isinstance(each, str)} | {each.name for each in layers(before)[1:]}
    if strays := [each for each in parts(after) if isinstance(each, str) and each not in named]:
        raise InvalidArgumentError(
            f"the replacement reads {strays[0]}, which is no input or inner layer of the pattern"
        )
    for each in layers(after):
        if each.is_open or not any(isinstance(part, str | Layer) for part in each.inputs):
            raise InvalidArgumentError(
                f"in the replacement, {each.operator} must list its inputs, one of them a tensor"
            )

    def decide(found: Found, known: Known) -> Mapping[str, Any] | str:
        match = Match(found, known)
        try:
            failed = next((reason for reason, holds in conditions.items() if not holds(match)), None)
            return failed or (dict(attributes(match)) if attributes else {})
        except Exception as error:  # It is a plugin's code, and a network runs without the rule.
            return f"the rule failed with {type(error).__name__}: {error}"

    return PatternRule(name, before, after, decide)


def checked_pass(name: str, function: Callable[[ir.Graph], object]) -> Pass:
    """New nodes get an operator set, and the trail of the nodes that they replace."""

    def apply(graph: ir.Graph, context: Context) -> None:
        inputs, outputs = list(graph.inputs), [value.name for value in graph.outputs]
        before = {node: ([value.name for value in node.outputs], node.predecessors()) for node in graph}
        try:
            function(graph)
            graph.sort()
        except Exception as error:  # It is a plugin's code.
            raise InvalidModelError(f"the pass {name} failed with {type(error).__name__}: {error}") from error
        if list(graph.inputs) != inputs or [value.name for value in graph.outputs] != outputs:
            raise InvalidModelError(f"the pass {name} changed the graph's inputs, or the names of its outputs")
        makers = {tensor: node for node, (tensors, _) in before.items() for tensor in tensors if tensor}
        for node in reversed(graph):
            if not has_layers(node):
                old = [makers[value.name] for value in node.outputs if value.name in makers]
                for each in old:
                    old += [earlier for earlier in before[each][1] if earlier.graph is None and earlier not in old]
                trail = [layer for each in old[::-1] or node.successors() for layer in layers_of(each)]
                set_layers(node, trail or [name])
        name_everything(graph)
        for node in ir.traversal.RecursiveGraphIterator(graph):
            node.version = node.version or graph.opset_imports.get(node.domain, 1)

    return apply
