"""Answers a brief request that differs from an earlier one only in its elements, with next to no Python.

Checking and decoding a request takes longer than a small network does, and gives the same result every time. So the
first request with a *key* (its bytes, less the id and the elements) goes the ordinary way, and leaves a replay: where
to copy the next one's elements, and a reply that has the places of the outputs in it.
"""

import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from inferloom.backends.base import Shortcut
from inferloom.runtime import Engine
from inferloom.serving.metrics import ModelMetrics
from inferloom.serving.timeline import note_brief_run
from inferloom_client.codec import Payload

_MOST_KEYS, _LONGEST_KEY_BYTES = 256, 1024

ReplayKey = tuple[str, bytes]
"""A protocol's name, and the bytes."""
Write = Callable[[Mapping[str, np.ndarray]], list[Payload]]
"""From outputs to the parts of their reply, in which an output that is sent as it is must be a memoryview."""

_Replay = tuple[Shortcut, list[memoryview], list[Payload]]


class Replays:
    """Those of one engine. Lives on the event loop."""

    def __init__(self, engine: Engine, metrics: ModelMetrics) -> None:
        self._engine, self._metrics = engine, metrics
        self._replays: dict[ReplayKey, _Replay | None] = {}

    def run(self, key: ReplayKey, payloads: Sequence[Payload]) -> bytes | None:
        """The reply. None asks for the ordinary way, which also tells what is wrong with a request."""
        if (replay := self._replays.get(key)) is None:
            return None
        shortcut, places, parts = replay
        start = time.monotonic()
        if len(payloads) != len(places) or not shortcut.turn.acquire(False):
            return None
        try:
            for number, place in enumerate(places):
                place[:] = payloads[number]
            if not shortcut.run():
                return None
            reply = b"".join(parts)
        except ValueError:  # A payload is not as long as the key says.
            return None
        finally:
            shortcut.turn.release()
        self._metrics.record_brief_run((end := time.monotonic()) - start)
        note_brief_run(start, end)
        return reply

    def wants(self, key: ReplayKey) -> bool:
        return len(key[1]) <= _LONGEST_KEY_BYTES and key not in self._replays

    def record(self, key: ReplayKey, feeds: Mapping[str, np.ndarray], outputs: Sequence[str], write: Write) -> None:
        """From a request that has succeeded, and whose payloads were the bytes of `feeds`, in their order."""
        if len(self._replays) >= _MOST_KEYS:
            self._replays.clear()
        self._replays[key] = self._build(feeds, outputs, write)

    def _build(self, feeds: Mapping[str, np.ndarray], outputs: Sequence[str], write: Write) -> _Replay | None:
        shortcut = self._engine.shortcuts.find(feeds, outputs)
        # The bytes of bools and strings need checking.
        if shortcut is None or any(name not in shortcut.inputs or feeds[name].dtype.kind in "bO" for name in feeds):
            return None
        if any(shortcut.outputs[name].dtype.hasobject for name in outputs):
            return None
        parts = write(shortcut.outputs)
        sent = [np.asarray(part) for part in parts if isinstance(part, memoryview)]
        if len(sent) != len(outputs) or not all(map(np.shares_memory, sent, map(shortcut.outputs.get, outputs))):
            return None
        return shortcut, [shortcut.inputs[name].reshape(-1).view(np.uint8).data for name in feeds], parts
