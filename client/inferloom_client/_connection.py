"""A channel to one server: opened on first use, never used across a fork, and the source of every transport error."""

import ipaddress
import os
import re
import threading
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import grpc

from inferloom_client._errors import DisconnectedError, InferloomError, invalid_argument
from inferloom_client.codec import GRPC_OPTIONS, RETRY_PUSHBACK
from inferloom_client.pem import read_pem_files
from inferloom_client.v1 import graph_pb2, inference_pb2, network_pb2, registry_pb2, text_pb2

# No two of their methods share a name.
_SERVICES = [
    inference_pb2.DESCRIPTOR.services_by_name["InferenceService"],
    network_pb2.DESCRIPTOR.services_by_name["NetworkService"],
    graph_pb2.DESCRIPTOR.services_by_name["GraphService"],
    registry_pb2.DESCRIPTOR.services_by_name["RegistryService"],
    text_pb2.DESCRIPTOR.services_by_name["TextService"],
]
_OPTIONS = (
    *GRPC_OPTIONS,
    # A new client does not inherit another's wait after failed connections, and the wait itself stays short.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
)
_LONGEST_KEEPALIVE_SECONDS = 1e6
# The host in any of gRPC's names for a TCP address: HOST, HOST:PORT, [HOST]:PORT, dns:///HOST:PORT, ipv4:HOST:PORT.
_HOST = re.compile(r"(?:dns:(?://[^/]*/)?|ipv[46]:/*)?(?:\[([^\]]*)\]|([^:,]*))")

# gRPC's threads do not survive a fork, and it restarts them only if none happened to be busy. Even a new channel can
# then hang in the child, or take events meant for the parent. So only the process that first opened one may use any.
_owner: int | None = None


@dataclass(frozen=True)
class TLS:
    """PEM files. `ca` vouches for the server, in place of the usual roots. `cert` and `key` are for mutual TLS."""

    ca: str | os.PathLike[str] | None = None
    cert: str | os.PathLike[str] | None = None
    key: str | os.PathLike[str] | None = None


class Connection:
    """`library` is `grpc` or `grpc.aio`, whose channels are opened and start calls alike."""

    def __init__(
        self,
        library: ModuleType,
        address: str,
        token: str | None,
        tls: TLS | None,
        keepalive: float | None,
        round_robin: bool,
    ) -> None:
        if token is not None and not (token.isascii() and token.isprintable()):
            raise invalid_argument("a token is one line of printable ASCII; this one has other characters")
        self._library = library
        self._credentials = _credentials(tls) if tls else None
        self._address = address
        self._options = (
            *_OPTIONS,
            *(() if keepalive is None else _keepalive_options(keepalive)),
            ("grpc.lb_policy_name", "round_robin" if round_robin else "pick_first"),
            # A proxy's loopback is not this machine's.
            ("grpc.enable_http_proxy", int(not _is_this_machine(address))),
        )
        self._metadata = (("authorization", f"Bearer {token}"),) if token else None
        self._lock = threading.Lock()
        self._channel: Any = None
        self._methods: dict[str, Any] = {}
        self._closed = False

    def start(self, method: str, request: bytes | Iterator[bytes] | AsyncIterator[bytes], timeout: float | None) -> Any:
        """Whatever the channel returns for the call: a reply, an awaitable, or a stream of replies."""
        if _forked():
            raise InferloomError(
                grpc.StatusCode.FAILED_PRECONDITION,
                "this process was forked after a client had connected, and gRPC does not survive that; fork before "
                "the first call, or start processes with multiprocessing.get_context('spawn') or 'forkserver'",
            )
        with self._lock:
            if self._closed:
                raise InferloomError(grpc.StatusCode.FAILED_PRECONDITION, "the client is closed")
            if self._channel is None:
                self._open()
        return self._methods[method](request, timeout=timeout, metadata=self._metadata)

    def release(self) -> Any:
        """Refuse further calls. Returns the channel if there is one for this process to close."""
        if _forked():
            return None
        with self._lock:
            self._closed = True
            return self._channel

    def translate(self, error: Any, method: str) -> InferloomError:
        """The library's own error for a grpc.RpcError."""
        code, message = error.code(), error.details() or error.code().name
        if code == grpc.StatusCode.DEADLINE_EXCEEDED:
            return self.timed_out(method)
        if code == grpc.StatusCode.RESOURCE_EXHAUSTED and "message larger than max" in message:
            return InferloomError(code, f"the request is above the server's --max-message-bytes: {message}")
        refused = any(key == RETRY_PUSHBACK for key, _ in error.trailing_metadata() or ())
        if code == grpc.StatusCode.CANCELLED and not self._closed:
            # gRPC itself does this to calls that the server is too far behind to pick up, or that come as it stops.
            return self.disconnected("it turned the call away, being overloaded or about to stop")
        if code == grpc.StatusCode.UNAVAILABLE and not refused and not self._closed:
            return self.disconnected(message)
        return InferloomError(code, message)

    def disconnected(self, reason: str) -> InferloomError:
        return DisconnectedError(grpc.StatusCode.UNAVAILABLE, f"{self._address} is unavailable: {reason}")

    def timed_out(self, method: str) -> InferloomError:
        message = f"{self._address} did not finish {method} within the timeout"
        return InferloomError(grpc.StatusCode.DEADLINE_EXCEEDED, message)

    def _open(self) -> None:
        global _owner
        _owner = os.getpid()
        if self._credentials:
            self._channel = self._library.secure_channel(self._address, self._credentials, self._options)
        else:
            self._channel = self._library.insecure_channel(self._address, self._options)
        for method in (method for service in _SERVICES for method in service.methods):
            kind = "_".join(
                "stream" if many else "unary" for many in (method.client_streaming, method.server_streaming)
            )
            self._methods[method.name] = getattr(self._channel, kind)(
                f"/{method.containing_service.full_name}/{method.name}"
            )


def _keepalive_options(seconds: float) -> tuple[tuple[str, int], ...]:
    if not 0 < seconds <= _LONGEST_KEEPALIVE_SECONDS:
        raise invalid_argument(f"keepalive is {seconds!r}; expected seconds above 0 and up to a million, or None")
    milliseconds = max(round(seconds * 1000), 1)
    return (
        ("grpc.keepalive_time_ms", milliseconds),
        ("grpc.keepalive_timeout_ms", 2 * milliseconds),
        # gRPC ignores the one above, which it documents, and goes by this one.
        ("grpc.http2.ping_timeout_ms", 2 * milliseconds),
        # Calls with short timeouts may each be over before a ping is due.
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.max_pings_without_data", 0),
    )


def _is_this_machine(address: str) -> bool:
    found = _HOST.match(address)
    assert found
    host = (found[1] or found[2] or "").lower().removesuffix(".")
    try:
        number = ipaddress.ip_address(host.removeprefix("::ffff:"))
    except ValueError:
        return host.rpartition(".")[2] == "localhost"
    return number.is_loopback or number.is_unspecified


def _credentials(tls: TLS) -> grpc.ChannelCredentials:
    if (tls.cert is None) != (tls.key is None):
        raise invalid_argument("mutual TLS needs both a certificate and its key")
    try:
        return grpc.ssl_channel_credentials(*read_pem_files(tls.ca, tls.key, tls.cert))
    except ValueError as error:
        raise invalid_argument(str(error)) from None


def _forked() -> bool:
    return _owner is not None and _owner != os.getpid()
