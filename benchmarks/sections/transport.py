"""The round trip of a network that does nothing, with one request in flight, against Triton's and over HTTP."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

from benchmarks import servers
from benchmarks.accuracy import require_same_bits
from benchmarks.report import Row, Section
from benchmarks.servers import MODEL, OURS, TRITON
from benchmarks.settings import Settings
from benchmarks.timing import alternate, in_turns, median_times, speed_up
from inferloom_client import Client
from tests.server_process import HTTP, serve

_SMALL, _LARGE = 16, 4_000_000
_EMPTY = "empty grpc.aio"
_CASES = {
    "64 B, unary": (_SMALL, ()),
    "64 B, stream": (_SMALL, ("--async", "--streaming")),
    "600 kB, unary": (150_000, ()),
    "16 MB, unary": (_LARGE, ()),
}
_IDENTITY = '<ir_version: 10, opset_import: ["": 21]> g (float[n] x) => (float[n] y) { y = Identity(x) }'
_CONFIG = 'input { name: "x" data_type: TYPE_FP32 dims: -1 } output { name: "y" data_type: TYPE_FP32 dims: -1 }'


def measure(settings: Settings) -> Iterator[Row]:
    x = np.random.default_rng(0).random(_LARGE, np.float32)
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(onnx.parser.parse_model(_IDENTITY), file := Path(folder, "identity.onnx"))
        with servers.side_by_side(settings, file, None, _CONFIG) as addresses, Client(addresses[OURS]) as client:
            answers = [*(servers.infer(each, {"x": x}) for each in addresses.values()), client.infer(MODEL, {"x": x})]
            require_same_bits(answers, [{"y": x}] * len(answers))

            for case, (elements, options) in _CASES.items():
                runs = servers.drive_in_turns(addresses, ("--shape", f"x:{elements}", *options), settings.rounds)
                yield _row(case, _medians(runs))

            with servers.empty_server(addresses[OURS]) as empty:
                both = {_EMPTY: empty, OURS: addresses[OURS]}
                # Without a version, perf_analyzer looks for the one whose count of requests has risen.
                runs = servers.drive_in_turns(both, ("--shape", f"x:{_SMALL}", "-x", 1), settings.rounds)
            yield _row("64 B, unary", _medians(runs), _EMPTY)

            times: dict[str, list[float]] = {TRITON: [], OURS: []}
            for _ in range(settings.rounds):
                times[TRITON].append(servers.drive(addresses[TRITON], ("--shape", f"x:{_LARGE}")).median)
                times[OURS] += alternate({OURS: lambda: client.infer(MODEL, {"x": x})}, 1)[OURS]
            yield _row("16 MB, our shared memory", times)


def measure_http(settings: Settings) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        # perf_analyzer writes JSON only for a model with a batch dimension.
        onnx.save(onnx.parser.parse_model(_IDENTITY.replace("[n]", "[b, n]")), file := Path(folder, f"{MODEL}.onnx"))
        with serve(file, *HTTP, *settings.server_flags) as server:
            for form in ("binary", "json"):
                forms = ("--input-tensor-format", form, "--output-tensor-format", form)

                def turn(address: str, forms: tuple[str, ...] = forms) -> servers.Figures:
                    return servers.drive(address, ("--shape", f"x:{_SMALL}", *forms * (address == server.url)))

                runs = in_turns({"gRPC": server.address, "HTTP": server.url}, turn, settings.rounds)
                times = _medians(runs)
                yield {"request": f"64 B, {form}", **median_times(times), **speed_up(times["gRPC"], times["HTTP"])}


def _medians(runs: dict[str, list[servers.Figures]]) -> dict[str, list[float]]:
    return {name: [run.median for run in each] for name, each in runs.items()}


def _row(case: str, times: dict[str, list[float]], peer: str = TRITON) -> Row:
    theirs, ours = times[peer], times[OURS]
    return {"request": case, "peer": peer, **median_times({"its time": theirs, OURS: ours}), **speed_up(theirs, ours)}


SECTION = Section(
    "Transport: an identity model's median round trip",
    "perf_analyzer drives both over TCP, except that in the last row our Python client drives inferloom. "
    "Triton 2.51 runs a model.py that returns its input, and the empty server repeats a stored reply.",
    measure,
    (),
)
OVER_HTTP = Section(
    "HTTP against our own unary gRPC: an identity model's median round trip",
    "perf_analyzer drives both. Speed-up: gRPC's time divided by HTTP's.",
    measure_http,
    (),
)
