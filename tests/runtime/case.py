"""What a kernel case is, and the sizes and inputs that the lists of cases share."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from tests.runtime.harness import build, random_feeds


@dataclass
class Case:
    name: str
    body: str
    inputs: dict
    # For each named dimension, its size in each request.
    sizes: dict = field(default_factory=dict)
    weights: dict = field(default_factory=dict)
    opset: int = 21
    # Changes random inputs in place.
    adjust: Callable = lambda feeds: None

    @property
    def model(self):
        return build(self.body, self.inputs, self.weights, self.opset)

    @property
    def requests(self):
        choices = [dict(zip(self.sizes, sizes, strict=True)) for sizes in zip(*self.sizes.values(), strict=True)]
        requests = [random_feeds(self.inputs, sizes, seed) for seed, sizes in enumerate(choices or [{}, {}])]
        for feeds in requests:
            self.adjust(feeds)
        return requests


def each(operators, operands="x"):
    return "; ".join(f"y{number} = {name}({operands})" for number, name in enumerate(operators.split("|")))


def with_specials(feeds):
    for array in feeds.values():
        if array.dtype.kind not in "biu" and array.size > 8:
            array.flat[:7] = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-7, 0.5]
            return


def inside(indices, data, axis):
    def adjust(feeds):
        size = feeds[data].shape[axis] if isinstance(data, str) else data
        feeds[indices] = np.asarray(feeds[indices] % (2 * size) - size)

    return adjust


LINE = {"n": [0, 1, 7, 16, 37, 70001]}
GRID = {"m": [0, 3, 1, 5, 2, 301], "n": [4, 0, 1, 17, 64, 133]}
ROWS = {"m": [0, 1, 5, 6, 13, 250]}
IMAGES = {"n": [1, 0, 2, 1], "h": [7, 9, 12, 23], "w": [8, 7, 9, 31]}
