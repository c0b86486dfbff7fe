"""Printing. Results go to standard output and progress to standard error; no name acts as markup or an escape."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

import rich.progress
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

from inferloom.errors import InvalidArgumentError
from inferloom.serving.sources import Progress

_STAGES_IN_BYTES = ("downloading", "uploading")
# Those that a terminal obeys, that break a line, or that reorder the text after them.
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def console(stderr: bool = False) -> Console:
    """Lines are folded only for a terminal, so that a pipe gets one row a line."""
    result = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not result.is_terminal:
        result.width = 10_000
    return result


def printable(text: str) -> str:
    """With its control characters spelled as Python spells them."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def print_json(value: object) -> None:
    print(json.dumps(value))


def write_text(file: Path, text: str) -> None:
    try:
        file.write_text(text, "utf-8")
    except OSError as error:
        raise InvalidArgumentError(f"cannot write {file}: {error.strerror}") from None


def count_steps(steps_by_backend: Mapping[str, int]) -> str:
    return ", ".join(f"{count} on {backend}" for backend, count in steps_by_backend.items()) or "none"


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(printable(str(cell)) for cell in row))
    console().print(table)


@contextmanager
def show_progress(screen: Console) -> Iterator[Callable[[str], Progress]]:
    """Gives a function from a model's name to its callback. A terminal gets a bar, anything else a line a stage."""
    bars = rich.progress.Progress(
        rich.progress.SpinnerColumn(),
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.TextColumn("{task.fields[amount]}"),
        rich.progress.TimeElapsedColumn(),
        console=screen,
        transient=True,
        redirect_stdout=False,
    )

    def report(name: str, stage: str, done: int, total: int) -> None:
        description, spell = f"{name}: {stage}", decimal if stage in _STAGES_IN_BYTES else str
        if [task.description for task in bars.tasks] != [description]:
            for task_id in bars.task_ids:
                bars.remove_task(task_id)
            bars.add_task(description, total=None, amount="")
            if not screen.is_terminal:
                screen.print(description + (f" {spell(total)}" if total and stage in _STAGES_IN_BYTES else ""))
        amount = f"{spell(done)} of {spell(total)}" if total else ""
        bars.update(bars.task_ids[0], completed=done, total=total or None, amount=amount)

    with bars if screen.is_terminal else nullcontext():
        yield lambda name: partial(report, name)
