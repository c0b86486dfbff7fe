"""The one order of a composed graph: depth first, left to right, data inputs before control dependencies."""

from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

import onnx_ir as ir

from inferloom.errors import InvalidModelError
from inferloom.graph.layers import label, nodes_by_layer, runs_after

_Item = TypeVar("_Item", bound=Hashable)
# An operator, or a variable: an input or a weight.
Member = ir.Node | ir.Value


def post_order(
    roots: Iterable[_Item], before: Callable[[_Item], Iterable[_Item]], skip: Container[_Item] = ()
) -> list[_Item]:
    """All that `roots` depend on, each after what it depends on. Items in `skip` are neither listed nor entered."""
    order: list[_Item] = []
    seen: set[_Item] = set()
    path: list[tuple[_Item | None, Iterator[_Item]]] = [(None, iter(roots))]
    while path:
        item, pending = path[-1]
        first = next((each for each in pending if each not in seen and each not in skip), None)
        if first is not None:
            seen.add(first)
            path.append((first, iter(before(first))))
            continue
        path.pop()
        if item is not None:
            order.append(item)
    return order


def member_of(value: ir.Value) -> Member:
    producer = value.producer()
    return value if producer is None else producer


def entries_of(member: Member) -> list[ir.Value]:
    return [member] if isinstance(member, ir.Value) else list(member.outputs)


class Ordered:
    """The members that a graph's outputs and any `more` tensors depend on. Their positions are their ids."""

    def __init__(self, graph: ir.Graph, more: Iterable[ir.Value] = ()) -> None:
        self._named: dict[str, Sequence[Member]]
        self._named = {str(value.name): [value] for value in (*graph.inputs, *graph.initializers.values())}
        self._named |= nodes_by_layer(graph)
        self.members: list[Member] = post_order(map(member_of, (*graph.outputs, *more)), self.before)
        self.nodes = [member for member in self.members if isinstance(member, ir.Node)]
        self.variables = [member for member in self.members if isinstance(member, ir.Value)]
        self.entries = [value for member in self.members for value in entries_of(member)]
        self.ids = {member: number for number, member in enumerate(self.members)}
        for node in self.nodes:
            if any(self.ids[each] >= self.ids[node] for each in self.before(node)):
                raise InvalidModelError(f"control edges and the order of writes make a cycle through {label(node)}")

    def controls(self, member: Member) -> list[Member]:
        names = [] if isinstance(member, ir.Value) else runs_after(member)
        return list(dict.fromkeys(each for name in names for each in self._named.get(name, ())))

    def before(self, member: Member) -> list[Member]:
        inputs = () if isinstance(member, ir.Value) else member.inputs
        return [*(member_of(value) for value in inputs if value is not None), *self.controls(member)]
