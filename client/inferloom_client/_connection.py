"""A channel to one server: opened on first use, never used across a fork, and the source of every transport error."""

import os
import threading
from collections.abc import Callable
from typing import Any

import grpc

from inferloom_client._calls import Rpc
from inferloom_client._errors import InferloomError, invalid_argument
from inferloom_client.codec import GRPC_OPTIONS
from inferloom_client.v1 import inference_pb2

_SERVICE = inference_pb2.DESCRIPTOR.services_by_name["InferenceService"]
_OPTIONS = (
    *GRPC_OPTIONS,
    # A new client does not inherit another's wait after failed connections, and the wait itself stays short.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.max_reconnect_backoff_ms", 2000),
)

# gRPC's threads do not survive a fork, and it restarts them only if none happened to be busy. Even a new channel can
# then hang in the child, or take events meant for the parent. So only the process that first opened one may use any.
_owner: int | None = None


class Connection:
    """`open_channel` is gRPC's sync or async `insecure_channel`; the two kinds of channel start calls alike."""

    def __init__(self, open_channel: Callable[..., Any], address: str, token: str | None) -> None:
        if token is not None and not (token.isascii() and token.isprintable()):
            raise invalid_argument("a token is one line of printable ASCII; this one has other characters")
        self._open_channel = open_channel
        self._address = address
        self._metadata = (("authorization", f"Bearer {token}"),) if token else None
        self._lock = threading.Lock()
        self._channel: Any = None
        self._methods: dict[str, Any] = {}
        self._closed = False

    def start(self, rpc: Rpc) -> Any:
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
        request = rpc.request if isinstance(rpc.request, bytes) else iter(rpc.request)
        return self._methods[rpc.method](request, timeout=rpc.timeout, metadata=self._metadata)

    def release(self) -> Any:
        """Refuse further calls. Returns the channel if there is one for this process to close."""
        if _forked():
            return None
        with self._lock:
            self._closed = True
            return self._channel

    def translate(self, error: Any, rpc: Rpc) -> InferloomError:
        """The library's own error for a grpc.RpcError."""
        code, message = error.code(), error.details() or error.code().name
        if code == grpc.StatusCode.UNAVAILABLE:
            message = f"{self._address} is unavailable: {message}"
        elif code == grpc.StatusCode.DEADLINE_EXCEEDED:
            message = f"{self._address} did not finish {rpc.method} within the timeout"
        return InferloomError(code, message)

    def _open(self) -> None:
        global _owner
        _owner = os.getpid()
        self._channel = self._open_channel(self._address, options=_OPTIONS)
        for method in _SERVICE.methods:
            kind = "_".join(
                "stream" if many else "unary" for many in (method.client_streaming, method.server_streaming)
            )
            self._methods[method.name] = getattr(self._channel, kind)(f"/{_SERVICE.full_name}/{method.name}")


def _forked() -> bool:
    return _owner is not None and _owner != os.getpid()
