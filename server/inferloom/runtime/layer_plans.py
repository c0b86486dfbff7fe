"""Runs one layer by itself, as sessions do. A plan is built for the types and ranks of its inputs, not for their sizes.

Images stay channels last between layers, as they do inside a fused plan. Transposes round the layer say so, and cost
nothing.
"""

import threading
from collections.abc import Collection, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from inferloom.backends.base import Cancellation, Frame
from inferloom.backends.resident import Resident, on_host
from inferloom.errors import InvalidArgumentError, InvalidModelError
from inferloom.graph.facts import Fact
from inferloom.graph.identity import Identity
from inferloom.graph.layers import layers_of, name_of, set_layers
from inferloom.graph.sizes import symbol
from inferloom.passes.mark_growth import GROWS
from inferloom.passes.specialise import specialise
from inferloom.runtime.isolation import isolate
from inferloom.runtime.placement import Preferences
from inferloom.runtime.plan import Plan, unreported
from inferloom.runtime.shape_guard import UncoveredError

_PLANS_PER_LAYER = 3
# An integer vector no longer than this may hold a shape, and rules need to know how many sizes it has.
_LONGEST_SHAPE = 16


class Held(NamedTuple):
    """A tensor as a session keeps it. `array` has the user's shape, in whatever layout, and is never written."""

    array: Any
    # Whether it follows from weights alone, and so may be compiled in.
    is_static: bool = False
    # Whether an edit of this session lies behind it.
    is_edited: bool = False
    is_channels_last: bool = False
    # For a state: where its back end keeps it, perhaps with room to grow.
    resident: Resident | None = None

    @staticmethod
    def of(tensor: Any, is_static: bool = False, is_edited: bool = False, is_channels_last: bool = False) -> "Held":
        resident = tensor if isinstance(tensor, Resident) else None
        return Held(on_host(tensor), is_static, is_edited, is_channels_last, resident)

    @property
    def stored(self) -> Any:
        """The tensor with its axes in the order of memory."""
        return np.moveaxis(self.array, 1, -1) if self.is_channels_last else self.resident or self.array

    @property
    def growing_axis(self) -> int | None:
        """The one that was given room, even if that is used up."""
        return self.resident.storage.axis if self.resident and self.resident.storage else None


class LayerPlans:
    """The latest few plans of each layer. Thread-safe, so that sessions share those of unedited layers."""

    def __init__(self, building: threading.Lock) -> None:
        self._plans: dict[str, dict[Hashable, tuple[Plan, Any]]] = {}
        self._building = building

    def run(
        self,
        model: ir.Model,
        node: ir.Node,
        inputs: Mapping[ir.Value, Held],
        preferences: Preferences,
        cancellation: Cancellation,
        carried: Collection[str],
    ) -> tuple[list[Any], bool, str | None]:
        """The node's results, whether the first is channels last, and the back end that it ran on."""
        for optimise in (True, False):
            plan = self.prepare(model, node, inputs, preferences, optimise)
            frame = Frame({_fed_name(value, held): held.stored for value, held in inputs.items()}, cancellation)
            frame.carried = () if _gives_channels_last(node, inputs) else carried
            plan.run([frame])
            if not isinstance(frame.error, UncoveredError):
                break
        if frame.error:
            raise frame.error
        found = iter(frame.tensors[name] for name in plan.outputs)
        results: list[Any] = [next(found) if value.name else None for value in node.outputs]
        if is_last := _gives_channels_last(node, inputs):
            results[0] = np.moveaxis(on_host(results[0]), -1, 1)
        steps = [step.backend for step in plan.steps if step.layers]
        return results, is_last, steps[-1] if steps else None

    def prepare(
        self,
        model: ir.Model,
        node: ir.Node,
        inputs: Mapping[ir.Value, Held],
        preferences: Preferences,
        optimise: bool = True,
    ) -> Plan:
        exact = {value for value in node.inputs[1:] if node.op_type.startswith("Conv")}
        facts = {value: _fact(held, value in exact) for value, held in inputs.items()}
        forms = {value: _form(value, facts[value], held) for value, held in inputs.items()}
        slots = tuple(value is not None and value.name for value in node.inputs)
        key = (optimise, preferences.wishes.get(str(node.name)), slots, *forms.values())
        plans = self._plans.setdefault(str(node.name), {})
        if (entry := plans.get(key)) is None:
            with self._building:
                alone = isolate(model, node, facts)
                _transpose_edges(alone.graph, inputs, _gives_channels_last(node, inputs))
                try:
                    graph = specialise(alone, [name_of(value) for value in alone.graph.outputs], ())
                    _mark_growing(graph, inputs)
                    plan = Plan(graph, preferences if optimise else preferences.plain(), optimise, unreported)
                except InvalidModelError as error:
                    raise InvalidArgumentError(str(error)) from None
                # A weight's identity lasts only as long as the weight.
                plans[key] = entry = (plan, [known.constant for known in facts.values()])
                while len(plans) > _PLANS_PER_LAYER:
                    del plans[next(iter(plans))]
        return entry[0]


