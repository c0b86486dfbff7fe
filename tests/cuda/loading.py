import contextlib
import os
from unittest import mock

import numpy as np

from benchmarks import inputs, seeded
from inferloom.backends.cuda import products, tiles
from inferloom.backends.cuda.backend import CudaBackend
from tests.runtime.harness import load_with

ON_HARDWARE = os.environ.get("INFERLOOM_TEST_DEVICE") == "gpu"
# T4, A10 and H100: each has tensor cores of another kind.
ARCHITECTURES = (75, 86, 90)
# The largest difference from the reference, over the largest magnitude. In FP32 it depends on the output's type.
TOLERANCES = {"fp32": None, "tf32": 1e-2, "fp16": 1e-2, "bf16": 5e-2}


def load_on(driver, model, **options):
    return load_with(model, lambda settings: CudaBackend(settings, driver), **options)


@contextlib.contextmanager
def only_tile(number):
    """Meanwhile a product is compiled with just one of its tiles, counted round. Gives how many each product had."""
    counts = []

    def choose(*arguments):
        counts.append(len(allowed := list(tiles.tiles_for(*arguments))))
        return allowed and [allowed[number % len(allowed)]]

    with mock.patch.object(products, "tiles_for", choose):
        yield counts


def some_tile(number):
    """A real GPU has the time for them all."""
    return contextlib.nullcontext() if ON_HARDWARE else only_tile(number)


def kernel_names(network):
    return " ".join(step.kernel for step in network.steps)


def small_resnet():
    """A model, and requests of mixed shapes."""
    shapes = [(1, 3, 32, 32), (2, 3, 21, 40), (1, 3, 9, 7), (1, 3, 48, 33)]
    requests = [{"pixel_values": np.random.default_rng(0).standard_normal(shape, np.float32)} for shape in shapes]
    return seeded.resnet_model(blocks=(2, 1), width=16), requests


def small_bert():
    requests = [sentences(*shape) for shape in ((1, 5), (3, 19), (1, 70), (2, 8))]
    return seeded.bert_model(depth=2, width=64, heads=2), requests


def sentences(batch, length):
    feeds = inputs.text(batch, length, padded=True, seed=length)
    return {name: feeds[name] for name in ("input_ids", "attention_mask")}
