"""What each of the client's calls does, with no waiting, so that the sync and async clients share every line."""

import os
import random
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, TypeVar

import grpc
import numpy as np

from inferloom_client import _inference
from inferloom_client._errors import DisconnectedError, InferloomError, invalid_argument
from inferloom_client._regions import RegionPool
from inferloom_client._results import InferResult, ModelInfo
from inferloom_client._steps import Call, Pause, Rpc
from inferloom_client._upload import Upload
from inferloom_client.descriptors import Description, TensorDescriptor
from inferloom_client.layer_messages import write_settings
from inferloom_client.messages import read_description
from inferloom_client.v1 import inference_pb2 as messages
from inferloom_client.v1 import text_pb2

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.02, 0.5

_Result = TypeVar("_Result")
_Models: TypeAlias = list[ModelInfo]
_Labels: TypeAlias = list[dict[str, float]]
_Inputs: TypeAlias = dict[str, TensorDescriptor]


class _Deadline(NamedTuple):
    at: float | None

    @classmethod
    def after(cls, seconds: float | None) -> "_Deadline":
        return cls(None if seconds is None else time.monotonic() + seconds)

    def left(self) -> float | None:
        return None if self.at is None else self.at - time.monotonic()


class Calls:
    """Remembers each model's inputs, so that `infer` can convert values without asking every time."""

    def __init__(self, reconnect_timeout: float) -> None:
        self.regions = RegionPool()
        self._reconnect_timeout = reconnect_timeout
        self._has_connected = False
        self._inputs: dict[tuple[str, int | None], _Inputs] = {}

    def load(
        self,
        model: str,
        source: str | os.PathLike[str],
        *,
        version: int | None = None,
        progress: Callable[[str, int, int], None] | None = None,
        timeout: float | None = 3600,
        hints: Mapping[str, str] | None = None,
        pins: Mapping[str, str] | None = None,
        disabled_rules: Sequence[str] = (),
        profiles: Mapping[str, Mapping[str, Any]] | None = None,
        weights: str | None = None,
    ) -> Call[Description]:
        """Serve `source` as `model`, and describe it.

        A `pathlib.Path` is uploaded, with its external data and text files. A `str` is resolved by the server: a path
        there, `hf://org/repo` or `s3://bucket/path`. `version` defaults to replacing the highest. `progress` gets
        (stage, done, total). The rest are as for `inferloom.load`, and `weights` is a checkpoint's path on the server.
        """
        try:
            settings = write_settings(hints, pins, disabled_rules, profiles, weights)
        except (TypeError, ValueError) as error:
            raise invalid_argument(f"{model}: {error}") from None
        reply_type = messages.LoadResponse if isinstance(source, str) else messages.UploadResponse

        def watch(buffer: bytes) -> None:
            reply = reply_type.FromString(buffer)
            if progress and reply.HasField("progress"):
                progress(reply.progress.stage, reply.progress.done, reply.progress.total)

        if isinstance(source, str):
            request = messages.LoadRequest(model=model, version=version, source=source, settings=settings)
            last = yield Rpc("Load", request.SerializeToString(), timeout, watch)
        else:
            upload = Upload(model, version, Path(source), settings)
            try:
                last = yield Rpc("Upload", upload, timeout, watch)
            except InferloomError as error:
                raise upload.failure or error from None
        self._has_connected = True
        self._inputs.clear()
        return read_description(reply_type.FromString(last).loaded)

    def unload(
        self, model: str, *, version: int | None = None, delete_uploads: bool = False, timeout: float | None = 30
    ) -> Call[None]:
        """Stop serving one version of a model, or by default all of them.

        With `delete_uploads`, a server that keeps uploads across restarts also deletes their files.
        """
        request = messages.UnloadRequest(model=model, version=version, delete_uploads=delete_uploads)
        yield Rpc("Unload", request.SerializeToString(), timeout)
        self._inputs.clear()

    def list(self, *, timeout: float | None = 30) -> Call[_Models]:
        """Every version of every model being served, sorted by name and version."""
        reply = messages.ListResponse.FromString((yield from self._ask("List", b"", timeout)))
        return [
            ModelInfo(
                info.name,
                info.version,
                dict(sorted(info.steps_by_backend.items())),
                info.loaded,
                info.task or None,
                info.no_task_reason or None,
                info.slow_reason or None,
            )
            for info in reply.models
        ]

    def describe(
        self,
        model: str,
        shapes: Mapping[str, Sequence[int]] | None = None,
        formats: Mapping[str, str] | None = None,
        profile: str | None = None,
        *,
        version: int | None = None,
        timeout: float | None = 30,
    ) -> Call[Description]:
        """A model's inputs and outputs in `formats`, with every size that follows from `shapes` or a `profile`."""
        sizes = {name: messages.Shape(sizes=shape) for name, shape in (shapes or {}).items()}
        request = messages.DescribeRequest(model=model, version=version, shapes=sizes, formats=formats, profile=profile)
        buffer = yield from self._ask("Describe", request.SerializeToString(), timeout)
        reply = messages.DescribeResponse.FromString(buffer)
        self.regions.allowed = reply.shared_memory
        return read_description(reply.description)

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
        priority: int = 0,
        request_id: str | None = None,
        sequence_id: int | str | None = None,
        sequence_start: bool = False,
        sequence_end: bool = False,
    ) -> Call[InferResult]:
        """Run a model on `inputs`: arrays, lists or DLPack tensors, converted to its types if their values survive.

        `outputs` defaults to the declared ones, and may name inner tensors. An input named in `formats` is taken to
        be in that format already, and an output comes back in it. `shapes` gives the user shape of an input whose
        format pads a dynamic number of channels. A higher `priority` runs first. `request_id` is what the server's log
        calls the request; by default it is random.

        Requests with one `sequence_id` run in order, and the server carries the model's state between them. The first
        sets `sequence_start` and the last `sequence_end`. Such a request is never sent twice.
        """
        if not isinstance(inputs, Mapping):
            raise TypeError(f"inputs must map each input's name to its value, not be a {type(inputs).__name__}")
        if isinstance(outputs, str):
            raise TypeError(f"outputs must be a list of names, such as [{outputs!r}]")
        formats, shapes = formats or {}, shapes or {}
        output_formats = {name: format for name, format in formats.items() if name not in inputs}
        request = messages.InferRequest(
            model=model,
            version=version,
            id=request_id or os.urandom(8).hex(),
            outputs=outputs,
            output_formats=output_formats,
            priority=priority,
        )
        if sequence_id is not None or sequence_start or sequence_end:
            _inference.set_sequence(request, sequence_id, sequence_start, sequence_end)
        deadline = _Deadline.after(timeout)

        def attempt(declared: _Inputs) -> Call[InferResult]:
            tensors = _inference.prepare(model, inputs, declared, formats, shapes)
            if sequence_id:
                # A step whose reply was lost may have run, and on a stream a second try would come after later steps.
                # So it is not retried, and does without shared memory, whose failures are mended by a second try.
                return _inference.exchange(request, tensors, b"", deadline.left())
            return self._retrying(lambda: _inference.send(request, tensors, self.regions, deadline.left), deadline)

        try:
            return (yield from self._with_inputs(model, version, deadline, attempt, may_repeat=not sequence_id))
        except InferloomError as error:
            error.request_id = request.id
            raise

    def embed(
        self,
        model: str,
        texts: Iterable[str],
        *,
        dimensions: int | None = None,
        truncate: bool = True,
        version: int | None = None,
        timeout: float | None = 300,
    ) -> Call[np.ndarray]:
        """A vector for each text: float32 [len(texts), width], or its first `dimensions` columns.

        A text that is longer than the model takes is cut, or with `truncate=False`, refused.
        """
        reply = yield from self._ask_about("Embed", model, texts, truncate, version, timeout, dimensions=dimensions)
        rows = [each.values[:] for each in reply.embeddings]
        return np.array(rows, np.float32).reshape(len(rows), reply.dimensions)

    def rerank(
        self,
        model: str,
        query: str,
        texts: Iterable[str],
        *,
        truncate: bool = True,
        version: int | None = None,
        timeout: float | None = 300,
    ) -> Call[np.ndarray]:
        """How well each text answers `query`, from 0 to 1: float32 [len(texts)], in the order given."""
        reply = yield from self._ask_about("Rerank", model, texts, truncate, version, timeout, query=query)
        return np.array(reply.scores[:], np.float32)

    def classify(
        self,
        model: str,
        texts: Iterable[str],
        *,
        truncate: bool = True,
        version: int | None = None,
        timeout: float | None = 300,
    ) -> Call[_Labels]:
        """For each text, the probability of each of the model's labels."""
        reply = yield from self._ask_about("Classify", model, texts, truncate, version, timeout)
        return [dict(zip(reply.labels, each.probabilities, strict=True)) for each in reply.classifications]

    def _ask_about(
        self,
        method: str,
        model: str,
        texts: Iterable[str],
        truncate: bool,
        version: int | None,
        timeout: float | None,
        **fields: object,
    ) -> Call[Any]:
        if isinstance(texts, str | bytes):
            raise TypeError("texts must be a list of texts, even if there is only one")
        request_type, reply_type = (getattr(text_pb2, method + side) for side in ("Request", "Response"))
        try:
            request = request_type(model=model, version=version, texts=[*texts], truncate=truncate, **fields)
        except ValueError as error:
            raise invalid_argument(f"{model}: {error}") from None
        return reply_type.FromString((yield from self._ask(method, request.SerializeToString(), timeout)))

    def _with_inputs(
        self,
        model: str,
        version: int | None,
        deadline: _Deadline,
        attempt: Callable[[_Inputs], Call[InferResult]],
        may_repeat: bool,
    ) -> Call[InferResult]:
        if (remembered := self._inputs.get((model, version))) is None:
            return (yield from attempt((yield from self._learn_inputs(model, version, deadline))))
        try:
            return (yield from attempt(remembered))
        except InferloomError as error:
            # Someone else may have replaced the model with one that takes other types.
            if error.code != grpc.StatusCode.INVALID_ARGUMENT:
                raise
            if not may_repeat:
                self._inputs.pop((model, version), None)
                raise
            if (current := (yield from self._learn_inputs(model, version, deadline))) == remembered:
                raise
        return (yield from attempt(current))

    def _learn_inputs(self, model: str, version: int | None, deadline: _Deadline) -> Call[_Inputs]:
        description = yield from self.describe(model, version=version, timeout=deadline.left())
        declared = self._inputs[model, version] = {tensor.tensor_name: tensor for tensor in description.inputs}
        return declared

    def _ask(self, method: str, request: bytes, timeout: float | None) -> Call[bytes]:
        deadline = _Deadline.after(timeout)

        def once() -> Call[bytes]:
            return (yield Rpc(method, request, deadline.left()))

        return self._retrying(once, deadline)

    def _retrying(self, attempt: Callable[[], Call[_Result]], deadline: _Deadline) -> Call[_Result]:
        """For calls that change nothing. An address that has never answered is more likely wrong than restarting."""
        pause, give_up = _FIRST_PAUSE_SECONDS, None
        while True:
            try:
                result = yield from attempt()
            except DisconnectedError:
                now = time.monotonic()
                give_up = give_up or min(now + self._reconnect_timeout, deadline.at or float("inf"))
                if not self._has_connected or now + pause >= give_up:
                    raise
            else:
                self._has_connected = True
                return result
            yield Pause(now + pause * random.uniform(0.5, 1))
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
