"""Text to token ids, with `tokenizers` 0.2x or 1.x. Nothing is padded, whatever tokenizer.json says.

The library gives the tokens of each text, and they are cut and set among the special tokens here. So a query is
tokenised once for all its documents, and a long pair costs no more than its two texts.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from inferloom.errors import InvalidArgumentError
from inferloom_client.companions import TOKENIZER

_IS_COMPILED = hasattr(tokenizers.Tokenizer, "compile")
_PROBES = ("a", "b")


class Tokens(NamedTuple):
    """A sequence as the network takes it."""

    ids: np.ndarray
    type_ids: np.ndarray


class Template:
    """Where one text or two stand among the special tokens: `[CLS] A [SEP] B [SEP]`. Learnt from an example."""

    def __init__(self, example: Any, texts: Sequence[list[int]]) -> None:
        ids, types = example.ids, example.type_ids
        self._specials: list[tuple[list[int], list[int]]] = []
        self._types: list[int] = []
        end = 0
        for text in texts:
            places = (place for place in range(end, len(ids)) if ids[place : place + len(text)] == text)
            if not text or (start := next(places, None)) is None:
                raise ValueError("it is not clear where it puts its special tokens")
            self._specials.append((ids[end:start], types[end:start]))
            self._types.append(types[start])
            end = start + len(text)
        self._last = ids[end:], types[end:]
        self.special_count = len(ids) - sum(map(len, texts))

    def fill(self, texts: Sequence[list[int]]) -> Tokens:
        ids: list[int] = []
        types: list[int] = []
        for (special_ids, special_types), text, kind in zip(self._specials, texts, self._types, strict=True):
            ids += special_ids + text
            types += special_types + [kind] * len(text)
        return Tokens(np.array(ids + self._last[0], np.uint32), np.array(types + self._last[1], np.uint8))


class Tokeniser:
    """Thread-safe, and other threads run while it works."""

    def __init__(self, definition: str, lower_case: bool) -> None:
        try:
            self._library = _open(definition, lower_case)
            probes = self.split(_PROBES)
            single, pair = self._library.encode_batch([_PROBES[0], _PROBES])
            self.single, self.pair = Template(single, probes[:1]), Template(pair, probes)
        except BaseException as error:
            # Its errors have no class of their own, and a panic is not even an Exception.
            raise InvalidArgumentError(f"{TOKENIZER} is damaged: {str(error)[:300]}") from None
        self.vocabulary_size: int = self._library.get_vocab_size()

    def split(self, texts: Sequence[str]) -> list[list[int]]:
        """The tokens of each, with no special ones round them."""
        try:
            return [each.ids for each in self._library.encode_batch(list(texts), add_special_tokens=False)]
        except BaseException as error:
            raise InvalidArgumentError(f"a text cannot be tokenised: {str(error)[:300]}") from None


def shorten(texts: Sequence[list[int]], room: int, keep_end: bool) -> list[list[int]]:
    """One text or two, cut to `room` tokens in all. The longer gives way first, as in transformers."""
    if len(texts) == 1:
        lengths = [room]
    else:
        shorter = min(*map(len, texts), room // 2)
        lengths = [shorter, room - shorter] if len(texts[0]) <= len(texts[1]) else [room - shorter, shorter]
    pairs = zip(texts, lengths, strict=True)
    return [text[max(len(text) - length, 0) :] if keep_end else text[:length] for text, length in pairs]


def _open(definition: str, lower_case: bool) -> Any:
    tokenizer: Any = tokenizers.Tokenizer.from_str(definition)
    if lower_case:
        steps = [tokenizers.normalizers.Lowercase(), tokenizer.normalizer]
        tokenizer.normalizer = tokenizers.normalizers.Sequence([step for step in steps if step is not None])
    if not _IS_COMPILED:
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer
    # The cores are the networks'.
    tokenizers.set_max_threads(1)
    tokenizer.padding = tokenizer.truncation = None
    return tokenizer.compile()
