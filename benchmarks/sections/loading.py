"""How long a new process takes to load a network, with an empty cache and with a filled one, and what it then holds."""

import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import inferloom.runtime.network  # noqa: F401
from benchmarks import networks
from benchmarks.accuracy import require_close
from benchmarks.inputs import Tensors
from benchmarks.isolated import in_new_process, resident_bytes
from benchmarks.peers import onnx_runtime
from benchmarks.report import Row, Section, megabytes
from benchmarks.sections.engine import WORKLOADS
from benchmarks.settings import Settings
from benchmarks.timing import speed_up


def measure(settings: Settings) -> Iterator[Row]:
    threads = max(settings.threads)
    for name in settings.networks:
        feeds = next(iter(WORKLOADS[name].values()))
        # This also brings the file into memory, so no load waits for the disk.
        expected = onnx_runtime(networks.path(name), threads)(feeds)
        settings.cache_dir.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=settings.cache_dir) as cache_dir:
            private = replace(settings, cache_dir=Path(cache_dir))
            cold = in_new_process(_load_and_run, private, name, threads, feeds)
            os.sync()
            turns = [
                [in_new_process(_load_and_run, each, name, threads, feeds) for each in (None, private)]
                for _ in range(settings.rounds)
            ]
        theirs, ours = zip(*turns, strict=True)
        for _, _, answer in (cold, *ours):
            require_close(answer, expected)
        their_times, our_times = ([seconds for seconds, _, _ in each] for each in (theirs, ours))
        yield {
            "network": name,
            "cold": f"{cold[0]:.2f} s",
            "warm": f"{statistics.median(our_times):.2f} s",
            "ONNX Runtime": f"{statistics.median(their_times):.2f} s",
            **speed_up(their_times, our_times),
            "memory, cold": megabytes(cold[1]),
            "memory, warm": megabytes(ours[-1][1]),
            "its memory": megabytes(theirs[-1][1]),
        }


def _load_and_run(settings: Settings | None, name: str, threads: int, feeds: Tensors) -> tuple[float, int, Tensors]:
    """With no settings, by ONNX Runtime."""
    before, start = resident_bytes(), time.perf_counter()
    run = settings.load(name, threads).run if settings else onnx_runtime(networks.path(name), threads)
    seconds, answer = time.perf_counter() - start, run(feeds)
    return seconds, resident_bytes() - before, answer


SECTION = Section(
    "Loading",
    "Each load is in a new process, after the imports. Cold: an empty cache, timed once. Memory: what loading and one "
    "run add to the resident set.",
    measure,
)
