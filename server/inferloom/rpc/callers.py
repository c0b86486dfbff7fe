"""A gRPC call as the request path sees it: its credentials, its deadline, and the room for its replies."""

import asyncio
import math
import time
from collections.abc import Iterable
from typing import Any

from inferloom.rpc.status import Context, is_disconnection
from inferloom.serving.access import Credentials, read_bearer
from inferloom.serving.admission import Admission
from inferloom.serving.request import Caller
from inferloom.serving.shares import Claim, Share

_Metadata = Iterable[tuple[str, str | bytes]]
_Call = tuple[Credentials, str, float, _Metadata]


class _GrpcCaller(Caller):
    transport = "grpc"
    _metadata: _Metadata

    def metadata(self) -> _Metadata:
        return self._metadata


class UnaryCaller(_GrpcCaller):
    """Its claim is made when it is first needed, which for a small replay is never, and lasts until gRPC has sent."""

    _claim: Claim | None = None

    def __init__(self, context: Context, admission: Admission) -> None:
        self._context, self._admission, self.deadline = context, admission, _deadline_of(context)

    def __getattr__(self, name: str) -> Any:
        """Reads the headers, which a replay on a server with no token never needs."""
        self.credentials, self.request_id, _, self._metadata = read_call(self._context)
        return object.__getattribute__(self, name)

    def claim(self) -> Claim:
        if self._claim is None:
            self._claim = claim = self._admission.claim(self._context.peer())
            self._context.add_done_callback(lambda _: claim.release())  # type: ignore[arg-type]
        return self._claim

    async def send_early(self, reply: bytes) -> None:
        try:
            await self._context.write(reply)
        except Exception as error:
            if is_disconnection(error):
                raise asyncio.CancelledError from None
            raise


class StreamCaller(_GrpcCaller):
    """For one request of a stream. Its claim is made at once, so that claims have the order of the replies."""

    def __init__(self, call: _Call, share: Share) -> None:
        self.credentials, self.request_id, self.deadline, self._metadata = call
        self._claim = share.claim()

    def claim(self) -> Claim:
        return self._claim


def read_call(context: Context) -> _Call:
    """The credentials, the request id, the deadline and all the headers."""
    credentials, request_id = b"", ""
    metadata: _Metadata = context.invocation_metadata() or ()
    for key, text in metadata:
        if key == "authorization":
            credentials = credentials or read_bearer(str(text))
        elif key == "x-request-id":
            request_id = request_id or str(text)
    return credentials, request_id, _deadline_of(context), metadata


def _deadline_of(context: Context) -> float:
    left = context.time_remaining()
    return math.inf if left is None else time.monotonic() + left


def credentials_of(context: Context) -> Credentials:
    return read_call(context)[0]
