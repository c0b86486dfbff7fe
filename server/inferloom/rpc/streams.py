"""A stream of inferences: requests run side by side, and are answered in the order that they came."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

from inferloom.rpc.access import Metadata
from inferloom.rpc.reading import metadata_of
from inferloom.rpc.status import Context, StoppingError
from inferloom.serving.admission import Admission

_SHARE_OF_QUEUED_BYTES = 8

Answer = Callable[[bytes, Metadata, float | None], Coroutine[Any, Any, bytes]]
"""From a request, and the seconds that its stream has left, to its reply. An error is a reply too."""


class Streams:
    """A stream is not read while `window` of its requests, or its share of the queued bytes, are unanswered.

    So a fast sender is slowed down, not refused.
    """

    def __init__(self, admission: Admission, window: int, stopping: asyncio.Event) -> None:
        self._admission = admission
        self._window = window
        self._window_bytes = admission.limits.max_queued_bytes / _SHARE_OF_QUEUED_BYTES
        self._stopping = stopping

    async def serve(self, buffers: AsyncIterator[bytes], context: Context, answer: Answer) -> None:
        metadata = metadata_of(context)
        replies: asyncio.Queue[tuple[asyncio.Task[bytes], int] | None] = asyncio.Queue()
        answered, count, size = asyncio.Event(), 0, 0

        async def read() -> None:
            nonlocal count, size
            async for buffer in buffers:
                count, size = count + 1, size + len(buffer)
                replies.put_nowait((tasks.create_task(answer(buffer, metadata, context.time_remaining())), len(buffer)))
                # A brief request is then answered before the next read is set up.
                await asyncio.sleep(0)
                while count >= self._window or size >= self._window_bytes:
                    answered.clear()
                    await answered.wait()

        with self._admission.streaming():
            async with asyncio.TaskGroup() as tasks:
                reading = tasks.create_task(unless_stopping(read(), self._stopping))
                reading.add_done_callback(lambda _: replies.put_nowait(None))
                while entry := await replies.get():
                    await context.write(await entry[0])
                    count, size = count - 1, size - entry[1]
                    answered.set()
        if not reading.result():
            raise StoppingError("the server is stopping")


async def unless_stopping(work: Coroutine[Any, Any, None], stopping: asyncio.Event) -> bool:
    """Whether `work` finished before `stopping` was set. If not, it is cancelled."""
    working, stopped = asyncio.create_task(work), asyncio.create_task(stopping.wait())
    try:
        await asyncio.wait((working, stopped), return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            working.result()
        return working.done()
    finally:
        working.cancel()
        stopped.cancel()
