"""The paths under /v1: embeddings as OpenAI has them, reranking as Cohere and Jina do, and classification.

A field that is not known here might change the answer, so it is refused.
"""

import asyncio
from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

import msgspec
import numpy as np

from inferloom.errors import InvalidArgumentError
from inferloom.http.exchange import THREADED_BYTES, Exchange, read_json
from inferloom.http.routes import Reply, Route
from inferloom.serving.access import Access
from inferloom.serving.entries import Entry
from inferloom.serving.inference import Inference
from inferloom.serving.repository import Repository
from inferloom.serving.request import Caller, Results
from inferloom.serving.text.requests import TextRequest
from inferloom.serving.text.task import VALUES, Text, TextRun
from inferloom_client.codec import Payload

_JSON_BYTES_A_NUMBER = 20

_Count = Annotated[int, msgspec.Meta(ge=1)]
_Truncate = Annotated[bool, msgspec.Meta(description="If false, a text longer than the model takes is refused.")]
_Input = Annotated[
    str | list[str | int | list[int]], msgspec.Meta(description="A text, texts, token ids, or lists of token ids.")
]


class EmbeddingsRequest(msgspec.Struct, forbid_unknown_fields=True):
    model: str
    input: _Input
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: _Count | None = None
    truncate: _Truncate = True
    user: str | None = None


class Document(msgspec.Struct):
    text: str


class RerankRequest(msgspec.Struct, forbid_unknown_fields=True):
    model: str
    query: str
    documents: list[str | Document]
    top_n: _Count | None = None
    return_documents: bool | None = None
    truncate: _Truncate = True
    user: str | None = None


class ClassifyRequest(msgspec.Struct, forbid_unknown_fields=True):
    model: str
    input: _Input
    truncate: _Truncate = True
    user: str | None = None


class Usage(msgspec.Struct):
    prompt_tokens: int
    total_tokens: int


class Embedding(msgspec.Struct, tag_field="object", tag="embedding"):
    index: int
    embedding: Annotated[
        msgspec.Raw,
        msgspec.Meta(
            extra_json_schema={
                "anyOf": [
                    {"type": "array", "items": {"type": "number"}},
                    {"type": "string", "contentEncoding": "base64"},
                ]
            }
        ),
    ]


class EmbeddingsResponse(msgspec.Struct, tag_field="object", tag="list"):
    model: str
    data: list[Embedding]
    usage: Usage


class Ranked(msgspec.Struct, omit_defaults=True):
    index: int
    relevance_score: float
    document: Document | None = None


class RerankResponse(msgspec.Struct):
    """The best document comes first."""

    model: str
    results: list[Ranked]
    usage: Usage


class Classification(msgspec.Struct):
    """`label` is the most probable."""

    index: int
    label: str
    probabilities: dict[str, float]


class ClassifyResponse(msgspec.Struct):
    model: str
    data: list[Classification]
    usage: Usage


class ServedModel(msgspec.Struct, tag_field="object", tag="model"):
    """A model that is not in memory has neither a task nor a reason for having none."""

    id: str
    created: int
    owned_by: str
    task: str | None
    no_task_reason: str | None


class ServedModels(msgspec.Struct, tag_field="object", tag="list"):
    data: list[ServedModel]


class _Request(TextRequest):
    is_arriving = True
    body_type: ClassVar[Any]
    _body: Any

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange

    async def receive(self) -> None:
        await self._exchange.receive(self._parse, "max_text_json_bytes")

    def decode(self, caller: Caller) -> None:
        """It was read as it arrived."""

    def reply_size(self, results: Results, outputs: Sequence[str]) -> int:
        return _JSON_BYTES_A_NUMBER * results[VALUES].size

    def _parse(self, content: Payload) -> None:
        self._body = body = read_json(content, self.body_type)
        self.model, self.size, self._run = body.model, len(content), self._to_run()

    async def _write(self, version: int, values: np.ndarray, labels: Sequence[str], token_count: int) -> bytes:
        def write() -> bytes:
            return msgspec.json.encode(self._to_reply(values, labels, Usage(token_count, token_count)))

        return await asyncio.to_thread(write) if _JSON_BYTES_A_NUMBER * values.size > THREADED_BYTES else write()

    @abstractmethod
    def _to_run(self) -> TextRun: ...

    @abstractmethod
    def _to_reply(self, values: np.ndarray, labels: Sequence[str], usage: Usage) -> object: ...