def _fact(held: Held, is_exact: bool) -> Fact:
    array = held.array
    if not isinstance(array, np.ndarray):
        return Fact()
    if held.is_static:
        return Fact.of(array)
    is_exact |= array.dtype.kind == "i" and array.ndim == 1 and array.size <= _LONGEST_SHAPE
    return Fact(array.dtype, array.shape if is_exact else tuple(symbol() for _ in array.shape))


def _form(value: ir.Value, known: Fact, held: Held) -> Hashable:
    if known.constant is not None:
        return value.name, Identity(known.constant)
    sizes = None if known.shape is None else tuple(size if isinstance(size, int) else None for size in known.shape)
    return value.name, str(known.dtype), sizes, held.is_channels_last, held.growing_axis


def _gives_channels_last(node: ir.Node, inputs: Mapping[ir.Value, Held]) -> bool:
    """A convolution's result is. So is that of a layer which is sure to keep the rank of such a tensor."""
    ranks = [np.ndim(held.array) if isinstance(held.array, np.ndarray) else 0 for held in inputs.values()]
    if node.domain or max(ranks, default=0) not in (4, 5) or all(held.is_static for held in inputs.values()):
        return False
    keeps_rank = node.op_type in _KEEPING_RANK
    return node.op_type == "Conv" or (
        keeps_rank and any(held.is_channels_last and held.array.ndim == max(ranks) for held in inputs.values())
    )


_KEEPING_RANK = frozenset(
    [
        "Add",
        "Sub",
        "Mul",
        "Div",
        "Relu",
        "LeakyRelu",
        "PRelu",
        "Clip",
        "Sigmoid",
        "Tanh",
        "Gelu",
        "HardSigmoid",
        "HardSwish",
        "BatchNormalization",
        "MaxPool",
        "AveragePool",
        "Concat",
    ]
)


def _mark_growing(graph: ir.Graph, inputs: Mapping[ir.Value, Held]) -> None:
    axes = {value.name: held.growing_axis for value, held in inputs.items() if held.growing_axis is not None}
    for value in graph.inputs:
        if value.name in axes:
            value.meta[GROWS] = axes[value.name]


def _fed_name(value: ir.Value, held: Held) -> str:
    return f"{value.name} (channels last)" if held.is_channels_last else name_of(value)


def _transpose_edges(graph: ir.Graph, inputs: Mapping[ir.Value, Held], output_too: bool) -> None:
    node = graph[0]
    by_name = {value.name: (value, held) for value, held in inputs.items()}
    for place, value in enumerate(list(graph.inputs)):
        original, held = by_name[value.name]
        if held.is_channels_last:
            rank = held.array.ndim
            assert value.shape is not None
            shape = ir.Shape([value.shape[0], *value.shape[2:], value.shape[1]])
            graph.inputs[place] = fed = ir.Value(name=_fed_name(original, held), type=value.type, shape=shape)
            first = _transpose(fed, [0, rank - 1, *range(1, rank - 1)], f"{value.name} (channels first)")
            node.prepend(first)
            value.replace_all_uses_with(first.outputs[0])
    if output_too:
        rank = max(np.ndim(held.array) for held in inputs.values())
        last = _transpose(graph.outputs[0], [0, *range(2, rank), 1], f"{graph.outputs[0].name} (as held)")
        node.append(last)
        graph.outputs[0] = last.outputs[0]
    for each in graph:
        set_layers(each, layers_of(node))


def _transpose(value: ir.Value, order: list[int], name: str) -> ir.Node:
    node = ir.node("Transpose", [value], {"perm": order}, name=name)
    node.outputs[0].name = name
    return node
