"""The symbols and graphs that one remote caller holds, by number and within limits."""

import itertools
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from inferloom.errors import InvalidArgumentError, ResourceExhaustedError
from inferloom.symbol.graphs import Graph
from inferloom.symbol.nodes import Heads, Node, walk

_Held = TypeVar("_Held", Heads, Graph)


@dataclass(frozen=True)
class HandleLimits:
    max_handles: int
    # It bounds the nodes that the handles keep alive, and also the outputs that they list.
    max_nodes: int


class Handles:
    """For one thread at a time. A node counts for as long as any handle leads to it."""

    def __init__(self, limits: HandleLimits) -> None:
        self._limits = limits
        self._numbers = itertools.count(1)
        self._held: dict[int, Heads | Graph] = {}
        self._outputs: dict[int, int] = {}
        self._output_total = 0
        self._nodes: weakref.WeakSet[Node] = weakref.WeakSet()

    def get(self, number: int, kind: type[_Held]) -> _Held:
        if not isinstance(held := self._held.get(number), kind):
            what = "symbol" if kind is Heads else "graph"
            raise InvalidArgumentError(f"{number} is not the handle of a {what} in this workspace")
        return held

    def add(self, things: Sequence[Heads | Graph]) -> list[int]:
        """Numbers for all of them, or an error and none."""
        if len(self._held) + len(things) > self._limits.max_handles:
            raise ResourceExhaustedError(
                f"a workspace may hold {self._limits.max_handles:,} handles (--max-workspace-handles); release some"
            )
        entries = [entry for thing in things for entry in thing.entries]
        fresh = walk(entries, self._nodes)
        self.require_room(len(fresh), len(entries))
        self._nodes.update(fresh)
        numbers = [next(self._numbers) for _ in things]
        for number, thing in zip(numbers, things, strict=True):
            self._held[number] = thing
            self._count_outputs(number)
        return numbers

    def require_room(self, nodes: int, outputs: int) -> None:
        if max(len(self._nodes) + nodes, self._output_total + outputs) > self._limits.max_nodes:
            raise ResourceExhaustedError(
                f"a workspace may hold {self._limits.max_nodes:,} nodes, and as many outputs (--max-workspace-nodes); "
                "release some handles"
            )

    def recount(self, number: int) -> None:
        """After a call that changed something in place, which may have made variables for a node's missing inputs."""
        self._count_outputs(number)
        self._nodes.update(node for entry in self._held[number].entries for node in entry.node.before())

    def release(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self._held.pop(number, None)
            self._output_total -= self._outputs.pop(number, 0)

    def _count_outputs(self, number: int) -> None:
        count = len(self._held[number].entries)
        self._output_total += count - self._outputs.get(number, 0)
        self._outputs[number] = count
