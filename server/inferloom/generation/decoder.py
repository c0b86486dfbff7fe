"""What generation needs of a network, and which of its tensors play which part."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from inferloom.errors import Error, UnsupportedError
from inferloom.generation.scheduler import Chunking
from inferloom.generation.streams import Stream
from inferloom_client.descriptors import Description, TensorDescriptor

IDS, MASK, POSITIONS, USES_CACHE = "input_ids", "attention_mask", "position_ids", "use_cache_branch"
_CACHE_POSITIONS, _KINDS, _KEPT = "cache_position", "token_type_ids", ("num_logits_to_keep", "logits_to_keep")
_KNOWN = (IDS, MASK, POSITIONS, USES_CACHE, _CACHE_POSITIONS, _KINDS, *_KEPT)


class NotADecoderError(UnsupportedError):
    pass


class Decoder(ABC):
    """One thread at a time may `step`."""

    chunking: Chunking
    page_bytes: int
    vocabulary_size: int
    # Why its cache is not paged, if it is not.
    reason = ""

    @abstractmethod
    def new_page(self) -> Any:
        """Raises MemoryError if there is no room."""

    @abstractmethod
    def step(self, work: Sequence[tuple[Stream, int]]) -> list[np.ndarray | Error]:
        """Computes each stream's next so many tokens, all in one batch. Gives the last one's logits, in float32."""


class Roles:
    """Raises NotADecoderError, with the reason, unless it has tokens, logits, and pasts with their presents."""

    def __init__(self, description: Description) -> None:
        inputs = {each.tensor_name: each for each in description.inputs if not each.optional}
        self.given = {name: each for name, each in inputs.items() if name in _KNOWN}
        pasts = [each for name, each in inputs.items() if name not in _KNOWN]
        if IDS not in self.given or not pasts:
            raise NotADecoderError(f"it does not take {IDS} and past keys and values")
        outputs = {each.tensor_name: each for each in description.outputs}
        if (logits := outputs.pop("logits", None)) is None:
            raise NotADecoderError("it has no output named logits")
        self.logits = logits.tensor_name
        by_name = {_stem(name): each for name, each in outputs.items()}
        presents = [by_name.get(_stem(past.tensor_name)) for past in pasts]
        # For each past input: the output that it takes next, and its value before the first token.
        self.presents: dict[str, str] = {}
        self.empty: dict[str, np.ndarray] = {}
        for past, present in zip(pasts, list(outputs.values()) if None in presents else presents, strict=False):
            if present and (len(pasts) == len(outputs) or None not in presents):
                self.presents[past.tensor_name], self.empty[past.tensor_name] = (
                    present.tensor_name,
                    self._empty(past, present),
                )
        if len(self.presents) < len(pasts):
            raise NotADecoderError(f"no output gives the next value of {pasts[presents.index(None)].tensor_name!r}")

    def feeds(self, stream: Stream, count: int) -> dict[str, np.ndarray]:
        """All but the past."""
        first, end = stream.computed, stream.computed + count
        feeds = {}
        for name, each in self.given.items():
            if name == IDS:
                feeds[name] = np.array([stream.tokens[first:end]], each.data_type)
            elif name in (MASK, _KINDS):
                feeds[name] = np.full((1, end if name == MASK else count), name == MASK, each.data_type)
            elif name in (POSITIONS, _CACHE_POSITIONS):
                feeds[name] = np.arange(first, end, dtype=each.data_type).reshape((1, count)[name != POSITIONS :])
            else:
                feeds[name] = np.full([1] * len(each.user_shape or ()), name != USES_CACHE or first > 0, each.data_type)
        return feeds

    def _empty(self, past: TensorDescriptor, present: TensorDescriptor) -> np.ndarray:
        if past.user_shape is None:
            raise NotADecoderError(f"the rank of {past.tensor_name!r} is not known")
        later = present.user_shape if len(present.user_shape or ()) == len(past.user_shape) else None
        shape = [max(sizes) for sizes in zip(past.user_shape, later or past.user_shape, strict=True)]
        free = [axis for axis, size in enumerate(shape) if size < 0]
        if len(free) > 2:
            raise NotADecoderError(f"it is not clear which axis of {past.tensor_name!r} counts tokens")
        # Of two free axes, the first is the batch's.
        is_batch = len(free) == 2 or (free and past.dim_names[free[0]] == self.given[IDS].dim_names[0])
        return np.zeros(
            [size if size >= 0 else int(bool(is_batch) and axis == free[0]) for axis, size in enumerate(shape)],
            past.data_type,
        )


def _stem(name: str) -> str:
    """`past_key_values.0.key` and `present.0.key` have the same."""
    return re.sub(r"past|present|key_values|[^a-z0-9]", "", name.lower())
