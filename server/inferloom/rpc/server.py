"""The gRPC server: our services, with standard health and reflection, on one address."""

import asyncio
import ipaddress
import logging
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import quote

import grpc
from google.protobuf import descriptor_pool
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from inferloom.budget import LEDGER
from inferloom.cgroup import usable_cores
from inferloom.errors import InvalidArgumentError, UnavailableError
from inferloom.rpc.status import is_disconnection
from inferloom.rpc.streams import unless_stopping
from inferloom_client.codec import GRPC_OPTIONS
from inferloom_client.pem import read_pem_files
from inferloom_client.v1 import open_inference_pb2

_OPTIONS = dict(GRPC_OPTIONS) | {
    # By default a second server on the same port starts happily and takes half of the first one's connections.
    "grpc.so_reuseport": 0,
    # Frees the streams of a client whose machine has gone without a word.
    "grpc.keepalive_time_ms": 120_000,
    # Otherwise a client with no call under way may ping only once in two hours.
    "grpc.keepalive_permit_without_calls": 1,
}
# Of the event loop. Each takes a few microseconds.
_POLLING_TURNS = 10

Host = ipaddress.IPv4Address | ipaddress.IPv6Address


class Service(Protocol):
    # Its full name, under which health and reflection list it.
    name: str

    def handlers(self) -> dict[str, grpc.RpcMethodHandler]: ...


@dataclass(frozen=True)
class Listener:
    """With a `unix_socket`, gRPC listens there and not on the host."""

    host: Host
    port: int
    unix_socket: Path | None
    credentials: grpc.ServerCredentials | None

    @property
    def is_local(self) -> bool:
        return self.unix_socket is not None or self.host.is_loopback


@dataclass(frozen=True)
class ConnectionLimits:
    """In seconds. The calls on a connection that has reached its age go on for as long as they like."""

    min_ping_interval: float
    max_connection_age: float | None

    def as_options(self) -> dict[str, int]:
        options = {"grpc.http2.min_ping_interval_without_data_ms": round(self.min_ping_interval * 1000)}
        if self.max_connection_age:
            options["grpc.max_connection_age_ms"] = round(self.max_connection_age * 1000)
        return options


def read_credentials(cert: Path | None, key: Path | None, client_ca: Path | None) -> grpc.ServerCredentials | None:
    if not (cert or key or client_ca):
        return None
    if not (cert and key):
        raise InvalidArgumentError("TLS needs both --tls-cert and --tls-key")
    try:
        roots, *pair = read_pem_files(client_ca, key, cert)
    except ValueError as error:
        raise InvalidArgumentError(str(error)) from None
    return grpc.ssl_server_credentials([(pair[0] or b"", pair[1] or b"")], roots, require_client_auth=bool(roots))


