"""How many rounds a benchmark takes. The times are made up, so nothing here is timed."""

import itertools

import pytest

from benchmarks.timing import until_steady


def giving(*times):
    """A turn that gives these, and then the last for ever."""
    return itertools.chain(times, itertools.repeat(times[-1])).__next__


@pytest.mark.parametrize(
    ("times", "rounds"),
    [
        pytest.param((1.0, 1.05, 1.08), 3, id="steady"),
        pytest.param((1.0, 9.0, 1.0), 3, id="one round disturbed"),
        pytest.param((1.4, 1.4, 1.0), 5, id="most rounds disturbed"),
        pytest.param((1.0, 1.4), 9, id="never steady again"),
    ],
)
@pytest.mark.parametrize("other", [0.1, 10.0], ids=["losing", "winning"])
def test_rounds_are_added_for_all_while_anyone_is_unsteady(times, rounds, other):
    expected = {"one": [*times, *[times[-1]] * rounds][:rounds], "other": [other] * rounds}
    assert until_steady({"one": giving(*times), "other": giving(other)}, 3) == expected
