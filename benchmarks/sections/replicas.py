"""What one more server of a model costs its host, and what one more model costs its server."""

import itertools
import re
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

from benchmarks.report import Row, Section, megabytes
from benchmarks.sections.loading import NETWORKS, file_and_feeds
from benchmarks.settings import Settings
from benchmarks.timing import milliseconds, seconds
from inferloom_client import Client
from tests.server import graphs
from tests.server_process import Server, serve

_MODELS, _WINDOW = 200, 5
# An idle server lets go of its arenas after five seconds.
_SETTLING_SECONDS = 6


def _held(servers: Sequence[Server]) -> int:
    """A page that several of them map counts once."""
    time.sleep(_SETTLING_SECONDS)
    texts = (Path(f"/proc/{server.process.pid}/smaps_rollup").read_text() for server in servers)
    return sum(int(re.findall(r"^Pss:\s*(\d+)", text, re.MULTILINE)[0]) for text in texts) * 1024


def measure_sharing(settings: Settings) -> Iterator[Row]:
    for name in settings.networks:
        file, feeds = file_and_feeds(name)
        with ExitStack() as stack:
            flags = *settings.server_flags, "--allow-folder", file.parent
            servers = [stack.enter_context(serve(*flags)) for _ in range(2)]
            totals = [_held(servers)]
            for server in servers:
                with Client(server.address) as client:
                    client.load("model", str(file))
                    client.infer("model", feeds, outputs=[client.describe("model").outputs[0].tensor_name])
                totals.append(_held(servers))
            weights = int(servers[0].metric("inferloom_model_memory_bytes", model="model"))
        second = totals[2] - totals[1]
        yield {
            "network": name,
            "weights": megabytes(weights),
            "first server": megabytes(totals[1] - totals[0]),
            "second server": megabytes(second),
            "share of the weights": f"{second / weights:.2f}",
        }


def measure_crowd(settings: Settings) -> Iterator[Row]:
    numbers = itertools.count()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:

        def load(client: Client) -> float:
            file = graphs.save(graphs.scale(number := next(numbers)), Path(folder, f"{number}.onnx"))
            return seconds(lambda: client.load(f"m{number}", str(file)))

        clients = []
        for count in (10, _MODELS):
            server = stack.enter_context(serve(*settings.server_flags, "--allow-folder", folder))
            clients.append(client := stack.enter_context(Client(server.address)))
            for _ in range(count - _WINDOW):
                load(client)
        turns = [[*map(load, clients)] for _ in range(2 * _WINDOW)]
    early, late = map(statistics.median, zip(*turns, strict=True))
    yield {"10th load": milliseconds(early), f"{_MODELS}th load": milliseconds(late), "ratio": f"{late / early:.2f}"}


SHARING = Section(
    "Two servers of one model",
    "What loading the model and one request add to the proportional set sizes of two servers that share a cache. The "
    "first starts with none of it.",
    measure_sharing,
    NETWORKS,
)
CROWD = Section(
    f"{_MODELS} small models in one server",
    "Each is the median of the ten loads round it, in two servers that take turns.",
    measure_crowd,
)
