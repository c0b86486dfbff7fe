"""Stands in for the documented calls of NVIDIA's runtime and driver that CuPy and the back end make.

CuPy and cuda-bindings reach those through two tables of C functions, which `install` fills with the ones below. Each
takes the arguments of its namesake. Work is queued, and done only when it is waited for, so a missing wait shows.
"""

import collections
import ctypes
import functools
import gc
import itertools
import re
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_char_p, c_float, c_int, c_size_t, c_uint, c_void_p
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tests.cuda.ptx import machine

# Where a call leaves its result.
Int, Size, Handle = POINTER(c_int), POINTER(c_size_t), POINTER(c_void_p)
Work = Callable[[], None]

INVALID_VALUE, OUT_OF_MEMORY, INVALID_DEVICE, INVALID_CONTEXT, WRONG_ARCHITECTURE, INVALID_PTX = (
    1,
    2,
    101,
    201,
    209,
    218,
)
INVALID_HANDLE, ILLEGAL_STATE, NOT_READY, ILLEGAL_ADDRESS, CAPTURE_UNSUPPORTED, UNKNOWN = 400, 401, 600, 700, 900, 999
_VERSION = 12090
# From the table of compute capabilities in CUDA's programming guide.
_MOST_SHARED_KILOBYTES = {75: 64, 80: 163, 86: 99, 90: 227}


class Failure(Exception):
    def __init__(self, status: int, message: str) -> None:
        self.status, self.message = status, message


def require(condition: object, status: int, message: str) -> None:
    if not condition:
        raise Failure(status, message)


@dataclass(eq=False)
class Gpu:
    architecture: int
    total_bytes: int = 2**33
    # Changes each module's PTX, to plant a fault.
    edit: Callable[[str], str] = str
    has_context: bool = False
    # Once set, it fails every call.
    fault: str | None = None
    memory: dict[int, machine.Allocation] = field(default_factory=dict)
    # Its modules, functions, streams, events and graphs, by their handles.
    objects: dict[int, Any] = field(default_factory=dict)
    counts: collections.Counter[str] = field(default_factory=collections.Counter)

    @property
    def used_bytes(self) -> int:
        return sum(each.bytes.size for each in self.memory.values())

    def add(self, thing: object) -> int:
        self.objects[handle := next(_handles)] = thing
        return handle

    def find(self, handle: int, kind: type) -> Any:
        found = self.objects.get(handle)
        require(isinstance(found, kind), INVALID_HANDLE, f"it is no {kind.__name__} of the current device")
        return found

    def finish(self, stream: "Stream") -> None:
        while stream.queue and not self.fault:
            try:
                stream.queue.popleft()()
            except machine.Fault as fault:
                self.fault = str(fault)
        stream.queue.clear()
        require(not self.fault, ILLEGAL_ADDRESS, str(self.fault))

    def finish_all(self) -> None:
        for each in list(self.objects.values()):
            if isinstance(each, Stream):
                self.finish(each)


class Graph(list[Work]):
    pass


@dataclass
class Stream:
    queue: collections.deque[Work] = field(default_factory=collections.deque)
    capture: Graph | None = None

    def put(self, work: Work) -> None:
        (self.queue if self.capture is None else self.capture).append(work)


@dataclass
class Module:
    ptx: str
    functions: list[int] = field(default_factory=list)


@dataclass
class Function:
    kernel: machine.Kernel
    most_shared_bytes: int = 48 * 1024


@dataclass
class Event:
    # A GPU's time is the instructions that it has run.
    time: int | None = None


class LaunchConfig(ctypes.Structure):
    _fields_ = [
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint),
    ]


class _Thread(threading.local):
    device: int | None = None
    message = ctypes.create_string_buffer(b"no error")


gpus: list[Gpu] = []
# Calls that a correct program never makes. Destructors hide their failures, so they are kept here too.
misuses: list[str] = []
_pinned: dict[int, np.ndarray] = {}
_thread, _lock, _handles = _Thread(), threading.RLock(), itertools.count(0x1000, 0x10)
_calls: list[Callable[..., None]] = []


def call(function: Callable[..., None]) -> Callable[..., None]:
    _calls.append(function)
    return function


