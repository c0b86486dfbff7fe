"""A model's text task: its tokeniser, and an engine that shares the model's weights and ends in the task's head."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from inferloom.errors import DeviceError, Error, InvalidArgumentError, ResourceExhaustedError, is_caused_by
from inferloom.generation import is_decoder
from inferloom.runtime import Engine
from inferloom.serving.sources import Progress
from inferloom.serving.text import heads
from inferloom.serving.text.files import Companions
from inferloom.serving.text.generation_task import GenerationTask
from inferloom.serving.text.recipes import INPUTS, find_recipe
from inferloom.serving.text.settings import TextSettings
from inferloom.serving.text.tokeniser import BARE, Tokeniser, Tokens
from inferloom_client.companions import TOKENIZER

VALUES, TOKEN_COUNTS = "values", "token_counts"

# A long request is tokenised so much at a time, and others get their turns in between.
_TURN_CHARACTERS, _TURN_TEXTS = 1 << 16, 256
_TOKENISERS = ThreadPoolExecutor(2, thread_name_prefix="inferloom-tokenise")

Text = str | Sequence[int]
"""Text, or token ids that are taken as they are."""
RunOne = Callable[[Mapping[str, np.ndarray]], Awaitable[Mapping[str, np.ndarray]]]


class TextRun(NamedTuple):
    """What a text request asks of its model. The results are a row of VALUES and one of TOKEN_COUNTS for each text."""

    task: str
    texts: Sequence[Text]
    query: str | None = None
    truncate: bool = True
    dimensions: int | None = None

    @property
    def outputs(self) -> Sequence[str]:
        return VALUES, TOKEN_COUNTS


class NoTask(NamedTuple):
    reason: str
    # Whether it is a decoder or has a tokeniser, so that its operator may expect a task.
    is_notable: bool = False
    name: None = None
    slow_reason: None = None


class Task:
    """Making one blocks."""

    reason = slow_reason = None

    def __init__(self, engine: Engine, files: Companions, settings: TextSettings, progress: Progress) -> None:
        self._model, self._settings = engine.name, settings
        definition, description = files.text(TOKENIZER), engine.describe()
        self._recipe = recipe = find_recipe(description, files, settings)
        self.name, self.labels = recipe.task, recipe.labels
        self.summary = f"{recipe.summary}, of up to {recipe.max_length} tokens"
        self._tokeniser = tokeniser = Tokeniser(definition, recipe.lower_case)
        self._template = tokeniser.pair if self.name == "rerank" else tokeniser.single
        if recipe.max_length <= self._template.special_count:
            raise InvalidArgumentError(f"its length of {recipe.max_length} tokens leaves no room for text")
        self._types = {each.tensor_name: each.data_type for each in description.inputs if each.tensor_name in INPUTS}
        self.engine = engine.derive(partial(heads.attach, output=recipe.output, stages=recipe.stages), progress)
        (answer,) = self.engine.describe().outputs
        self._whole_width = (answer.user_shape or (0,))[-1]
        self._try_out()

    async def run(self, run: TextRun, run_one: RunOne, window: int) -> dict[str, np.ndarray]:
        """Each text is a request of its own to `run_one`, and `window` of them are under way at a time."""
        self._check(run)
        sequences = await self._tokenise(run)
        values = np.empty((len(sequences), self._whole_width), np.float32)
        waiting = enumerate(sequences)

        async def work() -> None:
            for index, tokens in waiting:
                (values[index],) = (await run_one(self._feeds(tokens))).values()

        if len(sequences) == 1:
            await work()
        else:
            try:
                async with asyncio.TaskGroup() as workers:
                    for _ in range(min(window, len(sequences))):
                        workers.create_task(work())
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None
        counts = np.array([tokens.length for tokens in sequences], np.int64)
        return {VALUES: self._cut(values, run.dimensions), TOKEN_COUNTS: counts}

    def _check(self, run: TextRun) -> None:
        if run.task != self.name:
            raise InvalidArgumentError(f"{self._model}: it cannot {run.task}, since its task is to {self.name}")
        if len(run.texts) > (limit := self._settings.max_texts):
            raise ResourceExhaustedError(f"{self._model}: there are {len(run.texts)} texts, and --max-texts is {limit}")
        if run.dimensions is not None and not 0 < run.dimensions <= self._whole_width:
            raise InvalidArgumentError(
                f"{self._model}: dimensions is {run.dimensions}; expected 1 to {self._whole_width}"
            )

    def _cut(self, values: np.ndarray, dimensions: int | None) -> np.ndarray:
        """A caller's `dimensions` keep a unit length, as OpenAI's do. The model's own do not, as in its library."""
        if dimensions is None or dimensions == self._whole_width:
            return values[:, : dimensions or self._recipe.dimensions]
        values = values[:, :dimensions]
        if self._recipe.normalizes:
            return values / np.maximum(np.linalg.norm(values, axis=1, keepdims=True), np.float32(1e-12))
        return values

    async def _tokenise(self, run: TextRun) -> list[Tokens]:
        """All of them before any runs, so that a bad one is refused at once."""
        in_turn = partial(asyncio.get_running_loop().run_in_executor, _TOKENISERS)
        query = [] if run.query is None else [await in_turn(self._split, self._recipe.prompt, run.query, "the query")]
        sequences: list[Tokens] = []
        while len(sequences) < len(run.texts):
            sequences += await in_turn(self._take_turn, run, query, len(sequences))
        return sequences

    def _take_turn(self, run: TextRun, query: list[np.ndarray], start: int) -> list[Tokens]:
        sequences, characters, prompt = [], 0, "" if query else self._recipe.prompt
        for index in range(start, min(start + _TURN_TEXTS, len(run.texts))):
            text, which = run.texts[index], f"text {index}"
            if isinstance(text, str):
                tokens = Tokens(self._template, [*query, self._split(prompt, text, which)])
            else:
                tokens = Tokens(BARE, [self._check_ids(text, which)])
            sequences.append(self._fit(tokens, run.truncate, which))
            if (characters := characters + len(text)) >= _TURN_CHARACTERS:
                break
        return sequences

    def _split(self, prompt: str, text: str, which: str) -> np.ndarray:
        self._check_size(len(text.encode()), which)
        with self.engine.naming_errors():
            return self._tokeniser.split(prompt + text)

    def _check_ids(self, ids: Sequence[int], which: str) -> np.ndarray:
        self._check_size(len(ids), which)
        size = self._tokeniser.vocabulary_size
        if (stray := next((id for id in ids if not 0 <= id < size), None)) is not None:
            raise InvalidArgumentError(
                f"{self._model}: {which} has the token id {stray}, outside the vocabulary of {size}; send text. "
                "LangChain's OpenAIEmbeddings sends another tokeniser's ids unless check_embedding_ctx_length=False"
            )
        return np.array(ids, np.uint32)

    def _check_size(self, size: int, which: str) -> None:
        if size > (limit := self._settings.max_text_bytes):
            raise ResourceExhaustedError(f"{self._model}: {which} is {size} bytes, and --max-text-bytes is {limit}")

    def _fit(self, tokens: Tokens, truncate: bool, which: str) -> Tokens:
        length, limit = tokens.length, self._recipe.max_length
        if not length:
            raise InvalidArgumentError(f"{self._model}: {which} has no tokens")
        if length <= limit:
            return tokens
        if not truncate:
            subject = which if len(tokens.texts) == 1 else f"{which} with the query"
            raise InvalidArgumentError(
                f"{self._model}: {subject} is {length} tokens long, and the model takes {limit}; "
                "shorten it, or let it be truncated"
            )
        return tokens.shortened(limit, self._recipe.keeps_end)

    def _feeds(self, tokens: Tokens) -> dict[str, np.ndarray]:
        length = tokens.length
        arrays = dict(zip(INPUTS, (tokens.ids(), np.ones(length), tokens.type_ids(), np.arange(length)), strict=True))
        return {name: arrays[name].astype(dtype)[np.newaxis] for name, dtype in self._types.items()}

    def _try_out(self) -> None:
        """It warms the plan up, too."""
        query = [self._tokeniser.split("a")] if self.name == "rerank" else []
        (tokens,) = self._take_turn(TextRun(self.name, ["a"]), query, 0)
        self.engine.run([request := self.engine.request(self._feeds(tokens))])
        if request.error:
            raise request.error


AnyTask = Task | GenerationTask | NoTask


def find_task(engine: Engine, model_file: Path, settings: TextSettings, progress: Progress) -> AnyTask:
    """Blocks. A fault in the text files leaves the model serving tensors, unless its settings ask for a task."""
    if settings.task == "none":
        return NoTask('its settings say task = "none"')
    files = Companions(model_file)
    generates = settings.task == "generate" if settings.task else is_decoder(engine)
    try:
        return (GenerationTask if generates else Task)(engine, files, settings, progress)
    except Error as error:
        if isinstance(error, DeviceError) or error.status == "CANCELLED" or is_caused_by(error, MemoryError):
            raise
        reason = str(error).removeprefix(f"{engine.name}: ")
        if settings.task:
            raise type(error)(f"{engine.name}: it cannot {settings.task}, since {reason}") from None
        return NoTask(reason, is_notable=generates or TOKENIZER in files)
