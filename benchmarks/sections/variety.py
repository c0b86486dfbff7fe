"""The networks that speed is not tuned on, against ONNX Runtime."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks import networks
from benchmarks.isolated import in_new_process
from benchmarks.peers import onnx_runtime
from benchmarks.report import Row, Section
from benchmarks.settings import Settings
from benchmarks.timing import alternate, median_times, seconds, speed_up
from benchmarks.workloads import judge, workloads


def measure(settings: Settings) -> Iterator[Row]:
    for name in settings.networks:
        with tempfile.TemporaryDirectory() as cache_dir:
            yield from _measure_network(replace(settings, cache_dir=Path(cache_dir)), name)


def _measure_network(settings: Settings, name: str) -> Iterator[Row]:
    check = judge(name)
    cold = in_new_process(_load, settings, name)
    for threads in settings.threads:
        network = settings.load(name, threads)
        contestants = {"ONNX Runtime": onnx_runtime(networks.path(name), threads), "inferloom": network.run}
        for size, feeds in workloads(name).items():
            error = check(feeds, network.run(feeds))
            times = alternate({who: partial(run, feeds) for who, run in contestants.items()}, settings.rounds)
            profile = network.profile(feeds, settings.rounds)
            slow = sum(each.seconds for each in profile if each.step.backend == "reference")
            yield {
                "workload": f"{name} {size}",
                "threads": str(threads),
                **median_times(times),
                **speed_up(times["ONNX Runtime"], times["inferloom"]),
                "reference": f"{slow / sum(each.seconds for each in profile):.1%}",
                "cold load": f"{cold:.1f} s",
                "error": error,
            }


def _load(settings: Settings, name: str) -> float:
    return seconds(partial(settings.load, name, max(settings.threads)))


SECTION = Section(
    "Other kinds of network, and other exporters",
    "Targets: a speed-up of 0.8, under 5% of the steps' time on the reference back end, and a cold load under 30 s.",
    measure,
    networks.OTHERS,
)
