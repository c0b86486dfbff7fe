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
