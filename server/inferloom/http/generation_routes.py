"""/v1/completions and /v1/chat/completions, as OpenAI has them, whole or as server-sent events.

A field that would change the answer and is not supported is refused.
"""

import time
import uuid
from abc import abstractmethod
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

import msgspec

from inferloom.errors import InvalidArgumentError
from inferloom.http.exchange import Exchange, event, read_json
from inferloom.http.routes import EVENTS, JSON, Reply, Route
from inferloom.serving.inference import Inference
from inferloom.serving.request import Caller
from inferloom.serving.text.generation import Candidate, GenerationRun, Piece
from inferloom.serving.text.requests import SAMPLING_FIELDS, GenerationRequest
from inferloom_client.codec import Payload

_COMPLETION_TOKENS = 16
# Fields that are taken only with a value that asks for nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "modalities": (["text"],),
}


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class NamedSchema(msgspec.Struct):
    schema: dict[str, Any] | None = None


class ResponseFormat(msgspec.Struct, forbid_unknown_fields=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class _Options(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    model: str
    max_tokens: int | None = None
    temperature: float | None = None
    top_k: Annotated[int, msgspec.Meta(description="0 or -1 keeps all tokens.")] | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    response_format: ResponseFormat | None = None
    stream: Annotated[bool, msgspec.Meta(description="Answer with server-sent events.")] | None = None
    stream_options: StreamOptions | None = None
    priority: Annotated[int, msgspec.Meta(ge=-(2**31), lt=2**31, description="A higher one goes first.")] = 0
    n: int | None = None
    user: str | None = None


class CompletionRequest(_Options, kw_only=True):
    prompt: Annotated[str | list[str | int | list[int]], msgspec.Meta(description="One text, or its token ids.")]
    logprobs: int | None = None
    best_of: int | None = None
    echo: bool | None = None
    suffix: str | None = None


class TextPart(msgspec.Struct):
    type: Literal["text"]
    text: str


class Message(msgspec.Struct):
    role: str
    content: str | list[TextPart]
    name: str | None = None
    tool_calls: Annotated[list[Any], msgspec.Meta(max_length=0)] | None = None


class ChatRequest(_Options, kw_only=True):
    messages: list[Message]
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    tools: list[Any] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    modalities: list[str] | None = None
    # These have no say in the answer.
    metadata: dict[str, Any] | None = None
    store: bool | None = None
    service_tier: str | None = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None


class PromptDetails(msgspec.Struct):
    cached_tokens: int


class TokenUsage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails


class CompletionLogprobs(msgspec.Struct):
    tokens: list[str]
    token_logprobs: list[float]
    top_logprobs: list[dict[str, float]]
    text_offset: list[int]


class CompletionChoice(msgspec.Struct):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: str | None


class Logprob(msgspec.Struct, omit_defaults=True):
    """`bytes` is null for a token that is only part of a character."""

    token: str
    logprob: float
    bytes: list[int] | None
    top_logprobs: "list[Logprob] | None" = None


class ChatLogprobs(msgspec.Struct):
    content: list[Logprob]


class Answer(msgspec.Struct, omit_defaults=True):
    content: str
    role: str | None = None


class ChatChoice(msgspec.Struct, omit_defaults=True):
    """An event has `delta` in place of `message`."""

    index: int
    logprobs: ChatLogprobs | None
    finish_reason: str | None
    message: Answer | None = None
    delta: Answer | None = None


class _Response(msgspec.Struct):
    id: str
    object: str
    created: int
    model: str
    usage: TokenUsage | None


class CompletionResponse(_Response):
    choices: list[CompletionChoice]


class ChatResponse(_Response):
    choices: list[ChatChoice]


class _Request(GenerationRequest):
    is_arriving = True
    body_type: ClassVar[Any]
    reply_type: ClassVar[Any]
    _id_prefix: ClassVar[str]
    # The `object` of a whole reply, and of an event.
    _objects: ClassVar[tuple[str, str]]

    def __init__(self, exchange: Exchange) -> None:
        self._exchange, self._created = exchange, int(time.time())
        self._reply_id = f"{self._id_prefix}-{uuid.uuid4().hex}"

    async def receive(self) -> None:
        await self._exchange.receive(self._parse, "max_text_json_bytes")

    def decode(self, caller: Caller) -> None:
        """It was read as it arrived."""

    def encode_piece(self, version: int, piece: Piece) -> bytes:
        choices, usage = [self._choice(piece)], _usage(piece) if piece.finish_reason else None
        if not self.run.is_streamed:
            return self._write(choices, usage)
        events = [self._write(choices, None)]
        if usage:
            events += [self._write([], usage), b"[DONE]"] if self._includes_usage else [b"[DONE]"]
        return b"".join(map(event, events))

    def _write(self, choices: list[Any], usage: TokenUsage | None) -> bytes:
        kind = self._objects[self.run.is_streamed]
        return msgspec.json.encode(self.reply_type(self._reply_id, kind, self._created, self.model, usage, choices))

    def _parse(self, content: Payload) -> None:
        body = read_json(content, self.body_type)
        self.model, self.size = body.model, len(content)
        for name, neutral in _NEUTRAL.items():
            if getattr(body, name, None) not in (None, *neutral):
                raise InvalidArgumentError(
                    f"{name} is not supported, except as {msgspec.json.encode(neutral[0]).decode()}"
                )
        if body.top_k == -1:
            body.top_k = 0
        self._includes_usage = body.stream_options and body.stream_options.include_usage
        given = {name: getattr(body, name) for name in (*SAMPLING_FIELDS, "logit_bias")}
        run = GenerationRun(
            prompt=None,
            messages=None,
            sampling={name: value for name, value in given.items() if value is not None},
            max_tokens=body.max_tokens,
            stop=[body.stop] if body.stop and isinstance(body.stop, str) else body.stop or (),
            stop_token_ids=body.stop_token_ids or (),
            ignore_eos=bool(body.ignore_eos),
            json_schema=_schema(body.response_format),
            priority=body.priority,
            is_streamed=bool(body.stream),
        )
        self.run = self._complete(run, body)

    @abstractmethod
    def _complete(self, run: GenerationRun, body: Any) -> GenerationRun: ...

    @abstractmethod
    def _choice(self, piece: Piece) -> object: ...


class _Completion(_Request):
    body_type, reply_type = CompletionRequest, CompletionResponse
    _id_prefix, _objects = "cmpl", ("text_completion", "text_completion")
    _offset = 0

    def _complete(self, run: GenerationRun, body: Any) -> GenerationRun:
        prompt = body.prompt
        if isinstance(prompt, list) and not all(isinstance(each, int) for each in prompt):
            if len(prompt) > 1:
                raise InvalidArgumentError(f"prompt has {len(prompt)} prompts; send each in a request of its own")
            (prompt,) = prompt
        most = _COMPLETION_TOKENS if run.max_tokens is None else run.max_tokens
        return run._replace(prompt=prompt, max_tokens=most, logprobs=body.logprobs)

    def _choice(self, piece: Piece) -> object:
        logprobs = CompletionLogprobs([], [], [], [])
        for chosen, *likeliest in piece.logprobs:
            logprobs.tokens.append(chosen.text)
            logprobs.token_logprobs.append(chosen.logprob)
            logprobs.top_logprobs.append({each.text: each.logprob for each in (*likeliest, chosen)})
            logprobs.text_offset.append(self._offset)
            self._offset += len(chosen.text)
        return CompletionChoice(0, piece.text, logprobs if piece.logprobs else None, piece.finish_reason)


class _Chat(_Request):
    body_type, reply_type = ChatRequest, ChatResponse
    _id_prefix, _objects = "chatcmpl", ("chat.completion", "chat.completion.chunk")
    # Only the first event names it.
    _role: str | None = "assistant"

    def _complete(self, run: GenerationRun, body: Any) -> GenerationRun:
        if body.top_logprobs and not body.logprobs:
            raise InvalidArgumentError("top_logprobs needs logprobs to be true")
        return run._replace(
            messages=[*map(_plain, body.messages)],
            max_tokens=run.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens,
            logprobs=(body.top_logprobs or 0) if body.logprobs else None,
        )

    def _choice(self, piece: Piece) -> object:
        answer, self._role = Answer(piece.text, self._role), None
        content = [_logprob(chosen, [*map(_logprob, likeliest)]) for chosen, *likeliest in piece.logprobs]
        whole, delta = (None, answer) if self.run.is_streamed else (answer, None)
        return ChatChoice(0, ChatLogprobs(content) if content else None, piece.finish_reason, whole, delta)


def generation_routes(inference: Inference) -> list[Route]:
    async def run(codec: type[_Request], exchange: Exchange) -> Reply:
        body = await inference.reply(request := codec(exchange), exchange)
        return Reply(body, content_type=EVENTS if request.run.is_streamed else JSON)

    def route(path: str, summary: str, codec: type[_Request]) -> Route:
        return Route("POST", path, summary, partial(run, codec), codec.reply_type, codec.body_type, may_stream=True)

    return [
        route("/v1/completions", "Continue a text.", _Completion),
        route("/v1/chat/completions", "Give the assistant's next message in a chat.", _Chat),
    ]


def _plain(message: Message) -> dict[str, str]:
    """As chat templates expect it. `developer` is OpenAI's later word for `system`."""
    content = message.content if isinstance(message.content, str) else "\n".join(each.text for each in message.content)
    role = "system" if message.role == "developer" else message.role
    return {"role": role, "content": content} | ({"name": message.name} if message.name else {})


def _schema(wanted: ResponseFormat | None) -> str | None:
    if wanted is None or wanted.type == "text":
        return None
    if wanted.type == "json_object":
        return '{"type": "object"}'
    if wanted.json_schema is None or wanted.json_schema.schema is None:
        raise InvalidArgumentError("response_format has the type json_schema, and no json_schema.schema")
    return msgspec.json.encode(wanted.json_schema.schema).decode()


def _usage(last: Piece) -> TokenUsage:
    prompt, generated = last.prompt_tokens, last.generated_tokens
    return TokenUsage(prompt, generated, prompt + generated, PromptDetails(last.cached_tokens))


def _logprob(candidate: Candidate, likeliest: list[Logprob] | None = None) -> Logprob:
    text = candidate.text
    return Logprob(text, candidate.logprob, None if "\ufffd" in text else list(text.encode()), likeliest)
