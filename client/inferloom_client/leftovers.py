"""Tells scratch files in use from those that a killed process left behind: the kernel drops a lock with its owner."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path


def claim(descriptor: int) -> None:
    """Mark an open file or folder as in use until it is closed. Raises OSError if another process has."""
    import fcntl  # Windows has none, and never gets here.

    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def abandoned(folder: Path, pattern: str) -> Iterator[Path]:
    """This user's entries of `folder` that match `pattern` and that no process claims."""
    for path in folder.glob(pattern):
        with contextlib.suppress(OSError):
            descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                claim(descriptor)
                if os.fstat(descriptor).st_uid == os.geteuid():
                    yield path
            finally:
                os.close(descriptor)
