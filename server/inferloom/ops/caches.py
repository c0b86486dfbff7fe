"""Operators on the KV caches of decoders."""

from typing import Any

import numpy as np

from inferloom.graph import sizes
from inferloom.graph.facts import Fact
from inferloom.graph.sizes import Shape
from inferloom.ops.base import INTERNAL, Call, Tensor, define

BAD_CACHE_START = "new keys cannot start at {} in a cache of {} tokens"
PAGE_TOKENS = 64
# The distance of a page is a multiple of this.
PAGE_UNIT_BYTES = 16


def _updated_shape(call: Call, past: Tensor, new: Tensor, starts: Tensor, total: Tensor) -> Shape:
    problem = "a cache of shape {} does not fit new keys of shape {}", past.shape, new.shape
    call.same(past.shape[:2] + past.shape[3:], new.shape[:2] + new.shape[3:], *problem)
    return (*new.shape[:2], sizes.maximum(call.sizes(total)[0], past.shape[2]), new.shape[3])


def _updated(call: Call, past: np.ndarray, new: np.ndarray, starts: np.ndarray, total: np.ndarray) -> np.ndarray:
    """For each row: the past before its start, the new tokens, and zeros up to `total` or the past's end."""
    shape: Any = _updated_shape(call, past, new, starts, total)
    present = np.zeros(shape, new.dtype)
    for row, start in enumerate(starts.tolist()):
        if not 0 <= start <= min(past.shape[2], present.shape[2] - new.shape[2]):
            raise ValueError(BAD_CACHE_START.format(start, past.shape[2]))
        present[row, :, :start] = past[row, :, :start]
        present[row, :, start : start + new.shape[2]] = new[row]
    return present


define(f"{INTERNAL}.CacheUpdate", _updated, _updated_shape, facts=lambda call, past, new, *others: [Fact(new.dtype)])
# Its inputs are those of Attention, with only the new keys and values, and then: the cache, the distances of a stream's
# pages from that, and the number of tokens in them. In a page, keys and values are each [head, token, channel].
define(
    f"{INTERNAL}.PagedAttention",
    lambda call, *inputs: None,
    lambda call, q, k, v, *others: (*q.shape[:-1], v.shape[-1]),
    refusal="paged attention has only compiled kernels",
)
