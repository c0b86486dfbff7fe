"""How a queue's workers share its requests. Batches end only when the test lets them."""

import asyncio
import queue
import threading
from types import SimpleNamespace

import pytest

from inferloom.serving.batching import BatchLimits, BatchQueue
from inferloom.serving.metrics import Metrics


@pytest.mark.parametrize(("workers", "size"), [(1, 7), (2, 3)])
def test_a_worker_leaves_a_share_for_those_that_are_busy(workers, size):
    begun, all_may_end = queue.SimpleQueue(), threading.Event()

    def run_batch(requests):
        begun.put((len(requests), gate := threading.Event()))
        while not (gate.wait(0.01) or all_may_end.is_set()):
            pass

    async def scenario():
        batches = BatchQueue("m", run_batch, BatchLimits(32, 1e9, 256), Metrics().of_model("m", 1), workers)
        tasks, gates = [], []

        def submit():
            tasks.append(asyncio.create_task(batches.run(SimpleNamespace(), 1, 0, float("inf"), None)))

        try:
            for _ in range(workers):
                submit()
                gates.append((await asyncio.to_thread(begun.get))[1])
            for _ in range(7):
                submit()
            await asyncio.sleep(0)
            gates[0].set()
            return (await asyncio.to_thread(begun.get))[0]
        finally:
            all_may_end.set()
            await asyncio.gather(*tasks)
            await batches.close()

    assert asyncio.run(scenario()) == size
