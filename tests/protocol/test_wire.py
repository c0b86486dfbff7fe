"""Our proto against Triton's own, and requests that its client would not build."""

import subprocess
import sys

import grpc
import numpy as np
import pytest
from google.protobuf import descriptor_pb2
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from hypothesis import given, settings
from hypothesis import strategies as st
from tritonclient.grpc import InferResult, service_pb2
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub

from inferloom_client.v1 import open_inference_pb2

OURS, THEIRS = open_inference_pb2.DESCRIPTOR, service_pb2.DESCRIPTOR


def every_message(messages):
    for message in messages:
        yield message
        yield from every_message(message.nested_types)


def test_every_field_and_call_is_tritons():
    def facts(field):
        kind = field.message_type or field.enum_type
        return field.number, field.type, field.is_repeated, kind and kind.full_name

    def call(method):
        method.CopyToProto(proto := descriptor_pb2.MethodDescriptorProto())
        return proto.input_type, proto.output_type, proto.client_streaming, proto.server_streaming

    enums = list(OURS.enum_types_by_name.values())
    for message in every_message(OURS.message_types_by_name.values()):
        theirs = THEIRS.pool.FindMessageTypeByName(message.full_name)
        assert [facts(each) for each in message.fields] == [
            facts(theirs.fields_by_name[each.name]) for each in message.fields
        ]
        enums += message.enum_types
    for enum in enums:
        theirs = THEIRS.pool.FindEnumTypeByName(enum.full_name)
        assert {each.name: each.number for each in enum.values} == {each.name: each.number for each in theirs.values}
    for method in OURS.services_by_name["GRPCInferenceService"].methods:
        assert call(method) == call(THEIRS.pool.FindMethodByName(method.full_name))


@pytest.mark.parametrize("step", [1, -1])
def test_our_packages_import_beside_tritonclient(step):
    modules = ["tritonclient.grpc", "inferloom_client.codec", "inferloom.cli.lifetime"][::step]
    subprocess.run([sys.executable, "-c", f"import {', '.join(modules)}"], check=True)


@pytest.fixture(scope="module")
def channel(open_server):
    with grpc.insecure_channel(open_server.address) as channel:
        yield channel


@pytest.fixture
def stub(channel):
    return GRPCInferenceServiceStub(channel)


def test_reflection_describes_it(channel):
    database = ProtoReflectionDescriptorDatabase(channel)
    assert "inference.GRPCInferenceService" in database.get_services()
    assert database.FindFileContainingSymbol("inference.GRPCInferenceService").package == "inference"


def request(datatype="FP32", shape=(2,), raw=(), model=None, **fields):
    tensor = {"name": "x", "datatype": datatype, "shape": shape, **fields}
    return service_pb2.ModelInferRequest(model_name=model or datatype, inputs=[tensor], raw_input_contents=raw)


@pytest.mark.parametrize(
    ("datatype", "field", "values"),
    [
        ("BOOL", "bool_contents", [True, False]),
        ("INT8", "int_contents", [-128, 127]),
        ("UINT16", "uint_contents", [0, 65535]),
        ("INT64", "int64_contents", [-(2**63), 1]),
        ("UINT64", "uint64_contents", [2**64 - 1, 0]),
        ("FP32", "fp32_contents", [0.5, np.inf]),
        ("FP64", "fp64_contents", [0.1, -1e300]),
        ("BYTES", "bytes_contents", [b"", "caf\u00e9".encode()]),
    ],
)
def test_typed_contents(stub, datatype, field, values):
    reply = stub.ModelInfer(request(datatype, contents={field: values}))
    assert InferResult(reply).as_numpy("y").tolist() == values


@pytest.mark.parametrize(
    ("bad", "text"),
    [
        (request(raw=[bytes(7)]), r"input 'x': FP32 \[2\] takes 8 bytes, but 7 came"),
        (request(), "takes 8 bytes, but 0 came"),
        (request(raw=[bytes(8)] * 2), "has 2 entries; expected 1"),
        (request(raw=[bytes(8)], contents={"fp32_contents": [1, 2]}), "has 1 entries; expected 0"),
        (request(shape=[-1], raw=[b""]), "negative dimension"),
        (request(shape=[2**40, 2**40], raw=[b""]), "too large"),
        (request("FP99", model="FP32"), "unknown datatype 'FP99'"),
        (request("FP64", model="FP32", raw=[bytes(16)]), "is float64 .* expected float32"),
        (request("BOOL", raw=[b"\0\2"]), "a bool is the byte 0 or 1"),
        (request("BYTES", raw=[b"\xff\xff\xff\xffab"]), "are not 2 elements"),
        (request("BYTES", shape=[2**40], raw=[bytes(8)]), "elements, each after its length"),
        (request("BYTES", shape=[1], raw=[b"\1\0\0\0\xff"]), "not UTF-8"),
        (request("INT8", contents={"int_contents": [1, 300]}), "300"),
        (request("FP16", contents={"fp32_contents": [1, 2]}), "go in raw_input_contents"),
        (request(contents={"fp32_contents": [1]}), "has 2 elements, but 1 came"),
        (request(parameters={"shared_memory_region": {"int64_param": 1}}), "shared_memory_region is 1; expected text"),
        (service_pb2.ModelInferRequest(model_name="FP32", model_version="new"), "'new' is not a number"),
        (service_pb2.ModelInferRequest(model_name="FP32", inputs=[request().inputs[0]] * 2), "'x' is given twice"),
        (service_pb2.ModelInferRequest(parameters={"priority": {"int64_param": -1}}), "priority is -1"),
    ],
)
def test_a_bad_request_is_named(stub, bad, text):
    with pytest.raises(grpc.RpcError, match=text) as caught:
        stub.ModelInfer(bad)
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(count=st.sampled_from([2, 20_000]), position=st.integers(0, 40), byte=st.integers(0, 255), cut=st.integers(0, 2))
def test_a_damaged_message_gets_our_own_error(channel, count, position, byte, cut):
    buffer = bytearray(request(shape=[count], raw=[bytes(4 * count)]).SerializeToString())
    buffer[position % len(buffer)] = byte
    try:
        channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(bytes(buffer[: len(buffer) - cut]))
    except grpc.RpcError as error:
        assert error.code() in (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.NOT_FOUND)
