"""Real GPUs, through CuPy. It is imported only where there is a driver, since that takes a second or two."""

import contextlib
import ctypes
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from inferloom.backends.cache import KernelCache
from inferloom.backends.cuda import nvrtc
from inferloom.backends.cuda.device import Device, Driver, KernelLaunch, Memory, Stream, Usage
from inferloom.backends.cuda.kernels import OLDEST_ARCHITECTURE, Code
from inferloom.errors import DeviceError, Error, UnsupportedError

_log = logging.getLogger(__name__)

# The runtime and the driver number these statuses alike.
_OUT_OF_MEMORY = 2
_CAPTURE_FAILURES = range(900, 909)
# After an uncorrectable memory or link error, a fault in a kernel, or the loss of the context, every call fails.
_FATAL = {4, 214, 220, 226, 700, 702, 709, 710, 714, 715, 716, 717, 718, 719, 999}
_C_TYPES: dict[type, type] = {np.uint64: ctypes.c_uint64, np.int32: ctypes.c_int32}


class _CaptureError(Error):
    pass


@functools.cache
def _cuda() -> Any:
    import cupy.cuda

    return cupy.cuda


@functools.cache
def _driver() -> Any:
    """For what CuPy cannot pass on: the attributes of a launch, and the flags of an event."""
    from cuda.bindings import driver

    return driver


@contextlib.contextmanager
def _using(number: int) -> Iterator[Any]:
    """The current device belongs to the thread, so the caller's own is put back.

    CuPy's `with Device` would put back device 0 where there was none, and so start a context on it.
    """
    cuda = _cuda()
    try:
        before = cuda.driver.ctxGetCurrent()
        cuda.runtime.setDevice(number)
        try:
            yield cuda
        finally:
            if before:
                cuda.driver.ctxSetCurrent(before)
    except (cuda.runtime.CUDARuntimeError, cuda.driver.CUDADriverError) as error:
        raise translated(error.status, f"GPU {number}: {error}") from None


class _Owned:
    """Frees one of CuPy's objects with its own GPU current. A thread that has none would start a context on GPU 0."""

    def __init__(self, number: int, held: Any) -> None:
        self._number, self.held = number, held

    def __del__(self) -> None:
        with contextlib.suppress(Exception), _using(self._number):
            self.held = None


def translated(status: int, message: str) -> Exception:
    if status == _OUT_OF_MEMORY:
        return MemoryError(message)
    return (DeviceError if status in _FATAL else _CaptureError if status in _CAPTURE_FAILURES else Error)(message)


class CupyDriver(Driver):
    def survey(self) -> tuple[bool, str]:
        return self._survey

    def count(self) -> int:
        count: int = _cuda().runtime.getDeviceCount()
        return count

    def _open(self, number: int) -> Device:
        device = CupyDevice(number)
        if fault := _unfit(device):
            raise UnsupportedError(fault)
        return device

    @functools.cached_property
    def _survey(self) -> tuple[bool, str]:
        try:
            ctypes.CDLL("libcuda.so.1")
        except OSError:
            return False, "there is no NVIDIA driver (libcuda.so.1); a container needs to be started with --gpus"
        try:
            cuda = _cuda()
        except ImportError:
            return False, f"there is an NVIDIA driver, but CuPy cannot be imported; {nvrtc.INSTALL_HINT}"
        try:
            devices = [CupyDevice(number) for number in range(self.count())]
            faults = [_unfit(device) for device in devices]
        except (cuda.runtime.CUDARuntimeError, Error) as error:
            return False, str(error)
        if all(faults):
            return False, "; ".join(map(str, faults)) or "the driver sees no GPU"
        listed = [
            f"GPU {each.number}: {each.name}, sm_{each.architecture}, {each.total_bytes / 2**30:.0f} GiB"
            for each in devices
        ]
        return True, "; ".join([*listed, f"NVRTC {nvrtc.version()}"])


def _unfit(device: Device) -> str | None:
    about = f"GPU {device.number} ({device.name}) is sm_{device.architecture}"
    if device.architecture < OLDEST_ARCHITECTURE:
        return f"{about}, and the kernels need sm_{OLDEST_ARCHITECTURE} or later"
    if device.architecture not in nvrtc.architectures():
        return f"{about}, which NVRTC {nvrtc.version()} does not know; install a later one"
    return None


