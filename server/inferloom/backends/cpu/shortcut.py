"""A brief run whose every address is settled beforehand. Binding a request would take longer than its kernels do.

Inputs are copied to fixed places and outputs from them, in a block that all the shortcuts of a network share.
"""

import threading
from collections.abc import Callable, Mapping

import numpy as np

from inferloom.backends.lowering.stage import Header


class FixedRun:
    def __init__(
        self,
        inputs: Mapping[str, np.ndarray],
        outputs: Mapping[str, np.ndarray],
        table: np.ndarray,
        run: Callable[[], None],
        turn: threading.Lock,
        kept: object,
    ) -> None:
        """`run` takes `table` through the steps. `turn` guards the block, and `kept` is all else that it points to."""
        self._inputs, self._outputs = list(inputs.items()), list(outputs.items())
        self._header, self._run, self._turn, self._kept = table.data[: len(Header)], run, turn, kept

    def __call__(self, feeds: Mapping[str, np.ndarray]) -> dict[str, np.ndarray] | None:
        if not self._turn.acquire(blocking=False):
            return None
        try:
            for name, place in self._inputs:
                place[...] = feeds[name]
            self._header[Header.STATUS] = 0
            self._run()
            return None if self._header[Header.STATUS] else {name: place.copy() for name, place in self._outputs}
        finally:
            self._turn.release()