def _gpu(starts_context: bool = True) -> Gpu:
    """The current one. The runtime starts a context on GPU 0 for a thread that has none, and the driver does not."""
    if _thread.device is None:
        require(starts_context, INVALID_CONTEXT, "the thread has no context")
        cudaSetDevice(0)
    gpu = gpus[_thread.device]
    require(not gpu.fault, ILLEGAL_ADDRESS, str(gpu.fault))
    return gpu


def _release(handle: int, kind: type) -> Any:
    """Like the calls that free things, it passes over those of a GPU that has failed or is no longer attached."""
    for gpu in gpus:
        if handle in gpu.objects and not gpu.fault:
            _gpu().find(handle, kind)
            return gpu.objects.pop(handle)
    return None


# Devices and errors


@call
def cudaGetDeviceCount(count: Int) -> None:
    count[0] = len(gpus)


@call
def cudaGetDeviceProperties(address: c_void_p, number: c_int) -> None:
    from cuda.bindings.runtime import cudaDeviceProp

    require(0 <= number < len(gpus), INVALID_DEVICE, "there is no such device")
    facts, gpu = cudaDeviceProp(_ptr=address), gpus[number]
    facts.name, facts.totalGlobalMem = b"PTX interpreter".ljust(256, b"\0"), gpu.total_bytes
    # So few that small cases give blocks several turns.
    facts.multiProcessorCount = 1
    facts.major, facts.minor = divmod(gpu.architecture, 10)


@call
def cudaDeviceGetPCIBusId(text: c_void_p, size: c_int, number: c_int) -> None:
    name = f"0000:{number:02x}:00.0\0".encode()
    require(len(name) <= size, INVALID_VALUE, "the name does not fit")
    ctypes.memmove(text, name, len(name))


@call
def cudaSetDevice(number: c_int) -> None:
    require(0 <= number < len(gpus), INVALID_DEVICE, "there is no such device")
    _thread.device, gpus[number].has_context = number, True


@call
def cudaGetDevice(number: Int) -> None:
    number[0] = _thread.device or 0


@call
def cuCtxGetCurrent(context: Handle) -> None:
    context[0] = None if _thread.device is None else 1 + _thread.device


@call
def cuCtxSetCurrent(context: c_void_p) -> None:
    _thread.device = context and context - 1


@call
def cudaDriverGetVersion(version: Int) -> None:
    version[0] = _VERSION


@call
def cudaGetLastError() -> None:
    pass


@call
def cuGetErrorName(status: c_int, text: Handle) -> None:
    text[0] = ctypes.addressof(_ERROR_NAME)


@call
def cuGetErrorString(status: c_int, text: Handle) -> None:
    text[0] = ctypes.addressof(_thread.message)


_ERROR_NAME = ctypes.create_string_buffer(b"failure")
_TEXTS = {
    "cudaGetErrorName": lambda status: ctypes.addressof(_ERROR_NAME),
    "cudaGetErrorString": lambda status: ctypes.addressof(_thread.message),
}


# Memory


@call
def cudaMemGetInfo(free: Size, total: Size) -> None:
    free[0], total[0] = _gpu().total_bytes - _gpu().used_bytes, _gpu().total_bytes


@call
def cudaMalloc(address: Handle, size: c_size_t) -> None:
    gpu = _gpu()
    require(gpu.used_bytes + size <= gpu.total_bytes, OUT_OF_MEMORY, "out of memory")
    allocation = machine.Allocation(size)
    gpu.memory[allocation.address], address[0] = allocation, allocation.address


@call
def cudaFree(address: c_void_p) -> None:
    for gpu in gpus:
        if address in gpu.memory and not gpu.fault:
            _gpu().finish_all()
            del gpu.memory[address]


@call
def cudaHostAlloc(address: Handle, size: c_size_t, flags: c_uint) -> None:
    _gpu()
    block = machine.pages(size)
    _pinned[block.ctypes.data], address[0] = block, block.ctypes.data


@call
def cudaFreeHost(address: c_void_p) -> None:
    _pinned.pop(address)


@call
def cudaMemcpyAsync(target: c_void_p, source: c_void_p, size: c_size_t, kind: c_int, stream: c_void_p) -> None:
    gpu, is_upload = _gpu(), {1: True, 2: False}[kind]
    host, device = (source, target) if is_upload else (target, source)

    def copy() -> None:
        for address, blocks in ((host, _pinned.values()), (device, [each.bytes for each in gpu.memory.values()])):
            if size and not any(0 <= address - each.ctypes.data <= each.size - size for each in blocks):
                raise machine.Fault("a copy outside pinned memory or the device's own")
        ctypes.memmove(target, source, size)

    gpu.find(stream, Stream).put(copy)


