import contextlib
import functools

import pytest

from inferloom.backends.cuda.backend import CudaBackend
from tests.cuda.emulator import EmulatedDriver
from tests.cuda.loading import ON_HARDWARE
from tests.cuda.ptx import Gpu, PtxDriver

_SHARED = EmulatedDriver()
# A device tries each family of kernels once.
_interpreting = functools.cache(lambda architecture: PtxDriver(Gpu(architecture)))


@contextlib.contextmanager
def _unless_on_hardware(stand_in, caplog):
    """Under `make test-gpu` the real driver takes its place. No kernel family or graph may fail on either."""
    if ON_HARDWARE:
        available, detail = CudaBackend.survey()
        assert available, detail
    with contextlib.nullcontext(CudaBackend.driver) if ON_HARDWARE else stand_in as chosen:
        yield chosen
    messages = [record.getMessage() for record in caplog.get_records("call")]
    assert [message for message in messages if "set aside" in message or "not be captured" in message] == []


@pytest.fixture
def driver(caplog):
    """The emulated device, for tests of what surrounds the kernels."""
    with _unless_on_hardware(contextlib.nullcontext(_SHARED), caplog) as chosen:
        yield chosen
    # A fault would last for the rest of the process, as it does on a GPU.
    _SHARED.devices[0].fault = None


@pytest.fixture
def architecture():
    return 90


@pytest.fixture
def gpu(architecture, caplog):
    """The PTX device, for tests of the kernels themselves."""
    with _unless_on_hardware(_interpreting(architecture).attached(), caplog) as chosen:
        yield chosen


def pytest_itemcollected(item):
    if {"driver", "gpu"} & set(item.fixturenames):
        item.add_marker("on_gpu")
    if "gpu" in item.fixturenames:
        item.add_marker("slow")
