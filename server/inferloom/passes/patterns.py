"""A fusing rule that is data: a pattern, conditions and a replacement.

A rule fires only where its replacement provably takes every shape that the pattern takes, and gives the same type and
shape. A pattern with a stand-in has no meaning to compare with, so there the replacement is taken at its word.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from inferloom.errors import InvalidModelError
from inferloom.graph.facts import Fact, explain, fact, set_fact
from inferloom.graph.layers import layers_of, name_of, set_layers
from inferloom.graph.sizes import Size
from inferloom.ops.base import Call, qualified_name, schema_for
from inferloom.ops.stand_ins import is_stand_in
from inferloom.passes.base import Context, apply_passes, substitute
from inferloom.passes.matching import is_free, is_near
from inferloom.passes.pattern_text import Layer, Part, layers

# The operator set that a replacement's standard operators are written in.
REPLACEMENT_VERSION = 21
# On a graph: its `_Survey`, while rules are being tried.
SURVEY = "survey"

_COMMUTATIVE = ("Add", "Mul", "And", "Or", "Xor", "Equal", "Min", "Max")


class Found(NamedTuple):
    """Where a pattern fits. `nodes` pairs each of its layers with a node, the root first."""

    tensors: dict[str, ir.Value]
    nodes: tuple[tuple[Layer, ir.Node], ...] = ()
    numbers: tuple[tuple[float, ir.Value], ...] = ()


class _Survey(NamedTuple):
    facts: dict[str | None, Fact]
    # What every valid request is known to satisfy.
    conditions: set[Size]


Known = Callable[[ir.Value], Fact]


@dataclasses.dataclass(frozen=True)
class PatternRule:
    name: str
    pattern: Layer
    replacement: Layer
    # The attributes that the replacement's last layer is to have as well, or why the rule may not fire.
    decide: Callable[[Found, Known], Mapping[str, Any] | str]

    @property
    def is_needed(self) -> bool:
        """Whether a network may be unable to run without it."""
        return any(is_stand_in(each.operator) for each in layers(self.pattern))

    def __call__(self, node: ir.Node, context: Context) -> str | None:
        assert node.graph is not None
        misses: list[tuple[float, str]] = []
        for found in _fit(self.pattern, node.outputs[0], Found({}), misses):
            if SURVEY not in node.graph.meta:
                node.graph.meta[SURVEY] = _survey(node.graph, context)
            if (miss := self._fire(found, node.graph.meta[SURVEY], context)) is None:
                if self.is_needed:
                    del node.graph.meta[SURVEY]
                return None
            misses.append(miss)
        fitted, reason = max(misses, key=lambda miss: miss[0], default=(0, ""))
        return reason if 2 * fitted > len(layers(self.pattern)) else None

    def _fire(self, found: Found, survey: _Survey, context: Context) -> tuple[float, str] | None:
        """Gives how far it got and why no further, or None once it has fired."""

        def known(value: ir.Value) -> Fact:
            return survey.facts.get(value.name) or Fact()

        root, fitted = found.nodes[0][1], len(found.nodes)
        for number, value in found.numbers:
            array = known(value).constant
            if array is None or array.size != 1 or array.dtype.hasobject or not is_near(float(array.item()), number):
                return fitted + 0.5, f"{value.name!r} is not the constant {number:g}"
        if isinstance(attributes := self.decide(found, known), str):
            return fitted + 1, attributes
        for each in layers(self.replacement):
            if each.operator in context.unfit:
                return fitted + 2, f"{each.operator} cannot run in this network: {context.unfit[each.operator]}"
        if not self.is_needed and (reason := self._difference(found, attributes, known, survey)):
            return fitted + 2, reason

        nodes = self._write(found, found.tensors, attributes)
        root.append(nodes)
        for old, new in zip(root.outputs, nodes[-1].outputs, strict=True):
            if old.name:
                new.type, new.shape = old.type, old.shape
                substitute(old, new)
        return None

    def _difference(self, found: Found, attributes: Mapping[str, Any], known: Known, survey: _Survey) -> str | None:
        """Tries the replacement by itself, on what is known of the pattern's inputs."""
        inputs = {name: ir.Value(name=name) for name in found.tensors}
        for name, value in inputs.items():
            set_fact(value, dataclasses.replace(known(found.tensors[name])))
        nodes = self._write(found, inputs, attributes)
        trial, context = ir.Graph(list(inputs.values()), nodes[-1].outputs, nodes=nodes), Context()
        try:
            apply_passes(trial, ("infer_shapes",), context)
        except InvalidModelError as error:
            return f"the replacement does not fit: {error}"
        for guard in context.guards:
            if guard.message and guard.condition not in survey.conditions:
                return f"for some requests the replacement may not fit: {explain(guard.message, guard.details)}"
        for old, new in zip(map(known, found.nodes[0][1].outputs), map(fact, trial.outputs), strict=True):
            if old.shape is None or old.dtype is None:
                return "the type or rank of its result is only known at run time"
            if (str(old.dtype), old.shape) != (str(new.dtype), new.shape):
                shown = [f"{each.dtype} {list(each.shape or ())}" for each in (new, old)]
                return "the replacement would give {} in place of {}".format(*shown)
        return None

    def _write(self, found: Found, tensors: Mapping[str, ir.Value], attributes: Mapping[str, Any]) -> list[ir.Node]:
        root, nodes = found.nodes[0][1], list[ir.Node]()
        trail = [name for _, node in reversed(found.nodes) for name in layers_of(node) if node is not root]

        def add(node: ir.Node) -> ir.Value:
            set_layers(node, [*trail, *layers_of(root)])
            for value in node.outputs:
                value.name = f"{name_of(root.outputs[0])} ({self.name} {len(nodes)}.{value.index()})"
            nodes.append(node)
            return node.outputs[0]

        def write(layer: Layer) -> ir.Value:
            inputs: list[Any] = [write(each) if isinstance(each, Layer) else each for each in layer.inputs]
            inputs = [tensors[each] if isinstance(each, str) else each for each in inputs]
            like = next((each for each in inputs if isinstance(each, ir.Value)), None)
            for slot, each in enumerate(inputs):
                if isinstance(each, float):
                    number = add(make_node("Constant", [], {"value": ir.tensor(np.array(each))}))
                    inputs[slot] = add(make_node("CastLike", [number, like], {}))
            if layer is not self.replacement:
                return add(make_node(layer.operator, inputs, layer.attributes))
            return add(make_node(layer.operator, inputs, {**layer.attributes, **attributes}, len(root.outputs)))

        write(self.replacement)
        return nodes


