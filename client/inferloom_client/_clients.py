"""The sync and async clients: two ways of waiting for the calls in `_calls`."""

from collections.abc import Callable, Coroutine
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import grpc

from inferloom_client._calls import Call, Calls, Rpc
from inferloom_client._connection import Connection
from inferloom_client._errors import InferloomError

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _resume(call: Call[Any], outcome: bytes | InferloomError) -> Rpc:
    return call.throw(outcome) if isinstance(outcome, InferloomError) else call.send(outcome)


def _blocking(
    define: Callable[Concatenate[Calls, _Arguments], Call[_Result]],
) -> Callable[Concatenate["Client", _Arguments], _Result]:
    @wraps(define)
    def method(self: "Client", /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        call = define(self._calls, *args, **kwargs)
        try:
            rpc = next(call)
            while True:
                rpc = _resume(call, self._exchange(rpc))
        except StopIteration as finished:
            return finished.value

    return method


def _awaitable(
    define: Callable[Concatenate[Calls, _Arguments], Call[_Result]],
) -> Callable[Concatenate["AsyncClient", _Arguments], Coroutine[Any, Any, _Result]]:
    @wraps(define)
    async def method(self: "AsyncClient", /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        call = define(self._calls, *args, **kwargs)
        try:
            rpc = next(call)
            while True:
                rpc = _resume(call, await self._exchange(rpc))
        except StopIteration as finished:
            return finished.value

    return method


class Client:
    """Calls the server at `address` (HOST:PORT). Connects on first use; safe to share between threads."""

    def __init__(self, address: str = "localhost:8001", token: str | None = None) -> None:
        self._connection = Connection(grpc.insecure_channel, address, token)
        self._calls = Calls()

    load = _blocking(Calls.load)
    unload = _blocking(Calls.unload)
    list = _blocking(Calls.list)
    describe = _blocking(Calls.describe)
    infer = _blocking(Calls.infer)

    def close(self) -> None:
        """Cancel the calls in flight and refuse new ones."""
        if channel := self._connection.release():
            channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _exchange(self, rpc: Rpc) -> bytes | InferloomError:
        try:
            call = self._connection.start(rpc)
            if rpc.watch is None:
                return call
            try:
                for reply in call:
                    rpc.watch(reply)
                return reply
            finally:
                call.cancel()
        except grpc.RpcError as error:
            return self._connection.translate(error, rpc)


class AsyncClient:
    """`Client` for asyncio: the same calls, awaited. It belongs to the event loop on which it is first used."""

    def __init__(self, address: str = "localhost:8001", token: str | None = None) -> None:
        self._connection = Connection(grpc.aio.insecure_channel, address, token)
        self._calls = Calls()

    load = _awaitable(Calls.load)
    unload = _awaitable(Calls.unload)
    list = _awaitable(Calls.list)
    describe = _awaitable(Calls.describe)
    infer = _awaitable(Calls.infer)

    async def close(self) -> None:
        """Cancel the calls in flight and refuse new ones."""
        if channel := self._connection.release():
            await channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _exchange(self, rpc: Rpc) -> bytes | InferloomError:
        try:
            call = self._connection.start(rpc)
            if rpc.watch is None:
                return await call
            try:
                async for reply in call:
                    rpc.watch(reply)
                return reply
            finally:
                call.cancel()
        except grpc.RpcError as error:
            return self._connection.translate(error, rpc)
