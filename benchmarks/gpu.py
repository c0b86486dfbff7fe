"""Times the CUDA back end beside PyTorch with CUDA graphs, on ResNet-50 and BERT-base with seeded weights.

Host to host, both sides go from arrays on the host to an FP32 answer on the host, through pinned memory. On the device,
each replays its graph and copies nothing. It needs PyTorch and a GPU, and downloads nothing.
Usage: python -m benchmarks.gpu [--precision fp16 ...]
"""

import argparse
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.nn import functional

import inferloom
from benchmarks import seeded
from benchmarks.accuracy import require_close
from benchmarks.inputs import Tensors
from benchmarks.timing import Work, alternate, median_times, speed_up
from inferloom.backends.cuda.cupy_device import CupyStream
from inferloom.runtime import survey_backends

TYPES = {"fp32": torch.float32, "tf32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
TOLERANCES = {"fp32": 1e-4, "tf32": 1e-2, "fp16": 1e-2, "bf16": 5e-2}
# So many replays follow each other before the one wait.
_REPLAYS = 10


class TorchLayers:
    """Convolutions have their channels last, and attention is PyTorch's fused one."""

    add, relu, gelu, dense = map(staticmethod, (torch.add, torch.relu_, functional.gelu, functional.linear))

    def __init__(self, network: Callable[..., torch.Tensor], dtype: torch.dtype, device: str) -> None:
        self._network, self._dtype, self._device = network, dtype, device
        self._weights: dict[int, torch.Tensor] = {}

    def __call__(self, **feeds: torch.Tensor) -> torch.Tensor:
        self._used = 0
        return self._network(self, **{name: self._laid_out(each) for name, each in feeds.items()}).float()

    def weight(self, shape: Sequence[int], spread: float, mean: float = 0) -> torch.Tensor:
        self._used += 1
        if self._used not in self._weights:
            self._weights[self._used] = self._laid_out(torch.from_numpy(seeded.draw(self._used, shape, spread, mean)))
        return self._weights[self._used]

    def convolve(self, x: Any, weight: Any, bias: Any, margin: int, stride: int) -> torch.Tensor:
        return functional.conv2d(x, weight, bias, stride, margin)

    def max_pool(self, x: Any) -> torch.Tensor:
        return functional.max_pool2d(x, 3, 2, 1)

    def average(self, x: Any) -> torch.Tensor:
        return x.mean((2, 3))

    def norm(self, x: Any, scale: Any, bias: Any) -> torch.Tensor:
        return functional.layer_norm(x, scale.shape, scale, bias)

    def embed(self, words: Any, places: Any, ids: Any) -> torch.Tensor:
        return functional.embedding(ids, words) + places[: ids.shape[1]]

    def mask(self, kept: Any) -> torch.Tensor:
        return (1 - kept[:, None, None].to(self._dtype)) * torch.finfo(self._dtype).min

    def attend(self, q: Any, k: Any, v: Any, mask: Any, heads: int, depth: int) -> torch.Tensor:
        q, k, v = (each.unflatten(2, (heads, depth)).transpose(1, 2) for each in (q, k, v))
        return functional.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)

    def _laid_out(self, x: torch.Tensor) -> torch.Tensor:
        layout = torch.channels_last if x.ndim == 4 else torch.contiguous_format
        return x.to(self._device, self._dtype if x.is_floating_point() else x.dtype, memory_format=layout)


def graphed(network: TorchLayers, feeds: Tensors) -> tuple[Work, Work]:
    """A run from host to host, and the replays."""
    pinned = {name: torch.from_numpy(array).pin_memory() for name, array in feeds.items()}
    resident = {name: each.cuda() for name, each in pinned.items()}
    # A capture must come after the first runs, and those must not be on the default stream.
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            network(**resident)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = network(**resident)
    answer = torch.empty(result.shape, pin_memory=True)

    def run() -> np.ndarray:
        for name, array in feeds.items():
            pinned[name].numpy()[...] = array
            resident[name].copy_(pinned[name], non_blocking=True)
        graph.replay()
        answer.copy_(result, non_blocking=True)
        torch.cuda.synchronize()
        return answer.numpy().copy()

    return run, partial(_replays, graph.replay, torch.cuda.synchronize)


def replayed(network: inferloom.Network, feeds: Tensors) -> tuple[Work, Work]:
    """The same two for inferloom. The replays are good until it has run anything else."""
    network.run(feeds)
    with mock.patch.object(CupyStream, "replay", autospec=True, side_effect=CupyStream.replay) as replay:
        network.run(feeds)
    stream, graph = replay.call_args.args
    return partial(network.run, feeds), partial(_replays, partial(stream.replay, graph), stream.wait)


def _replays(replay: Work, wait: Work) -> None:
    for _ in range(_REPLAYS):
        replay()
    wait()


def _allow_tf32(is_allowed: bool) -> None:
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = is_allowed


def compare(name: str, precision: str, rounds: int, cache: str) -> None:
    layers, model, make_feeds = seeded.NETWORKS[name]
    ours = inferloom.load(model(), backends=["cuda"], precision=precision, cache_dir=cache)
    theirs, exact = (TorchLayers(layers, each, "cuda") for each in (TYPES[precision], torch.float32))
    for batch in (1, 32):
        feeds = make_feeds(batch)
        _allow_tf32(False)
        expected = exact(**{name: torch.from_numpy(array) for name, array in feeds.items()}).cpu().numpy()
        error = require_close(ours.run(feeds), {"y": expected}, TOLERANCES[precision])
        _allow_tf32(precision == "tf32")
        cells = [name, precision, str(batch)]
        for our, their, runs in zip(replayed(ours, feeds), graphed(theirs, feeds), (1, _REPLAYS), strict=True):
            times = alternate({"inferloom": our, "PyTorch": their}, rounds)
            times = {who: [seconds / runs for seconds in each] for who, each in times.items()}
            cells += [
                *median_times(times).values(),
                "{speed-up} ({range})".format_map(speed_up(times["PyTorch"], times["inferloom"])),
            ]
        print(f"| {' | '.join(cells)} | {error:.0e} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", choices=TYPES, nargs="+", default=["fp16"])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    report = next(each for each in survey_backends() if each.name == "cuda")
    if not report.available:
        raise SystemExit(f"the cuda back end is not available: {report.detail}")
    torch.backends.cudnn.benchmark = True
    print(f"{report.detail}; PyTorch {torch.__version__}\n")
    print("| Network | Precision | Batch | Host to host | PyTorch | Speed-up | Device | PyTorch | Speed-up | Error |")
    print("|---" * 10 + "|", flush=True)
    with torch.inference_mode(), tempfile.TemporaryDirectory() as cache:
        for precision in arguments.precision:
            for name in seeded.NETWORKS:
                compare(name, precision, arguments.rounds, cache)


if __name__ == "__main__":
    main()