def make_node(
    operator: str, inputs: Sequence[ir.Value | None], attributes: Mapping[str, Any], outputs: int = 1, version: int = 0
) -> ir.Node:
    """Each attribute gets the kind that the schema has for it, so that 2 may stand for 2.0."""
    domain, _, op_type = operator.rpartition(".")
    version = version or (1 if domain else REPLACEMENT_VERSION)
    schema: Any = schema_for(op_type, version, domain)
    converted = []
    for name, value in attributes.items():
        kind = ir.AttributeType(int(schema.attributes[name].type)) if schema and name in schema.attributes else None
        if isinstance(value, np.ndarray | np.generic):
            value = ir.tensor(np.asarray(value)) if kind == ir.AttributeType.TENSOR else value.tolist()
        if kind in (ir.AttributeType.FLOAT, ir.AttributeType.FLOATS) and np.asarray(value).dtype.kind in "iuf":
            value = np.asarray(value, np.float32).tolist()
        is_empty = isinstance(value, list | tuple) and not value
        converted.append(ir.convenience.convert_attribute(name, value, kind if is_empty else None))
    return ir.Node(domain, op_type, inputs, converted, num_outputs=outputs, version=version)


def _fit(part: Part, value: ir.Value, found: Found, misses: list[tuple[float, str]]) -> Iterator[Found]:
    """Every way in which `part` fits the layers that make `value`. Each way in which it does not adds to `misses`."""
    name = part if isinstance(part, str) else part.name if isinstance(part, Layer) else ""
    if name and found.tensors.get(name, value) is not value:
        misses.append(
            (len(found.nodes) + 0.25, f"{name} would be both {found.tensors[name].name!r} and {value.name!r}")
        )
        return
    found = found._replace(tensors=found.tensors | {name: value}) if name else found
    if not isinstance(part, Layer):
        yield found if name else found._replace(numbers=(*found.numbers, (float(part), value)))
        return
    node = value.producer()
    if node is None or qualified_name(node) != part.operator or value.index():
        maker = f"comes from {qualified_name(node)}, not" if node else "does not come"
        misses.append((len(found.nodes), f"{value.name!r} {maker} from {part.operator}"))
        return
    if reason := _misfit(part, node):
        misses.append((len(found.nodes) + 1, f"layer {layers_of(node)[-1]!r} {reason}"))
        return
    inputs: list[Any] = list(node.inputs[: len(part.inputs)])
    found = found._replace(nodes=(*found.nodes, (part, node)))
    for order in [inputs, inputs[::-1]] if part.operator in _COMMUTATIVE and len(node.inputs) == 2 else [inputs]:
        ways = [found]
        for inner, operand in zip(part.inputs, order, strict=True):
            ways = [way for each in ways for way in _fit(inner, operand, each, misses)]
        yield from ways


def _misfit(layer: Layer, node: ir.Node) -> str | None:
    if not is_free(node):
        return "may not be fused: it has a hint, a pin or a side effect"
    given = [slot for slot, value in enumerate(node.inputs) if value is not None]
    if (given[: len(layer.inputs)] if layer.is_open else given) != list(range(len(layer.inputs))):
        return f"has {len(given)} inputs, not {len(layer.inputs)}"
    # An attribute that the rule cannot see must have its default.
    call, plain = Call(node), ir.Node(node.domain, node.op_type, [], version=node.version)
    set_layers(plain, layers_of(node))
    wanted = {name: Call(plain)[name] for name in (() if layer.name else node.attributes)} | layer.attributes
    for name, expected in wanted.items():
        actual = call[name]
        if not (is_near(actual, expected or 0) if isinstance(actual, float) else np.array_equal(actual, expected)):
            return f"has {name} = {actual!r}, not {expected!r}"
    return None


def _survey(graph: ir.Graph, context: Context) -> _Survey:
    """Infers shapes on a copy, as far as the graph is valid."""
    copy, scratch = graph.clone(), Context(max_bytes=context.max_bytes, advisers=context.advisers)
    for value, original in zip(copy.inputs, graph.inputs, strict=True):
        set_fact(value, dataclasses.replace(fact(original)))
    made = (value for node in copy for value in node.outputs)
    # As outputs, tensors keep their names whatever their layers are expanded into.
    copy.outputs.extend([value for value in made if value.name and not value.is_graph_output()])
    with contextlib.suppress(InvalidModelError):
        apply_passes(copy, ("close_subgraphs", "infer_shapes"), scratch)
    values = (*copy.inputs, *copy.initializers.values(), *copy.outputs)
    conditions = {guard.condition for guard in scratch.guards if guard.message}
    return _Survey({value.name: fact(value) for value in values}, conditions)
