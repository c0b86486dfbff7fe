"""What the operator says about a model's text task."""

from dataclasses import dataclass

TASKS = ("embed", "rerank", "classify", "generate")
POOLINGS = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")


@dataclass(frozen=True)
class TextSettings:
    """What is None follows from the model's files."""

    max_texts: int = 2048
    max_text_bytes: int = 1 << 20
    # The fields of a generator's `Limits`, whose defaults hold for those that are None.
    max_generations: int | None = None
    token_budget: int | None = None
    max_cache_tokens: int | None = None
    # One of TASKS, or "none".
    task: str | None = None
    pooling: str | None = None
    normalize: bool | None = None
    # In tokens, the special ones included. For a decoder, its context.
    max_length: int | None = None
