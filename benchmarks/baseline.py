"""Another release, from its checkout, as one more contestant. It has processes of its own."""

import multiprocessing
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.inputs import Tensors
from benchmarks.timing import turn

BASELINE = "baseline"

_loaded: list[Any] = []


def environment_of(checkout: Path) -> dict[str, str]:
    return {"PYTHONPATH": ":".join(_packages(checkout))}


@contextmanager
def network(checkout: Path, file: Path, **options: object) -> Iterator[Callable[[Tensors], float]]:
    """A function that times one turn of it on some inputs."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        process.submit(_load, checkout, file, options).result()
        yield lambda feeds: process.submit(_turn, feeds).result()


def _packages(checkout: Path) -> list[str]:
    return [str(checkout.resolve() / folder) for folder in ("server", "client")]


def _load(checkout: Path, file: Path, options: dict[str, Any]) -> None:
    sys.path[:0] = _packages(checkout)
    import inferloom

    if not Path(inferloom.__file__).is_relative_to(checkout.resolve()):
        raise ValueError(f"{checkout} is not a checkout of inferloom")
    _loaded.append(inferloom.load(file, **options))


def _turn(feeds: Tensors) -> float:
    return turn(partial(_loaded[0].run, feeds))