# Kernels


@call
def cuModuleLoadData(module: Handle, image: c_char_p) -> None:
    gpu, ptx = _gpu(starts_context=False), image.decode()
    target = int(re.search(r"\.target sm_(\d+)", ptx)[1])
    require(target == gpu.architecture, WRONG_ARCHITECTURE, f"the module is for sm_{target}")
    module[0] = gpu.add(Module(gpu.edit(ptx)))


@call
def cuModuleUnload(handle: c_void_p) -> None:
    if module := _release(handle, Module):
        _gpu().finish_all()
        for function in module.functions:
            _release(function, Function)


@call
def cuModuleGetFunction(function: Handle, handle: c_void_p, name: c_char_p) -> None:
    gpu = _gpu(starts_context=False)
    module = gpu.find(handle, Module)
    try:
        function[0] = gpu.add(Function(machine.Kernel(module.ptx, name.decode())))
    except machine.Fault as fault:
        raise Failure(INVALID_PTX, str(fault)) from None
    module.functions.append(function[0])


@call
def cuFuncSetAttribute(function: c_void_p, attribute: c_int, value: c_int) -> None:
    from cuda.bindings.driver import CUfunction_attribute

    gpu = _gpu(starts_context=False)
    assert attribute == CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    require(value <= 1024 * _MOST_SHARED_KILOBYTES[gpu.architecture], INVALID_VALUE, "too much shared memory")
    gpu.find(function, Function).most_shared_bytes = value


@call
def cuLaunchKernelEx(launch: POINTER(LaunchConfig), handle: c_void_p, parameters: Handle, extra: c_void_p) -> None:
    from cuda.bindings.driver import CUlaunchAttribute, CUlaunchAttributeID

    gpu, config = _gpu(starts_context=False), launch.contents
    function, may_overlap = gpu.find(handle, Function), False
    grid, (threads, *other_axes) = tuple(config.grid), config.block
    require(min(grid) > 0 and grid[0] < 2**31 and max(grid[1:]) < 2**16, INVALID_VALUE, f"a grid of {grid}")
    is_whole_warps = threads % 32 == 0 and other_axes == [1, 1]
    require(is_whole_warps and 0 < threads <= function.kernel.program.most_threads, INVALID_VALUE, "a bad block")
    require(config.shared_bytes <= function.most_shared_bytes, INVALID_VALUE, "shared memory with no opt-in")
    if config.attribute_count:
        attribute = CUlaunchAttribute(_ptr=config.attributes)
        assert config.attribute_count == 1
        assert attribute.id == CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        require(gpu.architecture >= 90, INVALID_VALUE, "kernels overlap only from sm_90 on")
        may_overlap = bool(attribute.value.programmaticStreamSerializationAllowed)
    places = enumerate(function.kernel.program.parameters)
    arguments = [ctypes.string_at(parameters[number], place.stop - place.start) for number, place in places]
    shape = (*grid, threads, config.shared_bytes, may_overlap)

    def run() -> None:
        if handle not in gpu.objects:
            raise machine.Fault("a kernel whose module has been unloaded")
        gpu.counts.update(launches=1, overlapped=may_overlap)
        function.kernel.run(shape, arguments, gpu.memory.values())

    gpu.find(config.stream, Stream).put(run)


# Streams, graphs and events


@call
def cudaStreamCreateWithPriority(stream: Handle, flags: c_uint, priority: c_int) -> None:
    stream[0] = _gpu().add(Stream())


@call
def cudaStreamDestroy(handle: c_void_p) -> None:
    if stream := _release(handle, Stream):
        _gpu().finish(stream)


@call
def cudaStreamSynchronize(handle: c_void_p) -> None:
    stream = _gpu().find(handle, Stream)
    require(stream.capture is None, CAPTURE_UNSUPPORTED, "a wait during a capture")
    _gpu().finish(stream)


