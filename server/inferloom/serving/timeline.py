"""What is noted along the way of a request that is traced. For any other, a note is one look at a context variable.

Times are monotonic seconds. Notes are made in the request's own task, or in one that it started.
"""

from contextvars import ContextVar
from dataclasses import dataclass, field

# A text request takes a turn for each of its texts.
_MOST_BATCHES = 64


@dataclass(slots=True, eq=False)
class Batch:
    size: int
    start: float
    # None while it runs.
    end: float | None = None


@dataclass
class Timeline:
    trace_id: str
    span_id: str
    # Each batch that it was in, with when it began to wait for it. None stands for one that it never reached.
    turns: dict[Batch | None, float] = field(default_factory=dict)
    # Of a generation: those of its prompt, and those that it made.
    tokens: tuple[int, int] | None = None


TIMELINE: ContextVar[Timeline | None] = ContextVar("timeline", default=None)


def note_turn(arrival: float, batch: Batch | None) -> None:
    if (timeline := TIMELINE.get()) and len(timeline.turns) < _MOST_BATCHES:
        timeline.turns.setdefault(batch, arrival)


def note_brief_run(start: float, end: float) -> None:
    """One that took no place in a queue."""
    if TIMELINE.get():
        note_turn(start, Batch(1, start, end))


def note_tokens(prompt: int, generated: int) -> None:
    if timeline := TIMELINE.get():
        timeline.tokens = prompt, generated
