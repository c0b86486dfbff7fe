"""`generate`, for both clients: its request, and the pieces of its answer."""

import json
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping, Sequence
from typing import Any

import grpc

from inferloom_client._connection import Connection
from inferloom_client._errors import invalid_argument
from inferloom_client._results import Piece, TokenLogprob
from inferloom_client._steps import Rpc
from inferloom_client.v1 import text_pb2


def generate(
    self: object,
    model: str,
    prompt: str | Iterable[int] | None = None,
    messages: Iterable[Mapping[str, str]] | None = None,
    max_tokens: int | None = 64,
    temperature: float | None = 0,
    ignore_eos: bool = False,
    *,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    presence_penalty: float | None = None,
    frequency_penalty: float | None = None,
    logit_bias: Mapping[int, float] | None = None,
    seed: int | None = None,
    stop: str | Sequence[str] | None = None,
    stop_token_ids: Sequence[int] | None = None,
    logprobs: int | None = None,
    json_schema: Mapping[str, Any] | str | None = None,
    priority: int = 0,
    version: int | None = None,
    timeout: float | None = 3600,
) -> Rpc:
    """Continue `prompt`, which is text or token ids, or answer `messages`, each with a "role" and a "content".

    It gives pieces as they are made, and closing it stops the generation. `max_tokens=None` goes on to the end of the
    context, and a sampling value of None is the model's own. `logprobs` asks for each token's log-probability, and
    those of so many of the likeliest. With `json_schema` the text is JSON that fits it.
    """
    if isinstance(prompt, bytes):
        raise TypeError("prompt must be text or token ids, not bytes")
    if isinstance(messages, str | Mapping):
        raise TypeError('messages must be a list, such as [{"role": "user", "content": "Hello"}]')
    try:
        request = text_pb2.GenerateRequest(
            model=model,
            version=version,
            prompt=prompt if isinstance(prompt, str) else None,
            prompt_token_ids=None if prompt is None or isinstance(prompt, str) else [*prompt],
            messages=[text_pb2.ChatMessage(**message) for message in messages or ()],
            max_tokens=max_tokens,
            temperature=temperature,
            ignore_eos=ignore_eos,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            presence_penalty=presence_penalty,
            frequency_penalty=frequency_penalty,
            logit_bias=logit_bias,
            seed=seed,
            stop=[stop] if isinstance(stop, str) else stop,
            stop_token_ids=stop_token_ids,
            logprobs=logprobs,
            json_schema=json_schema if isinstance(json_schema, str | None) else json.dumps(json_schema),
            priority=priority,
        )
    except ValueError as error:
        raise invalid_argument(f"{model}: {error}") from None
    return Rpc("Generate", request.SerializeToString(), timeout)


def pieces(connection: Connection, rpc: Rpc) -> Generator[Piece, None, None]:
    call = _start(connection, rpc)
    try:
        yield from map(_read, call)
    except grpc.RpcError as error:
        raise connection.translate(error, rpc.method) from None
    finally:
        call.cancel()


async def pieces_async(connection: Connection, rpc: Rpc) -> AsyncGenerator[Piece, None]:
    call = _start(connection, rpc)
    try:
        async for reply in call:
            yield _read(reply)
    except grpc.RpcError as error:
        raise connection.translate(error, rpc.method) from None
    finally:
        call.cancel()


def _start(connection: Connection, rpc: Rpc) -> Any:
    assert isinstance(rpc.request, bytes)
    return connection.start(rpc.method, rpc.request, rpc.timeout)


def _read(buffer: bytes) -> Piece:
    reply = text_pb2.GenerateResponse.FromString(buffer)
    logprobs = [*map(_logprob, reply.logprobs)]
    counts = reply.prompt_tokens, reply.cached_tokens, reply.generated_tokens
    return Piece(reply.text, reply.token_ids[:], reply.finish_reason or None, logprobs, *counts)


def _logprob(message: text_pb2.TokenLogprob) -> TokenLogprob:
    return TokenLogprob(message.token_id, message.text, message.logprob, [*map(_logprob, message.likeliest)])
