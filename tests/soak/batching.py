"""32 clients send sentences of mixed lengths to MiniLM: batches must form, and must change no bit of any answer."""

import argparse
import asyncio
import itertools
import sys
import time

from benchmarks import inputs, networks
from benchmarks.accuracy import require_same_bits
from inferloom_client import AsyncClient
from tests.server_process import serve

CLIENTS = 32
SMALLEST_MEAN_BATCH = 4


def sentences(count):
    """Lengths are log-normal round 18 tokens."""
    return [inputs.sentences(1, seed=seed)[0] for seed in range(count)]


async def check(server, seconds):
    requests = sentences(200)
    async with AsyncClient(server.address) as client:
        solo = [await client.infer("minilm", feeds) for feeds in requests]

    def totals():
        return [server.metric(f"inferloom_batch_size_{part}") for part in ("sum", "count")]

    turns, before, start = itertools.cycle(zip(requests, solo, strict=True)), totals(), time.monotonic()

    async def send():
        async with AsyncClient(server.address) as client:
            while time.monotonic() < start + seconds:
                feeds, expected = next(turns)
                require_same_bits([await client.infer("minilm", feeds)], [expected])

    await asyncio.gather(*(send() for _ in range(CLIENTS)))
    elapsed = time.monotonic() - start
    answered, batches = (now - then for now, then in zip(totals(), before, strict=True))
    print(
        f"{CLIENTS} clients, {elapsed:.0f} s: {answered:.0f} answers ({answered / elapsed:.0f}/s), each with the bits"
    )
    print(f"of its solo answer. Mean batch {answered / batches:.1f}; it must be above {SMALLEST_MEAN_BATCH}.")
    return answered / batches > SMALLEST_MEAN_BATCH


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20)
    seconds = parser.parse_args().seconds
    with serve(f"minilm={networks.path('minilm')}") as server:
        holds = asyncio.run(check(server, seconds))
    sys.exit(0 if holds else 1)


if __name__ == "__main__":
    main()
