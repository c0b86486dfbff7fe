"""Finds out whether a network is a decoder, and the fastest way to run it that gives its own logits."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from inferloom.backends.base import Progress
from inferloom.errors import DeviceError, Error, UnsupportedError
from inferloom.generation.decoder import Decoder, NotADecoderError, Roles
from inferloom.generation.paged import PagedDecoder
from inferloom.generation.plain import PlainDecoder
from inferloom.generation.scheduler import Chunking
from inferloom.generation.streams import Page, Stream
from inferloom.ops.caches import PAGE_TOKENS
from inferloom.runtime import Engine

_PROBE = (7, 2, 5, 3, 6)
# Of the largest logit. The two plans round alike but for attention, whose errors 8-bit activations can magnify.
_TOLERANCE = 0.05


def is_decoder(engine: Engine) -> bool:
    """Whether it has the tensors of one."""
    try:
        Roles(engine.describe())
    except NotADecoderError:
        return False
    return True


def find_decoder(engine: Engine, progress: Progress) -> Decoder:
    """Blocks. Raises NotADecoderError with the reason."""
    roles = Roles(engine.describe())
    plain = PlainDecoder(engine, roles)
    try:
        expected, stream = _probe(plain, [3, 1, 1])
    except Error as error:
        raise error if _is_fatal(error) else NotADecoderError(f"it fails on a few tokens: {error}") from None
    plain.vocabulary_size = len(expected[0])
    plain.page_bytes = sum(tensor.nbytes for tensor in stream.state.values()) * PAGE_TOKENS // len(_PROBE)
    try:
        paged = PagedDecoder(engine, roles, progress)
        found, _ = _probe(paged, [3, 1, 1])
        if found.shape != expected.shape or not np.abs(found - expected).max() <= _TOLERANCE * np.abs(expected).max():
            raise UnsupportedError("its attention is not causal")
        if not np.array_equal(_probe(paged, [1, 4])[0][-1], found[-1]):
            paged.chunking = Chunking.BY_PAGE
    except Error as error:
        if _is_fatal(error):
            raise
        plain.reason = str(error) or "its shapes follow from its data"
        return plain
    paged.vocabulary_size = plain.vocabulary_size
    return paged


def _probe(decoder: Decoder, chunks: Sequence[int]) -> tuple[np.ndarray, Stream]:
    no_reader: Any = None
    stream, rows = Stream(_PROBE, no_reader), []
    stream.pages = [Page(decoder.new_page())]
    for count in chunks:
        (logits,) = decoder.step([(stream, count)])
        if isinstance(logits, Error):
            raise logits
        rows.append(logits)
        stream.computed += count
    return np.stack(rows), stream


def _is_fatal(error: Error) -> bool:
    return isinstance(error, DeviceError) or error.status == "CANCELLED"
