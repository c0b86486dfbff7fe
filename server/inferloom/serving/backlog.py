"""Which waiting requests make the next batch. No threads and no clock, so the policy can be read and tested alone."""

import bisect
import itertools
from typing import Generic, NamedTuple, TypeVar

_Item = TypeVar("_Item")


class Ticket(NamedTuple):
    """A place in line. Tickets sort in the order that they are served."""

    rank: int
    serial: int
    work: int


class Backlog(Generic[_Item]):
    """Higher priorities first, then the oldest. A batch ends at `max_batch` requests or at `max_seconds` of work.

    Work is counted in input elements, and its price is learnt from recent batches. The fixed cost of a batch makes
    small ones look dear, so the error is towards short batches, and shrinks as they grow.
    """

    def __init__(self, max_batch: int, max_seconds: float) -> None:
        self._max_batch = max_batch
        self._max_seconds = max_seconds
        self._tickets: list[Ticket] = []
        self._items: dict[Ticket, _Item] = {}
        self._serials = itertools.count()
        self._recent_work = self._recent_seconds = 0.0

    def __len__(self) -> int:
        return len(self._tickets)

    def add(self, item: _Item, elements: int, priority: int) -> Ticket:
        ticket = Ticket(-priority, next(self._serials), max(elements, 1))
        bisect.insort(self._tickets, ticket)
        self._items[ticket] = item
        return ticket

    def withdraw(self, ticket: Ticket) -> bool:
        """Whether it was still waiting."""
        if ticket not in self._items:
            return False
        del self._items[ticket], self._tickets[bisect.bisect_left(self._tickets, ticket)]
        return True

    def take(self, most: int | None = None) -> dict[Ticket, _Item]:
        """The first whatever its size, and those after it that fit, up to `most`. Alone, while no price is known."""
        affordable = self._max_seconds * self._recent_work / self._recent_seconds if self._recent_seconds else 0
        totals = itertools.accumulate(ticket.work for ticket in self._tickets[: self._max_batch][:most])
        count = max(1, sum(total <= affordable for total in totals))
        taken, self._tickets = self._tickets[:count], self._tickets[count:]
        return {ticket: self._items.pop(ticket) for ticket in taken}

    def learn(self, work: int, seconds: float) -> None:
        self._recent_work = self._recent_work / 2 + work
        self._recent_seconds = self._recent_seconds / 2 + seconds
