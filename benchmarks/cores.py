"""Times the CPU back end on 1 to 16 threads beside ONNX Runtime, on ResNet-50 and BERT-base with seeded weights.

It downloads nothing, so that it runs on a GPU's host, which has many cores. Usage: python -m benchmarks.cores
"""

import argparse
import statistics
import tempfile
from functools import partial
from pathlib import Path

import onnx
import onnxruntime

import inferloom
from benchmarks import machine, seeded
from benchmarks.accuracy import require_close
from benchmarks.peers import onnx_runtime
from benchmarks.timing import alternate, median_times, speed_up

_THREADS = (1, 2, 4, 8, 16)


def compare(name: str, folder: Path, batches: list[int], rounds: int) -> None:
    network, alone = seeded.NETWORKS[name], {}
    onnx.save(network.model(), file := folder / "model.onnx")
    for threads in (count for count in _THREADS if count <= machine.cores()):
        ours = inferloom.load(file, backends=["cpu"], threads=threads, cache_dir=folder).run
        theirs = onnx_runtime(file, threads)
        for batch in batches:
            feeds = network.feeds(batch)
            require_close(ours(feeds), theirs(feeds))
            times = alternate({"inferloom": partial(ours, feeds), "ONNX Runtime": partial(theirs, feeds)}, rounds)
            seconds = statistics.median(times["inferloom"])
            cells = median_times(times) | speed_up(times["ONNX Runtime"], times["inferloom"])
            scaling = alone.setdefault(batch, seconds) / seconds
            print(f"| {name} | {batch} | {threads} | {' | '.join(cells.values())} | {scaling:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, nargs="+", default=[1])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print(f"{machine.processor()}; ONNX Runtime {onnxruntime.__version__}\n")
    print("| Network | Batch | Threads | inferloom | ONNX Runtime | Speed-up | Range | Against our one thread |")
    print("|---" * 8 + "|")
    for name in seeded.NETWORKS:
        with tempfile.TemporaryDirectory() as folder:
            compare(name, Path(folder), arguments.batches, arguments.rounds)


if __name__ == "__main__":
    main()
