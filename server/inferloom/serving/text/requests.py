"""What the codecs of text requests have in common, whatever their protocol."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from inferloom.serving.model import Model
from inferloom.serving.request import InferenceRequest, Results
from inferloom.serving.text.generation import GenerationRun
from inferloom.serving.text.task import TOKEN_COUNTS, VALUES, Task, TextRun

# The numbers in `Sampling`, which every protocol calls by these names.
SAMPLING_FIELDS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "seed",
)


class TextRequest(InferenceRequest):
    """A subclass sets `_run` when it decodes."""

    _run: TextRun

    def read(self, model: Model) -> TextRun:
        return self._run

    async def encode(self, model: Model, results: Results) -> bytes:
        assert isinstance(model.task, Task)
        return await self._write(model.version, results[VALUES], model.task.labels, int(results[TOKEN_COUNTS].sum()))

    @abstractmethod
    async def _write(self, version: int, values: np.ndarray, labels: Sequence[str], token_count: int) -> bytes:
        """`values` has a row of float32 for each text."""


class GenerationRequest(InferenceRequest):
    """A subclass sets `run` when it decodes, and has `encode_piece`."""

    run: GenerationRun

    def read(self, model: Model) -> GenerationRun:
        return self.run

    async def encode(self, model: Model, results: Results) -> bytes:
        raise NotImplementedError
