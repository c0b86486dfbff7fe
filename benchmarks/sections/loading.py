"""How long a new process takes to load a network, with an empty kernel cache and then with a filled one."""

import multiprocessing
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

from benchmarks import networks
from benchmarks.accuracy import require_close
from benchmarks.inputs import Tensors
from benchmarks.peers import onnx_runtime
from benchmarks.report import Row, Section, milliseconds
from benchmarks.sections.engine import WORKLOADS
from benchmarks.settings import Settings


def measure(settings: Settings) -> Iterator[Row]:
    threads = max(settings.threads)
    for name in settings.networks:
        feeds = next(iter(WORKLOADS[name].values()))
        # This also brings the file into memory, so neither load waits for the disk.
        expected = onnx_runtime(networks.path(name), threads)(feeds)
        row = {"network": name, "threads": str(threads)}
        with tempfile.TemporaryDirectory() as cache_dir:
            private = replace(settings, cache_dir=Path(cache_dir))
            for cache in ("cold", "warm"):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    load, first_run, answer = process.submit(_load_and_run, private, name, threads, feeds).result()
                require_close(answer, expected)
                row |= {f"{cache} load": f"{load:.2f} s", f"{cache} first run": milliseconds(first_run)}
        yield row


def _load_and_run(settings: Settings, name: str, threads: int, feeds: Tensors) -> tuple[float, float, Tensors]:
    start = time.perf_counter()
    network = settings.load(name, threads)
    loaded = time.perf_counter()
    answer = network.run(feeds)
    return loaded - start, time.perf_counter() - loaded, answer


SECTION = Section(
    "Loading",
    "Cold: an empty kernel cache. Each load is timed once, in a new process, after `import inferloom`.",
    measure,
)
