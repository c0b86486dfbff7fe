"""Gives each node to the first back end that takes it, and cuts the graph into the runs that become stages."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from inferloom.backends.base import Backend
from inferloom.errors import UnsupportedError
from inferloom.graph.facts import fact
from inferloom.graph.layers import label
from inferloom.passes.branches import is_branching
from inferloom.passes.fold_sizes import holds_sizes

_MOST_LISTED = 5


@dataclass
class Run:
    """Consecutive nodes for one back end. An If has no back end: its branches are placed for themselves."""

    backend: Backend | None
    nodes: list[ir.Node]
    reason: str = ""


def place(graph: ir.Graph, backends: Sequence[Backend]) -> list[Run]:
    """Raises one error that lists every layer that no back end takes."""
    runs: list[Run] = []
    refused: dict[str, list[str]] = {}
    is_open = False
    for node in graph:
        if holds_sizes(node):
            continue
        backend, reason = (None, "") if is_branching(node) else _choose(node, backends)
        if backend is None and not is_branching(node):
            refused.setdefault(reason, []).append(label(node))
        elif is_open and runs and runs[-1].backend is backend:
            runs[-1].nodes.append(node)
        else:
            runs.append(Run(backend, [node], reason))
        # Elements that later shapes depend on must be read before anything after them is bound.
        is_open = backend is not None and backend.compiles and not any(fact(each).is_read for each in node.outputs)
    if refused:
        lines = [f"  {_some(layers)}: {reason}" for reason, layers in refused.items()]
        raise UnsupportedError("\n".join(["no back end can run these layers:", *lines]))
    return runs


def _choose(node: ir.Node, backends: Sequence[Backend]) -> tuple[Backend | None, str]:
    reasons: list[str] = []
    for backend in backends:
        if (reason := backend.refusal(node)) is None:
            return backend, "; ".join(reasons)
        reasons.append(f"{backend.name}: {reason}")
    return None, "; ".join(reasons)


def _some(layers: list[str]) -> str:
    more = len(layers) - _MOST_LISTED
    return ", ".join(layers[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")
