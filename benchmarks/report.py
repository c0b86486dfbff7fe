"""What a section hands back, and how its figures are written."""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from benchmarks.networks import CORE
from benchmarks.settings import Settings

Row = dict[str, str]


@dataclass(frozen=True)
class Section:
    """One table. `measure` yields its rows, each from column heading to cell, as they are measured."""

    title: str
    note: str
    measure: Callable[[Settings], Iterator[Row]]
    # The networks that it can measure.
    networks: tuple[str, ...] = CORE


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.2f} ms"


def megabytes(count: int) -> str:
    return f"{count / 1e6:.0f} MB"


def median_times(times: dict[str, list[float]]) -> Row:
    return {name: milliseconds(statistics.median(rounds)) for name, rounds in times.items()}


def speed_up(theirs: list[float], ours: list[float]) -> Row:
    """The ratio of the medians, and the range of the ratio over single rounds, which shows how noisy the run was."""
    ratios = [their / our for their, our in zip(theirs, ours, strict=True)]
    return {
        "speed-up": f"{statistics.median(theirs) / statistics.median(ours):.2f}",
        "range": f"{min(ratios):.2f}-{max(ratios):.2f}",
    }
