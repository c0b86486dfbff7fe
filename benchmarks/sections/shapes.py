"""What a shape costs the first time that a network sees it, over its second run."""

import random
import statistics
from collections.abc import Iterator

from benchmarks import inputs, networks
from benchmarks.accuracy import require_close
from benchmarks.peers import onnx_runtime
from benchmarks.report import Row, Section
from benchmarks.settings import Settings
from benchmarks.timing import milliseconds, seconds

NETWORK = "minilm"
LENGTHS = range(4, 97)


def measure(settings: Settings) -> Iterator[Row]:
    if NETWORK in settings.networks:
        for threads in settings.threads:
            yield _measure_threads(settings, threads)


def _measure_threads(settings: Settings, threads: int) -> Row:
    network = settings.load(NETWORK, threads)
    # A network's very first run is part of loading it. This shape is smaller than the rest, so they grow the arena.
    network.run(inputs.text(1, LENGTHS.start - 1))

    requests = [inputs.text(1, length) for length in random.Random(0).sample(LENGTHS, len(LENGTHS))]
    answers: list[inputs.Tensors] = []

    def run(feeds: inputs.Tensors) -> float:
        return seconds(lambda: answers.append(network.run(feeds)))

    times = [(run(feeds), run(feeds)) for feeds in requests]

    # Checking any earlier would show the shapes to the network.
    peer = onnx_runtime(networks.path(NETWORK), threads)
    for feeds, first_answer in zip(requests, answers[::2], strict=True):
        require_close(first_answer, peer(feeds))

    extra = [first - second for first, second in times]
    return {
        "network": NETWORK,
        "threads": str(threads),
        "second run": milliseconds(statistics.median(second for _, second in times)),
        "median extra": milliseconds(statistics.median(extra)),
        "95th percentile": milliseconds(statistics.quantiles(extra, n=20)[-1]),
        "worst": milliseconds(max(extra)),
    }


SECTION = Section(
    "A shape never seen before",
    f"Extra: a shape's first run less its second, over the lengths {LENGTHS[0]} to {LENGTHS[-1]} in shuffled order.",
    measure,
)
