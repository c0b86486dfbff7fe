"""A decoder's task: it checks and tokenises requests on threads of its own, and gives them to its generator."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from inferloom.errors import Error, InvalidArgumentError, ResourceExhaustedError
from inferloom.generation import Generator, Limits, find_decoder
from inferloom.generation.sampling import Sampler, Sampling
from inferloom.runtime import Engine
from inferloom.serving.sources import Progress
from inferloom.serving.text.chat_template import ChatTemplate
from inferloom.serving.text.decoder_files import DecoderFiles
from inferloom.serving.text.files import Companions
from inferloom.serving.text.generation import GenerationRun, Prepared
from inferloom.serving.text.schemas import Schemas
from inferloom.serving.text.settings import TextSettings
from inferloom.serving.text.tokeniser import Vocabulary
from inferloom_client.companions import TOKENIZER

_MOST_STOPS, _LONGEST_STOP, _MOST_LOGPROBS, _MOST_MESSAGES = 32, 256, 20, 16384
_LIMITS = {"max_streams": "max_generations", "token_budget": "token_budget", "max_cache_tokens": "max_cache_tokens"}


class GenerationTask:
    """Making one blocks."""

    name, reason = "generate", None

    def __init__(self, engine: Engine, files: Companions, settings: TextSettings, progress: Progress) -> None:
        self._model, self._settings, stated = engine.name, settings, DecoderFiles(files)
        definition = files.text(TOKENIZER) if TOKENIZER in files else None
        self._vocabulary = vocabulary = None if definition is None else Vocabulary(definition)
        decoder = find_decoder(engine, progress)
        limits = Limits(**{field: value for field, key in _LIMITS.items() if (value := getattr(settings, key))})
        self.generator, self._size = Generator(decoder, limits), decoder.vocabulary_size
        self._context, self._sampling = settings.max_length or stated.context, stated.sampling
        # A chat model's tokeniser may name the end of a turn, where its other files name only the end of a document.
        named_end = vocabulary.find(stated.special_tokens.get("eos_token", "")) if vocabulary else None
        self._end_ids = frozenset(id for id in (*stated.end_ids, named_end) if id is not None and 0 <= id < self._size)
        self._schemas = self._template = None
        if definition and vocabulary:
            self._schemas = Schemas(definition, max(self._size, vocabulary.vocabulary_size), self._end_ids)
        if stated.chat_template:
            self._template = ChatTemplate(stated.chat_template, stated.special_tokens, settings.max_text_bytes)
        self._threads = ThreadPoolExecutor(2, thread_name_prefix="inferloom-prompt")
        takes = "token ids" if vocabulary is None else "prompts and chats" if self._template else "prompts"
        self.slow_reason = decoder.reason and f"its KV cache cannot be paged: {decoder.reason}"
        self.summary = f"from {takes}, in a context of {self._context} tokens"

    async def prepare(self, run: GenerationRun) -> Prepared:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, self._prepare, run)
        except Error as error:
            raise type(error)(f"{self._model}: {error}") from None

    def close(self) -> None:
        """Once its generations have ended."""
        self.generator.close()
        self._threads.shutdown(wait=False)

    def _prepare(self, run: GenerationRun) -> Prepared:
        sampling = Sampling(**{**self._sampling, **run.sampling})
        _check(run)
        self._check_ids(run.stop_token_ids, "stop_token_ids")
        self._check_ids(sampling.logit_bias, "logit_bias")
        if run.stop:
            self._require_vocabulary("stop strings")
        prompt = self._tokenise(run)
        if (room := self._context - len(prompt)) < 1:
            raise InvalidArgumentError(
                f"the prompt is {len(prompt)} tokens long, and the model's context of {self._context} tokens must "
                "hold the answer too; shorten it"
            )
        if not prompt:
            raise InvalidArgumentError("the prompt has no tokens")
        self._check_ids(prompt, "the prompt")
        constraint = None
        if run.json_schema is not None:
            self._require_vocabulary("a JSON schema")
            self._check_size([run.json_schema], "the JSON schema")
            assert self._schemas
            constraint = self._schemas.compile(run.json_schema)
        end_ids = frozenset((*run.stop_token_ids, *(() if run.ignore_eos else self._end_ids)))
        most = min(run.max_tokens or room, room)
        return Prepared(run, prompt, most, end_ids, Sampler(sampling, prompt), constraint, self._vocabulary)

    def _tokenise(self, run: GenerationRun) -> list[int]:
        if run.messages is not None:
            # The template writes the special tokens itself.
            return self._require_vocabulary("messages").encode(self._render(run.messages))
        if isinstance(run.prompt, str):
            self._check_size([run.prompt], "the prompt")
            return self._require_vocabulary("text").encode(run.prompt, add_special_tokens=True)
        if (count := len(run.prompt or ())) > (limit := max(self._settings.max_text_bytes, self._context)):
            raise ResourceExhaustedError(f"the prompt is {count} tokens long, and --max-text-bytes is {limit}")
        return list(run.prompt or ())

    def _render(self, messages: Sequence[Mapping[str, str]]) -> str:
        if self._template is None:
            raise InvalidArgumentError(
                "it has no chat template; send a prompt, or add chat_template.jinja to its files"
            )
        if not 0 < len(messages) <= _MOST_MESSAGES:
            raise InvalidArgumentError(f"there are {len(messages)} messages; expected 1 to {_MOST_MESSAGES}")
        messages = list(messages)
        if not all(message["role"] for message in messages):
            raise InvalidArgumentError('a message has no role; expected one such as "user"')
        self._check_size((text for message in messages for text in message.values()), "the chat")
        return self._template.render(messages)

    def _require_vocabulary(self, what: str) -> Vocabulary:
        if self._vocabulary is None:
            raise InvalidArgumentError(f"it takes token ids and not {what}, since there is no {TOKENIZER} beside it")
        return self._vocabulary

    def _check_size(self, texts: Iterable[str], what: str) -> None:
        if (size := sum(len(text.encode()) for text in texts)) > (limit := self._settings.max_text_bytes):
            raise ResourceExhaustedError(f"{what} is {size} bytes, and --max-text-bytes is {limit}")

    def _check_ids(self, ids: Iterable[int], what: str) -> None:
        if (stray := next((id for id in ids if not 0 <= id < self._size), None)) is not None:
            raise InvalidArgumentError(f"{what} has the token id {stray}, outside the vocabulary of {self._size}")


def _check(run: GenerationRun) -> None:
    if (run.prompt is None) == (run.messages is None):
        raise InvalidArgumentError("give either a prompt or messages")
    if run.max_tokens is not None and run.max_tokens < 1:
        raise InvalidArgumentError(f"max_tokens is {run.max_tokens}; expected 1 or more")
    if run.logprobs is not None and not 0 <= run.logprobs <= _MOST_LOGPROBS:
        raise InvalidArgumentError(f"logprobs are asked of {run.logprobs} tokens; expected 0 to {_MOST_LOGPROBS}")
    if len(run.stop) > _MOST_STOPS or not all(0 < len(stop) <= _LONGEST_STOP for stop in run.stop):
        raise InvalidArgumentError(f"stop takes up to {_MOST_STOPS} strings, each of 1 to {_LONGEST_STOP} characters")
