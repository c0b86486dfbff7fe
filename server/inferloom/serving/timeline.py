"""Tells whoever follows a request when it waited in a queue, and when its batches ran. Times are monotonic seconds."""

from contextvars import ContextVar
from dataclasses import dataclass

# A text request takes a turn for each of its texts.
_MOST_BATCHES = 64


@dataclass(slots=True, eq=False)
class Batch:
    size: int
    start: float
    # None while it runs.
    end: float | None = None


Turns = dict[Batch | None, float]
"""Each batch that a request was in, with when it began to wait for it. None stands for one that it never reached."""

# Set by a request that is traced, and inherited by the tasks that it starts.
TURNS: ContextVar[Turns | None] = ContextVar("turns", default=None)


def note_turn(arrival: float, batch: Batch | None) -> None:
    """Call it in the request's own task."""
    if (turns := TURNS.get()) is not None and len(turns) < _MOST_BATCHES:
        turns.setdefault(batch, arrival)
