"""A graph: outputs and attributes, and the passes that make another from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from inferloom.graph.layers import name_of, tensors_by_name
from inferloom.ops.mutation import is_write
from inferloom.passes.base import apply_passes
from inferloom.passes.composed.annotate import annotate
from inferloom.passes.composed.base import CONTRACTS, ComposedContext, Contract, check_names, check_present
from inferloom.passes.composed.standardise import standardise
from inferloom.runtime import Options
from inferloom.runtime.placement import Preferences, place
from inferloom.symbol.compose import require_composed
from inferloom.symbol.conversion import Conversion
from inferloom.symbol.nodes import Entry, walk


@dataclass(eq=False, repr=False)
class Graph:
    outputs: list[Entry]
    # A key is in one of the two.
    attributes: dict[str, Any] = field(default_factory=dict)
    entry_lists: dict[str, list[Entry]] = field(default_factory=dict)

    @property
    def entries(self) -> list[Entry]:
        return [*self.outputs, *(entry for each in self.entry_lists.values() for entry in each)]

    def apply_passes(self, names: Sequence[str]) -> "Graph":
        check_names(names)
        require_composed(walk(self.entries))
        graph = Graph(self.outputs, dict(self.attributes), dict(self.entry_lists))
        for name in names:
            graph = graph.apply(name)
        return graph

    def apply(self, name: str) -> "Graph":
        contract = CONTRACTS.get(name, Contract())
        for key in contract.needs:
            check_present(name, key, self.attributes.keys() | self.entry_lists.keys())
        # A list is followed through the pass by its tensors' names, which passes hand on to what replaces them.
        conversion = Conversion(self.outputs, self.entries)
        graph = conversion.graph
        lists = {key: [conversion.value(entry) for entry in each] for key, each in self.entry_lists.items()}
        names = {key: [name_of(value) for value in values] for key, values in lists.items()}
        attributes = dict(self.attributes)
        context = ComposedContext(attributes=attributes, entries=lists, place=_place)
        if name in CONTRACTS:
            apply_passes(graph, [name], context)
        else:
            annotate(graph, context, lambda node: name == "infer_shapes")
            apply_passes(graph, [] if name == "infer_shapes" else [name], context)
            standardise(graph)
        if not contract.rewrites:
            return Graph(self.outputs, context.attributes, self.entry_lists)

        tensors = tensors_by_name(graph)
        kept = {key: [each for each in names[key] if each in tensors] for key in context.entries}
        found = iter(
            conversion.entries([*graph.outputs, *(tensors[each] for listed in kept.values() for each in listed)])
        )
        outputs = [next(found) for _ in graph.outputs]
        moved = {each: next(found) for listed in kept.values() for each in listed}
        entry_lists = {
            key: [moved.get(each, old) for each, old in zip(names[key], self.entry_lists[key], strict=True)]
            for key in kept
        }
        # What described the old graph goes, unless the pass has brought a whole new set of attributes.
        if outputs != self.outputs and context.attributes is attributes:
            stale = {key for other in CONTRACTS.values() for key in other.provides} - set(contract.provides)
            context.attributes = {key: value for key, value in attributes.items() if key not in stale}
        return Graph(outputs, context.attributes, entry_lists)


def _place(graph: ir.Graph, backends: Sequence[str]) -> Mapping[ir.Node, str]:
    runs = place(
        [node for node in graph if not is_write(node)], Preferences(Options(tuple(backends)).create_backends())
    )
    return {node: run.backend.name for run in runs if run.backend for node in run.nodes}
