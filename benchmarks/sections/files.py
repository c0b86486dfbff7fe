"""Files from mainstream tools, against ONNX Runtime on one thread."""

import statistics
from collections.abc import Iterator
from functools import partial

import inferloom
from benchmarks.peers import onnx_runtime
from benchmarks.report import Row, Section
from benchmarks.settings import Settings
from benchmarks.timing import alternate, median_times, speed_up
from benchmarks.tools import FILES


def measure(settings: Settings) -> Iterator[Row]:
    speed_ups = []
    for row in (row for name in settings.networks for row in _measure_file(settings, name)):
        speed_ups.append(float(row["speed-up"]))
        yield row
    if speed_ups:
        mean = f"{statistics.geometric_mean(speed_ups):.2f}"
        yield dict.fromkeys(row, "") | {"workload": "geometric mean", "speed-up": mean}


def _measure_file(settings: Settings, name: str) -> Iterator[Row]:
    file = FILES[name].path()
    network = inferloom.load(file, backends=settings.backends, threads=1, cache_dir=settings.cache_dir)
    contestants = {"ONNX Runtime": onnx_runtime(file, 1), "inferloom": network.run}
    for size, feeds in FILES[name].workloads(file).items():
        error = FILES[name].judge(file, feeds, network.run(feeds))
        times = alternate({who: partial(run, feeds) for who, run in contestants.items()}, settings.rounds)
        yield {
            "workload": f"{name} {size}",
            **median_times(times),
            **speed_up(times["ONNX Runtime"], times["inferloom"]),
            "error": error,
        }


SECTION = Section(
    "Files from mainstream tools, on one thread",
    "Targets: a mean of 1.15 and none under 0.8; one row of a table at 0.5, or within 0.1 ms.",
    measure,
    tuple(FILES),
)
