"""Holds generated text to a JSON schema, with llguidance."""

import threading
from collections.abc import Collection
from typing import Any

import llguidance
import numpy as np

from inferloom.errors import InvalidArgumentError

# A model that may add white space often adds nothing else, so there is one layout.
_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LONGEST_REASON = 500


class Constraint:
    """The place of one stream in its schema."""

    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher
        self._check()

    def allowed(self, vocabulary_size: int) -> np.ndarray:
        """Which tokens may come next."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, count=vocabulary_size, bitorder="little").view(np.bool_)

    def advance(self, token: int) -> bool:
        """Whether the JSON is complete."""
        self._matcher.consume_token(token)
        self._check()
        return self._matcher.is_stopped()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise _unusable(self._matcher.get_error())


class Schemas:
    """Thread-safe. The tables of a vocabulary are large, and are made for the first schema."""

    def __init__(self, definition: str, vocabulary_size: int, end_ids: Collection[int]) -> None:
        self._definition, self._size, self._end_ids = definition, vocabulary_size, sorted(end_ids)
        self._lock = threading.Lock()
        self._tokenizer: llguidance.LLTokenizer | None = None

    def compile(self, schema: str) -> Constraint:
        """Blocks."""
        try:
            grammar = llguidance.LLMatcher.grammar_from_json_schema(schema, overrides=_LAYOUT)
            with self._lock:
                if self._tokenizer is None:
                    self._tokenizer = llguidance.LLTokenizer(self._definition, self._size, self._end_ids or None)
        except ValueError as error:
            raise _unusable(str(error)) from None
        limits = llguidance.LLParserLimits(verbose_errors=False)
        return Constraint(llguidance.LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits))


def _unusable(reason: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"the JSON schema cannot be followed: {reason[:_LONGEST_REASON]}")
