"""One request's generation: its tokens are chosen on the generator's thread, and taken in pieces on the event loop."""

import asyncio
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from inferloom.errors import Error
from inferloom.generation import Generator, Stream
from inferloom.generation.sampling import Sampler, log_probabilities
from inferloom.serving.metrics import GenerationMetrics
from inferloom.serving.text.schemas import Constraint
from inferloom.serving.text.tokeniser import Vocabulary
from inferloom.serving.text.transcript import Transcript

# A stream is paused while so many of its tokens wait for its client.
_MOST_UNSENT_TOKENS = 128
# JSON has no infinity.
_LOWEST_LOGPROB = -9999.0
_BYTES_A_CANDIDATE = 160


class GenerationRun(NamedTuple):
    """What a request asks of a decoder. It has a prompt, which is text or token ids, or else messages."""

    prompt: str | Sequence[int] | None
    messages: Sequence[Mapping[str, str]] | None
    # Fields of `Sampling`. The others are the model's own.
    sampling: Mapping[str, Any]
    # None is as many as the context has room for.
    max_tokens: int | None = None
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    # How many other tokens' log-probabilities go with each token's own. None is not even that.
    logprobs: int | None = None
    json_schema: str | None = None
    priority: int = 0
    # If not, there is only one piece.
    is_streamed: bool = True


class Candidate(NamedTuple):
    token_id: int
    text: str
    logprob: float


@dataclass
class Piece:
    """The tokens since the piece before. Only the last has a reason, "stop" or "length", and the counts."""

    parts: list[str] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    # For each token: itself, and then the likeliest.
    logprobs: list[list[Candidate]] = field(default_factory=list)
    finish_reason: str | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0

    @property
    def text(self) -> str:
        return "".join(self.parts)


class Prepared(NamedTuple):
    """A run that has been checked and tokenised."""

    run: GenerationRun
    prompt: list[int]
    max_tokens: int
    end_ids: frozenset[int]
    sampler: Sampler
    constraint: Constraint | None
    vocabulary: Vocabulary | None


class Generation:
    """Made on the event loop, where `on_end` is called once its pages are free. From then on it holds no model."""

    def __init__(
        self, prepared: Prepared, metrics: GenerationMetrics, arrival: float, on_end: Callable[[], None]
    ) -> None:
        self._prepared, self._metrics, self._latest, self._on_end = prepared, metrics, arrival, on_end
        run, vocabulary = prepared.run, prepared.vocabulary
        self._transcript = vocabulary and Transcript(
            vocabulary, run.stop, run.messages is None and any(map(vocabulary.has_text, prepared.prompt))
        )
        self._loop, self._ready = asyncio.get_running_loop(), asyncio.Event()
        self._count, self._reason = 0, ""
        # The lock is for these, which both threads use.
        self._lock = threading.Lock()
        self._piece, self._is_awaited = Piece(), False
        self._error: Error | None = None
        self._running: tuple[Generator, Stream] | None = None

    @property
    def reserved_bytes(self) -> int:
        """The most that log-probabilities take while they wait for the end of an answer that is not streamed."""
        run = self._prepared.run
        if run.is_streamed or run.logprobs is None:
            return 0
        return self._prepared.max_tokens * (run.logprobs + 1) * _BYTES_A_CANDIDATE

    def start(self, generator: Generator, deadline: float) -> None:
        stream = Stream(self._prepared.prompt, self, self._prepared.run.priority, deadline)
        with self._lock:
            generator.submit(stream)
            self._running = generator, stream

    async def take(self) -> Piece:
        """All the tokens that are waiting, once there are any."""
        while True:
            with self._lock:
                piece = self._piece
                if piece.finish_reason or (piece.token_ids and self._prepared.run.is_streamed):
                    self._piece = Piece()
                    if len(piece.token_ids) >= _MOST_UNSENT_TOKENS:
                        self._pause(False)
                    return piece
                if self._error:
                    raise type(self._error)(*self._error.args)
                self._is_awaited = True
                self._ready.clear()
            await self._ready.wait()

    def cancel(self) -> None:
        if running := self._running:
            running[0].cancel(running[1])

    def choose(self, logits: np.ndarray) -> int | None:
        run, _, max_tokens, end_ids, sampler, constraint, _ = self._prepared
        scores = None if run.logprobs is None else log_probabilities(logits, run.logprobs)
        token = sampler.choose(logits, constraint.allowed(len(logits)) if constraint else None)
        self._count_token()
        text, transcript = "", self._transcript
        is_over = token in end_ids
        if not is_over:
            text = transcript.add(token) if transcript else ""
            is_over = bool((transcript and transcript.has_stopped) or (constraint and constraint.advance(token)))
        if is_over or self._count == max_tokens:
            self._reason = "stop" if is_over else "length"
            text += transcript.finish() if transcript else ""
        candidates = scores and [self._candidate(each, scores[0]) for each in (token, *scores[1])]
        with self._lock:
            piece = self._piece
            piece.parts.append(text)
            piece.token_ids.append(token)
            if candidates:
                piece.logprobs.append(candidates)
            if self._reason:
                # `end` follows at once, and tells the loop.
                return None
            if run.is_streamed:
                if len(piece.token_ids) == _MOST_UNSENT_TOKENS:
                    self._pause(True)
                if self._is_awaited:
                    self._is_awaited = False
                    self._loop.call_soon_threadsafe(self._ready.set)
        return token

    def end(self, error: Error | None) -> None:
        with self._lock:
            assert self._running
            (_, stream), self._running, piece = self._running, None, self._piece
            if error:
                # Its traceback would hold the decoder.
                self._error = type(error)(*error.args)
            else:
                piece.finish_reason, piece.generated_tokens = self._reason, self._count
                piece.prompt_tokens, piece.cached_tokens = stream.prompt_length, stream.reused
        # The loop may have closed, if the server is stopping.
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._ended)

    def _ended(self) -> None:
        self._on_end()
        del self._on_end
        self._ready.set()

    def _pause(self, is_paused: bool) -> None:
        if self._running:
            self._running[0].pause(self._running[1], is_paused)

    def _count_token(self) -> None:
        metrics, now = self._metrics, time.monotonic()
        (metrics.time_between_tokens if self._count else metrics.time_to_first_token).observe(now - self._latest)
        metrics.generated_tokens += 1
        metrics.prompt_tokens += 0 if self._count else len(self._prepared.prompt)
        self._count, self._latest = self._count + 1, now

    def _candidate(self, token: int, logprobs: np.ndarray) -> Candidate:
        vocabulary = self._prepared.vocabulary
        return Candidate(
            token, vocabulary.spell(token) if vocabulary else "", max(logprobs.item(token), _LOWEST_LOGPROB)
        )
