"""Calling a server the way other people's code does: with the generated stubs, over HTTP, or with the command."""

import http.client
import json
import subprocess
import time
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from onnx import helper

from inferloom_client import InferloomError
from inferloom_client.v1 import inference_pb2, tensor_pb2
from tests.server_process import INFERLOOM, environment


def tensor(name, array, **overrides):
    """A Tensor message with only the fields that a sender must set."""
    array = np.asarray(array)
    data = overrides.pop("data", array.tobytes())
    fields = {"data_type": helper.np_dtype_to_tensor_dtype(array.dtype), "user_shape": array.shape} | overrides
    return tensor_pb2.Tensor(tensor_descriptor=tensor_pb2.TensorDescriptor(tensor_name=name, **fields), data=data)


def request(model, *inputs, **fields):
    return inference_pb2.InferRequest(model=model, inputs=inputs, **fields)


def floats(*values):
    return np.array(values, np.float32)


def first_output(reply):
    return np.frombuffer(reply.outputs[0].data, np.float32).tolist()


@contextmanager
def refused(code, *phrases):
    """The block fails with that status, in a message that has every phrase."""
    with pytest.raises((InferloomError, grpc.RpcError)) as caught:
        yield
    error = caught.value
    status, text = (error.code, str(error)) if isinstance(error, InferloomError) else (error.code(), error.details())
    assert status.name == code, text
    assert [phrase for phrase in phrases if phrase not in text] == [], text


class HttpReply(NamedTuple):
    status: int
    json: Any
    headers: http.client.HTTPMessage

    @classmethod
    def read(cls, response):
        return cls(response.status, json.loads(response.read() or b"null"), response.headers)

    def require(self, status, *phrases):
        """It is a failure of that status, whose message has every phrase."""
        error = self.json["error"]
        text = error if isinstance(error, str) else error["message"]
        assert (self.status, [phrase for phrase in phrases if phrase not in text]) == (status, []), text


def call(server, path, body=None, headers=None, method=None):
    """A POST if there is a body, which is sent as JSON if it is a dict."""
    with closing(http.client.HTTPConnection(server.http_address, timeout=60)) as connection:
        content = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, content, headers or {})
        return HttpReply.read(connection.getresponse())


def health(address, service=""):
    with grpc.insecure_channel(address) as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service), timeout=30)
    return health_pb2.HealthCheckResponse.ServingStatus.Name(reply.status)


def command(*arguments, env=None, **options):
    words = [str(word) for word in (*INFERLOOM, *arguments)]
    return subprocess.run(words, env=environment(env), capture_output=True, text=True, timeout=120, **options)


def factor(client, name, version=None):
    """What a `graphs.scale` model multiplies by."""
    return client.infer(name, {"x": [1]}, version=version)["y"].item()


def names(client, **wanted):
    return {model.name for model in client.list() if all(getattr(model, key) == wanted[key] for key in wanted)}


def eventually(condition):
    """Wait for something that is sure to happen. The bound only keeps a failure from hanging."""
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return result
