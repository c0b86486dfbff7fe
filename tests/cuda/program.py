"""`inferloom`, finding two emulated GPUs. The sine faults on them, and they refuse the cosine."""

import sys

from inferloom.backends.cuda import elements
from inferloom.backends.cuda.backend import CudaBackend
from inferloom.cli import main
from tests.cuda.emulator import EmulatedDevice, EmulatedDriver

EMULATED = (sys.executable, "-m", "tests.cuda.program")

if __name__ == "__main__":

    def edit(text):
        return text.replace("FROM_LIBRARY(sin, sin)", "DEVICE float sin(float) { return read((float*)16); }")

    first, second = EmulatedDevice(0, edit=edit), EmulatedDevice(1, edit=edit)
    # They have the same kernels, so one compilation does for both.
    second.load = first.load
    CudaBackend.driver = EmulatedDriver(first, second)
    elements.FUNCTIONS.remove("cos")
    main()
