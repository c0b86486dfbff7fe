"""Moves arrays between the host and an arena, through pinned memory that mirrors the arena.

One core copies several times more slowly than the bus does, so large batches are copied in pieces on a few threads, and
each piece of the inputs is on its way while later ones are copied.
"""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from types import EllipsisType
from typing import NamedTuple

import numpy as np

from inferloom.backends.cuda.device import Stream
from inferloom.cgroup import usable_cores

_PIECE_BYTES = 2 * 2**20
_MOST_THREADS = 4
_copiers = ThreadPoolExecutor(_MOST_THREADS, "inferloom-copy")


class _Piece(NamedTuple):
    start: int
    # Each is a place in the mirror, the number of its array, and which of that array's bytes it holds.
    parts: list[tuple[np.ndarray, int, slice | EllipsisType]]


class Transfer:
    """The bytes of `mirror` from `start` on, in which arrays with the types and shapes of `arrays` lie at `offsets`.

    It may be used again and again. Its views are made beforehand, since threads take turns at the Python that they run.
    """

    def __init__(self, mirror: np.ndarray, start: int, arrays: Sequence[np.ndarray], offsets: Sequence[int]) -> None:
        most = _PIECE_BYTES if mirror.size - start > 2 * _PIECE_BYTES else 2 * _PIECE_BYTES + 1
        self._mirror, self._pieces = mirror, [_Piece(start, [])]
        self._cut = [number for number, array in enumerate(arrays) if array.nbytes > most]

        def add(offset: int, place: np.ndarray, number: int, part: slice | EllipsisType) -> None:
            if offset - self._pieces[-1].start >= most:
                self._pieces.append(_Piece(offset, []))
            self._pieces[-1].parts.append((place, number, part))

        for number, (array, offset) in enumerate(zip(arrays, offsets, strict=True)):
            if array.nbytes <= most:
                add(offset, np.ndarray(array.shape, array.dtype, mirror, offset), number, ...)
            else:
                whole = mirror[offset : offset + array.nbytes]
                for at in range(0, whole.size, most):
                    add(offset + at, whole[at : at + most], number, slice(at, at + most))
        self._ends = [*(piece.start for piece in self._pieces[1:]), mirror.size]

    def upload(self, stream: Stream, arena: int, arrays: Sequence[np.ndarray]) -> None:
        """Start to upload all of its bytes, with the arrays in their places."""
        sources = self._cuttable(arrays)

        def move(piece: _Piece, end: int) -> None:
            for place, number, part in piece.parts:
                place[...] = sources[number][part]
            stream.upload(arena + piece.start, self._mirror[piece.start : end])

        self._for_each_piece(move)

    def collect(self, arrays: Sequence[np.ndarray]) -> None:
        """Fill dense arrays from their places."""
        targets = self._cuttable(arrays)

        def move(piece: _Piece, end: int) -> None:
            for place, number, part in piece.parts:
                targets[number][part] = place

        self._for_each_piece(move)

    def _cuttable(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """A large array that is not dense is copied."""
        found = list(arrays)
        for number in self._cut:
            found[number] = found[number].ravel().view(np.uint8)
        return found

    def _for_each_piece(self, move: Callable[[_Piece, int], None]) -> None:
        if len(self._pieces) == 1:
            return move(self._pieces[0], self._ends[0])
        left = iter([*zip(self._pieces, self._ends, strict=True)])

        def take_turns() -> None:
            for piece, end in left:
                move(piece, end)

        helpers = [_copiers.submit(take_turns) for _ in range(min(_threads(), len(self._pieces)) - 1)]
        try:
            take_turns()
        finally:
            # None may still be at work when a failure hands the memory to another run.
            wait(helpers := [each for each in helpers if not each.cancel()])
        for each in helpers:
            each.result()


@functools.cache
def _threads() -> int:
    """Those that copy one batch, with the one that runs it."""
    return min(usable_cores(), _MOST_THREADS)
