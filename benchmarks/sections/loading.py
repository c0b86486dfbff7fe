"""How long a new process takes to load a network, with an empty cache and with a filled one, and what it then holds."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import inferloom
import inferloom.plugins
import inferloom.runtime.network
from benchmarks import networks
from benchmarks.accuracy import require_close
from benchmarks.baseline import environment_of
from benchmarks.inputs import Tensors
from benchmarks.isolated import in_new_process, resident_bytes
from benchmarks.peers import onnx_runtime
from benchmarks.report import Row, Section, megabytes
from benchmarks.sections.engine import WORKLOADS
from benchmarks.settings import Settings
from benchmarks.timing import speed_up
from benchmarks.tools import FILES

NETWORKS = (*networks.CORE, "smollm-optimum")
# It uses only what every release has.
_COLD_LOAD = """
import sys, time, inferloom, inferloom.plugins, inferloom.runtime.network
file, threads, backends, cache_dir = sys.argv[1:]
start = time.perf_counter()
network = inferloom.load(file, threads=int(threads), backends=backends, cache_dir=cache_dir)
print(time.perf_counter() - start)
"""


def file_and_feeds(name: str) -> tuple[Path, Tensors]:
    file = FILES[name].path() if name in FILES else networks.path(name)
    workloads = FILES[name].workloads(file) if name in FILES else WORKLOADS[name]
    return file, next(iter(workloads.values()))


def measure(settings: Settings) -> Iterator[Row]:
    threads, checkouts = max(settings.threads), [Path(__file__).parents[2], *filter(None, [settings.baseline])]
    settings.cache_dir.mkdir(parents=True, exist_ok=True)
    for name in settings.networks:
        file, feeds = file_and_feeds(name)
        # This also brings the file into memory, so no load waits for the disk.
        expected = onnx_runtime(file, threads)(feeds)
        rounds = [[_cold_load(settings, file, each) for each in checkouts] for _ in range(settings.rounds)]
        cold, *baseline = map(list, zip(*rounds, strict=True))
        with tempfile.TemporaryDirectory(dir=settings.cache_dir) as cache_dir:
            first = in_new_process(_load_and_run, settings, file, cache_dir, feeds)
            os.sync()
            turns = [
                [in_new_process(_load_and_run, settings, file, each, feeds) for each in (None, cache_dir)]
                for _ in range(settings.rounds)
            ]
        theirs, ours = zip(*turns, strict=True)
        for _, _, answer in (first, *ours):
            require_close(answer, expected)
        their_times, our_times = ([seconds for seconds, _, _ in each] for each in (theirs, ours))
        row = {"network": name, "cold": _seconds(cold)}
        for times in baseline:
            row |= {"baseline": _seconds(times)} | {f"cold {key}": each for key, each in speed_up(times, cold).items()}
        yield row | {
            "warm": _seconds(our_times),
            "ONNX Runtime": _seconds(their_times),
            **speed_up(their_times, our_times),
            "memory, cold": megabytes(first[1]),
            "memory, warm": megabytes(ours[-1][1]),
            "its memory": megabytes(theirs[-1][1]),
        }


def _seconds(times: list[float]) -> str:
    return f"{statistics.median(times):.2f} s"


def _cold_load(settings: Settings, file: Path, checkout: Path) -> float:
    environment = os.environ | environment_of(checkout)
    with tempfile.TemporaryDirectory(dir=settings.cache_dir) as cache_dir:
        words = [sys.executable, "-c", _COLD_LOAD, file, max(settings.threads), ",".join(settings.backends), cache_dir]
        return float(subprocess.check_output(list(map(str, words)), env=environment))


def _load_and_run(settings: Settings, file: Path, cache_dir: str | None, feeds: Tensors) -> tuple[float, int, Tensors]:
    """With no cache folder, by ONNX Runtime."""
    threads, before, start = max(settings.threads), resident_bytes(), time.perf_counter()
    if cache_dir:
        run = inferloom.load(file, backends=settings.backends, threads=threads, cache_dir=cache_dir).run
    else:
        run = onnx_runtime(file, threads)
    seconds, answer = time.perf_counter() - start, run(feeds)
    return seconds, resident_bytes() - before, answer


SECTION = Section(
    "Loading",
    "Each load is in a new process, after the imports. Cold: with an empty cache. Memory: what loading and one run add "
    "to the resident set.",
    measure,
    NETWORKS,
)
