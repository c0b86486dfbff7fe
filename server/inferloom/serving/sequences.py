"""Runs of requests that share an id, and the state that each keeps between them. Lives on the event loop.

They belong to one loaded model and end with it, so no state is ever fed to another network than the one that made it.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from inferloom.errors import InvalidArgumentError, UnavailableError
from inferloom.runtime import State

SequenceId = int | str

_LONGEST_ID = 256


@dataclass(frozen=True)
class SequenceLimits:
    max_sequences: int = 1024
    sequence_timeout: float = 60


@dataclass(slots=True)
class _Sequence:
    # None before its start and after its end.
    state: State | None = None
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    requests: int = 0
    expiry: asyncio.TimerHandle | None = None


class Sequences:
    def __init__(self, name: str, new_state: Callable[[], State], limits: SequenceLimits) -> None:
        self._name = name
        self._new_state = new_state
        self._limits = limits
        self._open: dict[SequenceId, _Sequence] = {}

    @asynccontextmanager
    async def step(self, id: SequenceId, start: bool, end: bool) -> AsyncIterator[State]:
        """The state for one request, once the requests of its sequence that came before it have finished."""
        if (sequence := self._open.get(id)) is None:
            sequence = self._begin(id, start)
        if sequence.expiry:
            sequence.expiry.cancel()
        sequence.requests += 1
        try:
            async with sequence.turn:
                if start:
                    sequence.state = self._new_state()
                if sequence.state is None:
                    raise self._not_open(id)
                try:
                    yield sequence.state
                finally:
                    if end:
                        sequence.state = None
        finally:
            sequence.requests -= 1
            if not sequence.requests:
                self._rest(id, sequence)

    def close(self) -> None:
        for sequence in self._open.values():
            sequence.state = None
            if sequence.expiry:
                sequence.expiry.cancel()

    def _begin(self, id: SequenceId, start: bool) -> _Sequence:
        if len(str(id)) > _LONGEST_ID:
            raise InvalidArgumentError(f"{self._name}: a sequence_id has at most {_LONGEST_ID} characters")
        if not start:
            raise self._not_open(id)
        if len(self._open) >= self._limits.max_sequences:
            raise UnavailableError(
                f"{self._name}: {len(self._open)} sequences are open (--max-sequences); end one, or try again later"
            )
        return self._open.setdefault(id, _Sequence())

    def _rest(self, id: SequenceId, sequence: _Sequence) -> None:
        if sequence.state is None:
            del self._open[id]
        else:
            sequence.expiry = asyncio.get_running_loop().call_later(self._limits.sequence_timeout, self._open.pop, id)

    def _not_open(self, id: SequenceId) -> InvalidArgumentError:
        return InvalidArgumentError(
            f"{self._name}: sequence {id!r} is not open; its first request sets sequence_start. A sequence closes at "
            f"sequence_end, after {self._limits.sequence_timeout:g} s idle, and when its model is reloaded"
        )
