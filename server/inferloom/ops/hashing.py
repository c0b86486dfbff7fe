"""The 32-bit MurmurHash3 of each element's bytes, which scikit-learn's FeatureHasher uses."""

import struct
from collections.abc import Iterable
from typing import Any

import numpy as np

from inferloom.graph.facts import Fact
from inferloom.ops.base import INTERNAL, Call, define

_WORD = 2**32 - 1
# Fewer keys of one length than this are hashed faster one by one.
_MANY = 16


def _rotated(word: Any, bits: int) -> Any:
    return (word << bits | word >> 32 - bits) & _WORD


def _murmur(words: Iterable[Any], length: int, state: Any) -> Any:
    """Each word is an int, or an array with one for each key. Zeros fill up the last."""
    for number, word in enumerate(words):
        state = state ^ _rotated(word * 0xCC9E2D51 & _WORD, 15) * 0x1B873593 & _WORD
        if number < length // 4:
            state = _rotated(state, 13) * 5 + 0xE6546B64 & _WORD
    state = state ^ length
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        state = (state ^ state >> shift) * factor & _WORD
    return state


def _hashes(call: Call, x: np.ndarray) -> np.ndarray:
    flat, seed = x.ravel(), call["seed"] & _WORD
    keys = [*map(str.encode, flat.tolist())] if x.dtype.hasobject else flat.view(f"V{x.itemsize}").tolist()
    hashes, lengths = np.empty(x.size, np.uint32), np.fromiter(map(len, keys), np.int64, x.size)
    for length in set(lengths.tolist()):
        places = (lengths == length).nonzero()[0]
        filler, count = bytes(-length % 4), -(-length // 4)
        if len(places) < _MANY:
            for place in places.tolist():
                hashes[place] = _murmur(struct.unpack(f"<{count}I", keys[place] + filler), length, seed)
        else:
            words = np.frombuffer(filler.join(map(keys.__getitem__, places.tolist())) + filler, "<u4")
            hashes[places] = _murmur(words.reshape(len(places), count).T, length, seed)
    return hashes.view(_type(call)).reshape(x.shape)


def _type(call: Call) -> np.dtype:
    return np.dtype(np.uint32 if call["positive"] else np.int32)


define(f"{INTERNAL}.Hash", _hashes, lambda call, x: x.shape, facts=lambda call, x: [Fact(_type(call), x.shape)])
