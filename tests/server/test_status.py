"""What happens between gRPC and a handler that fails, at a moment that a real client cannot be made to hit."""

import asyncio

import grpc
import pytest

from inferloom.errors import UnavailableError
from inferloom.rpc.status import answering_errors


def test_a_client_that_leaves_while_it_is_refused_counts_as_cancelled():
    class Gone:
        async def abort(self, code, message, metadata):
            assert (code, message) == (grpc.StatusCode.UNAVAILABLE, "full")
            raise grpc.aio.InternalError("Failed execute_batch")

    async def refuse(request, context):
        raise UnavailableError("full")

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(answering_errors(refuse)(b"", Gone()))
