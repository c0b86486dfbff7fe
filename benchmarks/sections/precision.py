"""8-bit integers and bfloat16, against the peers in the same precision."""

import statistics
from collections.abc import Iterator

from benchmarks import inputs, networks
from benchmarks.accuracy import require_close, require_same_directions
from benchmarks.peers import PEERS, Run, onnx_runtime, open_vino
from benchmarks.report import Row, Section
from benchmarks.sections.engine import WORKLOADS
from benchmarks.settings import Settings
from benchmarks.timing import milliseconds, speed_up, turns_on, until_steady
from inferloom.backends.cpu.target import host

_QUANTISED = "minilm-int8"
_BF16_TOLERANCE = 5e-2


def measure(settings: Settings) -> Iterator[Row]:
    target = host()
    for threads in settings.threads:
        for name in settings.networks:
            file = networks.path(name)
            if name == _QUANTISED:
                ours, feeds = settings.load(name, threads).run, inputs.text(16, 64)
                peers = {peer: load(file, threads) for peer, load in PEERS.items()}
                cosine = require_same_directions(ours(feeds), peers["ONNX Runtime"](feeds))
                yield _row(settings, f"{name} 16x64", threads, peers, ours, feeds, f"cosine {cosine:.3f}")
            elif target and target.multiplies_bfloat16:
                ours, exact = settings.load(name, threads, "bf16").run, onnx_runtime(file, threads)
                peers = {"OpenVINO": open_vino(file, threads, "bf16")}
                for size, feeds in WORKLOADS[name].items():
                    error = require_close(ours(feeds), exact(feeds), _BF16_TOLERANCE)
                    yield _row(settings, f"{name} {size} bf16", threads, peers, ours, feeds, f"{error:.0e}")


def _row(
    settings: Settings, workload: str, threads: int, peers: dict[str, Run], ours: Run, feeds: inputs.Tensors, error: str
) -> Row:
    times = until_steady(turns_on(feeds, peers | {"inferloom": ours}), settings.rounds)
    fastest = min(peers, key=lambda peer: statistics.median(times[peer]))
    return {
        "workload": workload,
        "threads": str(threads),
        "faster peer": fastest,
        "its time": milliseconds(statistics.median(times[fastest])),
        "inferloom": milliseconds(statistics.median(times["inferloom"])),
        **speed_up(times[fastest], times["inferloom"]),
        "error": error,
    }


SECTION = Section(
    "Reduced precision",
    "Errors are against ONNX Runtime. BF16 is measured only on processors that have its instructions. "
    "Where they are slower than FP32's, inferloom stays in FP32, as the error shows.",
    measure,
    (*networks.CORE, _QUANTISED),
)
