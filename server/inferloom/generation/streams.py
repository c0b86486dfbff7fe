"""One text being generated."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from inferloom.backends.base import Cancellation
from inferloom.errors import Error


@dataclass(eq=False)
class Page:
    """Room for the keys and values of some tokens, in every layer."""

    # The decoder's own.
    memory: Any
    users: int = 1
    # Once it is full: a digest of its tokens and of all those before them.
    digest: bytes | None = None


class Reader(Protocol):
    """Both are called on the generator's thread, between steps, so they must be quick."""

    def choose(self, logits: np.ndarray) -> int | None:
        """The token to go on with, or None to end. It is called once for each token, and may change the float32 row."""

    def end(self, error: Error | None) -> None:
        """Called once, last of all, when the stream's pages have been given back."""


class Stream:
    """Only the generator's thread changes it, but for `cancellation` and `is_paused`."""

    def __init__(self, prompt: Sequence[int], reader: Reader, priority: int = 0, deadline: float = math.inf) -> None:
        # A higher priority goes first. The deadline is on the monotonic clock.
        self.reader, self.priority, self.deadline = reader, priority, deadline
        self.tokens, self.prompt_length = list(prompt), len(prompt)
        self.cancellation, self.is_paused = Cancellation(), False
        self.arrival = 0
        # How many of its tokens have their keys and values, and how many of the prompt's were found in the cache.
        self.computed = self.reused = 0
        self.was_preempted = False
        self.pages: list[Page] = []
        # The digests of its first full pages, as far as they have been needed.
        self.digests: list[bytes] = []
        # What a decoder keeps for it outside the pages.
        self.state: Any = None

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def rank(self) -> tuple[int, int]:
        """The lowest is served first, and preempted last."""
        return -self.priority, self.arrival
