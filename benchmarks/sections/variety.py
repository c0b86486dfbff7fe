"""Networks of other kinds and from other exporters, against the faster of ONNX Runtime and OpenVINO."""

import statistics
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks import networks
from benchmarks.isolated import in_new_process
from benchmarks.peers import PEERS
from benchmarks.report import Row, Section, mean_row
from benchmarks.settings import Settings
from benchmarks.timing import median_times, seconds, speed_up, turns_on, until_steady
from benchmarks.workloads import judge, workloads


def measure(settings: Settings) -> Iterator[Row]:
    rows = []
    for name in settings.networks:
        with tempfile.TemporaryDirectory() as cache_dir:
            for row in _measure_network(replace(settings, cache_dir=Path(cache_dir)), name):
                rows.append(row)
                yield row
    for threads in settings.threads if rows else ():
        yield mean_row(rows, threads)


def _measure_network(settings: Settings, name: str) -> Iterator[Row]:
    check = judge(name)
    cold = in_new_process(_load, settings, name)
    for threads in settings.threads:
        network = settings.load(name, threads)
        contestants = {peer: load(networks.path(name), threads) for peer, load in PEERS.items()} | {
            "inferloom": network.run
        }
        for size, feeds in workloads(name).items():
            error = check(feeds, network.run(feeds))
            times = until_steady(turns_on(feeds, contestants), settings.rounds)
            profile = network.profile(feeds, settings.rounds)
            slow = sum(each.seconds for each in profile if each.step.backend == "reference")
            yield {
                "workload": f"{name} {size}",
                "threads": str(threads),
                **median_times(times),
                **speed_up(min((times[peer] for peer in PEERS), key=statistics.median), times["inferloom"]),
                "reference": f"{slow / sum(each.seconds for each in profile):.1%}",
                "cold load": f"{cold:.1f} s",
                "error": error,
            }


def _load(settings: Settings, name: str) -> float:
    return seconds(partial(settings.load, name, max(settings.threads)))


SECTION = Section(
    "Other kinds of network, and other exporters",
    "Speed-up: the faster peer's median time divided by ours. Reference: the share of the steps' time in NumPy.",
    measure,
    networks.OTHERS,
)
