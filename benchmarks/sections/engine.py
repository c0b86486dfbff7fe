"""One request at a time, in process, against the peers on the same file, inputs and number of threads."""

import statistics
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

from benchmarks import baseline, inputs, networks
from benchmarks.accuracy import require_close
from benchmarks.baseline import BASELINE
from benchmarks.peers import PEERS
from benchmarks.report import OVER_BASELINE, Row, Section, mean_row
from benchmarks.settings import Settings
from benchmarks.timing import median_times, speed_up, turns_on, until_steady

WORKLOADS = {
    "minilm": {"1x16": inputs.text(1, 16), "16x64": inputs.text(16, 64)},
    "resnet50": {"1": inputs.images(1), "8": inputs.images(8)},
    "bert": {"1x128": inputs.text(1, 128)},
    "vit": {"1": inputs.images(1)},
}


def measure(settings: Settings) -> Iterator[Row]:
    for threads in settings.threads:
        rows = []
        for name in settings.networks:
            with ExitStack() as stack:
                for row in _measure_network(settings, name, threads, stack):
                    rows.append(row)
                    yield row
        yield mean_row(rows, threads)


def _measure_network(settings: Settings, name: str, threads: int, stack: ExitStack) -> Iterator[Row]:
    file = networks.path(name)
    peers = {peer: load(file, threads) for peer, load in PEERS.items()}
    ours, others = settings.load(name, threads).run, {}
    if settings.baseline:
        options = {"threads": threads, "backends": settings.backends, "cache_dir": settings.cache_dir / BASELINE}
        others[BASELINE] = stack.enter_context(baseline.network(settings.baseline, file, **options))
    for size, feeds in WORKLOADS[name].items():
        answer = ours(feeds)
        error = max(require_close(answer, run(feeds)) for run in peers.values())
        turns = turns_on(feeds, peers | {"inferloom": ours})
        times = until_steady(turns | {who: partial(each, feeds) for who, each in others.items()}, settings.rounds)
        fastest_peer = min((times[peer] for peer in peers), key=statistics.median)
        yield {
            "workload": f"{name} {size}",
            "threads": str(threads),
            **median_times(times),
            **speed_up(fastest_peer, times["inferloom"]),
            **({OVER_BASELINE: speed_up(times[BASELINE], times["inferloom"])["speed-up"]} if others else {}),
            "error": f"{error:.0e}",
        }


SECTION = Section(
    "FP32, one request at a time",
    "Speed-up: the faster peer's median time divided by ours. Error: over the output's largest magnitude.",
    measure,
)