class _Embed(_Request):
    body_type = EmbeddingsRequest

    def _to_run(self) -> TextRun:
        return TextRun("embed", _texts(self._body.input), None, self._body.truncate, self._body.dimensions)

    def _to_reply(self, values: np.ndarray, labels: Sequence[str], usage: Usage) -> object:
        # msgspec writes bytes in base64.
        is_raw = self._body.encoding_format == "base64"
        rows = (msgspec.Raw(msgspec.json.encode(row.tobytes() if is_raw else row.tolist())) for row in values)
        return EmbeddingsResponse(self.model, [Embedding(*each) for each in enumerate(rows)], usage)


class _Rerank(_Request):
    body_type = RerankRequest

    def _to_run(self) -> TextRun:
        self._texts = [each if isinstance(each, str) else each.text for each in self._body.documents]
        return TextRun("rerank", self._texts, self._body.query, self._body.truncate)

    def _to_reply(self, values: np.ndarray, labels: Sequence[str], usage: Usage) -> object:
        scores, body = values.ravel(), self._body
        results = [
            Ranked(index, scores[index].item(), Document(self._texts[index]) if body.return_documents else None)
            for index in np.argsort(-scores, kind="stable").tolist()[: body.top_n]
        ]
        return RerankResponse(self.model, results, usage)


class _Classify(_Request):
    body_type = ClassifyRequest

    def _to_run(self) -> TextRun:
        return TextRun("classify", _texts(self._body.input), None, self._body.truncate)

    def _to_reply(self, values: np.ndarray, labels: Sequence[str], usage: Usage) -> object:
        data = [
            Classification(index, labels[row.argmax()], dict(zip(labels, row.tolist(), strict=True)))
            for index, row in enumerate(values)
        ]
        return ClassifyResponse(self.model, data, usage)


def text_routes(inference: Inference, repository: Repository, access: Access) -> list[Route]:
    async def run(codec: type[_Request], exchange: Exchange) -> Reply:
        return Reply(await inference.reply(codec(exchange), exchange))

    async def list_models(exchange: Exchange) -> Reply:
        access.require_use(exchange.credentials)
        highest = {entry.name: entry for entry in await repository.list_entries()}
        return Reply(msgspec.json.encode(ServedModels([*map(_describe, highest.values())])))

    async def show_model(exchange: Exchange) -> Reply:
        access.require_use(exchange.credentials)
        return Reply(msgspec.json.encode(_describe(await repository.lookup(exchange.parameters["model"], None))))

    def task(path: str, summary: str, codec: type[_Request], reply: Any) -> Route:
        return Route("POST", path, summary, partial(run, codec), reply, codec.body_type)

    return [
        task("/v1/embeddings", "Turn texts into vectors.", _Embed, EmbeddingsResponse),
        task("/v1/rerank", "Rank documents by how well they answer a query.", _Rerank, RerankResponse),
        task("/v1/classify", "Give each text the probability of each label.", _Classify, ClassifyResponse),
        Route("GET", "/v1/models", "The models, and their text tasks.", list_models, ServedModels),
        Route("GET", "/v1/models/{model}", "One of them.", show_model, ServedModel),
    ]


def _texts(given: Any) -> list[Text]:
    if isinstance(given, str):
        return [given]
    if not given:
        raise InvalidArgumentError("input is an empty list; give a text, or a list of texts")
    if 0 < (ids := sum(isinstance(each, int) for each in given)) < len(given):
        raise InvalidArgumentError("input has token ids among its texts; put each text's ids in a list")
    return [given] if ids else given


def _describe(entry: Entry) -> ServedModel:
    model = ServedModel(entry.name, entry.files.stamp.modified, "inferloom", None, None)
    if entry.model:
        model.task, model.no_task_reason = entry.model.task.name, entry.model.task.reason
    return model
