"""`inferloom bench`: keeps a number of requests in flight, and reports how many were answered and how fast."""

import asyncio
import itertools
import re
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Annotated, Any

import numpy as np

from inferloom.cli import flags, tensor_files, terminal
from inferloom.errors import InvalidArgumentError
from inferloom.serving.samples import make_inputs
from inferloom_client import AsyncClient, InferloomError, TensorDescriptor
from inferloom_client.arrays import to_array

_PERCENTILES = (50, 90, 99)
_MOST_SAMPLES, _MOST_SAMPLE_BYTES = 256, 256 << 20

_Feeds = Mapping[str, object]


def bench(
    model: flags.ModelName,
    inputs: flags.InputFiles = None,
    concurrency: Annotated[int, flags.flag("--concurrency", "Requests kept in flight.", min=1, max=10_000)] = 8,
    duration: Annotated[float, flags.flag("--duration", "Seconds to send for.", min=0)] = 10,
    requests: Annotated[int | None, flags.flag("--requests", "Send this many, however long it takes.", min=1)] = None,
    shape: flags.Shapes = None,
    dim: Annotated[
        list[str] | None,
        flags.flag("--dim", "A dynamic axis's size, or a range such as length=8-64. Repeatable.", metavar="NAME=SIZE"),
    ] = None,
    timeout: flags.Timeout = 30,
    version: Annotated[int | None, flags.version_flag("The version to run; by default the highest.")] = None,
    as_json: flags.AsJson = False,
    *,
    remote: flags.Remote,
) -> None:
    """Measure a model's throughput and latency, on made-up inputs or on those in files."""
    shapes, ranges, given = flags.parse_shapes(shape), _parse_ranges(dim), tensor_files.read_all(inputs)
    if given and (shapes or ranges):
        raise InvalidArgumentError("--shape and --dim are for made-up inputs; give them or input files, not both")

    async def run() -> dict[str, Any]:
        async with remote.connect(AsyncClient) as client:

            def infer(feeds: _Feeds) -> Awaitable[object]:
                return client.infer(model, feeds, version=version, timeout=timeout)

            declared = (await client.describe(model, version=version, timeout=timeout)).inputs
            samples = (
                [tensor_files.name_inputs(model, given, declared)] if given else _make_samples(declared, shapes, ranges)
            )
            # Outside the measurement: it shows a mistake at once, and pays for whatever happens only the first time.
            await infer(samples[0])
            types = {each.tensor_name: each.data_type for each in declared}
            ready = [{name: to_array(value, types[name]) for name, value in feeds.items()} for feeds in samples]
            end = time.perf_counter() + duration
            endless = itertools.cycle(ready)
            timed = itertools.takewhile(lambda _: time.perf_counter() < end, endless)
            return await _measure(infer, itertools.islice(endless, requests) if requests else timed, concurrency)

    report: dict[str, Any] = {"model": model, "concurrency": concurrency} | asyncio.run(run())
    if as_json:
        terminal.print_json(report)
        return
    print(f"{model}: {report['requests']} answered in {report['seconds']:.1f} s, with {concurrency} in flight")
    print(f"Throughput  {report['requests_per_second']:.1f} requests/s")
    if latency := report["latency_ms"]:
        print("Latency     " + ", ".join(f"{name} {value:.2f} ms" for name, value in latency.items()))
    for code, failure in report["errors"].items():
        print(f"Failed      {failure['count']} with {code}, such as: {terminal.printable(failure['example'])}")


async def _measure(
    infer: Callable[[_Feeds], Awaitable[object]], work: Iterable[_Feeds], senders: int
) -> dict[str, Any]:
    """`work` is an iterator that the senders share."""
    times: list[float] = []
    counts: Counter[str] = Counter()
    examples: dict[str, str] = {}

    async def send() -> None:
        for feeds in work:
            sent = time.perf_counter()
            try:
                await infer(feeds)
                times.append(1000 * (time.perf_counter() - sent))
            except InferloomError as error:
                counts[error.code.name] += 1
                examples.setdefault(error.code.name, str(error))

    start = time.perf_counter()
    await asyncio.gather(*(send() for _ in range(senders)))
    seconds = time.perf_counter() - start
    latency = {}
    if times:
        latency = {f"p{rank}": float(np.percentile(times, rank)) for rank in _PERCENTILES} | {"max": max(times)}
    return {
        "requests": len(times),
        "seconds": seconds,
        "requests_per_second": len(times) / seconds,
        "latency_ms": latency,
        "errors": {code: {"count": count, "example": examples[code]} for code, count in counts.items()},
    }


def _make_samples(
    declared: list[TensorDescriptor], shapes: Mapping[str, Sequence[int]], ranges: Mapping[str, tuple[int, int]]
) -> list[dict[str, Any]]:
    axes = sorted({name for each in declared for name in each.dim_names if name})
    if strays := sorted(ranges.keys() - axes):
        raise InvalidArgumentError(f"--dim {strays[0]}: the dynamic axes are {', '.join(axes) or 'none'}")
    random, samples, size = np.random.default_rng(0), [], 0
    for _ in range(_MOST_SAMPLES if ranges else 1):
        sizes = {name: int(random.integers(low, high, endpoint=True)) for name, (low, high) in ranges.items()}
        samples.append(make_inputs(declared, shapes, sizes, random))
        if (size := size + sum(array.nbytes for array in samples[-1].values())) > _MOST_SAMPLE_BYTES:
            break
    return samples


def _parse_ranges(texts: list[str] | None) -> dict[str, tuple[int, int]]:
    ranges = {}
    for name, text in flags.assignments("--dim", texts, "length=8-64").items():
        found = re.fullmatch(r"([0-9]{1,18})(?:(?:-|:|\.\.)([0-9]{1,18}))?", text.replace(" ", ""))
        if not found or int(found[1]) > int(found[2] or found[1]):
            raise InvalidArgumentError(f"--dim {name}={text}: give a size, or a rising range such as {name}=8-64")
        ranges[name] = (int(found[1]), int(found[2] or found[1]))
    return ranges
