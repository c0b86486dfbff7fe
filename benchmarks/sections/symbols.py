"""The time that symbols and passes take on a long chain, which should be in proportion to its length."""

from collections.abc import Iterator
from functools import partial, reduce

from benchmarks.report import Row, Section
from benchmarks.settings import Settings
from benchmarks.timing import seconds
from inferloom import symbol as sym

LENGTHS = (1_000, 10_000)


def _chain(length: int) -> sym.Symbol:
    return reduce(lambda y, _: sym.op.Tanh(y), range(length), sym.variable("x", (4,), "float32"))


JOBS = {
    "compose": lambda length, y: _chain(length),
    "JSON and back": lambda length, y: sym.from_json(y.to_json()),
    "ONNX and back": lambda length, y: sym.from_onnx(y.to_onnx()),
    "PlanMemory": lambda length, y: sym.Graph(y).apply_passes(["InferShape", "InferType", "PlanMemory"]),
    "Gradient": lambda length, y: sym.gradient(y, y.list_input_variables()),
}


def measure(settings: Settings) -> Iterator[Row]:
    chains = {length: _chain(length) for length in LENGTHS}
    for name, job in JOBS.items():
        job(1, _chain(1))
        short, long = (seconds(partial(job, *pair)) for pair in chains.items())
        yield {
            "job": name,
            "1,000 nodes": f"{short:.2f} s",
            "10,000 nodes": f"{long:.2f} s",
            "ratio": f"{long / short:.1f}",
        }


SECTION = Section("Symbols on a chain", "Ratio: 10 is in proportion. Each is timed once.", measure)
