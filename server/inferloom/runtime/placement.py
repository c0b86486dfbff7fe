"""Gives each node to the first back end that takes it, and cuts the graph into the runs that become stages."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import onnx_ir as ir

from inferloom.backends.base import BACKENDS, Backend
from inferloom.backends.reference import ReferenceBackend
from inferloom.backends.stand_in import StandInBackend
from inferloom.errors import InvalidArgumentError, UnsupportedError
from inferloom.graph.facts import fact, symbols_in
from inferloom.graph.layers import all_graphs, label, layers_of, subgraphs
from inferloom.graph.sizes import Atom
from inferloom.ops.base import qualified_name
from inferloom.ops.contrib.base import CONTRIB
from inferloom.passes.branches import is_control_flow
from inferloom.passes.compile_bodies import BODIES
from inferloom.passes.fold_sizes import holds_sizes

_MOST_LISTED = 5


class RefusedError(UnsupportedError):
    """There are layers that none of a network's back ends takes."""


class Wish(NamedTuple):
    """A hint tries a back end first. A pin allows no other."""

    backend: str
    is_pin: bool


class Preferences(Sequence[Backend]):
    """The back ends of a network, the most preferred first, and what was asked for single layers and rules."""

    def __init__(self, backends: Sequence[Backend], disabled_rules: Collection[str] = ()) -> None:
        self._backends, self.disabled_rules = list(backends), frozenset(disabled_rules)
        self.wishes: dict[str, Wish] = {}
        # Prototypes whose validators refuse this network, with their reasons.
        self.unfit: dict[str, str] = {}

    def __getitem__(self, index: Any) -> Any:
        return self._backends[index]

    def __len__(self) -> int:
        return len(self._backends)

    def copy(self) -> "Preferences":
        other = Preferences(self._backends, self.disabled_rules)
        other.wishes, other.unfit = dict(self.wishes), self.unfit
        return other

    def plain(self) -> "Preferences":
        """For the unoptimised plan, which takes what the optimised one does not cover. It always has the reference."""
        other = self.copy()
        if not any(isinstance(backend, ReferenceBackend) for backend in self):
            other._backends.append(ReferenceBackend(self[0].settings))
        return other

    def wish(self, node: ir.Node, wish: Wish | None) -> None:
        """For a layer and all that are inside it."""
        if wish and wish.backend not in BACKENDS and wish.backend not in (backend.name for backend in self):
            raise InvalidArgumentError(f"no back end is named {wish.backend!r}; expected one of {', '.join(BACKENDS)}")
        if wish and wish.is_pin and wish.backend not in (names := [backend.name for backend in self]):
            raise UnsupportedError(
                f"{label(node)} is pinned to {wish.backend}, and the back ends in use are {', '.join(names)}"
            )
        inner = (each for body in subgraphs(node) for graph in all_graphs(body) for each in graph)
        for name in (name for each in (node, *inner) for name in layers_of(each)):
            self.wishes.pop(name, None)
            if wish:
                self.wishes[name] = wish

    @property
    def apart(self) -> frozenset[str]:
        """The layers that no rule may fuse, since they may run elsewhere than their neighbours."""
        return frozenset(name for name, wish in self.wishes.items() if wish.backend != self[0].name)

    def compiles_into_stage(self, node: ir.Node) -> bool:
        """Whether the first back end branches, and takes this node. Of an If or a loop, it may still take the body."""
        first = self[0]
        if not first.branches or qualified_name(node) in self.unfit or self.candidates(node)[0][:1] != [first]:
            return False
        return is_control_flow(node) or first.refusal(node) is None

    def compiles_parts(self, node: ir.Node, parts: Sequence[ir.Node]) -> bool:
        for backend in self.candidates(node)[0] if qualified_name(node) not in self.unfit else ():
            if backend.compiles and not any(map(backend.refusal, parts)):
                return True
            if backend.refusal(node) is None:
                break
        return False

    def expands(self, node: ir.Node) -> bool:
        """One of ONNX Runtime's operators stays whole for a back end that is preferred and knows it."""
        return qualified_name(node) not in CONTRIB or not any(
            each.advise(node) for each in self.candidates(node)[0][:1]
        )

    def candidates(self, node: ir.Node) -> tuple[list[Backend], bool]:
        """The back ends to try for a node, and whether it is pinned."""
        wishes = [self.wishes[name] for name in layers_of(node) if name in self.wishes] if self.wishes else []
        if not wishes:
            return self._backends, False
        name, is_pin = max(wishes, key=lambda wish: wish.is_pin)
        wished = [backend for backend in self if backend.name == name]
        return wished + [backend for backend in self if backend.name != name and not is_pin], is_pin


@dataclass
class Run:
    """Consecutive nodes for one back end. An If, Loop or Scan that runs from Python has none."""

    backend: Backend | None
    nodes: list[ir.Node]
    reason: str = ""


def place(graph: Iterable[ir.Node], backends: Preferences) -> list[Run]:
    """Raises one error that lists every layer that no back end takes."""
    runs: list[Run] = []
    refused: dict[str, list[str]] = {}
    is_open = False
    # Sizes that are read from the results of the last run, once it has ended.
    unread: set[Atom] = set()
    for node in graph:
        if holds_sizes(node):
            continue
        if is_control_flow(node):
            backend, reason = backends[0] if BODIES in node.meta and not backends[0].refusal(node) else None, ""
        else:
            backend, reason = _choose(node, backends)
        if backend is None and not is_control_flow(node):
            refused.setdefault(reason, []).append(label(node))
        elif is_open and runs and runs[-1].backend is backend and not _may_wait_for(node, runs[-1], unread):
            runs[-1].nodes.append(node)
        else:
            runs.append(Run(backend, [node], reason))
            unread = set()
        is_open = backend is not None and (backend.compiles or backend.takes_runs)
        unread |= symbols_in(each for each in node.outputs if fact(each).is_read)
    if refused:
        lines = [f"  {_some(layers)}: {reason}" for reason, layers in refused.items()]
        raise RefusedError("\n".join(["no back end can run these layers:", *lines]))
    return runs


def _may_wait_for(node: ir.Node, run: Run, unread: set[Atom]) -> bool:
    """Whether `node` needs sizes that are known only once `run` has ended. Any may be, if that is not compiled."""
    assert run.backend is not None
    if run.backend.compiles:
        return bool(unread) and not unread.isdisjoint(symbols_in([*node.inputs, *node.outputs]))
    return bool(unread) or any(value and holds_sizes(value.producer()) for value in node.inputs)


def _choose(node: ir.Node, backends: Preferences) -> tuple[Backend | None, str]:
    if (unfit := backends.unfit.get(qualified_name(node))) is not None:
        return None, unfit
    candidates, is_pinned = backends.candidates(node)
    reasons: list[str] = []
    for backend in candidates:
        if (reason := backend.refusal(node)) is None:
            return backend, "; ".join(reasons)
        reasons.append(f"{backend.name}: {reason}")
    if not is_pinned and (placeholder := StandInBackend(backends[0].settings)).refusal(node) is None:
        return placeholder, "no operator or fusing rule replaces it"
    return None, "it is pinned to " * is_pinned + "; ".join(reasons)


def _some(layers: list[str]) -> str:
    more = len(layers) - _MOST_LISTED
    return ", ".join(layers[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")
