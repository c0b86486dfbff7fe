"""The HTTP server: aiohttp's, with no application on top, on the event loop that gRPC uses."""

import asyncio
import logging
import ssl
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from aiohttp import web
from aiohttp.http import HttpProcessingError

from inferloom.errors import NotFoundError, UnavailableError
from inferloom.http.browsers import Browsers, preflight
from inferloom.http.exchange import Exchange, HttpLimits
from inferloom.http.failures import WrongMethodError, failure
from inferloom.http.routes import Reply, Route, Router
from inferloom.rpc.server import Host, join_address, listen
from inferloom.serving.admission import Admission

_BACKLOG = 1024
# For so long the rest of a refused body is thrown away, since most clients read no reply until they have sent it all.
_LINGERING_SECONDS = 5
_CANCELLING_SECONDS = 0.01

_library_log = logging.getLogger(f"{__name__}.aiohttp")


@dataclass(frozen=True)
class HttpListener:
    host: Host
    port: int
    # Whether the operator named the port. If not, the server does without HTTP when it is taken.
    is_required: bool
    tls: ssl.SSLContext | None
    browsers: Browsers
    limits: HttpLimits


def read_tls(cert: Path | None, key: Path | None, client_ca: Path | None) -> ssl.SSLContext | None:
    """From files that have been checked for gRPC."""
    if cert is None:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(cert, key)
    if client_ca:
        context.load_verify_locations(client_ca)
        context.verify_mode = ssl.CERT_REQUIRED
    return context


class HttpServer(web.Server):
    """With too many connections it closes the one that has been idle for longest, and if none is, refuses."""

    def __init__(self, listener: HttpListener, routes: Sequence[Route], admission: Admission) -> None:
        _library_log.addFilter(_is_worth_logging)
        super().__init__(
            self._handle,
            handler_cancellation=True,
            access_log=None,
            logger=_library_log,
            keepalive_timeout=listener.limits.http_idle_timeout,
            lingering_time=_LINGERING_SECONDS,
        )
        self.listener, self._router, self._admission = listener, Router(routes), admission
        self._listening: asyncio.Server | None = None
        # The longest idle comes first.
        self._idle: dict[web.RequestHandler, None] = {}
        self._busy, self._none_is_busy = 0, asyncio.Event()
        self._is_leaving = False

    async def start(self) -> str:
        """Returns the URL, whose port the system picks if it was 0. Raises OSError."""
        host, tls = self.listener.host, self.listener.tls
        bound = listen(host, self.listener.port)
        patience = self.listener.limits.http_body_timeout if tls else None
        self._listening = await asyncio.get_running_loop().create_server(
            self, sock=bound, backlog=_BACKLOG, ssl=tls, ssl_handshake_timeout=patience
        )
        return f"{'https' if tls else 'http'}://{join_address(host, bound.getsockname()[1])}"

    def mark_leaving(self) -> None:
        """It still serves, but each reply ends its connection, so that clients go back to their balancer."""
        self._is_leaving = True

    async def drain(self, seconds: float) -> None:
        """Refuse new requests, and give those already accepted that long to finish."""
        self._stop_accepting()
        self._none_is_busy.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                if self._busy:
                    await self._none_is_busy.wait()
        await self.stop()

    async def stop(self) -> None:
        """Cancel whatever requests are left."""
        self._stop_accepting()
        await self.shutdown(_CANCELLING_SECONDS)

    def connection_made(self, handler: web.RequestHandler, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        # A reply counts as sent once the transport's buffer has drained, so that must hold next to nothing.
        transport.set_write_buffer_limits(1)
        if self._idle and len(self._idle) + self._busy >= self.listener.limits.max_http_connections:
            del self._idle[oldest := next(iter(self._idle))]
            oldest.force_close()
        self._idle[handler] = None

    def connection_lost(self, handler: web.RequestHandler, exc: BaseException | None = None) -> None:
        super().connection_lost(handler, exc)
        self._idle.pop(handler, None)

    def _stop_accepting(self) -> None:
        self.mark_leaving()
        if self._listening:
            self._listening.close()
        for handler in list(self._idle):
            handler.force_close()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        exchange, connection = Exchange(request, self._admission, self.listener.limits), request.protocol
        self._idle.pop(connection, None)
        self._busy += 1
        try:
            path = request.rel_url.raw_path
            try:
                exchange.reply_headers = self.listener.browsers.admit(request.headers)
                reply = await self._answer(request.method, path, exchange)
            except Exception as error:
                exchange.claim().clear()
                reply = failure(path, error)
            return await exchange.send(reply, self._is_leaving)
        finally:
            exchange.close()
            self._busy -= 1
            if connection.transport:
                self._idle[connection] = None
            if not self._busy:
                self._none_is_busy.set()

    async def _answer(self, method: str, path: str, exchange: Exchange) -> Reply:
        if self._busy > (most := self.listener.limits.max_http_connections):
            raise UnavailableError(f"{most} HTTP requests are under way (--max-http-connections); try again later")
        if method == "OPTIONS":
            return Reply(b"", 204, preflight(exchange.headers))
        if (found := self._router.find(path)) is None:
            raise NotFoundError(f"nothing is served at {path!r}; /openapi.json lists the paths")
        route, exchange.parameters = found
        if route.method != ("GET" if method == "HEAD" else method):
            raise WrongMethodError(route.path, route.method)
        return await route.handle(exchange)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """The library logs a traceback for every request that is not HTTP, after it has told the client."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError | ConnectionError)
