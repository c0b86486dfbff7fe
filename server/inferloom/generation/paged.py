"""A decoder with a plan of its own, for one stream a request: its cache is in pages, and only one row has logits."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from inferloom.backends.base import Frame, Progress
from inferloom.backends.resident import Resident, Storage, on_host
from inferloom.errors import Error, UnsupportedError
from inferloom.generation.decoder import IDS, MASK, POSITIONS, Decoder, Roles
from inferloom.generation.scheduler import Chunking
from inferloom.generation.streams import Stream
from inferloom.graph import sizes
from inferloom.graph.facts import Fact, fact, set_fact
from inferloom.graph.layers import name_everything, name_of
from inferloom.graph.weights import from_numpy
from inferloom.ops.caches import PAGE_UNIT_BYTES
from inferloom.passes.page_cache import PAGING, Paging
from inferloom.runtime import Engine

# The inputs and the output that the plan adds. The first has no elements, and only gives the length of the past.
_HELD, _CACHE, _PAGES, _LOGITS = "inferloom held", "inferloom cache", "inferloom pages", "inferloom logits"
_LINE_BYTES = 64


class _Memory(NamedTuple):
    storage: Storage
    distance: int


class PagedDecoder(Decoder):
    """Raises an Error, with the reason, if the network's cache cannot be paged."""

    chunking = Chunking.ANYWHERE

    def __init__(self, engine: Engine, roles: Roles, progress: Progress) -> None:
        self._engine, self._roles, self._dtype = engine, roles, engine.preferences[0].cache_type
        if odd := sorted(roles.given.keys() - {IDS, MASK, POSITIONS}):
            raise UnsupportedError(f"it has the input {odd[0]!r}")
        self.plan, self._elements = engine.plans.adapted([roles.logits], "paged", self._adapt, progress)
        self.page_bytes = self._elements * self._dtype.itemsize
        self._origin = self.plan.allocate(_CACHE, self._dtype, (PAGE_UNIT_BYTES,))

    def new_page(self) -> _Memory:
        spare = _LINE_BYTES // self._dtype.itemsize
        storage: Any = self.plan.allocate(_CACHE, self._dtype, (self._elements + spare,), self._origin).storage
        origin: Any = self._origin.storage
        return _Memory(storage, (storage.address + -storage.address % _LINE_BYTES - origin.address) // PAGE_UNIT_BYTES)

    def step(self, work: Sequence[tuple[Stream, int]]) -> list[np.ndarray | Error]:
        frames = []
        for stream, count in work:
            tensors: dict[str, np.ndarray | Resident] = {
                **self._roles.feeds(stream, count),
                _HELD: np.empty((stream.computed, 0), np.uint8),
                _CACHE: self._origin,
                _PAGES: np.array([page.memory.distance for page in stream.pages], np.int64),
            }
            frames.append(Frame(tensors, stream.cancellation))
        self.plan.run(frames)
        return [
            type(frame.error)(f"{self._engine.name}: {frame.error}".removeprefix(": "))
            if frame.error
            else on_host(frame.tensors[_LOGITS]).astype(np.float32, copy=False).ravel()
            for frame in frames
        ]

    def _adapt(self, graph: ir.Graph) -> Callable[[], int]:
        """Gives the way to learn the elements of a page."""
        held, new = sizes.symbol(), sizes.symbol()
        pasts = [value for value in graph.inputs if value.name in self._roles.empty]
        for value in graph.inputs:
            if value in pasts:
                shape: Any = [size or held for size in self._roles.empty[name_of(value)].shape]
            else:
                shape = 1, held + new if value.name == MASK else new
            set_fact(value, Fact(fact(value).dtype, tuple(shape)))
        added = {
            _HELD: Fact(np.dtype(np.uint8), (held, 0)),
            _CACHE: Fact(self._dtype, (PAGE_UNIT_BYTES,)),
            _PAGES: Fact(np.dtype(np.int64), (sizes.symbol(),)),
        }
        values = [ir.Value(name=name) for name in added]
        for value in values:
            set_fact(value, added[name_of(value)])
        # A size must be learnt from a tensor that has it alone, before it is checked in a sum.
        ordered = sorted([*values, *graph.inputs], key=lambda value: value.name == MASK)
        graph.inputs.clear()
        graph.inputs.extend(ordered)
        graph.meta[PAGING] = paging = Paging(pasts, held, new, values[1], values[2])

        graph.register_initializer(last := ir.Value(name="inferloom last", const_value=from_numpy(np.array([-1]))))
        graph.append(gather := ir.node("Gather", [graph.outputs[0], last], {"axis": 1}, version=13, name=_LOGITS))
        gather.outputs[0].name, graph.outputs[0] = _LOGITS, gather.outputs[0]
        name_everything(graph)
        return lambda: paging.page_elements
