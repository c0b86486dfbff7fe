"""inferloom.v1.TextService: a codec for each of its calls."""

from collections.abc import Sequence
from typing import Any

import grpc
import numpy as np
from google.protobuf.message import Message

from inferloom.rpc.handlers import InferenceHandlers
from inferloom.rpc.reading import parse, version_of
from inferloom.serving.text.requests import TextRequest
from inferloom.serving.text.task import TextRun
from inferloom_client.framing import frame
from inferloom_client.v1 import text_pb2 as messages


class TextService:
    name = messages.DESCRIPTOR.services_by_name["TextService"].full_name

    def __init__(self, inference: InferenceHandlers) -> None:
        self._inference = inference

    def handlers(self) -> dict[str, grpc.RpcMethodHandler]:
        codecs = {"Embed": _Embed, "Rerank": _Rerank, "Classify": _Classify}
        return {name: self._inference.unary(codec) for name, codec in codecs.items()}


class _Request(TextRequest):
    def __init__(self, buffer: bytes) -> None:
        self._buffer, self.size = buffer, len(buffer)

    def _read(self, task: str, message_type: type[Message]) -> Any:
        message: Any = parse(message_type, self._buffer)
        self.model, self.version = message.model, version_of(message)
        self._run = TextRun(task, message.texts, truncate=message.truncate or not message.HasField("truncate"))
        return message


class _Embed(_Request):
    def decode(self, fallback_id: str) -> None:
        if (message := self._read("embed", messages.EmbedRequest)).HasField("dimensions"):
            self._run = self._run._replace(dimensions=message.dimensions)

    async def _write(self, version: int, values: np.ndarray, labels: Sequence[str], token_count: int) -> bytes:
        reply = messages.EmbedResponse(version=version, token_count=token_count, dimensions=values.shape[1])
        return _with_rows(reply, reply.EMBEDDINGS_FIELD_NUMBER, messages.Embedding.VALUES_FIELD_NUMBER, values)


class _Rerank(_Request):
    def decode(self, fallback_id: str) -> None:
        query = self._read("rerank", messages.RerankRequest).query
        self._run = self._run._replace(query=query)

    async def _write(self, version: int, values: np.ndarray, labels: Sequence[str], token_count: int) -> bytes:
        scores = values.ravel().tolist()
        return messages.RerankResponse(version=version, token_count=token_count, scores=scores).SerializeToString()


class _Classify(_Request):
    def decode(self, fallback_id: str) -> None:
        self._read("classify", messages.ClassifyRequest)

    async def _write(self, version: int, values: np.ndarray, labels: Sequence[str], token_count: int) -> bytes:
        reply = messages.ClassifyResponse(version=version, token_count=token_count, labels=labels)
        inner = messages.Classification.PROBABILITIES_FIELD_NUMBER
        return _with_rows(reply, reply.CLASSIFICATIONS_FIELD_NUMBER, inner, values)


def _with_rows(reply: Message, field: int, inner_field: int, values: np.ndarray) -> bytes:
    """`reply` with a message of floats for each row. On the wire, packed floats are just their bytes."""
    inner = frame(inner_field, size := values.shape[1] * values.itemsize)
    head = frame(field, len(inner) + size) + inner
    return head.join([reply.SerializeToString(), *(row.tobytes() for row in values)])
