"""Moves arrays between the host and an arena, through pinned memory that mirrors the arena.

One core copies several times more slowly than the bus does, so large batches are copied in pieces on a few threads, and
each piece of the inputs is on its way while later ones are copied.
"""

import bisect
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np

from inferloom.backends.cuda.device import Stream

_PIECE_BYTES = 2 * 2**20
_copiers = ThreadPoolExecutor(4, "inferloom-copy")


def upload(
    stream: Stream, arena: int, mirror: np.ndarray, arrays: Sequence[np.ndarray], offsets: Sequence[int]
) -> None:
    """Start to upload all of `mirror`, with the arrays at their offsets."""
    sources = [_bytes(np.ascontiguousarray(array)) for array in arrays]

    def move(start: int, end: int) -> None:
        for pinned, own in _overlaps(mirror, sources, offsets, start, end):
            pinned[:] = own
        stream.upload(arena + start, mirror[start:end])

    _in_pieces(move, 0, mirror.size)


def collect(mirror: np.ndarray, arrays: Sequence[np.ndarray], offsets: Sequence[int]) -> None:
    """Fill dense arrays from `mirror`, which ends with them."""
    targets = [_bytes(array) for array in arrays]

    def move(start: int, end: int) -> None:
        for pinned, own in _overlaps(mirror, targets, offsets, start, end):
            own[:] = pinned

    _in_pieces(move, offsets[0] if offsets else mirror.size, mirror.size)


def _in_pieces(move: Callable[[int, int], None], start: int, end: int) -> None:
    if end - start <= 2 * _PIECE_BYTES:
        return move(start, end)
    pieces = [_copiers.submit(move, at, min(at + _PIECE_BYTES, end)) for at in range(start, end, _PIECE_BYTES)]
    # None may still be at work when a failure hands the memory to another run.
    wait(pieces)
    for piece in pieces:
        piece.result()


def _overlaps(
    mirror: np.ndarray, arrays: Sequence[np.ndarray], offsets: Sequence[int], start: int, end: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The same bytes in the mirror and in an array, for each array that has some from `start` to `end`."""
    for number in range(max(bisect.bisect(offsets, start) - 1, 0), bisect.bisect_left(offsets, end)):
        array, offset = arrays[number], offsets[number]
        low, high = max(start, offset), min(end, offset + array.size)
        if low < high:
            yield mirror[low:high], array[low - offset : high - offset]


def _bytes(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)
