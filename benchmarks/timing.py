"""Times contestants in turns, so that a machine whose speed drifts treats them all alike, and writes the figures."""

import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from operator import call
from typing import TypeVar

# Idle workers spin before they sleep, and would take cores from the next contestant.
_PAUSE_SECONDS = 0.2
_TURN_SECONDS = 0.3
# How far a steady contestant's median may lie above its best round, and by what factor the rounds may grow.
_STEADY, _MOST_GROWTH = 1.1, 3

Work = Callable[[], object]
_Contestant = TypeVar("_Contestant")
_Run = TypeVar("_Run")
_Feeds = TypeVar("_Feeds")


def seconds(work: Work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def alternate(contestants: Mapping[str, Work], rounds: int) -> dict[str, list[float]]:
    """For each contestant, the seconds that one call took in each round."""
    return in_turns(contestants, turn, rounds)


def until_steady(turns: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """The seconds that each turn gave, with more rounds for all while the machine disturbs most of anyone's.

    Only a contestant's own times decide that, never who is winning.
    """
    times = in_turns(turns, call, rounds)
    for _ in range(rounds + 2, rounds * _MOST_GROWTH + 1, 2):
        if all(statistics.median(each) <= min(each) * _STEADY for each in times.values()):
            break
        for name, more in in_turns(turns, call, 2).items():
            times[name] += more
    return times


def turns_on(feeds: _Feeds, contestants: Mapping[str, Callable[[_Feeds], object]]) -> dict[str, Callable[[], float]]:
    return {name: partial(turn, partial(run, feeds)) for name, run in contestants.items()}


def in_turns(
    contestants: Mapping[str, _Contestant], take_turn: Callable[[_Contestant], _Run], rounds: int
) -> dict[str, list[_Run]]:
    """The order reverses every round."""
    figures: dict[str, list[_Run]] = {name: [] for name in contestants}
    order = list(contestants)
    for _ in range(rounds):
        for name in order:
            figures[name].append(take_turn(contestants[name]))
        order.reverse()
    return figures


def turn(work: Work) -> float:
    time.sleep(_PAUSE_SECONDS)
    work()  # wakes the workers and refills the caches
    calls: list[float] = []
    while sum(calls) < _TURN_SECONDS:
        calls.append(seconds(work))
    return statistics.median(calls)


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.2f} ms"


def median_times(times: dict[str, list[float]]) -> dict[str, str]:
    return {name: milliseconds(statistics.median(rounds)) for name, rounds in times.items()}


def speed_up(theirs: list[float], ours: list[float]) -> dict[str, str]:
    """The ratio of the medians, and the range of the ratio over single rounds, which shows how noisy the run was."""
    ratios = [their / our for their, our in zip(theirs, ours, strict=True)]
    return {
        "speed-up": f"{statistics.median(theirs) / statistics.median(ours):.2f}",
        "range": f"{min(ratios):.2f}-{max(ratios):.2f}",
    }
