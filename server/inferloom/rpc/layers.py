"""The questions about a graph that are asked both of a network and of a session, from message to message. All block."""

from collections.abc import Sequence

import numpy as np
from google.protobuf.message import Message

from inferloom.errors import InvalidArgumentError, ResourceExhaustedError
from inferloom_client import codec
from inferloom_client.formats import unpack
from inferloom_client.layer_messages import read_shapes, write_shapes
from inferloom_client.layers import GraphSource, LayerGraph
from inferloom_client.messages import write_descriptor
from inferloom_client.v1 import network_pb2 as messages
from inferloom_client.v1.tensor_pb2 import Tensor


def query_layers(source: GraphSource, request: messages.QueryLayersRequest) -> messages.QueryLayersResponse:
    graph = LayerGraph("", source)
    match request.query:
        case messages.LAYER_QUERY_INPUT_LAYERS:
            found = graph.input_layers
        case messages.LAYER_QUERY_OUTPUT_LAYERS:
            found = graph.output_layers
        case messages.LAYER_QUERY_ACCEPTORS:
            found = graph.acceptors(request.layer)
        case messages.LAYER_QUERY_DEPENDENTS:
            found = graph.dependents(request.layer)
        case messages.LAYER_QUERY_INFLUENCES:
            found = graph.influences(request.layer)
        case _:
            raise source.refuse(f"query is {request.query}; expected one of LayerQuery's named values")
    return messages.QueryLayersResponse(layers=[layer.name for layer in found])


def describe_tensor(source: GraphSource, request: messages.DescribeTensorRequest) -> messages.DescribeTensorResponse:
    is_weight = request.HasField("weight")
    descriptor = source.weights_descriptor(*_weight(request.weight)) if is_weight else source.descriptor(request.tensor)
    return messages.DescribeTensorResponse(tensor_descriptor=write_descriptor(descriptor) if descriptor else None)


def get_weights(source: GraphSource, request: messages.GetWeightsRequest) -> list[codec.Tensor]:
    return [codec.Tensor(source.weights_descriptor(*_weight(request.weight)), source.weights(*_weight(request.weight)))]


def infer_shapes(source: GraphSource, request: messages.InferShapesRequest) -> messages.InferShapesResponse:
    shapes = source.infer_output_shapes(request.layer, read_shapes(request.shapes))
    return messages.InferShapesResponse(shapes=write_shapes(shapes))


def read_tensors(model: str, sent: Sequence[Tensor], payloads: Sequence[codec.Payload]) -> dict[str, np.ndarray]:
    """By name, each in its user shape."""
    try:
        tensors = codec.read_tensors(sent, payloads)
    except ValueError as error:
        raise InvalidArgumentError(f"{model}: tensor {error}") from None
    return {name: unpack(array, descriptor) for name, (descriptor, array) in tensors.items()}


def with_tensors(model: str, reply: Message, tensors: list[codec.Tensor]) -> bytes:
    try:
        return codec.serialize(reply, "tensors", tensors)
    except OverflowError as error:
        raise ResourceExhaustedError(f"{model}: {error}") from None


def _weight(weight: messages.WeightRef) -> tuple[str, int, str | None, str]:
    return weight.slot.layer, weight.slot.index, weight.backend or None, weight.format or "LINEAR"
