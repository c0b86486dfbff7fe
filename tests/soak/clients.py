"""Clients that last longer than one request: sequences, readers that stall, and storms of cancellations."""

import asyncio
import itertools
import random
from pathlib import Path

import numpy as np

from inferloom_client import InferloomError
from tests.server import graphs
from tests.server.wires import KINDS, RefusedError, connect
from tests.soak.traffic import HANG_SECONDS

MAX_QUEUED_BYTES = 256 << 20
_STORM = 48
_REPLY_ELEMENTS = 1 << 18
_STALL_SECONDS = 3
# With a million rounds it runs for far longer than a storm lasts.
_ENDLESS = """g (int64 rounds, float[16384] x) => (float[16384] y) {
    y = Loop(rounds, yes, x) <body = b (int64 i, bool c, float[16384] a) => (bool d, float[16384] z) {
        d = Identity(c)  z = Sin(a)
    }>
}"""


def write_models(folder):
    graphs.save(graphs.expand(), Path(folder, "expand.onnx"))
    graphs.save(graphs.parse(_ENDLESS, yes=np.array(True)), Path(folder, "endless.onnx"))
    graphs.save_running_sum(Path(folder, "sum.onnx"))


class Clients:
    """Adds to the outcomes and faults of `traffic`."""

    def __init__(self, server, client, traffic):
        self._server, self._client, self._traffic = server, client, traffic
        self._random, self._ids = random.Random(1), itertools.count(1)
        self._stalls = itertools.cycle(itertools.product((True, False), KINDS))
        self._cancelled = 0

    async def sequence(self):
        """Every answer must be the sum of the steps that succeeded. Those that fail may claim to start or end it."""
        id, total = next(self._ids), 0

        async def step(kind, inputs, **options):
            expected = total + inputs["x"].item()
            call = self._client.infer("sum", inputs, timeout=HANG_SECONDS, sequence_id=id, **options)
            allowed = {"OK"} if kind == "step" else {"INVALID_ARGUMENT"}
            return await self._traffic.judge(kind, allowed, call, lambda result: result["y"].item() == expected)

        for turn in range(12):
            x = self._random.randint(1, 99)
            inputs = graphs.addend(x, weight=self._random.randint(1, 50_000))
            # A step that gRPC turned away has not run, and the client leaves it to its caller.
            while await step("step", inputs, sequence_start=turn == 0, sequence_end=turn == 11) == "TURNED AWAY":
                await asyncio.sleep(0.05)
            total += x
            if self._random.random() < 0.3:
                place = {self._random.choice(["sequence_start", "sequence_end"]): True}
                await step("failed step", graphs.addend(1000), formats={"y": "HWC8"}, **place)

    async def stall(self):
        """Asks for more than a stream's share and reads nothing. Then it either checks every reply or leaves."""
        reads, kind = next(self._stalls)
        with connect(self._server, kind) as wire:
            count, size = 48 if wire.on_stream else 16, np.array([_REPLY_ELEMENTS])
            sent = wire.send_all([wire.message("expand", {"x": [x], "size": size}) for x in range(count)])
            await asyncio.sleep(_STALL_SECONDS)
            outcome = await asyncio.to_thread(_read, sent, count) if reads else "LEFT"
        self._traffic.outcomes["stalled reader", outcome] += 1
        if outcome not in ("OK", "LEFT", "CANCELLED"):  # The last is gRPC turning a call away.
            self._traffic.faults[f"stalled reader on {kind}: {outcome}"] += 1

    async def storm(self):
        """Cancels requests once the server has some of them waiting behind one that runs, and gets no more."""
        inputs = {"rounds": 1_000_000, "x": np.ones(16384, np.float32)}
        calls = [
            asyncio.create_task(self._client.infer("endless", inputs, timeout=HANG_SECONDS)) for _ in range(_STORM)
        ]
        before = 0
        while not any(call.done() for call in calls):
            waiting = await asyncio.to_thread(self._server.metric, "inferloom_queue_depth", model="endless")
            if 0 < waiting <= before:
                break
            before = waiting
            await asyncio.sleep(0.2)
        cancelled = sum(call.cancel() for call in calls)
        for result in await asyncio.gather(*calls, return_exceptions=True):
            if isinstance(result, InferloomError) and "turned the call away" not in str(result):
                self._traffic.faults[f"storm: {result}"] += 1
        self._cancelled += cancelled

    def judge_storms(self):
        landed = self._server.metric("inferloom_requests_total", model="endless", outcome="cancelled")
        print(f"Storms: {self._cancelled} requests cancelled, {landed:.0f} of them inside the server")
        return [] if 2 * landed > self._cancelled else ["under half of the storms' cancellations reached the server"]


def _read(sent, count):
    try:
        results = [sent.result()["y"] for _ in range(count)]
    except RefusedError as error:
        return error.code or str(error)
    is_right = all(y.size == _REPLY_ELEMENTS and (y == x).all() for x, y in enumerate(results))
    return "OK" if is_right else "WRONG ANSWER"
