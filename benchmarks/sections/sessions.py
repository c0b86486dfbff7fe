"""What a session saves when only ResNet-50's classifier has changed."""

import itertools
import statistics
from collections.abc import Iterator

from benchmarks import inputs, networks
from benchmarks.accuracy import require_close
from benchmarks.peers import onnx_runtime
from benchmarks.report import Row, Section
from benchmarks.settings import Settings
from benchmarks.timing import alternate, median_times, seconds, speed_up

NETWORK = "resnet50"


def measure(settings: Settings) -> Iterator[Row]:
    if NETWORK in settings.networks:
        for threads in settings.threads:
            yield _measure_threads(settings, threads)


def _measure_threads(settings: Settings, threads: int) -> Row:
    network, feeds = settings.load(NETWORK, threads), inputs.images(1)
    (head,) = network.output_layers
    weights, bias = head.constants["B"], head.constants["C"]
    heads = itertools.cycle([-weights, weights])
    logits = onnx_runtime(networks.path(NETWORK), threads)(feeds)["logits"]

    with network.session() as session:
        session.set_input("pixel_values", feeds["pixel_values"])
        first = seconds(session.run)
        session.set_weights(head, "B", next(heads))
        require_close(session.run(), {"logits": 2 * bias - logits})
        assert session.executed == [head.name]

        # Each timed run follows a change of its own, so the two are timed apart.
        changes, reruns = [], []

        def change_and_rerun() -> None:
            changes.append(seconds(lambda: session.set_weights(head, "B", next(heads))))
            reruns.append(seconds(session.run))

        times: dict[str, list[float]] = {"full run": [], "new weights": [], "rerun": []}
        for _ in range(settings.rounds):
            times["full run"] += alternate({"full": lambda: network.run(feeds), "edit": change_and_rerun}, 1)["full"]
            for name, taken in (("new weights", changes), ("rerun", reruns)):
                times[name].append(statistics.median(taken))
                taken.clear()

    row = {"network": NETWORK, "threads": str(threads), "first": f"{first:.1f} s"}
    return row | median_times(times) | speed_up(times["full run"], times["rerun"])


SECTION = Section(
    "A session after its classifier's weights change",
    "Speed-up: a plain full run over the session's rerun. New weights: checking and packing them, which comes before "
    "the rerun. First: the first run of the network's first session, which compiles every layer by itself.",
    measure,
)
