"""Memory in which a kernel cannot stray unnoticed."""

import contextlib
import ctypes
import itertools
import mmap

import numpy as np

from inferloom.backends.cpu.memory import Memory, address_of

PAGE = mmap.PAGESIZE
# NaN in every floating-point type, so an element that is read but never written shows in the result.
POISON = 0xFF
_libc = ctypes.CDLL(None)


class GuardedMemory(Memory):
    """Each buffer touches a forbidden page, by turns at its end and at its start, and has poison on its other side."""

    def __init__(self):
        super().__init__()
        self._margins = []
        self._sides = itertools.cycle([True, False])
        self._at_end = True

    def _block(self, size):
        inside = -(-size // PAGE) * PAGE + PAGE
        whole = np.frombuffer(mmap.mmap(-1, inside + 2 * PAGE), np.uint8)
        for fence in (0, PAGE + inside):
            assert _libc.mprotect(ctypes.c_void_p(address_of(whole) + fence), PAGE, 0) == 0
        usable = whole[PAGE:-PAGE]
        usable[:] = POISON
        block, margin = (usable[inside - size :], usable[: inside - size]) if self._at_end else np.split(usable, [size])
        self._margins.append(margin)
        return block

    def readable(self, array):
        copy = self.result(array.shape, array.dtype)
        copy[...] = array
        return copy

    def result(self, shape, dtype):
        return self._block(int(np.prod(shape)) * dtype.itemsize).view(dtype).reshape(shape)

    def fixed(self, forms):
        return None

    @contextlib.contextmanager
    def arena(self, sizes):
        self._at_end, self._margins = next(self._sides), []
        blocks = [self._block(size + -size % 8) for size in sizes]
        yield [address_of(block) for block in blocks]
        assert all((margin == POISON).all() for margin in self._margins), "a kernel wrote outside a buffer"
