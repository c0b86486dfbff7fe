"""Continuous batching: which streams compute how many tokens in the next step. It knows no model and no clock.

Every running stream gets its next token, and prompts share what is left of the step's token budget. When pages run out,
the last stream in rank is preempted: it gives its pages back, and computes its tokens again when there is room.
"""

import enum
import itertools
from dataclasses import dataclass

from inferloom.errors import CancelledError, DeadlineExceededError, Error, ResourceExhaustedError
from inferloom.generation.pages import PagePool, pages_for
from inferloom.generation.streams import Stream
from inferloom.ops.caches import PAGE_TOKENS


class Chunking(enum.Enum):
    """How a stream's tokens may be cut into steps without changing a bit of its logits."""

    ANYWHERE = enum.auto()
    # The prompt page by page, and then one token at a time: for a network that scales all its new tokens together.
    BY_PAGE = enum.auto()
    # The prompt at once, and then one token at a time. Nothing is reused.
    WHOLE = enum.auto()


@dataclass(frozen=True)
class Limits:
    max_streams: int = 64
    # The tokens of a step while some stream waits for its next one. Steps of prompts alone are four times as long.
    token_budget: int = 96
    # 0 leaves the cache's size to the memory budget.
    max_cache_tokens: int = 0


@dataclass
class Counts:
    """Totals, which any thread may read."""

    steps: int = 0
    # Tokens that went through the network, and tokens that were found in the cache instead.
    computed_tokens: int = 0
    reused_tokens: int = 0
    preemptions: int = 0


class Scheduler:
    def __init__(self, pool: PagePool, chunking: Chunking, limits: Limits) -> None:
        self.pool, self._chunking, self._limits = pool, chunking, limits
        self.waiting: list[Stream] = []
        self.running: list[Stream] = []
        self.counts = Counts()
        self._arrivals = itertools.count()

    def add(self, stream: Stream) -> None:
        stream.arrival = next(self._arrivals)
        self.waiting.append(stream)

    def end(self, stream: Stream, error: Error | None = None) -> None:
        (self.running if stream in self.running else self.waiting).remove(stream)
        self.pool.release(stream)
        stream.reader.end(error)

    def plan(self, now: float) -> list[tuple[Stream, int]]:
        """The streams of the next step, each with its number of tokens. They all have their pages."""
        for stream in (*self.running, *self.waiting):
            if stream.cancellation.is_cancelled:
                self.end(stream, CancelledError("the request was cancelled"))
            elif now >= stream.deadline:
                self.end(stream, DeadlineExceededError("the deadline passed while text was being generated"))
        for stream in sorted(self.running, key=lambda each: each.rank):
            if stream in self.running and not stream.is_paused:
                self._keep_running(stream)
        for stream in sorted(self.waiting, key=lambda each: each.rank):
            if not stream.is_paused and not self._start(stream):
                break
        return self._share([stream for stream in self.running if not stream.is_paused])

    def advance(self, stream: Stream, count: int) -> None:
        """After a step that succeeded."""
        first, stream.computed = stream.computed, stream.computed + count
        self.pool.publish(stream, first, min(stream.computed, self._shareable(stream)))
        self.counts.computed_tokens += count

    def _keep_running(self, stream: Stream) -> None:
        while not self.pool.grow(stream):
            if len(self.running) == 1:
                return self.end(stream, self._no_room(stream))
            self._preempt(victim := self._last())
            if victim is stream:
                return

    def _start(self, stream: Stream) -> bool:
        """Whether those behind it may start too."""
        if pages_for(len(stream.tokens)) > self.pool.capacity:
            self.end(stream, self._no_room(stream))
            return True
        while True:
            if len(self.running) < self._limits.max_streams:
                found = self.pool.reuse(stream, self._reusable(stream))
                if self.pool.grow(stream):
                    self._count_reused(stream, found)
                    self.waiting.remove(stream)
                    self.running.append(stream)
                    return True
                self.pool.release(stream)
            if not self.running:
                self.end(stream, self._no_room(stream))
                return True
            if not ((victim := self._last()).is_paused or victim.priority < stream.priority):
                return False
            self._preempt(victim)

    def _last(self) -> Stream:
        return max(self.running, key=lambda each: (each.is_paused, each.rank))

    def _preempt(self, stream: Stream) -> None:
        self.running.remove(stream)
        self.waiting.append(stream)
        self.pool.release(stream)
        stream.was_preempted = True
        self.counts.preemptions += 1

    def _share(self, streams: list[Stream]) -> list[tuple[Stream, int]]:
        """The first prompt in rank gets half the room, so none starves. The rest goes to the shortest."""
        counts = {stream: 1 for stream in streams if stream.pending == 1}
        prompts = [stream for stream in streams if stream not in counts]
        for stream in prompts:
            # Another stream may have computed the same tokens meanwhile.
            self._count_reused(stream, self.pool.reuse(stream, self._reusable(stream)))
        budget = self._limits.token_budget
        room = max(budget - len(counts), -(-budget // 4)) if counts else 4 * budget
        if prompts:
            first = min(prompts, key=lambda each: each.rank)
            counts[first] = self._chunk(first, -(-room // 2))
            room -= counts[first]
        for stream in sorted(prompts, key=lambda each: (-each.priority, each.pending)):
            if room > 0:
                had = counts.get(stream, 0)
                counts[stream] = self._chunk(stream, room + had)
                room -= counts[stream] - had
        return list(counts.items())

    def _chunk(self, stream: Stream, room: int) -> int:
        if self._chunking is Chunking.ANYWHERE:
            return min(stream.pending, room)
        prompt = max(stream.prompt_length - stream.computed, 1)
        return min(prompt, PAGE_TOKENS) if self._chunking is Chunking.BY_PAGE else prompt

    def _shareable(self, stream: Stream) -> int:
        """How many of its first tokens have the keys that they would have in any other stream."""
        if self._chunking is Chunking.ANYWHERE:
            return len(stream.tokens)
        return stream.prompt_length if self._chunking is Chunking.BY_PAGE else 0

    def _reusable(self, stream: Stream) -> int:
        """The last token is always computed, for its logits."""
        return min(self._shareable(stream), len(stream.tokens) - 1)

    def _count_reused(self, stream: Stream, tokens: int) -> None:
        if not stream.was_preempted:
            stream.reused += tokens
            self.counts.reused_tokens += tokens

    def _no_room(self, stream: Stream) -> Error:
        most = self.pool.capacity * PAGE_TOKENS
        cause = f"it holds {most} at most" if len(stream.tokens) > most else "other work has taken the memory budget"
        return ResourceExhaustedError(f"the KV cache has no room for {len(stream.tokens)} tokens: {cause}")
