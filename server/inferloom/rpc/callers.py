"""A gRPC call as the request path sees it: its credentials, its deadline, and the room for its replies."""

import asyncio
import math
import time

from inferloom.rpc.status import Context, is_disconnection
from inferloom.serving.access import Credentials, read_bearer
from inferloom.serving.admission import Admission
from inferloom.serving.request import Caller
from inferloom.serving.shares import Claim, Share


class UnaryCaller(Caller):
    """Its claim is made when it is first needed, which for a small replay is never, and lasts until gRPC has sent."""

    _claim: Claim | None = None

    def __init__(self, context: Context, admission: Admission) -> None:
        self._context, self._admission = context, admission
        self.credentials, self.request_id, self.deadline = read_call(context)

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


class StreamCaller(Caller):
    """For one request of a stream. Its claim is made at once, so that claims have the order of the replies."""

    def __init__(self, call: tuple[Credentials, str, float], share: Share) -> None:
        self.credentials, self.request_id, self.deadline = call
        self._claim = share.claim()

    def claim(self) -> Claim:
        return self._claim


def read_call(context: Context) -> tuple[Credentials, str, float]:
    """The credentials, the request id and the deadline."""
    credentials, request_id = b"", ""
    for key, text in context.invocation_metadata() or ():
        if key == "authorization":
            credentials = credentials or read_bearer(str(text))
        elif key == "x-request-id":
            request_id = request_id or str(text)
    left = context.time_remaining()
    return credentials, request_id, math.inf if left is None else time.monotonic() + left


def credentials_of(context: Context) -> Credentials:
    return read_call(context)[0]