class CupyDevice(Device):
    """Making one starts no context on the GPU."""

    def __init__(self, number: int) -> None:
        facts = _cuda().runtime.getDeviceProperties(number)
        architecture = 10 * facts["major"] + facts["minor"]
        super().__init__(
            number, facts["name"].decode(), architecture, facts["multiProcessorCount"], facts["totalGlobalMem"]
        )

    def allocate(self, size: int) -> Memory:
        # Not from CuPy's pool, which would keep the memory of an unloaded model.
        with _using(self.number) as cuda:
            block = _Owned(self.number, cuda.Memory(size))
        return Memory(block.held.ptr, size, block)

    def pinned(self, size: int) -> np.ndarray:
        with _using(self.number) as cuda:
            block = _Owned(self.number, cuda.PinnedMemory(size))
        buffer = (ctypes.c_uint8 * size).from_address(block.held.ptr)
        buffer.owner = block  # type: ignore[attr-defined]
        return np.frombuffer(memoryview(buffer), np.uint8)

    def load(self, codes: Sequence[Code], cache: KernelCache) -> list[object]:
        functions: list[object] = []
        for code, cubin in zip(codes, nvrtc.cubins(codes, self.architecture, cache), strict=True):
            with _using(self.number) as cuda:
                module = cuda.Module()
                module.load(cubin)
                functions.append(_Owned(self.number, function := module.get_function(code.entry)))
                attribute = cuda.driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                cuda.driver.funcSetAttribute(function.ptr, attribute, code.shared_bytes)
        return functions

    def stream(self) -> Stream:
        return CupyStream(self.number, self.architecture >= 90)

    def usage(self) -> Usage:
        with _using(self.number) as cuda:
            free, total = cuda.runtime.memGetInfo()
            return Usage(total - free, total, _utilisation(cuda.runtime.deviceGetPCIBusId(self.number)))


def _utilisation(bus: str) -> float | None:
    """None in a container without the driver's management library, and on a GPU that is partitioned."""
    try:
        from cuda.bindings import nvml
    except ImportError:
        return None
    try:
        nvml.init_v2()
        try:
            percent: int = nvml.device_get_utilization_rates(nvml.device_get_handle_by_pci_bus_id_v2(bus)).gpu
        finally:
            nvml.shutdown()
    except (nvml.NvmlError, RuntimeError):
        return None
    return percent / 100


class CupyStream(Stream):
    def __init__(self, number: int, overlaps_kernels: bool) -> None:
        self._number, self._overlaps_kernels, self._has_warned = number, overlaps_kernels, False
        with _using(number) as cuda:
            self._owned = _Owned(number, cuda.Stream(non_blocking=True))

    @property
    def _stream(self) -> Any:
        return self._owned.held

    def upload(self, address: int, source: np.ndarray) -> None:
        with _using(self._number) as cuda:
            kind = cuda.runtime.memcpyHostToDevice
            cuda.runtime.memcpyAsync(address, source.ctypes.data, source.nbytes, kind, self._stream.ptr)

    def download(self, target: np.ndarray, address: int) -> None:
        with _using(self._number) as cuda:
            kind = cuda.runtime.memcpyDeviceToHost
            cuda.runtime.memcpyAsync(target.ctypes.data, address, target.nbytes, kind, self._stream.ptr)

    def launch(self, calls: Sequence[KernelLaunch]) -> None:
        driver = _driver()
        overlap, config = driver.CUlaunchAttribute(), driver.CUlaunchConfig()
        overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.hStream = [overlap], driver.CUstream(self._stream.ptr)
        config.blockDimY = config.blockDimZ = 1
        with _using(self._number):
            for number, (function, code, grid, arguments) in enumerate(calls):
                config.gridDimX, config.gridDimY, config.gridDimZ = grid
                config.blockDimX, config.sharedMemBytes = code.threads, code.shared_bytes
                config.numAttrs = int(self._overlaps_kernels and number > 0)
                parameters = tuple(map(int, arguments)), tuple(_C_TYPES[type(each)] for each in arguments)
                self._check(*driver.cuLaunchKernelEx(config, function.held.ptr, parameters, 0))

    def capture(self, calls: Sequence[KernelLaunch]) -> object | None:
        return self._captured(lambda: self.launch(calls))

    def _captured(self, work: Callable[[], None]) -> _Owned | None:
        try:
            with _using(self._number):
                self._stream.begin_capture()
                try:
                    work()
                finally:
                    graph = _Owned(self._number, self._stream.end_capture())
        except _CaptureError as error:
            if not self._has_warned:
                self._has_warned = True
                _log.warning("A CUDA graph could not be captured, so its steps were launched one by one: %s", error)
            return None
        return graph

    def replay(self, graph: Any) -> None:
        with _using(self._number):
            graph.held.launch(self._stream)

    def time(self, calls: Sequence[KernelLaunch]) -> float:
        with _using(self._number) as cuda:
            start, end, flags = cuda.Event(), cuda.Event(), _driver().CUevent_record_flags

            def timed(flag: int) -> None:
                self._check(*_driver().cuEventRecordWithFlags(start.ptr, self._stream.ptr, flag))
                self.launch(calls)
                self._check(*_driver().cuEventRecordWithFlags(end.ptr, self._stream.ptr, flag))

            # Inside a graph, none of the host's time lies between the events.
            if graph := self._captured(lambda: timed(flags.CU_EVENT_RECORD_EXTERNAL)):
                self.replay(graph)
            else:
                timed(flags.CU_EVENT_RECORD_DEFAULT)
            self.wait()
            milliseconds: float = cuda.get_elapsed_time(start, end)
        return milliseconds / 1000

    def _check(self, status: Any) -> None:
        if status:
            raise translated(int(status), f"GPU {self._number}: {status.name}")

    def wait(self) -> None:
        with _using(self._number):
            self._stream.synchronize()
