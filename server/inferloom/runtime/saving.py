"""A model as the bytes of an ONNX file, in parts that are each a ModelProto, so that no message holds every weight."""

from collections.abc import Iterator

import onnx
import onnx_ir as ir
from google.protobuf.message import EncodeError

from inferloom.errors import ResourceExhaustedError


def serialize_in_parts(model: ir.Model) -> Iterator[bytes]:
    """Takes `model` over. Protobuf merges messages that follow each other, so the parts joined are one file."""
    weights = list(model.graph.initializers.values())
    model.graph.initializers.clear()
    try:
        yield ir.to_proto(model).SerializeToString()
        for value in weights:
            assert value.const_value is not None
            part = onnx.ModelProto()
            ir.serde.serialize_tensor_into(tensor := part.graph.initializer.add(), value.const_value)
            tensor.name = str(value.name)
            yield part.SerializeToString()
    except EncodeError:
        raise ResourceExhaustedError("the network cannot be saved, since one of its weights is above 2 GiB") from None
