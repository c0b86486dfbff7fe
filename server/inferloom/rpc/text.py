"""inferloom.v1.TextService: a codec for each of its calls."""

from collections.abc import Sequence
from typing import Any

import grpc
import numpy as np
from google.protobuf.message import Message

from inferloom.errors import InvalidArgumentError
from inferloom.rpc.handlers import InferenceHandlers
from inferloom.rpc.reading import parse, version_of
from inferloom.serving.request import Caller
from inferloom.serving.text.generation import GenerationRun, Piece
from inferloom.serving.text.requests import SAMPLING_FIELDS, GenerationRequest, TextRequest
from inferloom.serving.text.task import TextRun
from inferloom_client.framing import frame
from inferloom_client.v1 import text_pb2 as messages


class TextService:
    name = messages.DESCRIPTOR.services_by_name["TextService"].full_name

    def __init__(self, inference: InferenceHandlers) -> None:
        self._inference = inference

    def handlers(self) -> dict[str, grpc.RpcMethodHandler]:
        codecs = {"Embed": _Embed, "Rerank": _Rerank, "Classify": _Classify}
        unary = {name: self._inference.unary(codec) for name, codec in codecs.items()}
        return unary | {"Generate": self._inference.in_pieces(_Generate)}


class _Request(TextRequest):
    def __init__(self, buffer: bytes) -> None:
        self._buffer, self.size = buffer, len(buffer)

    def _read(self, task: str, message_type: type[Message]) -> Any:
        message: Any = parse(message_type, self._buffer)
        self.model, self.version = message.model, version_of(message)
        self._run = TextRun(task, message.texts, truncate=message.truncate or not message.HasField("truncate"))
        return message


class _Embed(_Request):
    def decode(self, caller: Caller) -> None:
        if (message := self._read("embed", messages.EmbedRequest)).HasField("dimensions"):
            self._run = self._run._replace(dimensions=message.dimensions)

    async def _write(self, version: int, values: np.ndarray, labels: Sequence[str], token_count: int) -> bytes:
        reply = messages.EmbedResponse(version=version, token_count=token_count, dimensions=values.shape[1])
        return _with_rows(reply, reply.EMBEDDINGS_FIELD_NUMBER, messages.Embedding.VALUES_FIELD_NUMBER, values)


class _Rerank(_Request):
    def decode(self, caller: Caller) -> None:
        query = self._read("rerank", messages.RerankRequest).query
        self._run = self._run._replace(query=query)

    async def _write(self, version: int, values: np.ndarray, labels: Sequence[str], token_count: int) -> bytes:
        scores = values.ravel().tolist()
        return messages.RerankResponse(version=version, token_count=token_count, scores=scores).SerializeToString()


class _Classify(_Request):
    def decode(self, caller: Caller) -> None:
        self._read("classify", messages.ClassifyRequest)

    async def _write(self, version: int, values: np.ndarray, labels: Sequence[str], token_count: int) -> bytes:
        reply = messages.ClassifyResponse(version=version, token_count=token_count, labels=labels)
        inner = messages.Classification.PROBABILITIES_FIELD_NUMBER
        return _with_rows(reply, reply.CLASSIFICATIONS_FIELD_NUMBER, inner, values)


class _Generate(GenerationRequest):
    def __init__(self, buffer: bytes) -> None:
        self._buffer, self.size = buffer, len(buffer)

    def decode(self, caller: Caller) -> None:
        message = parse(messages.GenerateRequest, self._buffer)
        self.model, self.version = message.model, version_of(message)
        given = {field.name: value for field, value in message.ListFields()}
        if "prompt" in given and "prompt_token_ids" in given:
            raise InvalidArgumentError(f"{self.model}: give either prompt or prompt_token_ids")
        self.run = GenerationRun(
            prompt=given.get("prompt", given.get("prompt_token_ids")),
            messages=_Chat(message.messages) if message.messages else None,
            sampling={name: given[name] for name in (*SAMPLING_FIELDS, "logit_bias") if name in given},
            max_tokens=given.get("max_tokens"),
            stop=message.stop,
            stop_token_ids=message.stop_token_ids,
            ignore_eos=message.ignore_eos,
            logprobs=given.get("logprobs"),
            json_schema=given.get("json_schema"),
            priority=message.priority,
        )

    def encode_piece(self, version: int, piece: Piece) -> bytes:
        reply = messages.GenerateResponse(version=version, text=piece.text, token_ids=piece.token_ids)
        for chosen, *likeliest in piece.logprobs:
            reply.logprobs.add(**chosen._asdict(), likeliest=[each._asdict() for each in likeliest])
        if piece.finish_reason:
            reply.finish_reason, reply.generated_tokens = piece.finish_reason, piece.generated_tokens
            reply.prompt_tokens, reply.cached_tokens = piece.prompt_tokens, piece.cached_tokens
        return reply.SerializeToString()


class _Chat(Sequence[dict[str, str]]):
    """Messages that are read only after their number has been checked, and not on the event loop."""

    def __init__(self, turns: Sequence[messages.ChatMessage]) -> None:
        self._turns = turns

    def __len__(self) -> int:
        return len(self._turns)

    def __getitem__(self, index: Any) -> Any:
        return {"role": self._turns[index].role, "content": self._turns[index].content}


def _with_rows(reply: Message, field: int, inner_field: int, values: np.ndarray) -> bytes:
    """`reply` with a message of floats for each row. On the wire, packed floats are just their bytes."""
    inner = frame(inner_field, size := values.shape[1] * values.itemsize)
    head = frame(field, len(inner) + size) + inner
    return head.join([reply.SerializeToString(), *(row.tobytes() for row in values)])
