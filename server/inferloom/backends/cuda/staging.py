"""Moves arrays between the host and an arena, through pinned memory that mirrors the arena.

One core copies several times more slowly than the bus does, so large batches are copied in pieces on a few threads, and
each piece of the inputs is on its way while later ones are copied.
"""

import bisect
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np

from inferloom.backends.cuda.device import Stream

_PIECE_BYTES = 2 * 2**20
_BYTE = np.dtype(np.uint8)
_copiers = ThreadPoolExecutor(4, "inferloom-copy")


def upload(
    stream: Stream, arena: int, mirror: np.ndarray, arrays: Sequence[np.ndarray], offsets: Sequence[int]
) -> None:
    """Start to upload all of `mirror`, with the arrays at their offsets."""
    sources = _bytes(arrays)

    def move(start: int, end: int) -> None:
        for offset, own in _between(sources, offsets, start, end):
            mirror[offset : offset + own.size] = own
        stream.upload(arena + start, mirror[start:end])

    _in_pieces(move, 0, mirror.size)


def collect(mirror: np.ndarray, arrays: Sequence[np.ndarray], offsets: Sequence[int]) -> None:
    """Fill dense arrays from `mirror`, which ends with them."""
    targets = _bytes(arrays)

    def move(start: int, end: int) -> None:
        for offset, own in _between(targets, offsets, start, end):
            own[...] = mirror[offset : offset + own.size]

    _in_pieces(move, offsets[0] if offsets else mirror.size, mirror.size)


def _in_pieces(move: Callable[[int, int], None], start: int, end: int) -> None:
    if end - start <= 2 * _PIECE_BYTES:
        return move(start, end)
    pieces = [_copiers.submit(move, at, min(at + _PIECE_BYTES, end)) for at in range(start, end, _PIECE_BYTES)]
    # None may still be at work when a failure hands the memory to another run.
    wait(pieces)
    for piece in pieces:
        piece.result()


def _between(arrays: list[np.ndarray], offsets: Sequence[int], start: int, end: int) -> list[tuple[int, np.ndarray]]:
    """The parts of the arrays that lie from `start` to `end`, each with its offset. Only the outer two can be cut."""
    touched = slice(max(bisect.bisect(offsets, start) - 1, 0), bisect.bisect_left(offsets, end))
    parts = list(zip(offsets[touched], arrays[touched], strict=True))
    for side in (0, -1) if parts else ():
        offset, array = parts[side]
        parts[side] = (low := max(start, offset)), array[low - offset : end - offset]
    return parts


def _bytes(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """An array that is not dense is copied."""
    return [array.ravel().view(_BYTE) for array in arrays]
