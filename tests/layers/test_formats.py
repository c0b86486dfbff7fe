"""A descriptor alone is enough to read and write a tensor's bytes, in every format and type."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inferloom_client.descriptors import FORMATS
from inferloom_client.messages import read_descriptor
from inferloom_client.v1 import inference_pb2, tensor_pb2
from inferloom_client.v1.inference_pb2_grpc import InferenceServiceStub
from tests.runtime.harness import build
from tests.server import graphs

# For the user shape [1, 10, 3, 4]: shape, stride, stride order and elements. The first is TensorRT's own example.
TABLE = {
    "HWC8": ((1, 2, 8, 3, 4), (192, 8, 1, 64, 16), (4, 1, 0, 3, 2), 192),
    "HWC16": ((1, 1, 16, 3, 4), (192, 16, 1, 64, 16), (4, 1, 0, 3, 2), 192),
    "CHW2": ((1, 5, 2, 3, 4), (120, 24, 1, 8, 2), (4, 3, 0, 2, 1), 120),
    "CHW4": ((1, 3, 4, 3, 4), (144, 48, 1, 16, 4), (4, 3, 0, 2, 1), 144),
    "CHW32": ((1, 1, 32, 3, 4), (384, 384, 1, 128, 32), (4, 3, 0, 2, 1), 384),
    "HWC": ((1, 10, 3, 4), (120, 1, 40, 10), (3, 0, 2, 1), 120),
    "LINEAR": ((1, 10, 3, 4), (120, 12, 4, 1), (3, 2, 1, 0), 120),
}
TYPES = {
    name.removeprefix("DATA_TYPE_"): number
    for name, number in tensor_pb2.DataType.items()
    if number not in (tensor_pb2.DATA_TYPE_UNSPECIFIED, tensor_pb2.DATA_TYPE_STRING)
}


def test_the_table_of_layouts(open_network):
    network = open_network(build("y = Relu(x)", {"x": "float[n,c,h,w]"}))
    for format, (shape, stride, order, elements) in TABLE.items():
        described = network.describe({"x": (1, 10, 3, 4)}, {"x": format, "y": format})
        for each in (*described.inputs, *described.outputs):
            assert (each.shape, each.stride, each.stride_order) == (shape, stride, order), format
            assert (each.size_in_bytes, each.user_shape) == (4 * elements, (1, 10, 3, 4))
            assert (each.vectorized_dim, each.components_per_vector) == ((1, shape[2]) if len(shape) == 5 else (-1, 1))


def places(descriptor):
    """The offset of every byte of every element, worked out from the descriptor's numbers and not from its format."""
    index = list(np.indices(descriptor.user_shape))
    if (axis := descriptor.vectorized_dim) >= 0:
        index[axis : axis + 1] = divmod(index[axis], descriptor.components_per_vector)
    elements = sum(each * stride for each, stride in zip(index, descriptor.stride, strict=True))
    return elements[..., None] * descriptor.bytes_per_component + np.arange(descriptor.bytes_per_component)


def random_bytes(random, name, descriptor):
    """No element is zero, so that none can pass for padding. Narrow types use only their low bits."""
    bits = {"BOOL": 1, "INT2": 2, "UINT2": 2}.get(name, 4 if "INT4" in name or "FLOAT4" in name else 6)
    return random.integers(1, 2**bits, (*descriptor.user_shape, descriptor.bytes_per_component), np.uint8)


@pytest.mark.parametrize("name", TYPES)
def test_any_tensor_goes_in_and_comes_out_by_its_strides(remote, layers_channel, tmp_path, name):
    """Through a served graph whose input is its output, with the generated stubs: every format in, and another out."""
    model = graphs.identity(TYPES[name], ["n", "c", "d", "h", "w"], names=("x", "x"))
    # ONNX's Identity does not take every type.
    del model.graph.node[:]
    remote.load("identity", graphs.save(model, tmp_path / "identity.onnx"))
    stub, random = InferenceServiceStub(layers_channel), np.random.default_rng(0)

    @settings(derandomize=True, database=None, deadline=None, max_examples=4)
    @given(st.tuples(*[st.integers(1, 3)] * 3), st.tuples(*[st.integers(0, 18).map(lambda k: 2 * k + 1)] * 2))
    def check(others, channels):
        for turn, (sent_as, wanted_as) in enumerate(zip(FORMATS, random.permutation(FORMATS), strict=True)):
            # The channel axis is the second or the third, by the format.
            shape = (others[0], *channels[:: (-1) ** turn], *others[1:])
            request = inference_pb2.DescribeRequest(model="identity", formats={"x": sent_as})
            request.shapes["x"].sizes[:] = shape
            (sent,) = stub.Describe(request).description.inputs
            values, data = random_bytes(random, name, sent), np.zeros(sent.size_in_bytes, np.uint8)
            data[places(sent)] = values
            tensor = tensor_pb2.Tensor(tensor_descriptor=sent, data=data.tobytes())
            request = inference_pb2.InferRequest(model="identity", inputs=[tensor], output_formats={"x": wanted_as})
            (result,) = stub.Infer(request).outputs
            back, data = read_descriptor(result.tensor_descriptor), np.frombuffer(result.data, np.uint8)
            assert (back.format, back.user_shape) == (wanted_as, shape)
            assert data.size == back.size_in_bytes == math.prod(back.shape) * back.bytes_per_component
            np.testing.assert_array_equal(data[places(back)], values)
            assert np.count_nonzero(data) == values.size

    check()


@pytest.mark.parametrize("format", FORMATS)
def test_a_session_takes_and_gives_each_format_by_its_strides(open_network, format):
    network, x = open_network(build("[negate] y = Neg(x)", {"x": "float[2,5,3,1,2]"})), np.arange(1, 61, dtype="f4")
    (layout,) = network.describe(formats={"x": format}).inputs
    with network.session() as session:
        session.set_input("x", x.reshape(layout.user_shape))
        packed = session.tensor("negate", format)
        assert packed.ravel().view(np.uint8)[places(layout)].tobytes() == (-x).tobytes()
        session.set_input("x", packed, format)
        assert session.run()["y"].tobytes() == x.tobytes()
