"""Files from mainstream tools, against ONNX Runtime on one thread."""

import statistics
from collections.abc import Iterator
from functools import partial

import inferloom
from benchmarks.peers import onnx_runtime
from benchmarks.report import Row, Section, megabytes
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


def _load(settings: Settings, name: str) -> inferloom.Network:
    return inferloom.load(FILES[name].path(), backends=settings.backends, threads=1, cache_dir=settings.cache_dir)


def _measure_file(settings: Settings, name: str) -> Iterator[Row]:
    file, network = FILES[name].path(), _load(settings, name)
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


def measure_optimised(settings: Settings) -> Iterator[Row]:
    for name in settings.networks:
        plain = FILES[f"{name.partition('-')[0]}-optimum"]
        contestants = {"plain": _load(settings, plain.name).run, "optimised": _load(settings, name).run}
        for size, feeds in plain.workloads(plain.path()).items():
            times = alternate({who: partial(run, feeds) for who, run in contestants.items()}, settings.rounds)
            yield {"workload": f"{name} {size}", **median_times(times), **speed_up(*times.values())}


def measure_packed(settings: Settings) -> Iterator[Row]:
    for name in settings.networks:
        on_disk = sum(file.stat().st_size for file in FILES[name].path().parent.glob("*.onnx*"))
        held = _load(settings, name)._engine.memory_bytes
        yield {
            "file": name,
            "on disk": megabytes(on_disk),
            "weights": megabytes(held),
            "ratio": f"{held / on_disk:.2f}",
        }


OPTIMISED = Section(
    "Optimised files, against the plain export in inferloom",
    "Target: 0.95 or more.",
    measure_optimised,
    tuple(name for name in FILES if name.endswith(("-O2", "-O3"))),
)
PACKED = Section(
    "The weights of 4-bit files",
    "Weights: the arrays that the plan's kernels read. Target: at most 1.3 times the file.",
    measure_packed,
    tuple(name for name in FILES if any(mark in name for mark in ("q4", "bnb4", "int4"))),
)
