"""The gRPC server: the inference service, with standard health and reflection, on one address."""

import ipaddress
import socket

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from inferloom.errors import InvalidArgumentError, UnavailableError
from inferloom.rpc.inference import SERVICE_NAME, InferenceService
from inferloom_client.codec import GRPC_OPTIONS

# By default a second server on the same port starts happily and takes half of the first one's connections.
_OPTIONS = (*GRPC_OPTIONS, ("grpc.so_reuseport", 0))
_GRACE_SECONDS = 25

Host = ipaddress.IPv4Address | ipaddress.IPv6Address


def resolve_host(name: str) -> Host:
    """The one address to listen on, so that the address whose access rules apply is the address that is bound."""
    try:
        found = socket.getaddrinfo(name.strip("[]"), None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise InvalidArgumentError(f"{name!r} is not a host name or an IP address: {error}") from None
    return min((ipaddress.ip_address(entry[4][0]) for entry in found), key=lambda host: host.version)


def join_address(host: Host, port: int) -> str:
    return f"[{host}]:{port}" if host.version == 6 else f"{host}:{port}"


class Server:
    """Health needs no token, and says NOT_SERVING before `mark_ready` and after `drain`."""

    def __init__(self, service: InferenceService) -> None:
        self._server = grpc.aio.server(options=_OPTIONS)
        self._health = health.aio.HealthServicer()
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE_NAME, service.handlers())])
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection([SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server)

    async def start(self, host: Host, port: int) -> int:
        """Returns the port, which the system picks if `port` is 0."""
        address = join_address(host, port)
        try:
            port = self._server.add_insecure_port(address)
        except RuntimeError:
            raise UnavailableError(f"cannot listen on {address}; if it is in use, choose another --port") from None
        await self._set_health(health_pb2.HealthCheckResponse.NOT_SERVING)
        await self._server.start()
        return port

    async def mark_ready(self) -> None:
        await self._set_health(health_pb2.HealthCheckResponse.SERVING)

    async def drain(self) -> None:
        """Refuse new calls, and give those already accepted some time to finish."""
        await self._health.enter_graceful_shutdown()
        await self._server.stop(_GRACE_SECONDS)

    async def stop(self) -> None:
        """Cancel whatever calls are left."""
        await self._server.stop(None)

    async def _set_health(self, status: int) -> None:
        for service in ("", SERVICE_NAME):
            await self._health.set(service, status)
