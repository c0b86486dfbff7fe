"""Errors to gRPC statuses."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias, TypeVar
from urllib.parse import quote

import grpc

from inferloom.errors import Error, UnavailableError, status_of
from inferloom_client.codec import RETRY_PUSHBACK

_log = logging.getLogger(__name__)

# A status travels in a header, percent-encoded. Clients drop one above 8 KiB, and the code with it.
_MAX_MESSAGE_BYTES = 6000
_UNESCAPED = bytes(range(0x20, 0x7F)).replace(b"%", b"")
_PUSHBACK = ((RETRY_PUSHBACK, "100"),)

Context: TypeAlias = grpc.aio.ServicerContext[bytes, bytes]
_Result = TypeVar("_Result")


class StoppingError(UnavailableError):
    """Unlike other refusals, it is worth trying again at once, since another server may answer."""


def explain(error: Exception) -> tuple[grpc.StatusCode, str]:
    """The status to answer with. An error not raised on purpose is logged, and only its kind reaches the client."""
    if isinstance(error, Error):
        message = str(error)
    elif isinstance(error, MemoryError):
        message = "the server is out of memory"
    else:
        _log.error("A call failed unexpectedly", exc_info=error)
        message = f"the server failed with {type(error).__name__}; its log has the details"
    return grpc.StatusCode[status_of(error)], _shorten(message)


def write_error(reply: Any, error: Exception) -> bytes:
    """`reply`, a message of one of our streams, with its `error` field set."""
    code, reply.error.message = explain(error)
    reply.error.code = code.value[0]
    return reply.SerializeToString()


def answering_errors(
    handler: Callable[[Any, Context], Awaitable[_Result]],
) -> Callable[[Any, Context], Awaitable[_Result]]:
    """`handler`, ending its call with a status when it raises."""

    async def handle(request: Any, context: Context) -> _Result:
        try:
            return await handler(request, context)
        except Exception as error:
            if is_disconnection(error):
                raise asyncio.CancelledError from None
            code, message = explain(error)
            is_busy = code == grpc.StatusCode.UNAVAILABLE and not isinstance(error, StoppingError)
        try:
            await context.abort(code, message, _PUSHBACK if is_busy else ())
        except grpc.aio.InternalError:
            # The client left while the status was being sent, which gRPC would log as a failure of ours.
            raise asyncio.CancelledError from None

    return handle


def is_disconnection(error: BaseException | None) -> bool:
    """Whether it is how gRPC says that a client left before a reply had been sent, which is no failure of ours."""
    if isinstance(error, ExceptionGroup):
        return all(map(is_disconnection, error.exceptions))
    return isinstance(error, grpc.aio.InternalError)


def _shorten(message: str) -> str:
    """Cuts the middle: the start names what is wrong, and the end the way out."""
    message = message.encode(errors="replace").decode()
    shortened, keep = message, _MAX_MESSAGE_BYTES // 2
    while len(shortened) > _MAX_MESSAGE_BYTES or len(quote(shortened, _UNESCAPED)) > _MAX_MESSAGE_BYTES:
        keep = keep * 3 // 4
        shortened = f"{message[:keep]} ... {message[-keep:]}"
    return shortened
