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

    CudaBackend.driver = EmulatedDriver(EmulatedDevice(0, edit=edit), EmulatedDevice(1, edit=edit))
    elements.FUNCTIONS.remove("cos")
    main()
