"""Measures inferloom on real networks. Run nothing else on the machine meanwhile."""

import argparse
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from rich import box
from rich.console import Console
from rich.live import Live
from rich.table import Table

from benchmarks import machine, networks
from benchmarks.report import Section
from benchmarks.sections import SECTIONS
from benchmarks.settings import Settings
from benchmarks.tools import FILES


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--sections", nargs="+", choices=SECTIONS, default=list(SECTIONS), help="the tables to print")
    names = [*networks.NAMES, *FILES]
    add("--networks", nargs="+", choices=names, default=names, help="the networks to measure")
    add("--threads", nargs="+", type=positive, default=sorted({1, machine.cores()}), help="the thread counts to try")
    add("--rounds", type=positive, default=5, help="how many turns each contestant gets")
    add("--backends", nargs="+", default=["cpu", "reference"], help="inferloom's back ends, in order of preference")
    add("--no-peers", action="store_true", help="time only inferloom, in the section generation")
    add(
        "--baseline",
        type=Path,
        help="a checkout of another release, to time in engine, served and loading",
    )
    return parser.parse_args()


def show(section: Section, settings: Settings, console: Console) -> None:
    console.print(f"\n{section.title}", style="bold")
    settings = replace(settings, networks=[name for name in settings.networks if name in section.networks])
    table = Table(box=box.MARKDOWN)
    # Redrawn only between measurements: a refreshing thread would compete with them.
    with Live(table, console=console, auto_refresh=False, transient=True) as live:
        for row in section.measure(settings):
            if not table.columns:
                for index, heading in enumerate(row):
                    table.add_column(heading, justify="right" if index else "left", overflow="fold")
            table.add_row(*row.values())
            live.refresh()
    if table.rows:
        console.print(table)
    console.print(section.note if table.rows else "None of the chosen networks is measured here.", style="dim")


def main() -> None:
    arguments = parse_arguments()
    for name in arguments.networks:
        if any(name in SECTIONS[section].networks for section in arguments.sections):
            FILES[name].path() if name in FILES else networks.path(name)

    console = Console(highlight=False, width=None if sys.stdout.isatty() else 200)
    console.print(machine.describe())
    with tempfile.TemporaryDirectory() as cache_dir:
        settings = Settings(
            arguments.networks,
            arguments.threads,
            arguments.rounds,
            arguments.backends,
            Path(cache_dir),
            not arguments.no_peers,
            arguments.baseline,
        )
        for name in arguments.sections:
            show(SECTIONS[name], settings, console)


if __name__ == "__main__":
    main()
