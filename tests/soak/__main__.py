"""Good, bad, cancelled and oversized requests, with reloads, at up to ten times the load that the server can serve.
Beside them run sequences, readers that stall, storms of cancellations, and generation with clients that leave.

It holds if there is no wrong answer, crash or hang, and if no minute's median of resident memory is 5% above the second
minute's. Moments when a reload holds two copies of MiniLM count towards the peak, not the medians.
"""

import argparse
import asyncio
import statistics
import sys
import tempfile
import time
from pathlib import Path

import uvloop

from benchmarks import networks
from inferloom_client import AsyncClient
from tests.server import graphs
from tests.server_process import serve
from tests.soak.clients import MAX_QUEUED_BYTES, Clients, write_models
from tests.soak.generation import Generations, write_decoder
from tests.soak.traffic import MAX_MESSAGE_BYTES, MAX_REQUEST_BYTES, Traffic

# Multiples of the capacity, for equal parts of each round. A round ends gently, so that the next starts unqueued.
LOADS = (1, 2, 10, 0.5, 0.5)
ROUND_SECONDS = 20
MOST_GROWTH = 0.05
EMPTY_WHEN_IDLE = (
    "queue_depth",
    "queued_bytes",
    "unsent_reply_bytes",
    "state_bytes",
    "throttled_requests",
    "kv_pages_used",
    "generations_running",
    "generations_waiting",
)


async def offer(traffic, tasks, rate, seconds):
    """Sends at a fixed rate, whatever comes back. Gives the rate that it reached."""
    start, sent = time.monotonic(), 0
    while (elapsed := time.monotonic() - start) < seconds:
        for _ in range(min(int(rate * elapsed) - sent, 100)):
            tasks.create_task(traffic.any_request())
            sent += 1
        await asyncio.sleep(0.005)
    return sent / elapsed


async def repeat(action, interval, end):
    while time.monotonic() + interval < end:
        await asyncio.sleep(interval)
        await action()


def judge_memory(samples, seconds):
    steady = [(int(when // 60), size) for when, size, is_reloading in samples if not is_reloading]
    minutes = [
        statistics.median(size for minute, size in steady if minute == each)
        for each in sorted({minute for minute, _ in steady if minute < max(1, seconds // 60)})
    ]
    peak = max(size for _, size, _ in samples)
    print(f"Resident MiB, minute by minute: {' '.join(f'{size:.0f}' for size in minutes)}; peak {peak:.0f}")
    if len(minutes) < 3:
        print("Growth is not judged in a run of under three minutes.")
        return []
    growth = max(minutes[2:]) / minutes[1] - 1
    print(f"Most growth after the first minute: {growth:+.1%}")
    return [f"resident memory grew by {growth:.1%}"] if growth >= MOST_GROWTH else []


async def soak(server, minilm, scales, decoder, seconds):
    async with AsyncClient(server.address, reconnect_timeout=0) as client:
        traffic = Traffic(client, minilm, scales)
        clients = Clients(server, client, traffic)
        generations = Generations(server, client, traffic, decoder)
        await traffic.prepare()
        await generations.prepare()
        capacity = await traffic.capacity(min(10, seconds / 5))
        print(f"Capacity: {capacity:.0f} requests/s. Soaking for {seconds:.0f} s.", flush=True)
        rounds, start = max(1, round(seconds / ROUND_SECONDS)), time.monotonic()
        resident, peaks = [], []

        async def sample():
            size = await asyncio.to_thread(server.metric, "process_resident_memory_bytes")
            resident.append((time.monotonic() - start, size / 2**20, traffic.is_reloading))

        async with asyncio.TaskGroup() as tasks:
            periods = {sample: 0.5, traffic.streamed: 1, traffic.swap: 2, traffic.oversized: 3, traffic.reload: 17}
            periods |= {clients.sequence: 0.2, clients.stall: 0.5, clients.storm: 4}
            periods |= {generations.crowd: 0.5, generations.reload: 13}
            for action, interval in periods.items():
                tasks.create_task(repeat(action, interval, start + seconds))
            for _ in range(rounds):
                part = seconds / rounds / len(LOADS)
                peaks.append(max([await offer(traffic, tasks, load * capacity, part) for load in LOADS]))
        await traffic.good()

    for (kind, outcome), count in sorted(traffic.outcomes.items()):
        print(f"  {kind:16}{outcome:20}{count:8}")
    print(f"Highest load offered: {statistics.median(peaks) / capacity:.1f} times the capacity (median of the rounds)")
    faults = [f"{count} x {fault}" for fault, count in traffic.faults.most_common(20)]
    faults += judge_memory(resident, seconds)
    faults += clients.judge_storms()
    await asyncio.sleep(1)
    faults += generations.judge()
    for name in EMPTY_WHEN_IDLE:
        if held := server.metric(f"inferloom_{name}"):
            faults.append(f"the idle server's {name} is still {held:.0f}")
    return faults


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    seconds, minilm = parser.parse_args().seconds, networks.path("minilm")
    if seconds < 20:
        parser.error("--seconds is at least 20")
    flags = ["--max-message-bytes", MAX_MESSAGE_BYTES, "--max-request-bytes", MAX_REQUEST_BYTES]
    flags += ["--max-queued-bytes", MAX_QUEUED_BYTES]
    with tempfile.TemporaryDirectory() as folder:
        write_models(served := Path(folder, "served"))
        decoder = write_decoder(served)
        scales = {factor: graphs.save(graphs.scale(factor), Path(folder, f"{factor}.onnx")) for factor in (2, 3)}
        with serve(f"minilm={minilm}", served, "--allow-folder", minilm.parent, *flags) as server:
            faults = uvloop.run(soak(server, minilm, scales, decoder, seconds))
            server.process.terminate()
            if code := server.process.wait(60):
                faults.append(f"the server's exit code was {code}")
            faults += [line for line in server.log().splitlines() if "Traceback" in line][:5]
    print("\n".join(["FAILED", *faults]) if faults else "Passed")
    sys.exit(1 if faults else 0)


main()
