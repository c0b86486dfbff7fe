"""What happens between gRPC and a handler that fails, at a moment that a real client cannot be made to hit."""

import asyncio
import contextlib

import grpc
import pytest

from inferloom.budget import LEDGER
from inferloom.errors import UnavailableError
from inferloom.rpc.status import answering_errors
from inferloom.rpc.streams import send, unless_stopping
from inferloom.serving.shares import Share


def test_a_client_that_leaves_while_it_is_refused_counts_as_cancelled():
    class Gone:
        async def abort(self, code, message, metadata):
            assert (code, message) == (grpc.StatusCode.UNAVAILABLE, "full")
            raise grpc.aio.InternalError("Failed execute_batch")

    async def refuse(request, context):
        raise UnavailableError("full")

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(answering_errors(refuse)(b"", Gone()))


@pytest.mark.parametrize("ending", ["the client leaves", "the server stops"])
def test_a_stream_that_ends_in_a_write_has_given_back_its_reply_when_its_share_closes(ending):
    async def scene():
        writing, stopping, before = asyncio.Event(), asyncio.Event(), LEDGER.held["replies"]

        class Unread:
            async def write(self, reply):
                writing.set()
                await asyncio.Future()

        async def handle():
            with contextlib.suppress(asyncio.CancelledError):
                assert not await unless_stopping(send(Unread(), Share(100), b"reply"), stopping)
            return LEDGER.held["replies"] - before

        handler = asyncio.create_task(handle())
        await writing.wait()
        assert LEDGER.held["replies"] - before == len(b"reply")
        handler.cancel() if ending == "the client leaves" else stopping.set()
        assert await handler == 0

    asyncio.run(scene())