def resolve_host(name: str) -> Host:
    """The one address to listen on, so that the address whose access rules apply is the address that is bound."""
    try:
        found = socket.getaddrinfo(name.strip("[]"), None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise InvalidArgumentError(f"{name!r} is not a host name or an IP address: {error}") from None
    return min((ipaddress.ip_address(entry[4][0]) for entry in found), key=lambda host: host.version)


def join_address(host: Host, port: int) -> str:
    return f"[{host}]:{port}" if host.version == 6 else f"{host}:{port}"


def listen(host: Host, port: int) -> socket.socket:
    """On the addresses that gRPC takes `host` for: 0.0.0.0 and :: are each all of IPv4 and IPv6. Raises OSError."""
    if host.is_unspecified and socket.has_dualstack_ipv6():
        return socket.create_server(("::", port), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server((str(host), port), family=socket.AF_INET6 if host.version == 6 else socket.AF_INET)


class Server:
    """Health needs no token, and says NOT_SERVING before `set_ready` and after `fail_health` or `drain`.

    `drain` sets `stopping`, on which streams that would otherwise stay open end.
    """

    def __init__(
        self, services: Sequence[Service], max_message_bytes: int, limits: ConnectionLimits, stopping: asyncio.Event
    ) -> None:
        options = _OPTIONS | limits.as_options() | {"grpc.max_receive_message_length": max_message_bytes}
        self._server = grpc.aio.server(options=list(options.items()))
        logging.getLogger("grpc._cython.cygrpc").addFilter(_is_worth_logging)
        self._stopping = stopping
        self._health = _Health(stopping)
        self._names = [service.name for service in services]
        self._server.add_generic_rpc_handlers([_Methods(services)])
        health_pb2_grpc.add_HealthServicer_to_server(self._health, _Unregistered(self._server))
        listed = [*self._names, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(listed, _Unregistered(self._server), _Pools())

    async def start(self, listener: Listener) -> str:
        """Returns the address, whose port the system picks if it was 0."""
        if path := listener.unix_socket:
            address, advice = f"unix:{quote(str(path))}", "its folder must exist, and its path be under 108 bytes"
            _refuse_if_answered(path)
        else:
            address, advice = join_address(listener.host, listener.port), "if it is in use, choose another --port"
        try:
            if listener.credentials:
                port = self._server.add_secure_port(address, listener.credentials)
            else:
                port = self._server.add_insecure_port(address)
        except RuntimeError:
            raise UnavailableError(f"cannot listen on {address}; {advice}") from None
        await self.set_ready(False)
        await self._server.start()
        return address if path else join_address(listener.host, port)

    async def set_ready(self, is_ready: bool) -> None:
        status = health_pb2.HealthCheckResponse.SERVING if is_ready else health_pb2.HealthCheckResponse.NOT_SERVING
        for service in ("", *self._names):
            await self._health.set(service, status)

    async def fail_health(self) -> None:
        """For good."""
        await self._health.enter_graceful_shutdown()

    async def drain(self, seconds: float) -> None:
        """Refuse new calls, and give those already accepted that long to finish."""
        await self.fail_health()
        self._stopping.set()
        await self._server.stop(seconds)

    async def stop(self) -> None:
        """Cancel whatever calls are left."""
        await self._server.stop(None)


class _Methods(grpc.GenericRpcHandler):
    """Those of all our services in one table, since gRPC asks each table in turn on every call."""

    def __init__(self, services: Sequence[Service]) -> None:
        self._loop, self._is_polling, self._has_spare_core = asyncio.get_running_loop(), False, usable_cores() > 1
        self._handlers = {
            f"/{each.name}/{name}": handler for each in services for name, handler in each.handlers().items()
        }

    def service(self, details: grpc.HandlerCallDetails) -> grpc.RpcMethodHandler | None:
        if self._has_spare_core and not (self._is_polling or LEDGER.held["requests"]):
            self._poll(_POLLING_TURNS)
        return self._handlers.get(details.method)

    def _poll(self, turns: int) -> None:
        """A call's message follows from another thread in less time than an idle loop takes to sleep and wake."""
        self._is_polling = turns > 0
        if turns:
            self._loop.call_soon(self._poll, turns - 1)


class _Unregistered:
    """Adds a generated service by its generic handlers alone. Each registered method slows every call of the server."""

    def __init__(self, server: grpc.aio.Server) -> None:
        self.add_generic_rpc_handlers = server.add_generic_rpc_handlers

    def add_registered_method_handlers(self, service: str, handlers: object) -> None:
        """Its generic handlers have the same."""


class _Health(health.aio.HealthServicer):
    """A watch never ends by itself, and would hold up the drain."""

    def __init__(self, stopping: asyncio.Event) -> None:
        super().__init__()
        self._stopping = stopping

    async def Watch(self, request: Any, context: Any) -> None:
        await unless_stopping(super().Watch(request, context), self._stopping)


class _Pools:
    """For reflection: protobuf's default pool, and then the one that the Open Inference Protocol has to itself."""

    def __getattr__(self, method: str) -> Any:
        def find(*key: object) -> Any:
            try:
                return getattr(descriptor_pool.Default(), method)(*key)
            except KeyError:
                return getattr(open_inference_pb2.DESCRIPTOR.pool, method)(*key)

        return find


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """gRPC sends a unary reply after the handler has returned, and logs a traceback if the client leaves meanwhile."""
    return not (record.exc_info and is_disconnection(record.exc_info[1]))


def _refuse_if_answered(path: Path) -> None:
    """gRPC replaces a socket file, which is right only if it was left by a server that has gone."""
    with socket.socket(socket.AF_UNIX) as probe:
        try:
            probe.connect(str(path))
        except OSError:
            return
    raise UnavailableError(f"another server is listening on {path}; choose another --unix-socket")
