"""What a section hands back, and how its figures are written."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from benchmarks.networks import CORE
from benchmarks.settings import Settings

Row = dict[str, str]
OVER_BASELINE = "over baseline"


@dataclass(frozen=True)
class Section:
    """One table. `measure` yields its rows, each from column heading to cell, as they are measured."""

    title: str
    note: str
    measure: Callable[[Settings], Iterator[Row]]
    # The networks that it can measure.
    networks: tuple[str, ...] = CORE


def megabytes(count: int) -> str:
    return f"{count / 1e6:.0f} MB"


def mean_row(rows: Sequence[Row], threads: int) -> Row:
    """Of the speed-ups on so many threads."""
    chosen = [row for row in rows if row["threads"] == str(threads)]
    means = {
        column: f"{statistics.geometric_mean(float(row[column]) for row in chosen):.2f}"
        for column in ("speed-up", OVER_BASELINE)
        if column in rows[0]
    }
    return dict.fromkeys(rows[0], "") | {"workload": "geometric mean", "threads": str(threads)} | means
