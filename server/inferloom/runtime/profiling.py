"""Times each step of a network."""

from collections.abc import Mapping

import numpy as np

from inferloom.backends.base import Cancellation, Timing
from inferloom.errors import InvalidArgumentError
from inferloom.runtime.engine import Engine

_MOST_RUNS = 1000


def profile(
    engine: Engine, feeds: Mapping[str, np.ndarray], runs: int, cancellation: Cancellation | None = None
) -> list[Timing]:
    """The median time of each step over `runs` runs, after one that is not counted."""
    if not 0 < runs <= _MOST_RUNS:
        with engine.naming_errors():
            raise InvalidArgumentError(f"runs is {runs}; expected 1 to {_MOST_RUNS}")
    rounds = []
    for _ in range(runs + 1):
        request = engine.request(feeds)
        request.timings, request.cancellation = [], cancellation or request.cancellation
        engine.run([request])
        if request.error:
            raise request.error
        rounds.append(request.timings)
    return [sorted(same, key=lambda each: each.seconds)[runs // 2] for same in zip(*rounds[1:], strict=False)]
