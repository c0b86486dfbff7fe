"""Text to token ids and back, with `tokenizers` 0.2x or 1.x. Nothing is padded, whatever tokenizer.json says.

The library gives the tokens of each text, and they are cut and set among the special tokens here. So a query is
tokenised once for all its documents, and a long pair costs no more than its two texts.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from inferloom.errors import InvalidArgumentError
from inferloom_client.companions import TOKENIZER

_PROBES = ("a", "b")
_NONE = np.zeros(0, np.uint32)


class Template(NamedTuple):
    """Where one text or two stand among the special tokens: `[CLS] A [SEP] B [SEP]`."""

    # The ids before each text and after the last, their type ids, and each text's type id.
    specials: Sequence[np.ndarray]
    special_types: Sequence[np.ndarray]
    text_types: Sequence[int]

    @classmethod
    def learn(cls, example: Any, texts: Sequence[np.ndarray]) -> "Template":
        """`example` is the library's encoding of `texts`."""
        ids, types = (np.array(each, np.uint32) for each in (example.ids, example.type_ids))
        cuts = [0]
        for text in texts:
            places = (at for at in range(cuts[-1], len(ids)) if np.array_equal(ids[at : at + len(text)], text))
            if not len(text) or (start := next(places, None)) is None:
                raise ValueError("it is not clear where it puts its special tokens")
            cuts += start, start + len(text)
        return cls(np.split(ids, cuts[1:])[::2], np.split(types, cuts[1:])[::2], types[cuts[1::2]].tolist())

    @property
    def special_count(self) -> int:
        return sum(map(len, self.specials))


# For token ids that are taken as they are.
BARE = Template([_NONE, _NONE], [_NONE, _NONE], [0])


class Tokens(NamedTuple):
    """A sequence, not yet joined, so that one query is held once for all its documents."""

    template: Template
    texts: Sequence[np.ndarray]

    @property
    def length(self) -> int:
        return self.template.special_count + sum(map(len, self.texts))

    def ids(self) -> np.ndarray:
        return _interleave(self.template.specials, self.texts)

    def type_ids(self) -> np.ndarray:
        template = self.template
        return _interleave(template.special_types, [*map(np.full_like, self.texts, template.text_types)])

    def shortened(self, length: int, keep_end: bool) -> "Tokens":
        """Of two texts the longer gives way first, as in transformers."""
        texts, lengths = self.texts, [room := length - self.template.special_count]
        if len(texts) == 2:
            shorter = min(*map(len, texts), room // 2)
            lengths = [shorter, room - shorter] if len(texts[0]) <= len(texts[1]) else [room - shorter, shorter]
        pairs = zip(texts, lengths, strict=True)
        return self._replace(
            texts=[text[max(len(text) - most, 0) :] if keep_end else text[:most] for text, most in pairs]
        )


class Vocabulary:
    """Thread-safe, and other threads run while it works."""

    def __init__(self, definition: str, lower_case: bool = False) -> None:
        with _reading():
            self._library = _open(definition, lower_case)
            # Tokens to stand before others, which then decode as they would inside a text.
            self.some_word = self.encode(_PROBES[0])
            self._word_length = len(self.decode(self.some_word))
            library = self._library
            added = library.added_tokens if hasattr(library, "added_tokens") else library.get_added_tokens_decoder()
            self._special = {id for id, token in added.items() if token.special}
        self.vocabulary_size: int = self._library.get_vocab_size()

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        try:
            # Before 1.0, only a batch lets other threads run.
            return self._library.encode_batch([text], add_special_tokens=add_special_tokens)[0].ids
        except BaseException as error:
            raise InvalidArgumentError(f"a text cannot be tokenised: {str(error)[:300]}") from None

    def find(self, token: str) -> int | None:
        return self._library.token_to_id(token)

    def has_text(self, id: int) -> bool:
        """A special token has none, and nor has an id with which a network pads its vocabulary."""
        return id not in self._special and self._library.id_to_token(id) is not None

    def decode(self, ids: list[int]) -> str:
        return self._library.decode(ids, skip_special_tokens=False)

    def spell(self, id: int) -> str:
        """One token, even a special one, as it reads inside a text."""
        if not self.has_text(id):
            return self._library.id_to_token(id) or ""
        return self.decode([*self.some_word, id])[self._word_length :]


class Tokeniser(Vocabulary):
    """For an encoder, which takes one text or a pair."""

    def __init__(self, definition: str, lower_case: bool) -> None:
        super().__init__(definition, lower_case)
        with _reading():
            probes = [*map(self.split, _PROBES)]
            single, pair = self._library.encode_batch([_PROBES[0], _PROBES])
            self.single, self.pair = Template.learn(single, probes[:1]), Template.learn(pair, probes)

    def split(self, text: str) -> np.ndarray:
        """Its tokens, with no special ones round them."""
        return np.array(self.encode(text), np.uint32)


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        # The library's errors have no class of their own, and a panic is not even an Exception.
        raise InvalidArgumentError(f"{TOKENIZER} is damaged: {str(error)[:300]}") from None


def _interleave(outer: Sequence[np.ndarray], inner: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([*(part for pair in zip(outer, inner, strict=False) for part in pair), outer[-1]])


def _open(definition: str, lower_case: bool) -> Any:
    import tokenizers  # most servers never need it

    tokenizer: Any = tokenizers.Tokenizer.from_str(definition)
    if lower_case:
        steps = [tokenizers.normalizers.Lowercase(), tokenizer.normalizer]
        tokenizer.normalizer = tokenizers.normalizers.Sequence([step for step in steps if step is not None])
    if not hasattr(tokenizer, "compile"):
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer
    # The cores are the networks'.
    tokenizers.set_max_threads(1)
    tokenizer.padding = tokenizer.truncation = None
    return tokenizer.compile()
