"""What the client's calls return, besides descriptions."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from inferloom_client.descriptors import TensorDescriptor, signature


@dataclass(frozen=True, slots=True)
class ModelInfo:
    """One version of a model that is being served, and how many steps of its plan each back end runs.

    One that is not `loaded` will be when it is next used, and has no steps and no task until then. `task` is
    "embed", "rerank", "classify" or "generate". For a model that takes no text it is None, and `no_task_reason` says
    why. `slow_reason` says why a model generates slowly, if it does.
    """

    name: str
    version: int
    steps_by_backend: dict[str, int]
    loaded: bool = True
    task: str | None = field(default=None, compare=False)
    no_task_reason: str | None = field(default=None, compare=False)
    slow_reason: str | None = field(default=None, compare=False)


@dataclass(frozen=True, slots=True)
class TokenLogprob:
    """How likely the network found a token, before any penalty or temperature, and the `likeliest` at its place."""

    token_id: int
    text: str
    logprob: float
    likeliest: list["TokenLogprob"]


@dataclass(frozen=True, slots=True)
class Piece:
    """The tokens that were generated since the piece before, and the text that they complete.

    Only the last has a `finish_reason`, "stop" or "length", and counts other than 0. `cached_tokens` are those of the
    prompt that were found in the KV cache.
    """

    text: str
    token_ids: list[int]
    finish_reason: str | None
    logprobs: list[TokenLogprob]
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int


class InferResult(Mapping[str, np.ndarray]):
    """The outputs of one request by name, with their `descriptors` and the `model` and `version` that ran."""

    def __init__(
        self,
        model: str,
        version: int,
        request_id: str,
        arrays: dict[str, np.ndarray],
        descriptors: dict[str, TensorDescriptor],
    ) -> None:
        self.model = model
        self.version = version
        self.request_id = request_id
        self.descriptors = descriptors
        self._arrays = arrays

    def __getitem__(self, name: str) -> np.ndarray:
        return self._arrays[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __repr__(self) -> str:
        outputs = ", ".join(f"{name}: {signature(descriptor)}" for name, descriptor in self.descriptors.items())
        return f"<InferResult of {self.model} version {self.version}: {outputs}>"
