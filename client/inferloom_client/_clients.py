"""The sync and async clients: the calls in `_calls`, each run by a driver of its kind."""

from collections.abc import AsyncIterable, AsyncIterator, Callable, Coroutine, Iterable, Iterator, Mapping
from contextlib import closing
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import grpc

from inferloom_client import _generation
from inferloom_client._calls import Calls
from inferloom_client._connection import TLS, Connection
from inferloom_client._drivers import AsyncDriver, BlockingDriver
from inferloom_client._errors import InferloomError
from inferloom_client._inference import snapshot
from inferloom_client._network import RemoteNetwork
from inferloom_client._pipeline import Pipeline, SequenceMarks
from inferloom_client._registry import RemoteRegistry
from inferloom_client._results import InferResult
from inferloom_client._steps import Call, Rpc
from inferloom_client._workspace import Workspace

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_Inputs = Mapping[str, object]


def _blocking(
    define: Callable[Concatenate[Calls, _Arguments], Call[_Result]],
) -> Callable[Concatenate["Client", _Arguments], _Result]:
    @wraps(define)
    def method(self: "Client", /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        return BlockingDriver(self._connection).run(define(self._calls, *args, **kwargs))

    return method


def _awaitable(
    define: Callable[Concatenate[Calls, _Arguments], Call[_Result]],
) -> Callable[Concatenate["AsyncClient", _Arguments], Coroutine[Any, Any, _Result]]:
    @wraps(define)
    async def method(self: "AsyncClient", /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        return await AsyncDriver(self._connection).run(define(self._calls, *args, **kwargs))

    return method


def _streaming(
    define: Callable[Concatenate[Any, _Arguments], Rpc], read: Callable[[Connection, Rpc], _Result]
) -> Callable[Concatenate["_Base", _Arguments], _Result]:
    @wraps(define)
    def method(self: "_Base", /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        return read(self._connection, define(self, *args, **kwargs))

    return method


class _Base:
    _library: Any

    def __init__(
        self,
        address: str = "localhost:8001",
        token: str | None = None,
        *,
        tls: TLS | None = None,
        reconnect_timeout: float = 10,
        keepalive: float | None = 10,
        round_robin: bool = False,
    ) -> None:
        """`address` is HOST:PORT or unix:PATH. If a server that has answered goes away, calls that change nothing
        are tried again for up to `reconnect_timeout` seconds.

        A connection that has been silent for `keepalive` seconds is pinged, and replaced if no answer comes in twice
        that time. With `round_robin`, calls go in turn to every server that the address resolves to.
        """
        self._connection = Connection(self._library, address, token, tls, keepalive, round_robin)
        self._calls = Calls(reconnect_timeout)

    def _release(self) -> Any:
        self._calls.regions.close()
        return self._connection.release()


class Client(_Base):
    """Calls an inferloom server. Connects on first use; safe to share between threads."""

    _library = grpc

    load = _blocking(Calls.load)
    unload = _blocking(Calls.unload)
    list = _blocking(Calls.list)
    describe = _blocking(Calls.describe)
    infer = _blocking(Calls.infer)
    embed = _blocking(Calls.embed)
    rerank = _blocking(Calls.rerank)
    classify = _blocking(Calls.classify)
    generate = _streaming(_generation.generate, _generation.pieces)

    def network(self, model: str, *, version: int | None = None, timeout: float | None = 300) -> RemoteNetwork:
        """A model's layers, weights and sessions, as `inferloom.load` gives them. Needs the manage scope.

        `timeout` is for each of its calls and its sessions' calls, some of which compile.
        """
        return RemoteNetwork(self, model, version, timeout)

    def registry(self, *, timeout: float | None = 30) -> RemoteRegistry:
        """The server's operators, kernels, rules, back ends and plugins, as `inferloom.plugins.registry` lists them."""
        return RemoteRegistry(self._connection, self._calls, timeout)

    def infer_stream(
        self,
        model: str,
        requests: Iterable[_Inputs],
        *,
        window: int = 32,
        sequence_id: int | str | None = None,
        sequence_start: bool = False,
        sequence_end: bool = False,
        **options: Any,
    ) -> Iterator[InferResult | InferloomError]:
        """`infer` with `options` for each of `requests`, up to `window` at a time on one stream, in order.

        A request that fails gives its error in place of a result. A failure of the whole stream is raised.
        With a `sequence_id` they are steps of that sequence: `sequence_start` is for the first, and `sequence_end` for
        the last.
        """
        marks = SequenceMarks(sequence_id, sequence_start, sequence_end)
        with closing(BlockingDriver(self._connection)) as driver, closing(Pipeline(window)) as pipeline:
            for inputs, place in marks.over(map(snapshot, requests)):
                driver.run(pipeline.add(self._calls.infer(model, inputs, **place, **options)))
                yield from pipeline.results()
            while pipeline:
                driver.run(pipeline.wait())
                yield from pipeline.results()

    def workspace(self, *, timeout: float | None = 3600) -> Workspace:
        """Builds and transforms networks on the server, as `inferloom.symbol` does here. `timeout` is for each call."""
        return Workspace(self._connection, timeout)

    def close(self) -> None:
        """Cancel the calls in flight and refuse new ones."""
        if channel := self._release():
            channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncClient(_Base):
    """`Client` for asyncio: its calls but `network` and `registry`, awaited, on the event loop that first uses it."""

    _library = grpc.aio

    load = _awaitable(Calls.load)
    unload = _awaitable(Calls.unload)
    list = _awaitable(Calls.list)
    describe = _awaitable(Calls.describe)
    infer = _awaitable(Calls.infer)
    embed = _awaitable(Calls.embed)
    rerank = _awaitable(Calls.rerank)
    classify = _awaitable(Calls.classify)
    generate = _streaming(_generation.generate, _generation.pieces_async)

    async def infer_stream(
        self,
        model: str,
        requests: Iterable[_Inputs] | AsyncIterable[_Inputs],
        *,
        window: int = 32,
        sequence_id: int | str | None = None,
        sequence_start: bool = False,
        sequence_end: bool = False,
        **options: Any,
    ) -> AsyncIterator[InferResult | InferloomError]:
        """As `Client.infer_stream`, for `async for`."""
        marks = SequenceMarks(sequence_id, sequence_start, sequence_end)
        arriving = requests if isinstance(requests, AsyncIterable) else _each(requests)
        with closing(AsyncDriver(self._connection)) as driver, closing(Pipeline(window)) as pipeline:
            async for inputs, place in marks.over_async(snapshot(each) async for each in arriving):
                await driver.run(pipeline.add(self._calls.infer(model, inputs, **place, **options)))
                for result in pipeline.results():
                    yield result
            while pipeline:
                await driver.run(pipeline.wait())
                for result in pipeline.results():
                    yield result

    async def close(self) -> None:
        """Cancel the calls in flight and refuse new ones."""
        if channel := self._release():
            await channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


async def _each(requests: Iterable[_Inputs]) -> AsyncIterator[_Inputs]:
    for inputs in requests:
        yield inputs
