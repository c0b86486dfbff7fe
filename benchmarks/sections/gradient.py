"""What the gradient at a network's input costs, against the network alone. It includes that forward pass."""

import statistics
from collections.abc import Iterator
from functools import partial

import inferloom
from benchmarks import inputs, networks
from benchmarks.report import Row, Section
from benchmarks.settings import Settings
from benchmarks.timing import alternate, median_times
from inferloom import symbol as sym

# For each network: the tensor at which its gradient is taken, and its workloads.
WORKLOADS = {
    "resnet50": ("pixel_values", {"1": inputs.images(1), "8": inputs.images(8)}),
    "minilm": ("/embeddings/word_embeddings/Gather_output_0", {"16x64": inputs.text(16, 64)}),
}


def measure(settings: Settings) -> Iterator[Row]:
    for name in (name for name in WORKLOADS if name in settings.networks):
        at, workloads = WORKLOADS[name]
        y = sym.from_onnx(networks.path(name))
        model = sym.group([y, *sym.gradient(y, y.internals()[at])]).to_onnx()
        for threads in settings.threads:
            both = inferloom.load(model, backends=settings.backends, threads=threads, cache_dir=settings.cache_dir)
            contestants = {"forward": settings.load(name, threads).run, "with gradient": both.run}
            for size, feeds in workloads.items():
                times = alternate({who: partial(run, feeds) for who, run in contestants.items()}, settings.rounds)
                forward, backward = times.values()
                ratios = [slow / fast for fast, slow in zip(forward, backward, strict=True)]
                yield {
                    "workload": f"{name} {size}",
                    "threads": str(threads),
                    **median_times(times),
                    "ratio": f"{statistics.median(backward) / statistics.median(forward):.2f}",
                    "range": f"{min(ratios):.2f}-{max(ratios):.2f}",
                }


SECTION = Section(
    "Input gradients",
    "Ratio: the time for the output and its gradient together, divided by the time for the output alone.",
    measure,
)
