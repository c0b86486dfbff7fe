"""The ways to send an inference, behind one interface: each gRPC protocol, unary and on a stream, and HTTP.

They use no client library, so nothing is retried and nothing is read before a test asks for it.
"""

import http.client
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import grpc
import numpy as np
from onnx import helper

from inferloom.serving import open_tensors
from inferloom_client.v1.inference_pb2 import InferResponse
from inferloom_client.v1.open_inference_pb2 import ModelInferRequest, ModelInferResponse, ModelStreamInferResponse
from tests.server.calls import request, tensor

# With no probing, gRPC takes in only 64 KiB of a reply that nobody has asked for.
OPTIONS = [("grpc.use_local_subchannel_pool", 1), ("grpc.max_receive_message_length", -1), ("grpc.http2.bdp_probe", 0)]
CODES = {code.value[0]: code.name for code in grpc.StatusCode}
HTTP_CODES = {
    400: "INVALID_ARGUMENT",
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    412: "FAILED_PRECONDITION",
    413: "RESOURCE_EXHAUSTED",
    503: "UNAVAILABLE",
}
JSON_LENGTH = "Inference-Header-Content-Length"


class RefusedError(Exception):
    """`code` is None on a stream of the Open Inference Protocol, whose errors are only text."""

    def __init__(self, code, text):
        super().__init__(text)
        self.code = code


class Native:
    methods = ("/inferloom.v1.InferenceService/Infer", "/inferloom.v1.InferenceService/InferStream")
    # What a request's own time limit gives.
    expired = ("DEADLINE_EXCEEDED", "no answer within")

    def write(self, model, feeds, outputs=(), sequence=0, start=False, end=False, limit=0, fault=None):
        """A `fault` is an output that cannot be encoded as asked, or shared memory that is not there."""
        message = request(model, *(tensor(*each) for each in feeds.items()), outputs=outputs)
        setattr(message, "sequence_name" if isinstance(sequence, str) else "sequence_number", sequence)
        message.sequence_start, message.sequence_end, message.timeout_microseconds = start, end, int(limit * 1e6)
        if fault == "encoding":
            message.output_formats[outputs[0]] = "HWC8"
        elif fault == "shared memory":
            message.shared_region, message.inputs[0].shared.size_in_bytes = bytes(16), 4
        return message.SerializeToString()

    def read(self, buffer, on_stream):
        reply = InferResponse.FromString(buffer)
        if reply.HasField("error"):
            raise RefusedError(CODES[reply.error.code], reply.error.message)
        described = [(each.tensor_descriptor, each.data) for each in reply.outputs]
        return {
            each.tensor_name: np.ndarray(tuple(each.user_shape), helper.tensor_dtype_to_np_dtype(each.data_type), data)
            for each, data in described
        }


class Open:
    methods = ("/inference.GRPCInferenceService/ModelInfer", "/inference.GRPCInferenceService/ModelStreamInfer")
    expired = ("UNAVAILABLE", "passed in the queue")

    def write(self, model, feeds, outputs=(), sequence=0, start=False, end=False, limit=0, fault=None):
        message = ModelInferRequest(model_name=model, outputs=[{"name": name} for name in outputs])
        for name, array in feeds.items():
            message.inputs.add(name=name, datatype=open_tensors.datatype_of(array.dtype), shape=array.shape)
            message.raw_input_contents.append(array.tobytes())
        given = {"sequence_id": sequence, "sequence_start": start, "sequence_end": end, "timeout": int(limit * 1e6)}
        for name, value in given.items():
            if value:
                field = {bool: "bool_param", int: "int64_param", str: "string_param"}[type(value)]
                setattr(message.parameters[name], field, value)
        if fault == "encoding":
            message.outputs[0].parameters["classification"].int64_param = 1
        elif fault == "shared memory":
            message.inputs[0].parameters["shared_memory_region"].string_param = "absent"
            message.inputs[0].parameters["shared_memory_byte_size"].int64_param = 4
        return message.SerializeToString()

    def read(self, buffer, on_stream):
        outer = ModelStreamInferResponse.FromString(buffer) if on_stream else None
        if outer and outer.error_message:
            raise RefusedError(None, outer.error_message)
        reply = outer.infer_response if outer else ModelInferResponse.FromString(buffer)
        return {
            each.name: np.ndarray(tuple(each.shape), open_tensors.TYPES[each.datatype], data)
            for each, data in zip(reply.outputs, reply.raw_output_contents, strict=True)
        }


class Body(bytes):
    """With the `model` that it is for, and the `length` of its JSON."""


