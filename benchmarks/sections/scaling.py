"""How time and memory grow with the size of a request, and what a server costs when it has nothing to do."""

import statistics
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import onnx.parser

import inferloom
from benchmarks import inputs, networks
from benchmarks.isolated import in_new_process, peak_growth
from benchmarks.report import Row, Section
from benchmarks.settings import Settings
from benchmarks.timing import alternate
from inferloom_client import Client
from tests.server_process import serve

_ATTENTION = """<ir_version: 10, opset_import: ["": 21]> g (float[8, n, 64] x) => (y) {
    k = Transpose<perm=[0, 2, 1]>(x)  s = MatMul(x, k)  p = Softmax(s)  y = MatMul(p, x)
}"""
_TENFOLD = {
    "minilm": ("8 to 80 sentences of 64", partial(inputs.text, length=64), 8),
    "resnet50": ("2 to 20 images", inputs.images, 2),
    "attention": ("1,000 to 10,000 tokens", lambda length: inputs.noise("x", 8, length, 64), 1000),
}
_IDLE_SECONDS = 10


def measure(settings: Settings) -> Iterator[Row]:
    for name, (change, make, size) in _TENFOLD.items():
        if name in settings.networks or name == "attention":
            run, requests = _load(settings, name).run, {"small": make(size), "large": make(10 * size)}
            times = alternate({which: partial(run, feeds) for which, feeds in requests.items()}, settings.rounds)
            small, large = (in_new_process(_memory, settings, name, feeds) for feeds in requests.values())
            slower = statistics.median(times["large"]) / statistics.median(times["small"])
            yield {
                "network": name,
                "request": change,
                "time": f"{slower:.1f} times",
                "memory": f"{large / small:.1f} times",
            }


def measure_idle(settings: Settings) -> Iterator[Row]:
    with serve(f"minilm={networks.path('minilm')}") as server, Client(server.address) as client:
        client.infer("minilm", inputs.text(4, 64))
        time.sleep(1)
        before = _processor_seconds(server.process.pid)
        time.sleep(_IDLE_SECONDS)
        used = _processor_seconds(server.process.pid) - before
    yield {"network": "minilm", "idle for": f"{_IDLE_SECONDS} s", "share of one core": f"{used / _IDLE_SECONDS:.3%}"}


def _load(settings: Settings, name: str) -> inferloom.Network:
    if name != "attention":
        return settings.load(name, max(settings.threads))
    return inferloom.load(onnx.parser.parse_model(_ATTENTION), backends=settings.backends, cache_dir=settings.cache_dir)


def _memory(settings: Settings, name: str, feeds: inputs.Tensors) -> int:
    return peak_growth(partial(_load(settings, name).run, feeds))


def _processor_seconds(process: int) -> float:
    threads = Path(f"/proc/{process}/task").iterdir()
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9


SECTION = Section(
    "At ten times the size",
    "Memory: how far the resident set rises during a first run. Attention's work grows with the square of its length.",
    measure,
    ("minilm", "resnet50"),
)
IDLE = Section(
    "An idle server", "Processor time of all its threads, with a client connected.", measure_idle, ("minilm",)
)
