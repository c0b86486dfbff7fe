"""Builds the interpreter with g++, and runs kernels on it. One runs at a time."""

import ctypes
import functools
import mmap
import platform
import subprocess
import tempfile
import weakref
from collections.abc import Iterable, Sequence
from ctypes import POINTER, c_bool, c_char_p, c_int, c_uint64, c_void_p
from pathlib import Path

import numpy as np

from tests.cuda.ptx.parser import Program

_HERE = Path(__file__).parent
_FLAGS = ["-std=c++20", "-O2", "-shared", "-fPIC", "-fvisibility-inlines-hidden", "-frounding-math", "-fno-math-errno"]
_FLAGS += ["-ffp-contract=off", "-fno-strict-aliasing", *["-march=native"] * (platform.machine() == "x86_64")]
_POISON, _HISTORY_BYTES = 0xFF, 16


class Fault(Exception):
    pass


class Counters(ctypes.Structure):
    _fields_ = [(name, c_uint64) for name in ("instructions", "matrix_loads", "bank_conflicts")]


class _Launch(ctypes.Structure):
    _fields_ = [
        (name, c_uint64)
        for name in (
            *("width", "height", "depth", "threads", "shared_bytes", "may_overlap"),
            *("registers", "register_count", "local", "local_bytes", "buffers", "buffer_count"),
        )
    ]


@functools.cache
def _library() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["g++", *_FLAGS, _HERE / "machine.cpp", "-o", f"{folder}/machine.so"], check=True)
        library = ctypes.CDLL(f"{folder}/machine.so")
    library.new_kernel.restype, library.delete_kernel.argtypes = c_void_p, [c_void_p]
    library.append.restype, library.append.argtypes = c_bool, [c_void_p, c_char_p, POINTER(c_int), c_int, c_int, c_bool]
    library.run.restype, library.run.argtypes = c_char_p, [c_void_p, POINTER(_Launch), POINTER(c_int)]
    library.read_counters.restype = POINTER(Counters)
    return library


def counters() -> Counters:
    """As they are now."""
    return Counters.from_buffer_copy(_library().read_counters().contents)


def pages(size: int) -> np.ndarray:
    """Zeros that take no memory until they are written."""
    return np.frombuffer(mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE), np.uint8)[:size]


class Allocation:
    """Device memory, whose addresses are the host's own. Kernels may touch only its buffers."""

    def __init__(self, size: int) -> None:
        self.bytes, self._history = pages(size), pages(size * _HISTORY_BYTES)
        self.address = self.bytes.ctypes.data
        self.buffers: list[tuple[int, int, int]] = []

    def divide(self, offsets: Sequence[int], sizes: Sequence[int], constant: int) -> None:
        history = self._history.ctypes.data
        self.buffers = [
            (self.address + offset, size, 0 if number < constant else history + offset * _HISTORY_BYTES)
            for number, (offset, size) in enumerate(zip(offsets, sizes, strict=True))
        ]
        assert offsets[-1] + sizes[-1] <= self.bytes.size
        self.bytes[: offsets[-1] + sizes[-1]] = _POISON


class Kernel:
    def __init__(self, ptx: str, entry: str) -> None:
        self.entry, self.program, library = entry, Program(ptx, entry), _library()
        self._registers, self._handle = np.array(self.program.registers, np.uint64), library.new_kernel()
        weakref.finalize(self, library.delete_kernel, self._handle).atexit = False
        for opcode, operands, guard, is_negated, text in self.program.instructions:
            numbers = (c_int * len(operands))(*operands)
            if not library.append(self._handle, opcode.encode(), numbers, len(operands), guard, is_negated):
                raise Fault(f"`{text}` is not interpreted")

    def run(self, shape: Sequence[int], arguments: Sequence[bytes], memory: Iterable[Allocation]) -> None:
        """`shape` is the first six fields of a launch."""
        local = np.full(self.program.local_bytes, _POISON, np.uint8)
        for place, argument in zip(self.program.parameters, arguments, strict=True):
            local[place] = np.frombuffer(argument, np.uint8)
        listed = [(each.ctypes.data, each.size, 0) for each in self.program.constants]
        buffers = np.array(sorted(listed + [buffer for each in memory for buffer in each.buffers]), np.uint64)
        tables = [number for each in (self._registers, local, buffers) for number in (each.ctypes.data, len(each))]
        if fault := _library().run(self._handle, _Launch(*shape, *tables), last := c_int()):
            instruction = self.program.instructions[: last.value + 1][-1]
            raise Fault(f"{fault.decode()}, at `{instruction.text}` in {self.entry}")
