"""The kinds of request in a soak, and what each may rightly get. Anything else is a fault."""

import asyncio
import random
import time
from collections import Counter

import numpy as np

from benchmarks import inputs
from inferloom_client import InferloomError

MAX_MESSAGE_BYTES = 8 << 20
MAX_REQUEST_BYTES = 512 << 20
# A full queue empties in seconds, so a request that takes this long has hung.
HANG_SECONDS = 60


class Traffic:
    def __init__(self, client, minilm, scales):
        """`scales` has the file of a small model for each factor."""
        self.outcomes, self.faults = Counter(), Counter()
        self._client, self._minilm, self._scales = client, minilm, scales
        self._random = random.Random(0)
        self._cases = []
        self.is_reloading = False

    async def prepare(self):
        """Records the solo answers. The texts are long, so that one Python process can offer ten times the load."""
        await self.swap()
        for seed in range(64):
            feeds = inputs.text(1, self._random.randint(16, 256), seed=seed)
            self._cases.append((feeds, (await self._client.infer("minilm", feeds))["last_hidden_state"].tobytes()))

    async def capacity(self, seconds):
        """Good requests answered a second, when there are always some waiting."""
        start, count = time.monotonic(), 0

        async def send():
            nonlocal count
            while time.monotonic() < start + seconds:
                await self.good()
                count += 1

        await asyncio.gather(*(send() for _ in range(16)))
        return count / (time.monotonic() - start)

    def any_request(self):
        kinds = [self.good, self.bad_token, self.bad_shape, self.cancelled, self.late, self.small]
        return self._random.choices(kinds, [80, 4, 4, 4, 4, 4])[0]()

    async def good(self):
        await self._sentence("good", {"OK", "BUSY"})

    async def late(self):
        await self._sentence("late", {"OK", "BUSY", "DEADLINE_EXCEEDED"}, self._random.uniform(0.001, 0.05))

    async def cancelled(self):
        try:
            await asyncio.wait_for(self._sentence("cancelled", {"OK", "BUSY"}), self._random.uniform(0, 0.05))
        except TimeoutError:
            self.outcomes["cancelled", "CANCELLED"] += 1

    async def bad_token(self):
        feeds = inputs.text(1, 8)
        feeds["input_ids"][0, 3] = self._random.choice([30522, -30523, 2**62])
        await self.judge("bad token", {"INVALID_ARGUMENT", "BUSY"}, self._infer(feeds))

    async def bad_shape(self):
        wrong = self._random.choice([inputs.text(1, 8) | {"attention_mask": [[1, 1, 1]]}, inputs.text(1, 513)])
        await self.judge("bad shape", {"INVALID_ARGUMENT", "BUSY"}, self._infer(wrong))

    async def oversized(self):
        await self.judge("long message", {"RESOURCE_EXHAUSTED"}, self._infer(inputs.text(1000, 512)))
        await self.judge("too much memory", {"RESOURCE_EXHAUSTED", "BUSY"}, self._infer(inputs.text(600, 512)))

    async def small(self):
        x = np.full(self._random.randint(1, 100), self._random.random(), np.float32)

        def is_right(result):
            return any(np.array_equal(result["y"], factor * x) for factor in self._scales)

        await self.judge("small model", {"OK"}, self._client.infer("scale", {"x": x}), is_right)

    async def streamed(self):
        cases = self._random.sample(self._cases, 4)
        results = self._client.infer_stream("minilm", [feeds for feeds, _ in cases], timeout=HANG_SECONDS)

        async def take():
            if isinstance(result := await anext(results), InferloomError):
                raise result
            return result

        for _, bits in cases:
            if await self.judge("streamed", {"OK", "BUSY"}, take(), _has(bits)) not in ("OK", "BUSY"):
                break
        await results.aclose()

    async def swap(self):
        file = self._random.choice(list(self._scales.values()))
        await self.judge("small reload", {"OK"}, self._client.load("scale", file, timeout=HANG_SECONDS))

    async def reload(self):
        self.is_reloading = True
        await self.judge("reload", {"OK"}, self._client.load("minilm", str(self._minilm), timeout=HANG_SECONDS))
        self.is_reloading = False

    def _infer(self, feeds, timeout=HANG_SECONDS):
        return self._client.infer("minilm", feeds, timeout=timeout)

    async def _sentence(self, kind, allowed, timeout=HANG_SECONDS):
        feeds, bits = self._random.choice(self._cases)
        await self.judge(kind, allowed, self._infer(feeds, timeout), _has(bits))

    async def judge(self, kind, allowed, call, is_right=lambda result: True):
        try:
            outcome, detail = "OK" if is_right(await call) else "WRONG ANSWER", ""
        except InferloomError as error:
            outcome, detail = _name(error), str(error)
        self.outcomes[kind, outcome] += 1
        if outcome not in allowed and outcome != "TURNED AWAY":
            self.faults[f"{kind}: {outcome} {detail}"] += 1
        return outcome


def _name(error):
    """Overload is refused by a model's queue, or by gRPC, whatever the call, when the server is far behind."""
    if "turned the call away" in str(error):
        return "TURNED AWAY"
    return "BUSY" if "the queue is full" in str(error) else error.code.name


def _has(bits):
    return lambda result: result["last_hidden_state"].tobytes() == bits
