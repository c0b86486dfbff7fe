"""Keeps some HTTP connections on loopback busy for a while. It does next to nothing else, since it shares the cores."""

import asyncio
import itertools
import time
from collections.abc import Iterator, Sequence
from urllib.parse import urlsplit

import numpy as np
import uvloop

from benchmarks.servers import Figures


def drive(url: str, bodies: Sequence[bytes], connections: int, seconds: float) -> Figures:
    """Posts the JSON `bodies` in turn, one at a time on each connection. Any reply but 200 stops the run."""
    place = urlsplit(url)
    head = f"POST {place.path} HTTP/1.1\r\nHost: {place.netloc}\r\nContent-Type: application/json\r\n".encode()
    requests = itertools.cycle([head + b"Content-Length: %d\r\n\r\n%b" % (len(body), body) for body in bodies])

    async def run() -> list[list[float]]:
        return await asyncio.gather(*(_keep_busy(place.port, requests, start + seconds) for _ in range(connections)))

    start = time.perf_counter()
    waits = np.concatenate(uvloop.run(run()))
    return Figures(len(waits) / (time.perf_counter() - start), *np.percentile(waits, [50, 99]))


async def _keep_busy(port: int | None, requests: Iterator[bytes], end: float) -> list[float]:
    waits: list[float] = []
    while time.perf_counter() < end:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        head = b""
        while b"connection: close" not in head and (start := time.perf_counter()) < end:
            writer.write(next(requests))
            head = (await reader.readuntil(b"\r\n\r\n")).lower()
            if not head.startswith(b"http/1.1 200"):
                raise RuntimeError(f"the server answered {head!r}")
            await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
            waits.append(time.perf_counter() - start)
        writer.close()
    return waits
