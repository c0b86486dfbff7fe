"""What each of the client's calls does, with no I/O, so that the sync and async clients share every line.

A call is a generator. It yields each `Rpc` that it needs, and is sent the last reply, or thrown an InferloomError.
"""

import os
import time
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias, TypeVar

import grpc
from google.protobuf.message import DecodeError

from inferloom_client import codec
from inferloom_client._errors import InferloomError, invalid_argument
from inferloom_client._results import InferResult, ModelInfo
from inferloom_client._upload import Upload
from inferloom_client.arrays import to_array
from inferloom_client.descriptors import Description, TensorDescriptor, signature
from inferloom_client.formats import memory_shape, user_shape_of
from inferloom_client.messages import read_description
from inferloom_client.v1 import inference_pb2 as messages


class Rpc(NamedTuple):
    """One exchange with the server. `watch` is given each reply of a method that streams them."""

    method: str
    request: bytes | Iterable[bytes]
    timeout: float | None
    watch: Callable[[bytes], None] | None = None


_Result = TypeVar("_Result")
Call: TypeAlias = Generator[Rpc, bytes, _Result]
_Models: TypeAlias = list[ModelInfo]


class Calls:
    """Remembers each model's inputs, so that `infer` can convert values without asking every time."""

    def __init__(self) -> None:
        self._inputs: dict[tuple[str, int | None], dict[str, TensorDescriptor]] = {}

    def load(
        self,
        model: str,
        source: str | os.PathLike[str],
        *,
        version: int | None = None,
        progress: Callable[[str, int, int], None] | None = None,
        timeout: float | None = 3600,
    ) -> Call[Description]:
        """Serve `source` as `model`, and describe it.

        A `pathlib.Path` is uploaded, with its external data. A `str` is resolved by the server: a path there, or
        `hf://org/repo`. `version` defaults to replacing the highest. `progress` is called with (stage, done, total).
        """
        reply_type = messages.LoadResponse if isinstance(source, str) else messages.UploadResponse

        def watch(buffer: bytes) -> None:
            reply = reply_type.FromString(buffer)
            if progress and reply.HasField("progress"):
                progress(reply.progress.stage, reply.progress.done, reply.progress.total)

        if isinstance(source, str):
            request = messages.LoadRequest(model=model, version=version, source=source)
            last = yield Rpc("Load", request.SerializeToString(), timeout, watch)
        else:
            upload = Upload(model, version, Path(source))
            try:
                last = yield Rpc("Upload", upload, timeout, watch)
            except InferloomError as error:
                raise upload.failure or error from None
        self._inputs.clear()
        return read_description(reply_type.FromString(last).loaded)

    def unload(self, model: str, *, version: int | None = None, timeout: float | None = 30) -> Call[None]:
        """Stop serving one version of a model, or by default all of them."""
        yield Rpc("Unload", messages.UnloadRequest(model=model, version=version).SerializeToString(), timeout)
        self._inputs.clear()

    def list(self, *, timeout: float | None = 30) -> Call[_Models]:
        """Every version of every model being served, sorted by name and version."""
        reply = messages.ListResponse.FromString((yield Rpc("List", b"", timeout)))
        return [
            ModelInfo(info.name, info.version, dict(sorted(info.steps_by_backend.items()))) for info in reply.models
        ]

    def describe(
        self,
        model: str,
        shapes: Mapping[str, Sequence[int]] | None = None,
        formats: Mapping[str, str] | None = None,
        *,
        version: int | None = None,
        timeout: float | None = 30,
    ) -> Call[Description]:
        """A model's inputs and outputs, with every size that follows from the input `shapes`, in `formats`."""
        sizes = {name: messages.Shape(sizes=shape) for name, shape in (shapes or {}).items()}
        request = messages.DescribeRequest(model=model, version=version, shapes=sizes, formats=formats)
        reply = yield Rpc("Describe", request.SerializeToString(), timeout)
        return read_description(messages.DescribeResponse.FromString(reply).description)

    def infer(
        self,
        model: str,
        inputs: Mapping[str, object],
        outputs: Sequence[str] | None = None,
        version: int | None = None,
        formats: Mapping[str, str] | None = None,
        timeout: float | None = 30,
        *,
        shapes: Mapping[str, Sequence[int]] | None = None,
    ) -> Call[InferResult]:
        """Run a model on `inputs`: arrays, lists or DLPack tensors, converted to its types if their values survive.

        `outputs` defaults to the declared ones, and may name inner tensors. An input named in `formats` is taken to
        be in that format already, and an output comes back in it. `shapes` gives the user shape of an input whose
        format pads a dynamic number of channels.
        """
        if not isinstance(inputs, Mapping):
            raise TypeError(f"inputs must map each input's name to its value, not be a {type(inputs).__name__}")
        if isinstance(outputs, str):
            raise TypeError(f"outputs must be a list of names, such as [{outputs!r}]")
        formats, shapes = formats or {}, shapes or {}
        output_formats = {name: format for name, format in formats.items() if name not in inputs}
        request = messages.InferRequest(model=model, version=version, outputs=outputs, output_formats=output_formats)
        deadline = None if timeout is None else time.monotonic() + timeout

        def attempt(declared: dict[str, TensorDescriptor]) -> Call[InferResult]:
            try:
                tensors = [
                    _prepare(name, value, declared.get(name), formats.get(name, "LINEAR"), shapes.get(name))
                    for name, value in inputs.items()
                ]
                buffer = codec.serialize(request, "inputs", tensors)
            except ValueError as error:
                raise invalid_argument(f"{model}: input {error}") from None
            except OverflowError as error:
                raise InferloomError(grpc.StatusCode.RESOURCE_EXHAUSTED, f"{model}: {error}") from None
            return _read_result((yield Rpc("Infer", buffer, _time_left(deadline))))

        if (remembered := self._inputs.get((model, version))) is None:
            return (yield from attempt((yield from self._learn_inputs(model, version, deadline))))
        try:
            return (yield from attempt(remembered))
        except InferloomError as error:
            # Someone else may have replaced the model with one that takes other types.
            if error.code != grpc.StatusCode.INVALID_ARGUMENT:
                raise
            if (current := (yield from self._learn_inputs(model, version, deadline))) == remembered:
                raise
        return (yield from attempt(current))

    def _learn_inputs(
        self, model: str, version: int | None, deadline: float | None
    ) -> Call[dict[str, TensorDescriptor]]:
        description = yield from self.describe(model, version=version, timeout=_time_left(deadline))
        declared = self._inputs[model, version] = {tensor.tensor_name: tensor for tensor in description.inputs}
        return declared


