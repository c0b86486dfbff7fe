"""The Session stream: one request at a time, each turned into a call on the stream's own session."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from inferloom.errors import InvalidArgumentError
from inferloom.rpc import layers
from inferloom.rpc.reading import decoding, parse, version_of
from inferloom.rpc.status import Context, StoppingError, write_error
from inferloom.rpc.streams import send, unless_stopping
from inferloom.runtime.session import LocalSession
from inferloom.serving.admission import Admission
from inferloom.serving.inspection import Inspected, Worker, inspect, open_session
from inferloom.serving.repository import Repository
from inferloom_client import codec
from inferloom_client.layer_messages import linear, write_layer
from inferloom_client.messages import write_description, write_descriptor
from inferloom_client.v1.inference_pb2 import ModelInfo
from inferloom_client.v1.network_pb2 import NetworkRef, SessionRequest, SessionResponse

_CHUNK_BYTES = 1 << 20


async def find_network(repository: Repository, network: NetworkRef) -> Inspected:
    return await inspect(await repository.find(network.model, version_of(network)), network.graph_digest)


class Sessions:
    def __init__(self, repository: Repository, admission: Admission, stopping: asyncio.Event) -> None:
        self._repository = repository
        self._admission = admission
        self._stopping = stopping

    async def serve(self, buffers: AsyncIterator[bytes], context: Context) -> None:
        with self._admission.streaming() as share:
            first = parse(SessionRequest, await self._next(buffers) or b"")
            if not first.HasField("open"):
                raise InvalidArgumentError("a session begins with `open`")
            model = await find_network(self._repository, first.open)
            async with open_session(model) as (session, worker):
                info = ModelInfo(name=model.name, version=model.version, loaded=True)
                opened = SessionResponse.Opened(
                    description=write_description(info, model.engine.describe()),
                    max_message_bytes=self._admission.limits.max_message_bytes,
                )
                await context.write(SessionResponse(open=opened).SerializeToString())
                while (buffer := await self._next(buffers)) is not None:
                    await self._answer(session, worker, buffer, partial(send, context, share))

    async def _next(self, buffers: AsyncIterator[bytes]) -> bytes | None:
        received: list[bytes | None] = []

        async def read() -> None:
            received.append(await anext(buffers, None))

        if self._stopping.is_set() or not await unless_stopping(read(), self._stopping):
            raise StoppingError("the server is stopping")
        return received[0]

    async def _answer(
        self, session: LocalSession, worker: Worker, buffer: bytes, write: Callable[[bytes], Awaitable[None]]
    ) -> None:
        replies, is_last = _replies(session, buffer), False
        while not is_last:
            try:
                self._admission.require_reply_room()
                with self._admission.holding(len(buffer)):
                    answer, is_last = await worker.run(next, replies)
            except Exception as error:
                self._repository.notice(error)
                answer, is_last = write_error(SessionResponse(graph_revision=session.revision), error), True
            await write(answer)


def _replies(session: LocalSession, buffer: bytes) -> Iterator[tuple[bytes, bool]]:
    """Each reply to a request, and whether it is the last."""
    name, reply = session.engine.name, SessionResponse()
    with decoding(SessionRequest):
        request, payloads = codec.parse(SessionRequest, "tensors", buffer)
    given, kind = layers.read_tensors(name, request.tensors, payloads), request.WhichOneof("call")
    if len(given) != (expected := int(kind in ("set_input", "set_weights"))):
        raise session.refuse(f"{kind or 'a request with no call'} takes {expected} tensors, not {len(given)}")
    tensors = []
    if kind == "save":
        for part in session.save():
            for start in range(0, len(part), _CHUNK_BYTES):
                end = start + _CHUNK_BYTES
                saved = SessionResponse.Saved(chunk=part[start:end], ends_part=end >= len(part))
                yield SessionResponse(save=saved, graph_revision=session.revision).SerializeToString(), False
        reply.save.finished = True
    else:
        tensors = _call(session, kind, kind and getattr(request, kind), given, reply)
    reply.graph_revision = session.revision
    yield layers.with_tensors(name, reply, tensors), True


def _call(
    session: LocalSession, kind: str | None, call: Any, given: dict[str, np.ndarray], reply: SessionResponse
) -> list[codec.Tensor]:
    """Fills in `reply`, and gives the tensors that go with it."""

    def optional(field: str) -> str | None:
        return getattr(call, field) if call.HasField(field) else None

    match kind:
        case "list_layers":
            reply.list_layers.layers.extend(map(write_layer, session.records()))
        case "query_layers":
            reply.query_layers.CopyFrom(layers.query_layers(session, call))
        case "describe_tensor":
            reply.describe_tensor.CopyFrom(layers.describe_tensor(session, call))
        case "get_weights":
            return layers.get_weights(session, call)
        case "infer_shapes":
            reply.infer_shapes.CopyFrom(layers.infer_shapes(session, call))
        case "set_input":
            session.set_input(*given.popitem(), "LINEAR")
        case "set_weights":
            session.set_weights(call.slot.layer, call.slot.index, given.popitem()[1], call.reshape)
        case "map_weights":
            session.map_weights(call.slot.layer, call.slot.index, optional("tensor"))
        case "connect":
            session.connect(call.slot.layer, call.slot.index, optional("tensor"))
        case "bypass":
            session.bypass(call.layer, call.bypassed)
        case "place":
            session.place(call.layer, optional("backend"), call.pin)
        case "mark_affected":
            session.mark_affected(optional("layer"))
        case "keep_state":
            session.keep_state(call.output, call.input)
        case "reset_state":
            session.reset_state()
        case "run":
            results = session.run(list(call.outputs))
            reply.run.executed[:] = session.executed
            return [linear(name, array) for name, array in results.items()]
        case "read":
            format = optional("format")
            wanted = call.tensor, "LINEAR" if format == "" else format, call.backend or None
            if not call.descriptor_only:
                return [codec.Tensor(*session.read(*wanted))]
            reply.describe_tensor.tensor_descriptor.CopyFrom(write_descriptor(session.read_descriptor(*wanted)))
        case _:
            raise session.refuse("the session is already open" if kind else "the request has no call that is known")
    return []
