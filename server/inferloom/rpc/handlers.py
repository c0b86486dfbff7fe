"""gRPC's ways to carry inferences: one to a call, answered whole or in pieces, or a stream of them."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import NamedTuple

import grpc

from inferloom.rpc.callers import StreamCaller, UnaryCaller, credentials_of, read_call
from inferloom.rpc.status import Context, StoppingError, answering_errors
from inferloom.rpc.streams import unless_stopping
from inferloom.serving.access import Access
from inferloom.serving.admission import Admission
from inferloom.serving.inference import Inference
from inferloom.serving.request import InferenceRequest
from inferloom.serving.shares import Claim, Share

Codec = Callable[[bytes], InferenceRequest]


class _Pending(NamedTuple):
    reply: asyncio.Task[bytes]
    claim: Claim
    request_bytes: int


class InferenceHandlers:
    """A stream is answered in the order that its requests came.

    It is not read while `window` of its requests, or its share of the queued bytes, are unanswered, nor while one waits
    for room for its reply. So a client that sends fast or reads slowly is slowed down, not refused.
    """

    def __init__(
        self, inference: Inference, access: Access, admission: Admission, window: int, stopping: asyncio.Event
    ) -> None:
        self._inference = inference
        self._access = access
        self._admission = admission
        self._window = window
        self._stopping = stopping

    def unary(self, codec: Codec) -> grpc.RpcMethodHandler:
        def handle(buffer: bytes, context: Context) -> Awaitable[bytes]:
            return self._inference.reply(codec(buffer), UnaryCaller(context, self._admission))

        return grpc.unary_unary_rpc_method_handler(answering_errors(handle))

    def in_pieces(self, codec: Codec) -> grpc.RpcMethodHandler:
        async def handle(buffer: bytes, context: Context) -> None:
            await context.write(await self._inference.reply(codec(buffer), UnaryCaller(context, self._admission)))

        return grpc.unary_stream_rpc_method_handler(answering_errors(handle))

    def stream(self, codec: Codec) -> grpc.RpcMethodHandler:
        async def handle(buffers: AsyncIterator[bytes], context: Context) -> None:
            # A stranger must not take up a place among the streams.
            self._access.require_use(credentials_of(context))
            with self._admission.streaming() as share:
                await self._serve(buffers, context, codec, share)

        return grpc.stream_stream_rpc_method_handler(answering_errors(handle))

    async def _serve(self, buffers: AsyncIterator[bytes], context: Context, codec: Codec, share: Share) -> None:
        call = read_call(context)
        pending: asyncio.Queue[_Pending | None] = asyncio.Queue()
        answered, count, size = asyncio.Event(), 0, 0

        async def read() -> None:
            nonlocal count, size
            async for buffer in buffers:
                count, size, caller = count + 1, size + len(buffer), StreamCaller(call, share)
                reply = tasks.create_task(self._inference.reply_or_error(codec(buffer), caller))
                pending.put_nowait(_Pending(reply, caller.claim(), len(buffer)))
                del reply
                # A brief request is then answered before the next read is set up.
                await asyncio.sleep(0)
                while count >= self._window or size >= self._admission.share_bytes or share.waiting:
                    answered.clear()
                    await answered.wait()

        async with asyncio.TaskGroup() as tasks:
            reading = tasks.create_task(unless_stopping(read(), self._stopping))
            reading.add_done_callback(lambda _: pending.put_nowait(None))
            while entry := await pending.get():
                await context.write(await entry.reply)
                entry.claim.release()
                count, size = count - 1, size - entry.request_bytes
                answered.set()
                # Or an idle stream would keep its last reply.
                del entry
        if not reading.result():
            raise StoppingError("the server is stopping")
