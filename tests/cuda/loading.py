import os

from inferloom.backends.cuda.backend import CudaBackend
from tests.runtime.harness import load_with

ON_HARDWARE = os.environ.get("INFERLOOM_TEST_DEVICE") == "gpu"
# The largest difference from the reference, over the largest magnitude. In FP32 it depends on the output's type.
TOLERANCES = {"fp32": None, "fp16": 1e-2, "bf16": 5e-2}


def load_on(driver, model, **options):
    return load_with(model, lambda settings: CudaBackend(settings, driver), **options)


def kernel_names(network):
    return " ".join(step.kernel for step in network.steps)
