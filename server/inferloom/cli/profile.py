"""`inferloom profile`: where a request's time goes, as bars and as a trace that Perfetto opens."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from rich.filesize import decimal
from rich.progress_bar import ProgressBar
from rich.table import Column, Table

from inferloom.cli import flags, tensor_files, terminal
from inferloom.errors import InvalidArgumentError
from inferloom.serving.samples import make_inputs
from inferloom_client import Client
from inferloom_client.arrays import to_array
from inferloom_client.descriptors import UNKNOWN
from inferloom_client.steps import Timing

_BAR_WIDTH = 16


def profile(
    model: flags.ModelName,
    inputs: flags.InputFiles = None,
    shape: flags.Shapes = None,
    shape_profile: flags.ShapeProfile = None,
    runs: Annotated[int, flags.flag("--runs", "How many runs to take the median of.", min=1, max=1000)] = 10,
    top: Annotated[int | None, flags.flag("--top", "Show only this many steps, the slowest first.", min=1)] = None,
    trace: Annotated[Path | None, flags.flag("--trace", "Write a JSON trace that Perfetto opens.")] = None,
    timeout: flags.Timeout = 300,
    version: Annotated[int | None, flags.version_flag("The version to run; by default the highest.")] = None,
    as_json: flags.AsJson = False,
    *,
    remote: flags.Remote,
) -> None:
    """Time each step of a model, on made-up inputs or on those in files."""
    shapes, given = flags.parse_shapes(shape), tensor_files.read_all(inputs)
    if given and (shapes or shape_profile):
        raise InvalidArgumentError("--shape and --profile are for made-up inputs; give them or input files, not both")
    with remote.connect(Client) as client:
        network = client.network(model, version=version, timeout=timeout)
        declared = network.describe(shapes, profile=shape_profile).inputs
        feeds = (
            tensor_files.name_inputs(model, given, declared)
            if given
            else make_inputs(declared, shapes, {}, np.random.default_rng(0))
        )
        timings = network.profile(feeds, runs)

    sizes = {name: list(to_array(value, None).shape) for name, value in feeds.items()}
    if trace:
        terminal.write_text(trace, json.dumps(_trace(model, timings)))
    if as_json:
        terminal.print_json({"model": model, "shapes": sizes, "runs": runs, "steps": list(map(_record, timings))})
        return
    _print_bars(timings, top)
    total = sum(each.seconds for each in timings)
    ran = ", ".join(f"{name} {size}" for name, size in sizes.items()) or "no inputs"
    print(
        f"\n{len(timings)} steps in {total * 1e3:.3f} ms, each the median of {runs} runs on {terminal.printable(ran)}"
    )
    if not given and any(UNKNOWN in (each.user_shape or ()) for each in declared):
        print("Dynamic sizes were taken as 1; choose others with --shape.")


def _record(timing: Timing) -> dict[str, Any]:
    costs = {"seconds": timing.seconds, "operations": timing.operations, "bytes_moved": timing.bytes_moved}
    return asdict(timing.step) | costs


def _gigaflops(timing: Timing) -> float:
    return timing.operations / timing.seconds / 1e9 if timing.seconds else 0


def _print_bars(timings: list[Timing], top: int | None) -> None:
    total, longest = sum(each.seconds for each in timings) or 1, max((each.seconds for each in timings), default=1)
    figures = (Column(heading, justify="right", no_wrap=True) for heading in ("ms", "%", "GFLOP/s", "Bytes"))
    table = Table(
        Column("Step", justify="right", no_wrap=True),
        Column("Layers", overflow="fold"),
        Column("Kernel", overflow="fold"),
        *figures,
        "",
        box=None,
        pad_edge=False,
        collapse_padding=True,
        header_style="bold",
    )
    numbered = list(enumerate(timings))
    for number, each in sorted(numbered, key=lambda pair: -pair[1].seconds)[:top] if top else numbered:
        first, *others = each.step.layers or ("",)
        table.add_row(
            str(number),
            terminal.printable(first) + f" +{len(others)}" * bool(others),
            terminal.printable(f"{each.step.backend} {each.step.kernel}"),
            f"{each.seconds * 1e3:.3f}",
            f"{100 * each.seconds / total:.1f}",
            f"{_gigaflops(each):.1f}" if each.operations else "",
            decimal(each.bytes_moved).replace(" bytes", " B"),
            ProgressBar(longest, each.seconds, _BAR_WIDTH, complete_style="cyan", finished_style="cyan"),
        )
    terminal.console().print(table)


def _trace(model: str, timings: list[Timing]) -> dict[str, Any]:
    """Chrome's trace event format, in microseconds: the median of each step, end to end, on a track per back end."""
    tracks = {name: number for number, name in enumerate(dict.fromkeys(each.step.backend for each in timings), 1)}
    events: list[dict[str, Any]] = [{"ph": "M", "pid": 1, "name": "process_name", "args": {"name": model}}]
    events += [
        {"ph": "M", "pid": 1, "tid": track, "name": "thread_name", "args": {"name": name}}
        for name, track in tracks.items()
    ]
    start = 0
    for each in timings:
        # In whole nanoseconds, and one apart, so that rounding cannot make neighbours overlap.
        length = max(round(each.seconds * 1e9), 1)
        name = " ".join((each.step.kernel, *each.step.layers[:1]))
        place = {"pid": 1, "tid": tracks[each.step.backend], "ts": start / 1e3, "dur": length / 1e3}
        events.append({"ph": "X", "name": name, **place, "args": _record(each) | {"gflops": _gigaflops(each)}})
        start += length + 1
    return {"traceEvents": events, "displayTimeUnit": "ms"}
