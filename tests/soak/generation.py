"""Streams of generated text, in a cache too small for them all. Some leave early, and the model is reloaded."""

import asyncio
import random
from contextlib import aclosing

from tests.chat import tiny
from tests.generation.networks import prompt
from tests.soak.traffic import HANG_SECONDS

_MODEL, _STREAMS, _TOKENS = "decoder", 6, 40


def write_decoder(folder):
    return tiny.write(folder / _MODEL, settings="max_cache_tokens = 512")


class Generations:
    """Adds to the outcomes and faults of `traffic`."""

    def __init__(self, server, client, traffic, file):
        self._server, self._client, self._traffic, self._file = server, client, traffic, file
        self._random, self._answers = random.Random(2), []

    async def prepare(self):
        """Records the solo answers."""
        self._answers = [await self._tokens(case, _TOKENS) for case in range(12)]

    async def crowd(self):
        await asyncio.gather(*(self._stream() for _ in range(_STREAMS)))

    async def reload(self):
        await self._traffic.judge("decoder reload", {"OK"}, self._client.load(_MODEL, self._file, timeout=HANG_SECONDS))

    def judge(self):
        """Once the server is idle."""
        preemptions, left, cached = (
            self._server.metric(f"inferloom_{name}", model=_MODEL, **labels)
            for name, labels in (
                ("preemptions_total", {}),
                ("requests_total", {"outcome": "cancelled"}),
                ("kv_pages_cached", {}),
            )
        )
        print(f"Generation: {left:.0f} streams cut short, {preemptions:.0f} preemptions, {cached:.0f} pages cached")
        if (held := self._server.metric("inferloom_kv_cache_bytes")) != cached * tiny.PAGE_BYTES:
            return [f"the idle server's KV cache takes {held:.0f} bytes, with {cached:.0f} pages of prefixes"]
        return [] if left else ["no client left while its stream was running"]

    async def _stream(self):
        case, leaves = self._random.randrange(len(self._answers)), self._random.random() < 0.5
        count = self._random.randint(1, _TOKENS) if leaves else _TOKENS
        call, expected = self._tokens(case, count, leaves), self._answers[case][:count]
        await self._traffic.judge("left stream" if leaves else "generation", {"OK"}, call, expected.__eq__)

    async def _tokens(self, case, count, leaves=False):
        """Even cases are greedy, and odd ones seeded."""
        tokens, ids, most = [], prompt(20 + 15 * case, case % 3), 300 if leaves else count
        pieces = self._client.generate(_MODEL, ids, None, most, case % 2, True, seed=case, timeout=HANG_SECONDS)
        async with aclosing(pieces):
            async for piece in pieces:
                tokens += piece.token_ids
                if leaves and len(tokens) >= count:
                    break
        return tokens[:count]
