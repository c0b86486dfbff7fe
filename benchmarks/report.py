"""What a section hands back, and how its figures are written."""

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


def megabytes(count: int) -> str:
    return f"{count / 1e6:.0f} MB"
