"""A session's calls as messages on its stream."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import grpc
import numpy as np

from inferloom_client import _inference, codec
from inferloom_client._connection import Connection
from inferloom_client._drivers import BlockingDriver
from inferloom_client._errors import InferloomError
from inferloom_client._remote_graph import Arrays, RemoteGraph, read_reply, write_request
from inferloom_client._steps import Call, Receive, Send
from inferloom_client.arrays import to_array
from inferloom_client.descriptors import TensorDescriptor
from inferloom_client.layer_messages import linear, read_layer
from inferloom_client.layers import LayerRecord
from inferloom_client.messages import read_description, read_descriptor
from inferloom_client.v1.network_pb2 import NetworkRef, SessionRequest, SessionResponse, SlotRef

_FIELDS = {field.message_type: field.name for field in SessionRequest.DESCRIPTOR.oneofs_by_name["call"].fields}


class RemoteSession(RemoteGraph):
    """The `SessionSource` of a served network. Once its stream has gone, every call says why."""

    def __init__(self, connection: Connection, network: NetworkRef, timeout: float | None) -> None:
        super().__init__(network.model)
        self._driver, self._timeout = BlockingDriver(connection, "Session"), timeout
        # A session that is dropped without being closed must not hold the server's memory.
        self._hang_up = weakref.finalize(self, self._driver.close)
        self._ending = "is closed"
        self._max_message_bytes = codec.MAX_MESSAGE_BYTES
        self._records: list[LayerRecord] | None = None
        self._revision = 0
        self.executed: list[str] = []
        opened = self._call(network)[0].open
        self._max_message_bytes = opened.max_message_bytes
        self._inputs = {each.tensor_name: each for each in read_description(opened.description).inputs}

    def close(self) -> None:
        self._hang_up()

    def ask(self, request: Any, reply_type: Any) -> tuple[Any, Arrays]:
        reply, tensors = self._call(request)
        return getattr(reply, _FIELDS[request.DESCRIPTOR], None), tensors

    def records(self) -> Sequence[LayerRecord]:
        if self._records is None:
            layers = self._call(SessionRequest.ListLayers())[0].list_layers.layers
            self._records = [read_layer(each) for each in layers]
        return self._records

    def set_input(self, name: str, value: object, format: str) -> None:
        tensors = _inference.prepare(self.name, {name: value}, self._inputs, {name: format}, {})
        self._call(SessionRequest.SetInput(), tensors)

    def set_weights(self, layer: str, slot: int, value: object, reshape: bool) -> None:
        try:
            tensor = linear("weight", to_array(value, None))
        except ValueError as reason:
            raise self.refuse(f"the weight for layer {layer!r}: {reason}") from None
        self._call(SessionRequest.SetWeights(slot=SlotRef(layer=layer, index=slot), reshape=reshape), [tensor])

    def map_weights(self, layer: str, slot: int, tensor: str | None) -> None:
        self._call(SessionRequest.MapWeights(slot=SlotRef(layer=layer, index=slot), tensor=tensor))

    def connect(self, layer: str, slot: int, tensor: str | None) -> None:
        self._call(SessionRequest.Connect(slot=SlotRef(layer=layer, index=slot), tensor=tensor))

    def bypass(self, layer: str, is_bypassed: bool) -> None:
        self._call(SessionRequest.Bypass(layer=layer, bypassed=bool(is_bypassed)))

    def place(self, layer: str, backend: str | None, is_pin: bool) -> None:
        self._call(SessionRequest.Place(layer=layer, backend=backend, pin=is_pin))

    def mark_affected(self, layer: str | None) -> None:
        self._call(SessionRequest.MarkAffected(layer=layer))

    def keep_state(self, output: str, input: str) -> None:
        self._call(SessionRequest.KeepState(output=output, input=input))

    def reset_state(self) -> None:
        self._call(SessionRequest.ResetState())

    def run(self, outputs: Sequence[str]) -> dict[str, np.ndarray]:
        reply, tensors = self._call(SessionRequest.Run(outputs=outputs))
        self.executed = list(reply.run.executed)
        return {name: tensor.array for name, tensor in tensors.items()}

    def read(self, tensor: str, format: str | None, backend: str | None) -> tuple[TensorDescriptor, np.ndarray]:
        (result,) = self._call(SessionRequest.Read(tensor=tensor, format=format, backend=backend or ""))[1].values()
        return result

    def read_descriptor(self, tensor: str, format: str | None, backend: str | None) -> TensorDescriptor:
        reply, _ = self._call(
            SessionRequest.Read(tensor=tensor, format=format, backend=backend or "", descriptor_only=True)
        )
        return read_descriptor(reply.describe_tensor.tensor_descriptor)

    def save(self) -> list[bytes]:
        parts, chunks = [], []
        with self._exchanging():
            reply, _ = self._exchange(SessionRequest(save=SessionRequest.Save()).SerializeToString())
            while not (reply.HasField("error") or reply.save.finished):
                chunks.append(reply.save.chunk)
                if reply.save.ends_part:
                    parts.append(b"".join(chunks))
                    chunks.clear()
                reply, _ = self._exchange(None)
        _inference.raise_error(reply)
        return parts

    def _call(self, message: Any, tensors: Sequence[codec.Tensor] = ()) -> tuple[SessionResponse, Arrays]:
        request = SessionRequest(**{_FIELDS[message.DESCRIPTOR]: message})
        buffer = write_request(self.name, request, "tensors", tensors)
        # The server's gRPC would end the stream, and the session with it.
        if len(buffer) > self._max_message_bytes:
            raise InferloomError(
                grpc.StatusCode.RESOURCE_EXHAUSTED,
                f"{self.name}: the request is {len(buffer)} bytes, "
                f"and the server's --max-message-bytes is {self._max_message_bytes}",
            )
        with self._exchanging():
            reply, arrays = self._exchange(buffer)
        _inference.raise_error(reply)
        return reply, arrays

    def _exchange(self, request: bytes | None) -> tuple[SessionResponse, Arrays]:
        def steps() -> Call[bytes]:
            if request is not None:
                yield Send(request)
            return (yield Receive(self._timeout))

        reply, arrays = read_reply(SessionResponse, self._driver.run(steps()))
        if reply.graph_revision != self._revision:
            self._revision, self._records = reply.graph_revision, None
        return reply, arrays

    @contextmanager
    def _exchanging(self) -> Iterator[None]:
        """After any interruption, a reply that is still to come would be taken for that of the next call."""
        if not self._hang_up.alive:
            raise InferloomError(grpc.StatusCode.FAILED_PRECONDITION, f"{self.name}: the session {self._ending}")
        try:
            yield
        except BaseException as error:
            self._ending = f"has ended, and its edits and state are lost: {str(error) or type(error).__name__}"
            self.close()
            raise
