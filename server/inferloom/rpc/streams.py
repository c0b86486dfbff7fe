"""What the server's long-lived streams have in common."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from inferloom.rpc.status import Context
from inferloom.serving.shares import Share


async def send(context: Context, share: Share, reply: bytes) -> None:
    """The reply of a session or a workspace, which is in the ledger for as long as its client leaves it unread."""
    claim = share.claim()
    try:
        claim.settle(len(reply), force=True)
        await context.write(reply)
    finally:
        claim.release()


async def unless_stopping(work: Coroutine[Any, Any, None], stopping: asyncio.Event) -> bool:
    """Whether `work` finished before `stopping` was set. If not, it is cancelled.

    It runs in the caller's task, so it has let go of what it holds, such as a claim, before the caller closes anything.
    """
    scope = asyncio.timeout(None)

    async def interrupt() -> None:
        await stopping.wait()
        scope.reschedule(0)

    watcher = asyncio.create_task(interrupt())
    try:
        async with scope:
            await work
    except TimeoutError:
        if not scope.expired():
            raise
        return False
    finally:
        watcher.cancel()
    return True
