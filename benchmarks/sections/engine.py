"""One request at a time, in process, against the peers on the same file, inputs and number of threads."""

import statistics
from collections.abc import Iterator
from functools import partial

from benchmarks import inputs, networks
from benchmarks.accuracy import require_close
from benchmarks.peers import PEERS
from benchmarks.report import Row, Section, mean_row
from benchmarks.settings import Settings
from benchmarks.timing import alternate, median_times, speed_up

WORKLOADS = {
    "minilm": {"1x16": inputs.text(1, 16), "16x64": inputs.text(16, 64)},
    "resnet50": {"1": inputs.images(1), "8": inputs.images(8)},
    "bert": {"1x128": inputs.text(1, 128)},
    "vit": {"1": inputs.images(1)},
}


def measure(settings: Settings) -> Iterator[Row]:
    for threads in settings.threads:
        rows = []
        for row in (row for name in settings.networks for row in _measure_network(settings, name, threads)):
            rows.append(row)
            yield row
        yield mean_row(rows, threads)


def _measure_network(settings: Settings, name: str, threads: int) -> Iterator[Row]:
    peers = {peer: load(networks.path(name), threads) for peer, load in PEERS.items()}
    ours = settings.load(name, threads).run
    contestants = peers | {"inferloom": ours}
    for size, feeds in WORKLOADS[name].items():
        answer = ours(feeds)
        error = max(require_close(answer, run(feeds)) for run in peers.values())
        times = alternate({who: partial(run, feeds) for who, run in contestants.items()}, settings.rounds)
        fastest_peer = min((times[peer] for peer in peers), key=statistics.median)
        yield {
            "workload": f"{name} {size}",
            "threads": str(threads),
            **median_times(times),
            **speed_up(fastest_peer, times["inferloom"]),
            "error": f"{error:.0e}",
        }


SECTION = Section(
    "FP32, one request at a time",
    "Speed-up: the faster peer's median time divided by ours. Error: over the output's largest magnitude.",
    measure,
)