class Rest:
    expired = Open.expired

    def write(self, model, feeds, outputs=(), sequence=0, start=False, end=False, limit=0, fault=None):
        given = {"sequence_id": sequence, "sequence_start": start, "sequence_end": end, "timeout": int(limit * 1e6)}
        inputs = [
            {"name": name, "datatype": open_tensors.datatype_of(array.dtype), "shape": array.shape}
            | {"parameters": {"binary_data_size": array.nbytes}}
            for name, array in feeds.items()
        ]
        wanted, payloads = [{"name": name} for name in outputs], [array.tobytes() for array in feeds.values()]
        if fault == "encoding":
            wanted[0]["parameters"] = {"classification": 1}
        elif fault == "shared memory":
            inputs[0]["parameters"], payloads[0] = {"shared_memory_region": "absent", "shared_memory_byte_size": 4}, b""
        head = json.dumps({"inputs": inputs, "outputs": wanted, "parameters": given | {"binary_data_output": True}})
        body = Body(b"".join([head.encode(), *payloads]))
        body.model, body.length = model, len(head)
        return body

    def read(self, response):
        body = response.read()
        if response.status != 200:
            raise RefusedError(HTTP_CODES[response.status], json.loads(body)["error"])
        results, start = {}, int(response.headers[JSON_LENGTH])
        for each in json.loads(body[:start])["outputs"]:
            results[each["name"]] = np.ndarray(each["shape"], open_tensors.TYPES[each["datatype"]], body, start)
            start += each["parameters"]["binary_data_size"]
        assert start == len(body)
        return results


# Those in which one connection carries many requests at once.
KINDS = {"v1": (Native(), False), "v1-stream": (Native(), True), "open": (Open(), False), "open-stream": (Open(), True)}
ALL_KINDS = [*KINDS, "http"]


class Sent:
    """Requests on their way. Each `result` reads the next reply."""

    def __init__(self, wire, calls):
        self._wire, self._calls, self._unread = wire, calls, iter(calls)

    def result(self):
        try:
            call = self._calls[0] if self._wire.on_stream else next(self._unread)
            return self._wire.protocol.read(next(call), self._wire.on_stream)
        except grpc.RpcError as error:
            raise RefusedError(error.code().name, error.details()) from None

    def results_side_by_side(self):
        """Of unary calls, which the server may have taken in any order."""
        with ThreadPoolExecutor(len(self._calls)) as threads:
            return [self._wire.protocol.read(buffer, False) for buffer in threads.map(next, self._calls)]

    def cancel(self):
        for call in self._calls:
            call.cancel()


class Wire:
    """One connection. Lists in `feeds` are float32."""

    def __init__(self, channel, kind, token):
        (self.protocol, self.on_stream), self.channel, self.token = KINDS[kind], channel, token
        # gRPC cancels a call that nothing refers to.
        self._sent = []

    def message(self, model, feeds, **options):
        arrays = {name: np.float32(each) if isinstance(each, list) else each for name, each in feeds.items()}
        return self.protocol.write(model, arrays, **options)

    def send_all(self, messages, timeout=120):
        """On one stream, or as so many unary calls at once."""
        options = {"timeout": timeout, "metadata": [("authorization", f"Bearer {self.token}")] if self.token else []}
        method = self.protocol.methods[self.on_stream]
        if self.on_stream:
            calls = [self.channel.stream_stream(method)(iter(messages), **options)]
        else:
            # The same on the wire as a unary call, but its reply is not read until it is asked for.
            calls = [self.channel.unary_stream(method)(message, **options) for message in messages]
        self._sent.append(Sent(self, calls))
        return self._sent[-1]

    def send(self, model, feeds, timeout=120, **options):
        return self.send_all([self.message(model, feeds, **options)], timeout)

    def infer(self, model, feeds, **options):
        return self.send(model, feeds, **options).result()


class HttpSent:
    """One request, on a connection of its own."""

    def __init__(self, wire, body, timeout):
        self._protocol, self._connection = wire.protocol, http.client.HTTPConnection(wire.address, timeout=timeout)
        headers = {JSON_LENGTH: body.length} | ({"Authorization": f"Bearer {wire.token}"} if wire.token else {})
        self._connection.request("POST", f"/v2/models/{body.model}/infer", body, headers)

    def result(self):
        try:
            return self._protocol.read(self._connection.getresponse())
        except TimeoutError:
            raise RefusedError("DEADLINE_EXCEEDED", "the client gave up") from None
        finally:
            self.cancel()

    def cancel(self):
        self._connection.close()


class HttpWire(Wire):
    def __init__(self, address, token):
        self.protocol, self.on_stream, self.address, self.token, self._sent = Rest(), False, address, token, []

    def send_all(self, messages, timeout=120):
        (body,) = messages
        self._sent.append(HttpSent(self, body, timeout))
        return self._sent[-1]

    def close(self):
        for sent in self._sent:
            sent.cancel()


@contextmanager
def connect(server, kind, token=None):
    if kind == "http":
        with closing(HttpWire(server.http_address, token)) as wire:
            yield wire
    else:
        with grpc.insecure_channel(server.address, OPTIONS) as channel:
            yield Wire(channel, kind, token)
