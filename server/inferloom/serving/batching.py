"""A model's queue. It never waits for company: an idle model runs a request at once, and a busy one takes whatever
arrived meanwhile as its next batch.

Requests are submitted and awaited on one event loop, and run on the queue's own thread.
"""

import asyncio
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

from inferloom.errors import UnavailableError
from inferloom.serving.metrics import ModelMetrics


class Cancellable(Protocol):
    def cancel(self) -> None: ...


_Request = TypeVar("_Request", bound=Cancellable)


class _Entry(NamedTuple, Generic[_Request]):
    finished: asyncio.Future[None]
    request: _Request
    arrival: float


class BatchQueue(Generic[_Request]):
    """Hands batches of up to `max_batch` requests, oldest first, to `run_batch`, which blocks until they are done."""

    def __init__(self, run_batch: Callable[[Sequence[_Request]], None], max_batch: int, metrics: ModelMetrics) -> None:
        self._run_batch = run_batch
        self._max_batch = max_batch
        self._metrics = metrics
        self._loop = asyncio.get_running_loop()
        self._changed = threading.Condition()
        self._waiting: OrderedDict[asyncio.Future[None], _Entry[_Request]] = OrderedDict()
        self._closed = False
        self._drained = asyncio.Event()
        self._thread = threading.Thread(target=self._work, name="inferloom-queue", daemon=True)
        self._thread.start()

    async def run(self, request: _Request) -> None:
        """Returns once the request has run. If the caller is cancelled, it is dropped, or stopped if it has begun."""
        finished = self._loop.create_future()
        with self._changed:
            if self._closed:
                raise UnavailableError("the model has just been unloaded")
            self._waiting[finished] = _Entry(finished, request, time.perf_counter())
            self._changed.notify()
        try:
            await finished
        except asyncio.CancelledError:
            with self._changed:
                self._waiting.pop(finished, None)
            request.cancel()
            raise

    async def close(self) -> None:
        """Refuse new requests, and wait for the accepted ones and the thread to end."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        await self._drained.wait()
        self._thread.join()

    def _work(self) -> None:
        while self._run_next_batch():
            pass
        self._loop.call_soon_threadsafe(self._drained.set)

    def _run_next_batch(self) -> bool:
        """A function of its own so that an idle thread holds no tensors of the last batch."""
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._closed)
            batch = [self._waiting.popitem(last=False)[1] for _ in range(min(len(self._waiting), self._max_batch))]
        if not batch:
            return False

        start, failure = time.perf_counter(), None
        try:
            self._run_batch([entry.request for entry in batch])
        except Exception as error:
            failure = error
        waits = [start - entry.arrival for entry in batch]
        self._loop.call_soon_threadsafe(self._finish, batch, failure, waits, time.perf_counter() - start)
        return True

    def _finish(
        self, batch: list[_Entry[_Request]], failure: Exception | None, waits: list[float], seconds: float
    ) -> None:
        for entry in batch:
            if entry.finished.cancelled():
                continue
            if failure:
                entry.finished.set_exception(failure)
            else:
                entry.finished.set_result(None)
        self._metrics.record_batch(waits, seconds)
