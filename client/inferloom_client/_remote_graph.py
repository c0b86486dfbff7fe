"""The layer view's questions as messages. A network sends each in a call of its own, and a session on its stream."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, TypeAlias

import grpc
import numpy as np
from google.protobuf.message import DecodeError, Message

from inferloom_client import codec
from inferloom_client._errors import InferloomError, invalid_argument
from inferloom_client.descriptors import TensorDescriptor
from inferloom_client.layer_messages import read_shapes, write_shapes
from inferloom_client.layers import Shape
from inferloom_client.messages import read_descriptor
from inferloom_client.v1 import network_pb2 as messages

Arrays: TypeAlias = dict[str, codec.Tensor]


class RemoteGraph(ABC):
    def __init__(self, name: str) -> None:
        self.name = name

    @abstractmethod
    def ask(self, request: Any, reply_type: Any) -> tuple[Any, Arrays]: ...

    def descriptor(self, tensor: str) -> TensorDescriptor | None:
        reply, _ = self.ask(messages.DescribeTensorRequest(tensor=tensor), messages.DescribeTensorResponse)
        return read_descriptor(reply.tensor_descriptor) if reply.HasField("tensor_descriptor") else None

    def weights(self, layer: str, slot: int, backend: str | None, format: str) -> np.ndarray:
        request = messages.GetWeightsRequest(weight=_weight(layer, slot, backend, format))
        (tensor,) = self.ask(request, messages.GetWeightsResponse)[1].values()
        return tensor.array

    def weights_descriptor(self, layer: str, slot: int, backend: str | None, format: str) -> TensorDescriptor:
        request = messages.DescribeTensorRequest(weight=_weight(layer, slot, backend, format))
        return read_descriptor(self.ask(request, messages.DescribeTensorResponse)[0].tensor_descriptor)

    def infer_output_shapes(self, layer: str, shapes: Sequence[Shape | None]) -> list[Shape | None]:
        request = messages.InferShapesRequest(layer=layer, shapes=write_shapes(shapes))
        return read_shapes(self.ask(request, messages.InferShapesResponse)[0].shapes)

    def refuse(self, message: str, is_missing: bool = False) -> InferloomError:
        code = grpc.StatusCode.NOT_FOUND if is_missing else grpc.StatusCode.INVALID_ARGUMENT
        return InferloomError(code, f"{self.name}: {message}")


def write_request(model: str, request: Message, field: str, tensors: Sequence[codec.Tensor]) -> bytes:
    try:
        return codec.serialize(request, field, tensors) if tensors else request.SerializeToString()
    except ValueError as error:
        raise invalid_argument(f"{model}: {error}") from None
    except OverflowError as error:
        raise InferloomError(grpc.StatusCode.RESOURCE_EXHAUSTED, f"{model}: {error}") from None


def read_reply(reply_type: Any, buffer: bytes) -> tuple[Any, Arrays]:
    """The message, and the caller's own copy of any tensors in it."""
    try:
        if "tensors" not in reply_type.DESCRIPTOR.fields_by_name:
            return reply_type.FromString(buffer), {}
        reply, payloads = codec.parse(reply_type, "tensors", buffer)
        tensors = codec.read_tensors(reply.tensors, payloads)
    except (DecodeError, ValueError) as error:
        raise InferloomError(grpc.StatusCode.INTERNAL, f"cannot read the server's reply: {error}") from None
    return reply, {name: tensor._replace(array=tensor.array.copy()) for name, tensor in tensors.items()}


def _weight(layer: str, slot: int, backend: str | None, format: str) -> messages.WeightRef:
    return messages.WeightRef(slot=messages.SlotRef(layer=layer, index=slot), backend=backend or "", format=format)
