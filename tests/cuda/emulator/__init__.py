"""A GPU made of g++ and host memory, which runs the back end's own kernel source and plans. See machine.cpp.

It builds many kernels in the time that NVRTC takes for a few, and so serves `make test` and the node cases. The
kernels themselves are tested on the PTX device. A stream does nothing until it is waited for, so a missing wait or a
staging buffer reused too early shows.
"""

import ctypes
import functools
import platform
import re
import subprocess
import tempfile
import threading
import weakref
import zlib
from pathlib import Path

import numpy as np

from inferloom.backends.cuda.device import ALIGNMENT, Device, Driver, Memory, Stream, Usage
from inferloom.backends.cuda.kernels import HEADERS, most_shared_bytes
from inferloom.errors import DeviceError

HERE = Path(__file__).parent
POISON = 0xFF

_FLAGS = ["-std=c++17", "-shared", "-fPIC", "-pipe", "-w", "-fno-strict-aliasing", "-ffp-contract=off"]
_FLAGS += ["-march=native"] if platform.machine() == "x86_64" else []
_folder = tempfile.TemporaryDirectory(prefix="inferloom-emulator-")
# There is one machine in the process.
_running = threading.Lock()


def build(source, *flags):
    with tempfile.NamedTemporaryFile(dir=_folder.name, suffix=".so", delete=False) as library:
        command = ["g++", *_FLAGS, *flags, "-I", HERE, "-x", "c++", "-", "-o", library.name]
        done = subprocess.run(command, input=source, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr[:4000]
    return library.name


@functools.cache
def machine():
    library = build((HERE / "machine.cpp").read_text(), "-O2", "-ftree-vectorize", "-fno-semantic-interposition")
    launch = ctypes.CDLL(library, ctypes.RTLD_GLOBAL).launch
    address, count, number = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    launch.argtypes = [address, *[number] * 4, count, address, *[number] * 3, address, count]
    launch.restype = ctypes.c_char_p
    return launch


class EmulatedMemory(Memory):
    def __init__(self, size):
        self.bytes = np.full(size + ALIGNMENT, POISON, np.uint8)
        super().__init__(self.bytes.ctypes.data + -self.bytes.ctypes.data % ALIGNMENT, size, None)
        self.buffers = []

    def divide(self, offsets, sizes, constant):
        places = enumerate(zip(offsets, sizes, strict=True))
        self.buffers = [(self.address + at, self.address + at + size, each < constant) for each, (at, size) in places]
        assert self.buffers[-1][1] <= self.address + self.size
        self.bytes[:] = POISON


class EmulatedDevice(Device):
    """`edit` changes the text of kernels and headers, to plant a fault."""

    def __init__(self, number=0, architecture=90, total_bytes=2**33, edit=str):
        # So few multiprocessors and blocks that small cases use both sizes of tile, and give blocks several turns.
        super().__init__(number, "emulated", architecture, 4, total_bytes)
        self.most_blocks = 6
        self.launches = self.replays = self.uploaded = self.downloaded = 0
        self.fault = None
        self._edit = edit
        self._memories, self._pinned = weakref.WeakValueDictionary(), weakref.WeakValueDictionary()
        self._uncompiled, self._functions = {}, {}

    def allocate(self, size):
        self.require_health()
        if size > self.total_bytes - self.usage().used_bytes:
            raise MemoryError(f"GPU {self.number}: {size:,} bytes are not free")
        memory = EmulatedMemory(size)
        self._memories[memory.address] = memory
        return memory

    def pinned(self, size):
        array = np.full(size, POISON, np.uint8)
        self._pinned[id(array)] = array
        return array

    def load(self, codes, cache):
        """A function is its code, which is compiled when some kernel is next launched."""
        assert all(code.shared_bytes <= most_shared_bytes(self.architecture) for code in codes)
        with _running:
            self._uncompiled |= {code: None for code in codes if code not in self._functions}
        return list(codes)

    def stream(self):
        return EmulatedStream(self)

    def usage(self):
        return Usage(sum(memory.size for memory in self._live()), self.total_bytes, 0.25)

    def seconds(self, call):
        """Arbitrary, so that each tile wins some races. The winner is the same for all sizes that fill the device."""
        return 1e-15 * (1 + zlib.crc32(call.code.entry.encode())) * (1 if call.grid[0] < self.most_blocks else 9)

    def require_health(self):
        if self.fault:
            raise DeviceError(f"GPU {self.number}: {self.fault}")

    def copy(self, host, address, is_upload):
        assert id(host.base) in self._pinned and host.flags.c_contiguous
        assert any(each.address <= address <= each.address + each.size - host.nbytes for each in self._live())
        self.uploaded += host.nbytes * is_upload
        self.downloaded += host.nbytes * (not is_upload)
        ctypes.memmove(*(address, host.ctypes.data)[:: 1 if is_upload else -1], host.nbytes)

    def execute(self, calls):
        if not calls:
            return
        live = np.array(sorted(buffer for memory in self._live() for buffer in memory.buffers), np.uint64)
        with _running:
            self._compile({call.code for call in calls})
        for function, code, grid, arguments in calls:
            assert [type(each) for each in arguments] == [np.uint64, np.int32, np.int32, np.int32]
            with _running:
                self.launches += 1
                shape = (*grid, code.threads, code.shared_bytes)
                fault = machine()(self._functions[function], *shape, *map(int, arguments), live.ctypes.data, len(live))
            self.fault = self.fault or (fault and f"{fault.decode()}, in {code.entry}")
            self.require_health()

    def _compile(self, needed):
        """One run of the compiler for them all: the headers, and then each kernel in a namespace of its own."""
        if needed <= self._functions.keys():
            return
        # A product has many tiles, of which most may never run.
        new = [code for code in self._uncompiled if code in needed or not code.entry.startswith("product")]
        self._uncompiled = {code: None for code in self._uncompiled if code not in new}
        machine()
        names = ("common.cuh", "tiles.cuh", "product.cu", "attention.cu", "supplied.cuh")
        parts = [(HEADERS / name).read_text() for name in names]
        parts += [f"namespace of_{code.entry} {{\n{code.source}}}" for code in new]
        text = re.sub(r"#include <.*>|#pragma once", "", "\n".join(parts))
        library = ctypes.CDLL(build("#include <hardware.cuh>\n" + self._edit(text), "-Og", *_ALONE))
        self._functions |= {code: library[code.entry] for code in new}

    def _live(self):
        return [memory for reference in self._memories.valuerefs() if (memory := reference())]


# Kernels need no library of their own, and a faulty one must not lend its functions to a sound one.
_ALONE = ("-nostdlib", "-fno-exceptions", "-fno-asynchronous-unwind-tables", "-fvisibility-inlines-hidden")


class EmulatedStream(Stream):
    def __init__(self, device):
        self._device, self._pending = device, []

    def upload(self, address, source):
        self._pending.append(lambda: self._device.copy(source, address, True))

    def download(self, target, address):
        self._pending.append(lambda: self._device.copy(target, address, False))

    def launch(self, calls):
        self._pending.append(functools.partial(self._device.execute, list(calls)))

    def capture(self, calls):
        return tuple(calls)

    def replay(self, graph):
        self._device.replays += 1
        self.launch(graph)

    def time(self, calls):
        """Repeated calls are a race between tiles, whose results nothing reads, and are not made."""
        self.launch(calls if len(calls) == 1 else [])
        self.wait()
        return self._device.seconds(calls[0])

    def wait(self):
        pending, self._pending = self._pending, []
        self._device.require_health()
        for work in pending:
            work()


class EmulatedDriver(Driver):
    def __init__(self, *devices):
        super().__init__()
        self.devices = devices or [EmulatedDevice()]

    def survey(self):
        return True, f"{len(self.devices)} emulated"

    def count(self):
        return len(self.devices)

    def _open(self, number):
        return self.devices[number]