def _time_left(deadline: float | None) -> float | None:
    return None if deadline is None else deadline - time.monotonic()


def _prepare(
    name: str, value: object, declared: TensorDescriptor | None, format: str, user_shape: Sequence[int] | None
) -> codec.Tensor:
    """An input that the model does not declare goes as it is, for the server to refuse."""
    try:
        array = to_array(value, declared.data_type if declared else None)
        if user_shape is None:
            user_shape = (
                user_shape_of(array.shape, declared, format) if declared and format != "LINEAR" else array.shape
            )
        descriptor = codec.describe_array(name, array.dtype, tuple(user_shape), format, declared)
        if array.shape != (needed := memory_shape(descriptor)):
            raise ValueError(f"{list(user_shape)} in {format} has the shape {list(needed)}, not {list(array.shape)}")
    except ValueError as error:
        raise ValueError(f"{name!r}: {error}" + (f"; expected {signature(declared)}" if declared else "")) from None
    return codec.Tensor(descriptor, array)


def _read_result(buffer: bytes) -> InferResult:
    try:
        reply, payloads = codec.parse(messages.InferResponse, "outputs", buffer)
        tensors = codec.read_tensors(reply.outputs, payloads)
    except (DecodeError, ValueError) as error:
        raise InferloomError(grpc.StatusCode.INTERNAL, f"cannot read the server's reply: {error}") from None
    # A view of the reply would be read-only and perhaps unaligned, which callers' libraries do not expect.
    arrays = {name: tensor.array.copy() for name, tensor in tensors.items()}
    return InferResult(
        reply.model, reply.version, arrays, {name: tensor.descriptor for name, tensor in tensors.items()}
    )
