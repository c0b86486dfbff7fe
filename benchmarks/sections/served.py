"""Sentences of mixed lengths, sent by perf_analyzer to inferloom and to Triton with ONNX Runtime."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace

from benchmarks import inputs, networks, servers
from benchmarks.accuracy import require_close
from benchmarks.baseline import BASELINE, environment_of
from benchmarks.peers import onnx_runtime
from benchmarks.report import OVER_BASELINE, Row, Section
from benchmarks.servers import OURS, TRITON
from benchmarks.settings import Settings
from benchmarks.timing import milliseconds, speed_up
from tests.server_process import serve

NETWORK = "minilm"
IN_FLIGHT = (1, 16, 32)
SENTENCES = 1000

_CONFIG = """
max_batch_size: 32
dynamic_batching {}
input [
  { name: "input_ids" data_type: TYPE_INT64 dims: -1 },
  { name: "attention_mask" data_type: TYPE_INT64 dims: -1 },
  { name: "token_type_ids" data_type: TYPE_INT64 dims: -1 }
]
output { name: "last_hidden_state" data_type: TYPE_FP32 dims: [ -1, 384 ] }
"""


def measure(settings: Settings) -> Iterator[Row]:
    if NETWORK not in settings.networks:
        return
    file, requests = networks.path(NETWORK), inputs.sentences(SENTENCES, repeating=True)
    data = [
        {name: {"content": array[0].tolist(), "shape": array[0].shape} for name, array in feeds.items()}
        for feeds in requests
    ]
    with ExitStack() as stack, tempfile.NamedTemporaryFile("w") as traffic:
        addresses = stack.enter_context(servers.side_by_side(settings, file, file, _CONFIG))
        if settings.baseline:
            flags = replace(settings, cache_dir=settings.cache_dir / BASELINE).server_flags
            other = serve(f"{servers.MODEL}={file}", *flags, env=environment_of(settings.baseline))
            addresses[BASELINE] = stack.enter_context(other).address
        json.dump({"data": data}, traffic)
        traffic.flush()
        peer = onnx_runtime(file, threads=1)
        for feeds in requests[:8]:
            for address in addresses.values():
                require_close(servers.infer(address, feeds), peer(feeds))

        for count in IN_FLIGHT:
            options = ("--input-data", traffic.name, "--concurrency-range", count, "--async")
            runs = servers.drive_in_turns(addresses, options, settings.rounds)
            times = {name: [1 / run.per_second for run in each] for name, each in runs.items()}
            gain = speed_up(times[TRITON], times[OURS])
            if settings.baseline:
                gain[OVER_BASELINE] = speed_up(times[BASELINE], times[OURS])["speed-up"]
            for name in addresses:
                figures = servers.typical(runs[name])
                yield {
                    "server": name,
                    "in flight": str(count),
                    "requests/s": f"{figures.per_second:.0f}",
                    "median": milliseconds(figures.median),
                    "p99": milliseconds(figures.p99),
                    **(gain if name == OURS else dict.fromkeys(gain, "")),
                }


SECTION = Section(
    "Served MiniLM, one sentence a request",
    "Speed-up: our requests a second divided by Triton's. Triton 2.51 runs one instance of a model.py that calls "
    "ONNX Runtime, with dynamic batching.",
    measure,
    (NETWORK,),
)
