"""Sentences of different lengths as one `run_batch`, against running them one after another."""

from collections.abc import Iterator

from benchmarks import inputs, networks
from benchmarks.accuracy import require_close, require_same_bits
from benchmarks.peers import onnx_runtime
from benchmarks.report import Row, Section
from benchmarks.settings import Settings
from benchmarks.timing import alternate, median_times, speed_up

NETWORK = "minilm"
SENTENCES = 16


def measure(settings: Settings) -> Iterator[Row]:
    if NETWORK in settings.networks:
        for threads in settings.threads:
            yield _measure_threads(settings, threads)


def _measure_threads(settings: Settings, threads: int) -> Row:
    network = settings.load(NETWORK, threads)
    peer = onnx_runtime(networks.path(NETWORK), threads)
    requests = inputs.sentences(SENTENCES)

    def solo() -> list[inputs.Tensors]:
        return [network.run(feeds) for feeds in requests]

    answers = solo()
    for feeds, answer in zip(requests, answers, strict=True):
        require_close(answer, peer(feeds))
    require_same_bits(network.run_batch(requests), answers)

    times = alternate({"solo runs": solo, "run_batch": lambda: network.run_batch(requests)}, settings.rounds)
    return {
        "network": NETWORK,
        "threads": str(threads),
        "tokens": str(sum(feeds["input_ids"].size for feeds in requests)),
        **median_times(times),
        **speed_up(times["solo runs"], times["run_batch"]),
    }


SECTION = Section(
    f"{SENTENCES} sentences of different lengths",
    "Speed-up: the solo runs' median time divided by the batch's. Both gave the same bits.",
    measure,
)
