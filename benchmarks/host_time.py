"""The host's share of a batch on a GPU, on a device that does nothing. It needs no GPU.

It times 32 requests of one image or text beside one request of 32, from arrays to arrays, with the copies into pinned
memory. Usage: python -m benchmarks.host_time
"""

import argparse
import statistics
import tempfile
from collections.abc import Sequence
from functools import partial
from typing import Any
from unittest import mock

import numpy as np

import inferloom
from benchmarks import seeded
from benchmarks.timing import alternate, median_times
from inferloom.backends.cuda import backend
from inferloom.backends.cuda.device import ALIGNMENT, Device, Driver, Memory, Stream, Usage

_BATCH = 32


class IdleStream(Stream):
    def _nothing(self, *arguments: Any) -> None:
        pass

    upload = download = launch = replay = wait = _nothing

    def capture(self, calls: Sequence[object]) -> object:
        return object()

    def time(self, calls: Sequence[object]) -> float:
        return 0


class IdleDevice(Device):
    def allocate(self, size: int) -> Memory:
        return Memory(ALIGNMENT, size, None)

    def pinned(self, size: int) -> np.ndarray:
        return np.zeros(size, np.uint8)

    def load(self, codes: Sequence[object], cache: object) -> list[object]:
        return list(codes)

    def stream(self) -> Stream:
        return IdleStream()

    def usage(self) -> Usage:
        return Usage(0, self.total_bytes, None)


class IdleDriver(Driver):
    def survey(self) -> tuple[bool, str]:
        return True, "a device that does nothing"

    def count(self) -> int:
        return 1

    def _open(self, number: int) -> Device:
        return IdleDevice(number, "idle", 90, 132, 80 * 2**30)


def compare(name: str, rounds: int, cache: str) -> None:
    network = inferloom.load(seeded.NETWORKS[name].model(), backends=["cuda"], precision="fp16", cache_dir=cache)
    whole = seeded.NETWORKS[name].feeds(_BATCH)
    singles = [{name: array[number : number + 1].copy() for name, array in whole.items()} for number in range(_BATCH)]
    batches = {"one": singles[:1], "whole": [whole], "singles": singles}
    assert all(isinstance(each, dict) for batch in batches.values() for each in network.run_batch(batch))
    times = alternate({label: partial(network.run_batch, batch) for label, batch in batches.items()}, rounds)
    ratio = statistics.median(times["singles"]) / statistics.median(times["whole"])
    print(f"| {name} | {len(network.steps)} | {' | '.join(median_times(times).values())} | {ratio:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    print(f"| Network | Launches | One | One request of {_BATCH} | {_BATCH} requests of one | Ratio |\n{'|---' * 6}|")
    with (
        mock.patch.object(backend.CudaBackend, "driver", IdleDriver()),
        mock.patch.object(backend, "is_trusted", return_value=True),
        tempfile.TemporaryDirectory() as cache,
    ):
        for name in seeded.NETWORKS:
            compare(name, arguments.rounds, cache)


if __name__ == "__main__":
    main()
