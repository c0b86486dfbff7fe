import pytest

from inferloom.backends.cuda.backend import CudaBackend
from tests.cuda.emulator import EmulatedDriver
from tests.cuda.loading import ON_HARDWARE

_SHARED = EmulatedDriver()


@pytest.fixture
def driver(caplog):
    """The emulated device, or under `make test-gpu` the real one. No kernel family or graph may fail on it."""
    if ON_HARDWARE:
        available, detail = CudaBackend.survey()
        assert available, detail
    yield CudaBackend.driver if ON_HARDWARE else _SHARED
    # A fault would last for the rest of the process, as it does on a GPU.
    _SHARED.devices[0].fault = None
    messages = [record.getMessage() for record in caplog.get_records("call")]
    assert [message for message in messages if "set aside" in message or "not be captured" in message] == []


def pytest_itemcollected(item):
    if "driver" in item.fixturenames:
        item.add_marker("on_gpu")
