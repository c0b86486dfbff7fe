"""Times the CUDA back end beside PyTorch with CUDA graphs, on ResNet-50 and BERT-base with seeded weights.

Both sides go from arrays on the host to an FP32 answer on the host, through pinned memory. It needs PyTorch and a
GPU, and downloads nothing. Usage: python -m benchmarks.gpu [--precision fp16]
"""

import argparse
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional

import inferloom
from benchmarks import seeded
from benchmarks.inputs import Tensors
from benchmarks.report import median_times, speed_up
from benchmarks.timing import alternate
from inferloom.runtime import survey_backends

TYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2, "bf16": 5e-2}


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


def graphed(network: TorchLayers, feeds: Tensors) -> Callable[[], np.ndarray]:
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

    return run


def compare(name: str, precision: str, rounds: int) -> None:
    layers, model, make_feeds = seeded.NETWORKS[name]
    ours = inferloom.load(model(), backends=["cuda"], precision=precision)
    theirs, exact = (TorchLayers(layers, each, "cuda") for each in (TYPES[precision], torch.float32))
    for batch in (1, 32):
        feeds = make_feeds(batch)
        expected = exact(**{name: torch.from_numpy(array) for name, array in feeds.items()}).cpu().numpy()
        error = np.abs(ours.run(feeds)["y"] - expected).max() / np.abs(expected).max()
        if not error < TOLERANCES[precision]:
            raise SystemExit(f"{name} at batch {batch} is off by {error:.1e} of its largest output")
        contestants = {"inferloom": lambda feeds=feeds: ours.run(feeds), "PyTorch": graphed(theirs, feeds)}
        times = alternate(contestants, rounds)
        cells = median_times(times) | speed_up(times["PyTorch"], times["inferloom"])
        print(f"| {name} | {batch} | {' | '.join(cells.values())} | {error:.1e} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", choices=TYPES, default="fp16")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    report = next(each for each in survey_backends() if each.name == "cuda")
    if not report.available:
        raise SystemExit(f"the cuda back end is not available: {report.detail}")
    # FP32 means FP32 on both sides.
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    print(f"{report.detail}; PyTorch {torch.__version__}; {arguments.precision}\n")
    print("| Network | Batch | inferloom | PyTorch | Speed-up | Range | Our error |\n" + "|---" * 7 + "|")
    with torch.inference_mode():
        for name in seeded.NETWORKS:
            compare(name, arguments.precision, arguments.rounds)


if __name__ == "__main__":
    main()
