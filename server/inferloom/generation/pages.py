"""The pages of the KV cache: allocated as streams need them, and kept for a while when they hold a prefix.

A full page never changes, so streams that begin alike share it. All the pools of a process together take at most half
the memory budget, and pages that no stream uses at most half of that.
"""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np

from inferloom.budget import LEDGER
from inferloom.generation.streams import Page, Stream
from inferloom.ops.caches import PAGE_TOKENS

_lock = threading.RLock()
# The pages of every pool that hold a prefix which no stream uses, the least recently used first.
_idle: OrderedDict[Page, "PagePool"] = OrderedDict()


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class PagePool:
    """`allocate` gives a page's memory, or raises MemoryError. `most_tokens` bounds the pool, if it is not 0."""

    def __init__(self, page_bytes: int, allocate: Callable[[], Any], most_tokens: int = 0) -> None:
        self.page_bytes, self._allocate, self._most_pages = page_bytes, allocate, pages_for(most_tokens)
        self._prefixes: dict[bytes, Page] = {}
        # Pages that some stream uses, and those that are only kept.
        self.used = self.cached = 0

    @property
    def capacity(self) -> int:
        """In pages."""
        budgeted = LEDGER.budget // 2 // max(self.page_bytes, 1)
        return min(self._most_pages or budgeted, budgeted)

    def grow(self, stream: Stream) -> bool:
        """Whether the stream now has pages for all its tokens. If not, it keeps those that it got."""
        with _lock:
            while len(stream.pages) * PAGE_TOKENS < len(stream.tokens):
                if (page := self._take()) is None:
                    return False
                stream.pages.append(page)
        return True

    def reuse(self, stream: Stream, reusable: int) -> int:
        """Skips what the cache has of the first `reusable` tokens, in whole pages. Gives the tokens skipped."""
        before = stream.computed
        with _lock:
            for number in range(stream.computed // PAGE_TOKENS, reusable // PAGE_TOKENS):
                if (page := self._prefixes.get(_digest(stream, number))) is None:
                    break
                if not page.users:
                    del _idle[page]
                    self.cached, self.used = self.cached - 1, self.used + 1
                page.users += 1
                replaced, stream.pages[number : number + 1] = stream.pages[number : number + 1], [page]
                self._release(replaced)
                stream.computed = (number + 1) * PAGE_TOKENS
        return stream.computed - before

    def publish(self, stream: Stream, first: int, end: int) -> None:
        """Offers the pages that were filled by computing these tokens."""
        with _lock:
            for number in range(first // PAGE_TOKENS, end // PAGE_TOKENS):
                page, digest = stream.pages[number], _digest(stream, number)
                if self._prefixes.setdefault(digest, page) is page:
                    page.digest = digest

    def release(self, stream: Stream) -> None:
        with _lock:
            pages, stream.pages, stream.computed, stream.state = stream.pages, [], 0, None
            self._release(pages)
            while _idle and sum(pool.cached * pool.page_bytes for pool in set(_idle.values())) > LEDGER.budget // 4:
                _evict(next(iter(_idle)))

    def close(self) -> None:
        """Drops the prefixes."""
        with _lock:
            for page in [page for page, pool in _idle.items() if pool is self]:
                _evict(page)

    def _release(self, pages: list[Page]) -> None:
        # The last first, since a page is of no use without those before it.
        for page in reversed(pages):
            page.users -= 1
            if not page.users:
                self.used -= 1
                if page.digest:
                    _idle[page] = self
                    self.cached += 1
                else:
                    self._free(page)

    def _take(self) -> Page | None:
        while True:
            is_full = self.used + self.cached >= self.capacity
            if not is_full and (page := self._new()):
                self.used += 1
                return page
            if (oldest := next((page for page, pool in _idle.items() if pool is self or not is_full), None)) is None:
                return None
            _evict(oldest)

    def _new(self) -> Page | None:
        if LEDGER.held["kv_cache"] + self.page_bytes > LEDGER.budget // 2 or not LEDGER.take(
            "kv_cache", self.page_bytes
        ):
            return None
        try:
            return Page(self._allocate())
        except MemoryError:
            LEDGER.give_back("kv_cache", self.page_bytes)
            return None

    def _free(self, page: Page) -> None:
        page.memory = None
        LEDGER.give_back("kv_cache", self.page_bytes)


def _evict(page: Page) -> None:
    pool = _idle.pop(page)
    pool.cached -= 1
    del pool._prefixes[page.digest or b""]
    pool._free(page)


def _digest(stream: Stream, number: int) -> bytes:
    while (known := len(stream.digests)) <= number:
        tokens = np.array(stream.tokens[known * PAGE_TOKENS :][:PAGE_TOKENS], np.int64)
        stream.digests.append(hashlib.sha256(b"".join([*stream.digests[-1:], tokens.tobytes()])).digest())
    return stream.digests[number]
