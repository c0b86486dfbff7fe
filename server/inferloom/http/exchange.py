"""One HTTP request and its reply: the caller as the request path sees it, and the only reader and writer of bytes."""

import asyncio
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from aiohttp import HttpVersion11, web
from aiohttp.http import HttpProcessingError

from inferloom.errors import InvalidArgumentError, ResourceExhaustedError
from inferloom.http.failures import SlowBodyError
from inferloom.http.routes import EVENTS, Reply
from inferloom.serving.access import read_bearer
from inferloom.serving.admission import Admission
from inferloom.serving.json_text import decode_json, to_text
from inferloom.serving.request import Caller
from inferloom.serving.shares import Claim
from inferloom_client.codec import Payload

BODY = "the body"
# Less JSON than this is read or written in less time than handing it to a thread takes.
THREADED_BYTES = 64 << 10

# A client that keeps this up is never timed out.
_SLOWEST_BYTES_A_SECOND = 16 << 10
# Asks caches and proxies to pass each event on at once.
_UNBUFFERED = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class HttpLimits:
    max_json_bytes: int
    max_text_json_bytes: int
    max_http_connections: int
    http_body_timeout: float
    http_idle_timeout: float


class Exchange(Caller):
    """HTTP has no deadlines. A request is cancelled when its client disconnects."""

    transport = "http"
    deadline = math.inf
    parameters: Mapping[str, str] = {}
    # Sent with whatever the reply is.
    reply_headers: Mapping[str, str] = {}
    _claim: Claim | None = None
    _events: web.StreamResponse | None = None

    def __init__(self, request: web.BaseRequest, admission: Admission, limits: HttpLimits) -> None:
        self._request, self._admission, self.limits = request, admission, limits
        self.headers = headers = request.headers
        self.credentials = read_bearer(headers.get("Authorization", ""))
        self.request_id = headers.get("X-Request-Id", "")

    def metadata(self) -> Iterable[tuple[str, str]]:
        return self.headers.items()

    def claim(self) -> Claim:
        """A connection carries one request at a time, so the request has its connection's share to itself."""
        if self._claim is None:
            self._claim = self._admission.claim(f"http:{id(self)}")
        return self._claim

    async def receive(
        self, read: Callable[[Payload], _Result], limit: str | None = None, is_slow: bool = True
    ) -> _Result:
        """What `read` makes of the body, whose bytes count as queued from when they arrive until it has returned.

        `limit` names a further one among `limits`. A large body that `is_slow` to read is read on a thread.
        """
        request, content = self._request, self._request.content
        self._require_size(request.content_length or 0, limit)
        try:
            if content.is_eof() and content.total_bytes <= THREADED_BYTES:
                self._require_size(content.total_bytes, limit)
                return read(content.read_nowait())
            with ExitStack() as held:
                body = await self._arrive(held, limit)
                return await asyncio.to_thread(read, body) if is_slow and len(body) > THREADED_BYTES else read(body)
        except (web.RequestPayloadError, HttpProcessingError) as error:
            raise InvalidArgumentError(f"{BODY} cannot be read: {' '.join(str(error).split())}") from None

    def require_within(self, limit: str, size: int) -> None:
        if size > (most := getattr(self.limits, limit)):
            raise ResourceExhaustedError(f"the JSON is {size} bytes, and --{limit.replace('_', '-')} is {most}")

    async def send_early(self, reply: bytes) -> None:
        """Server-sent events. The status goes with the first, so a failure before then has its own."""
        try:
            with self._patience(len(reply)):
                if self._events is None:
                    headers = {"Content-Type": EVENTS, **_UNBUFFERED, **self.reply_headers}
                    self._events = web.StreamResponse(headers=headers)
                    await self._events.prepare(self._request)
                await self._events.write(reply)
        except ConnectionError:
            raise asyncio.CancelledError from None

    async def send(self, reply: Reply, is_last: bool) -> web.StreamResponse:
        """Returns once the system has taken all of it, or its client has gone."""
        request = self._request
        if self._events is not None:
            if is_last:
                self._events.force_close()
            with suppress(ConnectionError), self._patience(len(reply.body)):
                await self._events.write_eof(reply.body if reply.content_type == EVENTS else event(reply.body))
            return self._events
        headers = {"Content-Type": reply.content_type, **reply.headers, **self.reply_headers}
        response = web.Response(body=reply.body, status=reply.status, headers=headers)
        if is_last or not request.content.is_eof():
            response.force_close()
        with suppress(ConnectionError), self._patience(len(reply.body)):
            await response.prepare(request)
            await response.write_eof()
        # The library keeps its last response while the connection is idle.
        response.body = None
        return response

    def close(self) -> None:
        if self._claim:
            self._claim.release()

    @contextmanager
    def _patience(self, size: int) -> Iterator[None]:
        """Cuts off a client that takes too long to read so many bytes."""
        if (transport := self._request.transport) is None:
            raise ConnectionResetError
        seconds = self.limits.http_idle_timeout + size / _SLOWEST_BYTES_A_SECOND
        timer = asyncio.get_running_loop().call_later(seconds, transport.abort)
        try:
            yield
        finally:
            timer.cancel()

    async def _arrive(self, held: ExitStack, limit: str | None) -> Payload:
        """The time allowed runs down while nothing comes, and is topped up by what does."""
        request, loop, patience = self._request, asyncio.get_running_loop(), self.limits.http_body_timeout
        if request.version == HttpVersion11 and self.headers.get("Expect", "").lower() == "100-continue":
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        body, holding = bytearray(), held.enter_context(ExitStack())
        try:
            async with asyncio.timeout_at(deadline := loop.time() + patience) as timeout:
                while chunk := await request.content.readany():
                    self._require_size(len(body) + len(chunk), limit)
                    holding.close()
                    holding.enter_context(self._admission.holding(len(body) + len(chunk)))
                    body += chunk
                    deadline = min(deadline + len(chunk) / _SLOWEST_BYTES_A_SECOND, loop.time() + patience)
                    timeout.reschedule(deadline)
        except TimeoutError:
            raise SlowBodyError(
                f"{BODY} stopped or came too slowly, after {len(body)} bytes (--http-body-timeout is {patience:g})"
            ) from None
        return memoryview(body).toreadonly()

    def _require_size(self, size: int, limit: str | None) -> None:
        self._admission.require_size(size)
        if limit:
            self.require_within(limit, size)


def event(content: bytes) -> bytes:
    return b"data: %b\n\n" % content


def read_json(content: Payload, shape: Any) -> Any:
    return decode_json(to_text(content, BODY), shape, BODY)
