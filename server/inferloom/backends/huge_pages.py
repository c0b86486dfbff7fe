"""Asks for huge pages, in which kernels read weights and intermediates a few percent faster."""

import contextlib
import mmap

HUGE_PAGE = 2 * 2**20


def with_huge_pages(mapped: mmap.mmap) -> mmap.mmap:
    """Whether it gets them is up to the system, and for a file also to its file system."""
    with contextlib.suppress(OSError):
        mapped.madvise(mmap.MADV_HUGEPAGE)
    return mapped
