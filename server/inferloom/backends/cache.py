"""Compiled code on disk, under a digest of everything that it was made from.

The folder may be deleted, damaged, shared between processes or read-only at any time: an entry appears whole or not at
all, one that fails its checksum is built again, and one that cannot be written is simply not kept.
"""

import collections
import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

MOST_BYTES = 256 * 2**20
_DIGEST_BYTES = 32

_counts: collections.Counter[str] = collections.Counter()


def cache_counts() -> tuple[int, int]:
    """How many times this process found compiled code on disk, and how many times it had to compile."""
    return _counts["hits"], _counts["misses"]


class KernelCache:
    def __init__(self, folder: Path) -> None:
        self._folder = folder / "kernels"
        self._has_grown = False

    def get(self, recipe: str, build: Callable[[], bytes]) -> bytes:
        name = hashlib.sha256(recipe.encode()).hexdigest()
        file = self._folder / name
        with contextlib.suppress(OSError):
            entry = file.read_bytes()
            code = entry[_DIGEST_BYTES:]
            if entry[:_DIGEST_BYTES] == _checksum(name, code):
                _counts["hits"] += 1
                with contextlib.suppress(OSError):
                    os.utime(file)
                return code
        _counts["misses"] += 1
        code = build()
        with contextlib.suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=self._folder, delete=False) as partial:
                partial.write(_checksum(name, code) + code)
            # An image is often built by one user and run by another.
            os.chmod(partial.name, 0o644)
            os.replace(partial.name, file)
            self._has_grown = True
        return code

    def trim(self) -> None:
        """Delete the entries that were used longest ago, and what killed processes left, until the rest fit."""
        if not self._has_grown:
            return
        self._has_grown = False
        with contextlib.suppress(OSError):
            entries = [(entry.stat(), entry.path) for entry in os.scandir(self._folder)]
            total = 0
            for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
                total += status.st_size
                if total > MOST_BYTES:
                    os.unlink(path)


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()
