"""Times the CUDA back end beside PyTorch with CUDA graphs, on ResNet-50, BERT-base and a decoder, all seeded.

Host to host, both sides go from arrays on the host to an FP32 answer on the host, through pinned memory. On the device,
each replays its graph and copies nothing. It needs PyTorch and a GPU, and downloads nothing.
Usage: python -m benchmarks.gpu [--precision fp16 ...]
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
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
from inferloom.generation import Generator, Limits, Stream, find_decoder
from inferloom.runtime import Engine, Options, survey_backends
from inferloom.runtime.plan import unreported

TYPES = {"fp32": torch.float32, "tf32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
TOLERANCES = {"fp32": 1e-4, "tf32": 1e-2, "fp16": 1e-2, "bf16": 5e-2}
# So many replays follow each other before the one wait.
_REPLAYS = 10
_PROMPT = 32


class TorchLayers:
    """Convolutions have their channels last, and attention is PyTorch's fused one."""

    add, relu, gelu, dense = map(staticmethod, (torch.add, torch.relu_, functional.gelu, functional.linear))
    linear = dense

    def __init__(self, network: Callable[..., torch.Tensor], dtype: torch.dtype, device: str) -> None:
        self._network, self._dtype, self._device = network, dtype, device
        self._weights: dict[int, torch.Tensor] = {}
        self._caches: dict[tuple[int, int], torch.Tensor] = {}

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

    def look_up(self, words: Any, ids: Any) -> torch.Tensor:
        return functional.embedding(ids, words)

    def rms_norm(self, x: Any, scale: Any) -> torch.Tensor:
        return functional.rms_norm(x, scale.shape, scale, 1e-5)

    def gate(self, a: Any, b: Any) -> torch.Tensor:
        return functional.silu(a) * b

    def attend_to_past(self, number: int, q: Any, k: Any, v: Any, places: Any, cos: Any, sin: Any, heads: int) -> Any:
        """With a cache of fixed size, as a graph needs. What all the layers share is computed at the first."""
        if number == 0:
            self._angles = torch.cat([cos[places]] * 2, -1), torch.cat([-sin[places], sin[places]], -1)
            self._seen = torch.arange(seeded.CONTEXT, device=self._device) <= places[:, None]
        q, k, v = (each.unflatten(2, (-1, seeded.HEAD)).transpose(1, 2) for each in (q, k, v))
        q, k = (torch.addcmul(x * self._angles[0], x.roll(seeded.HEAD // 2, -1), self._angles[1]) for x in (q, k))
        if (number, len(q)) not in self._caches:
            self._caches[number, len(q)] = k.new_zeros(2, len(q), heads // 3, seeded.CONTEXT, seeded.HEAD)
        cache = self._caches[number, len(q)]
        keys, values = cache[0].index_copy_(2, places, k), cache[1].index_copy_(2, places, v)
        mixed = functional.scaled_dot_product_attention(q, keys, values, self._seen, enable_gqa=True)
        return mixed.transpose(1, 2).flatten(2)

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
            cells.append(_cells({who: [seconds / runs for seconds in each] for who, each in times.items()}))
        print(f"| {' | '.join(cells)} | {error:.0e} |", flush=True)


class Greedy:
    """Reads a stream until its context is full, and notes when each token came."""

    def __init__(self) -> None:
        self.times: list[float] = []
        self.outcome: Future[None] = Future()

    def choose(self, logits: np.ndarray) -> int | None:
        if not self.times:
            self.first_logits = logits.copy()
        self.times.append(time.perf_counter())
        return int(logits.argmax()) if _PROMPT + len(self.times) < seeded.CONTEXT else None

    def end(self, error: Exception | None) -> None:
        self.outcome.set_exception(error) if error else self.outcome.set_result(None)


def generated(generator: Generator, prompts: np.ndarray) -> tuple[np.ndarray, float]:
    """The logits of each stream's first token, and the usual seconds from one token to the next."""
    readers = [Greedy() for _ in prompts]
    for prompt, reader in zip(prompts, readers, strict=True):
        generator.submit(Stream(prompt.tolist(), reader))
    for reader in readers:
        reader.outcome.result()
    return np.array([each.first_logits for each in readers]), float(np.median(np.diff(readers[-1].times)))


def compare_decoding(precision: str, rounds: int, cache: str) -> None:
    """A step makes one token for each stream. Ours includes the scheduler, and PyTorch's is one fixed graph."""
    engine = Engine(seeded.decoder_model(), Options(("cuda",), precision, cache_dir=Path(cache)))
    generator = Generator(find_decoder(engine, unreported), Limits())
    theirs, exact = (TorchLayers(seeded.decoder, each, "cuda") for each in (TYPES[precision], torch.float32))
    for batch in (1, 32):
        prompts = np.random.default_rng(batch).integers(0, 1000, (batch, _PROMPT))
        _allow_tf32(False)
        expected = exact(input_ids=torch.from_numpy(prompts), places=torch.arange(_PROMPT))[:, -1].cpu().numpy()
        error = require_close({"y": generated(generator, prompts)[0]}, {"y": expected}, TOLERANCES[precision])
        _allow_tf32(precision == "tf32")
        step, _ = graphed(theirs, {"input_ids": prompts[:, :1].copy(), "places": np.array([seeded.CONTEXT // 2])})
        times = {"inferloom": [generated(generator, prompts)[1] for _ in range(rounds)]}
        times |= alternate({"PyTorch": lambda step=step: step().argmax(-1)}, rounds)
        print(f"| Decoder, 360M, one step | {precision} | {batch} | {_cells(times)} | | | | {error:.0e} |", flush=True)
    generator.close()


def _cells(times: dict[str, list[float]]) -> str:
    ratio = "{speed-up} ({range})".format_map(speed_up(times["PyTorch"], times["inferloom"]))
    return " | ".join([*median_times(times).values(), ratio])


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
            compare_decoding(precision, arguments.rounds, cache)


if __name__ == "__main__":
    main()
