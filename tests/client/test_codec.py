"""The codec writes and reads ordinary protobuf, and answers any damaged message with an error of its own."""

import math

import numpy as np
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st

from inferloom_client import codec, framing
from inferloom_client.descriptors import FORMATS
from inferloom_client.formats import pack, unpack
from inferloom_client.messages import read_descriptor
from inferloom_client.v1 import tensor_pb2
from inferloom_client.v1.inference_pb2 import InferRequest

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=300)
NUMBERS = [
    read_descriptor(tensor_pb2.TensorDescriptor(data_type=number)).data_type
    for number in tensor_pb2.DataType.values()
    if number not in (tensor_pb2.DATA_TYPE_UNSPECIFIED, tensor_pb2.DATA_TYPE_STRING)
]


def write(**arrays):
    tensors = [
        codec.Tensor(codec.describe_array(name, array.dtype, array.shape, "LINEAR", None), array)
        for name, array in arrays.items()
    ]
    return codec.serialize(InferRequest(model="m", outputs=["y"]), "inputs", tensors)


def read(buffer):
    message, payloads = codec.parse(InferRequest, "inputs", buffer)
    return codec.read_tensors(message.inputs, payloads)


@pytest.mark.parametrize("dtype", NUMBERS, ids=str)
def test_every_type_comes_back_exactly(dtype):
    for shape in [(), (0, 3), (2, 3), (70_000,)]:
        array = (np.arange(math.prod(shape) * dtype.itemsize) % 2).astype(np.uint8).view(dtype).reshape(shape)
        buffer = write(x=array)
        back = read(buffer)["x"].array
        assert (back.dtype, back.shape, back.tobytes()) == (dtype, shape, array.tobytes())
        assert InferRequest.FromString(buffer).inputs[0].data == array.tobytes()


def test_a_large_payload_is_a_view_of_the_message():
    buffer = write(x=np.ones(100_000, np.float32))
    assert np.shares_memory(read(buffer)["x"].array, np.frombuffer(buffer, np.uint8))


@pytest.mark.parametrize("format", FORMATS)
def test_each_format_puts_elements_where_its_strides_say(format):
    array = np.arange(1, 1 + 2 * 10 * 5 * 3 * 4, dtype=np.int32).reshape(2, 10, 5, 3, 4)
    descriptor = codec.describe_array("x", array.dtype, array.shape, format, None)
    packed = pack(array, descriptor)
    index = list(np.indices(array.shape))
    if (axis := descriptor.vectorized_dim) >= 0:
        index[axis : axis + 1] = divmod(index[axis], descriptor.components_per_vector)
    offsets = sum(each * stride for each, stride in zip(index, descriptor.stride, strict=True))
    np.testing.assert_array_equal(packed.ravel()[offsets], array)
    assert (packed.nbytes, np.count_nonzero(packed)) == (descriptor.size_in_bytes, array.size)
    np.testing.assert_array_equal(unpack(packed, descriptor), array)


def assert_read_faithfully_or_refused(buffer):
    try:
        tensors = read(buffer)
    except (DecodeError, ValueError):
        return
    for message, (descriptor, array) in zip(InferRequest.FromString(buffer).inputs, tensors.values(), strict=True):
        assert unpack(array, descriptor).shape == tuple(message.tensor_descriptor.user_shape)
        if array.dtype.hasobject:
            assert array.ravel().tolist() == message.strings
        else:
            assert array.tobytes() == message.data


SMALL = {"a": np.ones((2, 3), np.float32), "b": np.array(["x", "é"], object), "c": np.array([True])}
MESSAGES = [write(**SMALL), write(**SMALL, large=np.zeros(20_000, np.float32))]
# (where, how many bytes to remove, what to put there); the structure is in the first few hundred bytes.
EDITS = st.tuples(st.integers(0, len(MESSAGES[0]) + 80), st.sampled_from([0, 1, 1, 2, 10**6]), st.binary(max_size=3))


@SEEDED
@given(st.sampled_from([0, 1]), st.lists(EDITS, min_size=1, max_size=3))
def test_damaged_bytes(which, edits):
    buffer = bytearray(MESSAGES[which])
    for start, length, replacement in edits:
        buffer[start : start + length] = replacement
    assert_read_faithfully_or_refused(bytes(buffer))


SIZES = st.lists(st.sampled_from([0, 1, 1, 2, 3, -1, 2**31, 2**32, 2**62, 2**63 - 1, -(2**63)]), max_size=5)
DESCRIPTORS = st.builds(
    tensor_pb2.TensorDescriptor,
    tensor_name=st.just("x"),
    data_type=st.integers(-1, 30),
    user_shape=SIZES | st.just([1] * 70),
    dim_names=st.lists(st.text(max_size=2), max_size=3),
    format=st.sampled_from(["", "", "nonsense", *FORMATS]),
    stride=st.just([]) | SIZES,
)


@SEEDED
@given(DESCRIPTORS, st.sampled_from([0, 1, 2, 4, 8, 16, 32]), st.lists(st.text(max_size=2), max_size=1))
def test_impossible_descriptors(descriptor, size, strings):
    message = InferRequest(inputs=[tensor_pb2.Tensor(tensor_descriptor=descriptor, data=bytes(size), strings=strings)])
    assert_read_faithfully_or_refused(message.SerializeToString())


def test_a_run_of_zeros_is_refused_at_its_first_byte():
    with pytest.raises(ValueError, match="the number 0"):
        next(framing.fields(bytes(100), 0, 100))
