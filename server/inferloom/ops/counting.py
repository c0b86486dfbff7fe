"""NonZero and NonMaxSuppression in two halves: one counts the results, and one lists them once they have room.

Only kernels compute these. The first half's last result is the count, and the second takes all that the first gives.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from inferloom.graph import sizes
from inferloom.graph.facts import Fact
from inferloom.graph.sizes import Shape
from inferloom.ops.base import INTERNAL, Call, Tensor, define

# NonZero counts and lists this many elements at a time.
RUN = 128


class Halves(NamedTuple):
    counting: str
    listing: str
    # From the inputs: the shapes of what the first half gives besides the count.
    notes: Callable[..., list[Shape]]
    # Whether the second half reads the first input again, and the axis of its result that the count is the size of.
    rereads: bool
    axis: int


def _runs(x: Tensor) -> list[Shape]:
    """The running total at the end of each run, of which there is at least one."""
    return [(sizes.product(x.shape) // RUN + 1,)]


def _survivors(boxes: Tensor, scores: Tensor, *limits: Tensor) -> list[Shape]:
    """The boxes that each class of each image keeps, and the running total before each class and after the last."""
    return [scores.shape, (sizes.product(scores.shape[:2]) + 1,)]


HALVES = {
    "NonZero": Halves("CountNonZero", "ListNonZero", _runs, True, 1),
    "NonMaxSuppression": Halves("SuppressBoxes", "ListBoxes", _survivors, False, 0),
}


def _never(call: Call, *inputs: Tensor) -> Any:
    raise AssertionError("a half is given its facts as it is made, and is made only if it will be compiled")


def integers(shape: Shape) -> Fact:
    return Fact(np.dtype(np.int64), shape)


for _halves in HALVES.values():
    for _name in (_halves.counting, _halves.listing):
        define(f"{INTERNAL}.{_name}", _never, _never, refusal="it is half of a layer, which only kernels compute")
