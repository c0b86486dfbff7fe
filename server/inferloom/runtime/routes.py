"""The way that a request goes through the Ifs that it decides before anything runs. See passes/selectors.py."""

import contextlib
from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from inferloom.backends.base import Cancellation, Frame
from inferloom.errors import Error
from inferloom.graph.facts import fact
from inferloom.graph.layers import name_of
from inferloom.passes.base import INFERRING, apply_passes
from inferloom.passes.selectors import Selection
from inferloom.runtime.placement import Preferences
from inferloom.runtime.plan import context_for
from inferloom.runtime.shape_guard import ShapeGuard


class Route:
    """That of the example `feeds`, as far as the graph is valid along it. It takes `graph` over."""

    def __init__(self, graph: ir.Graph, backends: Preferences, selection: Selection, feeds: Mapping[str, Any]) -> None:
        context = context_for(graph, backends, True, selection, feeds)
        with contextlib.suppress(Error):
            apply_passes(graph, INFERRING, context)
        self.decides_any = bool(context.decisions)
        inputs = [(name_of(value), fact(value)) for value in graph.inputs]
        self._guard = ShapeGuard(inputs, set(), context.decisions)

    def is_taken_by(self, feeds: Mapping[str, Any]) -> bool:
        self._guard.apply(frame := Frame(dict(feeds), Cancellation()))
        return frame.error is None
