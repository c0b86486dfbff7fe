"""Compiled code on disk, under a digest of everything that it was made from.

The folder may be deleted, damaged, shared between processes or read-only at any time: an entry appears whole or not at
all, one that fails its checksum is built again, and one that cannot be written is simply not kept.
"""

import collections
import contextlib
import functools
import hashlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
import onnx_ir as ir

import inferloom_client

MOST_BYTES = 256 * 2**20
_DIGEST_BYTES = 32

_counts: collections.Counter[str] = collections.Counter()


def cache_counts() -> tuple[int, int]:
    """How many times this process found compiled code on disk, and how many times it had to compile."""
    return _counts["hits"], _counts["misses"]


def count_hit() -> None:
    _counts["hits"] += 1


@functools.cache
def release_digest() -> str:
    """Changes with any line of inferloom's own code, and with the versions of what its results depend on."""
    digest = hashlib.sha256(f"{sys.version} {np.__version__} {onnx.__version__} {ir.__version__}".encode())
    for package in (Path(__file__).parents[1], Path(inferloom_client.__file__).parent):
        for file in sorted(package.rglob("*.py")):
            digest.update(file.read_bytes())
    return digest.hexdigest()


class CacheFolder:
    """Files that appear whole, up to a total size. Entries that are not private may be read by other users."""

    def __init__(self, path: Path, most_bytes: int, is_private: bool = False) -> None:
        self._path, self._most_bytes, self._mode = path, most_bytes, 0o600 if is_private else 0o644
        self._has_grown = False

    def open(self, name: str) -> BinaryIO:
        with contextlib.suppress(OSError):
            os.utime(self._path / name)
        return (self._path / name).open("rb")

    def write(self, name: str, parts: Iterable[bytes]) -> None:
        with contextlib.suppress(OSError):
            self._path.mkdir(parents=True, exist_ok=True)
            descriptor, partial = tempfile.mkstemp(dir=self._path)
            try:
                with open(descriptor, "wb") as file:
                    file.writelines(parts)
                os.chmod(partial, self._mode)
                os.replace(partial, self._path / name)
            except OSError:
                os.unlink(partial)
            self._has_grown = True

    def trim(self) -> None:
        """Delete the entries that were used longest ago, and what killed processes left, until the rest fit."""
        if not self._has_grown:
            return
        self._has_grown = False
        with contextlib.suppress(OSError):
            entries = [(entry.stat(), entry.path) for entry in os.scandir(self._path)]
            total = 0
            for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
                total += status.st_size
                if total > self._most_bytes:
                    os.unlink(path)


class KernelCache(CacheFolder):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder / "kernels", MOST_BYTES)

    def get(self, recipe: str, build: Callable[[], bytes]) -> bytes:
        name = hashlib.sha256(recipe.encode()).hexdigest()
        with contextlib.suppress(OSError), self.open(name) as file:
            checksum, code = file.read(_DIGEST_BYTES), file.read()
            if checksum == _checksum(name, code):
                count_hit()
                return code
        _counts["misses"] += 1
        code = build()
        self.write(name, [_checksum(name, code), code])
        return code


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()
