"""Two ways of waiting for the steps of a call: by blocking, and on an event loop.

A driver serves one call, or one pipeline and its stream.
"""

import asyncio
import queue
import threading
import time
from collections.abc import AsyncIterator
from typing import Any, TypeVar

import grpc

from inferloom_client._connection import Connection
from inferloom_client._errors import InferloomError
from inferloom_client._steps import Call, Outcome, Pause, Receive, Rpc, Send, Step, resume

_STREAM = "InferStream"
_ENDED = "it ended the stream"

_Result = TypeVar("_Result")


class BlockingDriver:
    def __init__(self, connection: Connection, stream_method: str = _STREAM) -> None:
        self._connection = connection
        self._stream_method = stream_method
        self._stream: Any = None

    def run(self, call: Call[_Result]) -> _Result:
        outcome: Outcome | None = None
        try:
            while True:
                outcome = self._perform(resume(call, outcome))
        except StopIteration as finished:
            return finished.value
        finally:
            call.close()

    def close(self) -> None:
        if self._stream:
            self._stream.cancel()
            self._requests.put(None)
            self._stream = None

    def _perform(self, step: Step) -> Outcome:
        match step:
            case Rpc():
                return self._exchange(step)
            case Receive(timeout):
                return self._receive(timeout)
            case Send(request):
                self._send(request)
            case Pause(until):
                time.sleep(max(until - time.monotonic(), 0))
        return b""

    def _exchange(self, rpc: Rpc) -> Outcome:
        try:
            call = _start(self._connection, rpc)
            if rpc.watch is None:
                return call
            try:
                for reply in call:
                    rpc.watch(reply)
                return reply
            finally:
                call.cancel()
        except grpc.RpcError as error:
            return self._connection.translate(error, rpc.method)

    def _send(self, request: bytes) -> None:
        if self._stream is None:
            self._requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
            self._replies: queue.SimpleQueue[Outcome] = queue.SimpleQueue()
            self._stream = self._connection.start(self._stream_method, iter(self._requests.get, None), None)
            # gRPC's blocking read takes no timeout, so it gets a thread.
            threading.Thread(target=self._read, args=(self._stream, self._replies), daemon=True).start()
        self._requests.put(request)

    def _read(self, stream: Any, replies: queue.SimpleQueue[Outcome]) -> None:
        try:
            for reply in stream:
                replies.put(reply)
            replies.put(self._connection.disconnected(_ENDED))
        except grpc.RpcError as error:
            replies.put(self._connection.translate(error, self._stream_method))

    def _receive(self, timeout: float | None) -> Outcome:
        try:
            outcome = self._replies.get(timeout=timeout)
        except queue.Empty:
            outcome = self._connection.timed_out(self._stream_method)
        if isinstance(outcome, InferloomError):
            self.close()
        return outcome


class AsyncDriver:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._stream: Any = None

    async def run(self, call: Call[_Result]) -> _Result:
        outcome: Outcome | None = None
        try:
            while True:
                outcome = await self._perform(resume(call, outcome))
        except StopIteration as finished:
            return finished.value
        finally:
            call.close()

    def close(self) -> None:
        if self._stream:
            self._stream.cancel()
            self._requests.put_nowait(None)
            self._stream = None

    async def _perform(self, step: Step) -> Outcome:
        match step:
            case Rpc():
                return await self._exchange(step)
            case Receive(timeout):
                return await self._receive(timeout)
            case Send(request):
                self._send(request)
            case Pause(until):
                await asyncio.sleep(until - time.monotonic())
        return b""

    async def _exchange(self, rpc: Rpc) -> Outcome:
        try:
            call = _start(self._connection, rpc)
            if rpc.watch is None:
                return await call
            try:
                async for reply in call:
                    rpc.watch(reply)
                return reply
            finally:
                call.cancel()
        except grpc.RpcError as error:
            return self._connection.translate(error, rpc.method)

    def _send(self, request: bytes) -> None:
        if self._stream is None:
            self._requests: asyncio.Queue[bytes | None] = asyncio.Queue()
            self._stream = self._connection.start(_STREAM, _drain(self._requests), None)
        self._requests.put_nowait(request)

    async def _receive(self, timeout: float | None) -> Outcome:
        try:
            async with asyncio.timeout(timeout):
                reply = await self._stream.read()
            if isinstance(reply, bytes):
                return reply
            failure = self._connection.disconnected(_ENDED)
        except TimeoutError:
            failure = self._connection.timed_out(_STREAM)
        except grpc.RpcError as error:
            failure = self._connection.translate(error, _STREAM)
        self.close()
        return failure


def _start(connection: Connection, rpc: Rpc) -> Any:
    request = rpc.request if isinstance(rpc.request, bytes) else iter(rpc.request)
    return connection.start(rpc.method, request, rpc.timeout)


async def _drain(requests: asyncio.Queue[bytes | None]) -> AsyncIterator[bytes]:
    while (request := await requests.get()) is not None:
        yield request