@call
def cudaStreamBeginCapture(handle: c_void_p, mode: c_int) -> None:
    from cuda.bindings.runtime import cudaStreamCaptureMode

    stream = _gpu().find(handle, Stream)
    assert mode == cudaStreamCaptureMode.cudaStreamCaptureModeRelaxed, "other modes forbid other threads to allocate"
    require(stream.capture is None, ILLEGAL_STATE, "the stream is capturing already")
    stream.capture = Graph()


@call
def cudaStreamEndCapture(handle: c_void_p, graph: Handle) -> None:
    stream = _gpu().find(handle, Stream)
    require(stream.capture is not None, ILLEGAL_STATE, "the stream is not capturing")
    graph[0], stream.capture = _gpu().add(stream.capture), None


@call
def cudaGraphInstantiate(executable: Handle, graph: c_void_p, flags: c_size_t) -> None:
    executable[0] = _gpu().add(Graph(_gpu().find(graph, Graph)))


@call
def cudaGraphLaunch(executable: c_void_p, stream: c_void_p) -> None:
    gpu = _gpu()
    gpu.counts.update(replays=1)
    for work in gpu.find(executable, Graph):
        gpu.find(stream, Stream).put(work)


@call
def cudaGraphDestroy(graph: c_void_p) -> None:
    _release(graph, Graph)


@call
def cudaGraphExecDestroy(executable: c_void_p) -> None:
    _release(executable, Graph)


@call
def cudaEventCreateWithFlags(event: Handle, flags: c_uint) -> None:
    event[0] = _gpu().add(Event())


@call
def cudaEventDestroy(event: c_void_p) -> None:
    for gpu in gpus:
        gpu.objects.pop(event, None)


@call
def cuEventRecordWithFlags(handle: c_void_p, stream: c_void_p, flags: c_uint) -> None:
    """In a capture, only an external record becomes a node. Any other marks a dependency, and takes no time."""
    gpu = _gpu(starts_context=False)
    event, queue = gpu.find(handle, Event), gpu.find(stream, Stream)
    require(not flags or queue.capture is not None, ILLEGAL_STATE, "an external record outside a capture")
    if flags or queue.capture is None:
        queue.put(lambda: setattr(event, "time", machine.counters().instructions))


@call
def cudaEventElapsedTime(milliseconds: POINTER(c_float), start: c_void_p, end: c_void_p) -> None:
    first, last = (_gpu().find(each, Event).time for each in (start, end))
    require(None not in (first, last), NOT_READY, "an event has not been recorded")
    milliseconds[0] = (last - first) / 1e6


def _with_status(function: Callable[..., None], *arguments: object) -> int:
    with _lock:
        # A collection could free one of CuPy's objects, and so start a call inside this one.
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            function(*arguments)
        except BaseException as error:  # Nothing can be raised through C, not even an interruption.
            failure = error if isinstance(error, Failure) else Failure(UNKNOWN, traceback.format_exc())
            if failure.status not in (OUT_OF_MEMORY, ILLEGAL_ADDRESS, INVALID_DEVICE):
                misuses.append(f"{function.__name__}: {failure.message}")
            _thread.message = ctypes.create_string_buffer(failure.message.encode())
            return failure.status
        finally:
            if was_collecting:
                gc.enable()
    return 0


def attach(others: Sequence[Gpu]) -> None:
    """In place of those before, and as if in a new process."""
    with _lock:
        gpus[:], _thread.device = others, None
        misuses.clear()
        for gpu in gpus:
            gpu.fault = None


@functools.cache
def install() -> None:
    """For the rest of the process. Modules copy from the tables when they are imported."""
    from cuda.bindings import cydriver, cyruntime

    assert not {"cupy", "cuda.bindings.driver"} & sys.modules.keys(), "it is too late to stand in for the driver"
    name_of = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, c_void_p, c_void_p)(("PyCapsule_New", ctypes.pythonapi))
    callbacks = {name: ctypes.CFUNCTYPE(c_void_p, c_int)(function) for name, function in _TEXTS.items()}
    for function in _calls:
        types = [kind for name, kind in function.__annotations__.items() if name != "return"]
        callbacks[function.__name__] = ctypes.CFUNCTYPE(c_int, *types)(functools.partial(_with_status, function))
    for name, callback in callbacks.items():
        table = (cyruntime if name.startswith("cuda") else cydriver).__pyx_capi__
        # Destructors may call it while Python shuts down.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((callback, table[name])))
        table[name] = capsule(ctypes.cast(callback, c_void_p), name_of(table[name]), None)
