"""Compiled code on disk, under a digest of all that it was made from. What fails its checksum is built again."""

import collections
import contextlib
import functools
import hashlib
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

import inferloom_client
from inferloom.cache_folder import CacheFolder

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


class KernelCache(CacheFolder):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder / "kernels", MOST_BYTES)

    def get(self, recipe: str, build: Callable[[], bytes]) -> bytes:
        if (code := self.find(recipe)) is None:
            self.put(recipe, code := build())
        return code

    def find(self, recipe: str) -> bytes | None:
        with contextlib.suppress(OSError), self.open(name := _name(recipe)) as file:
            checksum, code = file.read(_DIGEST_BYTES), file.read()
            if checksum == _checksum(name, code):
                count_hit()
                return code
        _counts["misses"] += 1
        return None

    def put(self, recipe: str, code: bytes) -> None:
        self.write(name := _name(recipe), [_checksum(name, code), code])


def _name(recipe: str) -> str:
    return hashlib.sha256(recipe.encode()).hexdigest()


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()
