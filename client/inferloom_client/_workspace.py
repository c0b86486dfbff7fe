"""Symbols that live on a server: each call of `symbols.Builder` as one message on a Workspace stream."""

import collections
import os
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import grpc
import numpy as np

from inferloom_client._connection import Connection
from inferloom_client._drivers import BlockingDriver
from inferloom_client._errors import InferloomError, invalid_argument
from inferloom_client._steps import Call, Receive, Send
from inferloom_client.codec import describe_array
from inferloom_client.descriptors import Description
from inferloom_client.messages import read_description, write_descriptor
from inferloom_client.operators import OperatorInfo, Parameter
from inferloom_client.symbols import Builder, Symbol
from inferloom_client.v1 import graph_pb2 as messages
from inferloom_client.v1 import tensor_pb2

_CODES = {code.value[0]: code for code in grpc.StatusCode}
_CALLS = {field.name for field in messages.WorkspaceRequest.DESCRIPTOR.oneofs_by_name["call"].fields}


class Workspace(Builder):
    """`inferloom.symbol`, done by a server. Its symbols and graphs last until it is closed."""

    def __init__(self, connection: Connection, timeout: float | None) -> None:
        super().__init__(_Stream(connection, timeout))

    def from_model(self, model: str, *, version: int | None = None) -> Symbol:
        """The outputs of a served model. Its weights stay on the server."""
        return Symbol(self, self._calls.from_model(model=model, version=version))

    def from_onnx(self, source: Any) -> Symbol:
        """A path here, bytes or a ModelProto, sent as one message. Load a large model, and use `from_model`."""
        if isinstance(source, str | os.PathLike):
            try:
                source = Path(source).expanduser().read_bytes()
            except FileNotFoundError:
                raise InferloomError(grpc.StatusCode.NOT_FOUND, f"there is no file {source}") from None
            except OSError as error:
                raise invalid_argument(f"{source} cannot be read: {error.strerror}") from None
        return super().from_onnx(source.SerializeToString() if hasattr(source, "SerializeToString") else source)

    def serve(
        self,
        model: str,
        symbol: Symbol,
        *,
        version: int | None = None,
        weights: Mapping[str, Any] | None = None,
        output_names: Sequence[str] | None = None,
    ) -> Description:
        """Serve `symbol.to_onnx(weights, output_names)` as `model`, and describe it. It outlasts the workspace."""
        export = self._export(weights, output_names)
        return self._calls.serve_symbol(symbol=self._own(symbol)._handle, model=model, version=version, **export)

    def close(self) -> None:
        self._calls.close("it is closed")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _Handle:
    """Once nothing here refers to it, the next request releases it."""

    def __init__(self, number: int, released: collections.deque[int]) -> None:
        self.id, self._released = number, released

    def __del__(self) -> None:
        self._released.append(self.id)


class _Stream:
    """Has a method for each call of WorkspaceRequest, which takes that call's fields."""

    invalid = staticmethod(invalid_argument)

    def __init__(self, connection: Connection, timeout: float | None) -> None:
        self._driver, self._timeout = BlockingDriver(connection, "Workspace"), timeout
        self._released: collections.deque[int] = collections.deque()
        self._lock = threading.Lock()
        self._ended = ""

    def __getattr__(self, name: str) -> Any:
        if name not in _CALLS:
            raise AttributeError(name)
        return lambda **fields: self._call(name, fields)

    def __del__(self) -> None:
        self._driver.close()

    def close(self, reason: str) -> None:
        self._ended = self._ended or reason
        self._driver.close()

    def _call(self, name: str, fields: dict[str, Any]) -> Any:
        try:
            call: Any = {name: {key: _written(key, value) for key, value in fields.items()}}
            request = messages.WorkspaceRequest(**call)
        except (TypeError, ValueError) as reason:
            raise invalid_argument(f"{name} cannot be sent: {reason}") from None
        with self._lock:
            if self._ended:
                raise InferloomError(grpc.StatusCode.FAILED_PRECONDITION, f"the workspace is gone: {self._ended}")
            request.release.extend(self._released.popleft() for _ in range(len(self._released)))
            try:
                reply = messages.WorkspaceResponse.FromString(self._driver.run(self._exchange(request)))
            except BaseException as error:
                # A new stream would give the same ids to other things, and this one may yet bring the lost reply.
                self.close(str(error) or "a call was interrupted")
                raise
        return self._read(reply)

    def _exchange(self, request: messages.WorkspaceRequest) -> Call[bytes]:
        yield Send(request.SerializeToString())
        return (yield Receive(self._timeout))

    def _read(self, reply: messages.WorkspaceResponse) -> Any:
        kind = reply.WhichOneof("result")
        result: Any = kind and getattr(reply, kind)
        match kind:
            case "error":
                raise InferloomError(_CODES.get(result.code, grpc.StatusCode.UNKNOWN), result.message)
            case "symbol" | "graph":
                return _Handle(result.id, self._released)
            case "symbols":
                return [_Handle(each.id, self._released) for each in result.items]
            case "names":
                return list(result.items)
            case "attrs":
                return dict(result.items)
            case "served":
                return read_description(result)
            case "operator":
                lists = (tuple(map(_parameter, each)) for each in (result.inputs, result.attributes, result.outputs))
                return OperatorInfo(result.name, tuple(result.aliases), result.version, result.description, *lists)
        return result


def _parameter(message: messages.ParameterDocs) -> Parameter:
    return Parameter(**{field.name: getattr(message, field.name) for field in message.DESCRIPTOR.fields})


def _written(key: str, value: Any) -> Any:
    if isinstance(value, _Handle):
        return {"id": value.id}
    if isinstance(value, np.ndarray):
        descriptor = write_descriptor(describe_array(key, value.dtype, value.shape, "LINEAR", None))
        if value.dtype.hasobject:
            return tensor_pb2.Tensor(tensor_descriptor=descriptor, strings=value.ravel().tolist())
        return tensor_pb2.Tensor(tensor_descriptor=descriptor, data=value.tobytes())
    if key == "weights":
        return [_written(name, array) for name, array in value.items()]
    if key in ("symbols", "arguments"):
        return [{"id": 0 if each is None else each.id} for each in value]
    return value
