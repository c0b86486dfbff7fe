"""A model's queue. It never waits for company: an idle model runs a request at once, and a busy one takes whatever
arrived meanwhile as its next batch, or an even share of it if other batches are running.

Requests are submitted and awaited on one event loop, and run on the queue's own threads, one for each batch that the
model's back ends can usefully have in flight. So a long run of one model does not hold up another.
"""

import asyncio
import math
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from inferloom.errors import DeadlineExceededError, UnavailableError
from inferloom.serving.backlog import Backlog, Ticket
from inferloom.serving.metrics import ModelMetrics
from inferloom.serving.timeline import Batch, note_turn


class Cancellable(Protocol):
    def cancel(self) -> None: ...


_Request = TypeVar("_Request", bound=Cancellable)


@dataclass(frozen=True)
class BatchLimits:
    max_batch: int
    max_batch_ms: float
    max_queue: int


@dataclass(slots=True)
class _Entry(Generic[_Request]):
    finished: asyncio.Future[None]
    request: _Request
    arrival: float
    deadline: float
    failure: Exception | None = None
    batch: Batch | None = None


class BatchQueue(Generic[_Request]):
    """Hands batches to `run_batch`, which blocks until they are done, from `workers` threads.

    `run_batch` may be replaced at any time, and the next batch goes to the new one.
    """

    def __init__(
        self,
        name: str,
        run_batch: Callable[[Sequence[_Request]], None],
        limits: BatchLimits,
        metrics: ModelMetrics,
        workers: int = 1,
    ) -> None:
        self._name = name
        self.run_batch = run_batch
        self._max_queue = limits.max_queue
        self._metrics = metrics
        self._loop = asyncio.get_running_loop()
        self._changed = threading.Condition()
        self._waiting: Backlog[_Entry[_Request]] = Backlog(limits.max_batch, limits.max_batch_ms / 1000)
        self._closed = False
        # Requests that have been accepted and not yet returned, and those of them that are in a batch.
        self._unfinished = self._running = 0
        self._drained = [asyncio.Event() for _ in range(workers)]
        self._threads = [
            threading.Thread(target=self._work, args=[each], name="inferloom-queue", daemon=True)
            for each in self._drained
        ]
        for thread in self._threads:
            thread.start()

    @property
    def is_idle(self) -> bool:
        return not (self._unfinished or self._closed)

    async def run(
        self,
        request: _Request,
        elements: int,
        priority: int,
        deadline: float,
        queue_timeout: float | None,
        is_admitted: bool = False,
    ) -> None:
        """Returns once the request has run. If the caller is cancelled, it is dropped, or stopped if it has begun.

        It does not begin after `deadline`, on the monotonic clock, nor once it has waited `queue_timeout` seconds.
        One that `is_admitted` is part of something that has been counted against the queue's limit already.
        """
        entry = _Entry(self._loop.create_future(), request, time.monotonic(), deadline)
        with self._changed:
            if self._closed:
                raise UnavailableError(f"{self._name}: the model has just been unloaded")
            if len(self._waiting) >= self._max_queue and not is_admitted:
                raise queue_is_full(self._name, self._max_queue)
            ticket = self._waiting.add(entry, elements, priority)
            self._unfinished += 1
            self._metrics.queue_depth.inc()
            self._changed.notify()
        timer = (
            self._loop.call_later(queue_timeout, self._give_up, entry, ticket, queue_timeout) if queue_timeout else None
        )
        try:
            await entry.finished
        except asyncio.CancelledError:
            self._withdraw(ticket)
            request.cancel()
            raise
        finally:
            self._unfinished -= 1
            note_turn(entry.arrival, entry.batch)
            if timer:
                timer.cancel()
        try:
            if entry.failure:
                raise entry.failure
        finally:
            # The traceback holds this frame, which would tie the request's tensors into a cycle.
            entry.failure = None

    async def close(self) -> None:
        """Refuse new requests, and wait for the accepted ones and the threads to end."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for drained, thread in zip(self._drained, self._threads, strict=True):
            await drained.wait()
            thread.join()

    def _withdraw(self, ticket: Ticket) -> bool:
        with self._changed:
            if was_waiting := self._waiting.withdraw(ticket):
                self._metrics.queue_depth.dec()
        return was_waiting

    def _give_up(self, entry: _Entry[_Request], ticket: Ticket, queue_timeout: float) -> None:
        if self._withdraw(ticket):
            entry.failure = UnavailableError(
                f"{self._name}: the request's timeout of {queue_timeout:g} s passed in the queue"
            )
            self._finish([entry], [], 0)

    def _work(self, drained: asyncio.Event) -> None:
        while self._run_next_batch():
            pass
        self._loop.call_soon_threadsafe(drained.set)

    def _run_next_batch(self) -> bool:
        """A function of its own so that an idle thread holds no tensors of the last batch."""
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._closed)
            taken = self._waiting.take(self._even_share())
            self._running += len(taken)
            self._metrics.queue_depth.dec(len(taken))
        start, batch, work = time.monotonic(), [], 0
        for ticket, entry in taken.items():
            if start < entry.deadline:
                batch.append(entry)
                work += ticket.work
            else:
                entry.failure = DeadlineExceededError(f"{self._name}: the request's time ran out while it waited")
        seconds = 0.0
        if batch:
            times = Batch(len(batch), start)
            for entry in batch:
                entry.batch = times
            self._run_apart_if_need_be(batch)
            times.end = time.monotonic()
            seconds = times.end - start
        with self._changed:
            self._running -= len(taken)
            if batch:
                self._waiting.learn(work, seconds)
        waits = [start - entry.arrival for entry in batch]
        self._loop.call_soon_threadsafe(self._finish, list(taken.values()), waits, seconds)
        return bool(taken)

    def _even_share(self) -> int | None:
        """One for each worker, and one that waits. Otherwise a worker with a long batch leaves the others scraps."""
        return math.ceil(self._unfinished / (len(self._threads) + 1)) if self._running else None

    def _run_apart_if_need_be(self, batch: list[_Entry[_Request]]) -> None:
        """An exception belongs to no request in particular, so each then runs alone to find whose it is."""
        try:
            self.run_batch([entry.request for entry in batch])
            return
        except Exception as error:
            if len(batch) == 1:
                batch[0].failure = error
                return
        for entry in batch:
            self._run_apart_if_need_be([entry])

    def _finish(self, entries: list[_Entry[_Request]], waits: list[float], seconds: float) -> None:
        for entry in entries:
            if not entry.finished.cancelled():
                entry.finished.set_result(None)
        if waits:
            self._metrics.record_batch(waits, seconds)


def queue_is_full(name: str, limit: int) -> UnavailableError:
    return UnavailableError(f"{name}: the queue is full, with {limit} requests waiting (--max-queue); try again later")
