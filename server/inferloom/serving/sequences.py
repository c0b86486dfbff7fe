"""Runs of requests that share an id, and the state that each keeps between them. Lives on the event loop.

They belong to one loaded model and end with it, so no state is ever fed to another network than the one that made it.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from inferloom.budget import LEDGER
from inferloom.errors import InvalidArgumentError, ResourceExhaustedError, UnavailableError
from inferloom.runtime import State

SequenceId = int | str

_LONGEST_ID = 256
# The rest is left for requests and replies, or a full server could not even take the request that ends a sequence.
_MOST_OF_BUDGET = 0.75


@dataclass(frozen=True)
class SequenceLimits:
    max_sequences: int = 1024
    sequence_timeout: float = 60


@dataclass(slots=True)
class _Sequence:
    # None before its start and after its end.
    state: State | None = None
    size: int = 0
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    requests: int = 0
    expiry: asyncio.TimerHandle | None = None


@dataclass(slots=True)
class Transaction:
    """One request's view of its sequence: the `state` that it starts from, and what is to follow if it succeeds."""

    owner: "Sequences"
    state: State
    successor: State | None = None
    size: int = 0

    def stage(self, successor: State | None, size: int) -> None:
        self.successor, self.size = successor, size


class Sequences:
    def __init__(self, name: str, new_state: Callable[[], State], limits: SequenceLimits) -> None:
        self._name = name
        self._new_state = new_state
        self._limits = limits
        self._open: dict[SequenceId, _Sequence] = {}
        self._is_closed = False

    @asynccontextmanager
    async def transaction(self, id: SequenceId, start: bool, end: bool) -> AsyncIterator[Transaction]:
        """Begins once the earlier requests of the sequence have finished, and commits unless the block raises.

        The commit itself raises, having changed nothing, if the budget has no room for the state.
        """
        if (sequence := self._open.get(id)) is None:
            sequence = self._begin(id, start)
        if sequence.expiry:
            sequence.expiry.cancel()
        sequence.requests += 1
        try:
            async with sequence.turn:
                if (state := self._new_state() if start else sequence.state) is None:
                    raise self.not_open(id)
                yield (transaction := Transaction(self, state))
                if end or self._is_closed:
                    self._clear(sequence)
                else:
                    self._commit(id, sequence, transaction)
        finally:
            sequence.requests -= 1
            if not sequence.requests:
                self._idle(id, sequence)

    def close(self) -> None:
        self._is_closed = True
        for sequence in self._open.values():
            self._clear(sequence)
            if sequence.expiry:
                sequence.expiry.cancel()

    def not_open(self, id: SequenceId) -> InvalidArgumentError:
        return InvalidArgumentError(
            f"{self._name}: sequence {id!r} is not open; its first request sets sequence_start. A sequence closes at "
            f"sequence_end, after {self._limits.sequence_timeout:g} s idle, and when its model is reloaded"
        )

    def _begin(self, id: SequenceId, start: bool) -> _Sequence:
        if len(str(id)) > _LONGEST_ID:
            raise InvalidArgumentError(f"{self._name}: a sequence_id has at most {_LONGEST_ID} characters")
        if not start:
            raise self.not_open(id)
        if len(self._open) >= self._limits.max_sequences:
            raise UnavailableError(
                f"{self._name}: {len(self._open)} sequences are open (--max-sequences); end one, or try again later"
            )
        return self._open.setdefault(id, _Sequence())

    def _commit(self, id: SequenceId, sequence: _Sequence, transaction: Transaction) -> None:
        size, most = transaction.size, int(LEDGER.budget * _MOST_OF_BUDGET)
        others = LEDGER.held["state"] - sequence.size
        if others + size <= most and LEDGER.resize("state", sequence.size, size):
            sequence.state, sequence.size = transaction.successor, size
            return
        problem = f"{self._name}: the state of sequence {id!r} would take {size} bytes"
        if size > most:
            raise ResourceExhaustedError(f"{problem}, and --memory-budget allows {most} for state")
        raise UnavailableError(
            f"{problem}, and --memory-budget has no room for it beside {others} of other state; "
            "end a sequence, or try again later"
        )

    def _clear(self, sequence: _Sequence) -> None:
        LEDGER.give_back("state", sequence.size)
        sequence.state, sequence.size = None, 0

    def _expire(self, id: SequenceId) -> None:
        self._clear(self._open.pop(id))

    def _idle(self, id: SequenceId, sequence: _Sequence) -> None:
        if sequence.state is None:
            del self._open[id]
        else:
            sequence.expiry = asyncio.get_running_loop().call_later(self._limits.sequence_timeout, self._expire, id)
