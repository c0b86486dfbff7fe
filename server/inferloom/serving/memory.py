"""Tunes glibc's allocator for a server. It affects the whole process, so the library never does this."""

import ctypes
import gc
import platform

_LIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -2, -3, -8


def keep_freed_blocks() -> None:
    """Reuse the blocks of large messages, up to a bound, since fresh pages cost more than the copy into them.

    Call it before any thread starts.
    """
    if _LIBC:
        _LIBC.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, 256 << 20)
        _LIBC.mallopt(_M_TOP_PAD, 16 << 20)
        # Only the main arena obeys the trim threshold; the others unmap a heap as soon as it is empty.
        _LIBC.mallopt(_M_ARENA_MAX, 1)


def give_back() -> None:
    """Return to the system what a load or an unload left behind. Graphs are cyclic, so they need collecting first."""
    gc.collect()
    if _LIBC:
        _LIBC.malloc_trim(0)
