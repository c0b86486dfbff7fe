"""A folder of the cache, which may be deleted, damaged, shared between processes, full or read-only at any time.

An entry appears whole or not at all, and is never written again, so it is safe to map. Its reader checks its contents.
"""

import contextlib
import mmap
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

# The least that a folder of weights may hold. On a larger disk it may have a tenth.
LEAST_ROOM = 4 * 2**30


class CacheFolder:
    """Holds up to `most_bytes`, by default a share of its disk. Other users may read entries that are not private."""

    def __init__(self, path: Path, most_bytes: int | None = None, is_private: bool = False) -> None:
        self._path, self._most_bytes, self._mode = path, most_bytes, 0o600 if is_private else 0o644
        self._has_grown = False

    def open(self, name: str) -> BinaryIO:
        with contextlib.suppress(OSError):
            os.utime(self._path / name)
        return (self._path / name).open("rb")

    def map(self, name: str) -> mmap.mmap | None:
        """None if there is no such entry. Processes that map one entry share its pages."""
        with contextlib.suppress(OSError, ValueError), self.open(name) as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return None

    def names(self, prefix: str) -> list[str]:
        """Those that were used last come first."""
        with contextlib.suppress(OSError):
            entries = [entry for entry in os.scandir(self._path) if entry.name.startswith(prefix)]
            return [entry.name for entry in sorted(entries, key=lambda entry: -entry.stat().st_mtime)]
        return []

    @contextlib.contextmanager
    def draft(self) -> Iterator[Any]:
        """A new file, which is deleted at the end unless it has been published. Raises OSError."""
        self._path.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=self._path, delete=False) as file:
            try:
                yield file
            finally:
                Path(file.name).unlink(missing_ok=True)

    def publish(self, draft: Any, name: str) -> None:
        draft.flush()
        os.chmod(draft.name, self._mode)
        os.replace(draft.name, self._path / name)
        self._has_grown = True

    def write(self, name: str, parts: Iterable[Any]) -> None:
        """What cannot be written is simply not kept."""
        with contextlib.suppress(OSError), self.draft() as file:
            file.writelines(parts)
            self.publish(file, name)

    def trim(self) -> None:
        """Delete the entries that were used longest ago, and what killed processes left, until the rest fit."""
        if not self._has_grown:
            return
        self._has_grown = False
        with contextlib.suppress(OSError):
            room = self._most_bytes or max(LEAST_ROOM, shutil.disk_usage(self._path).total // 10)
            entries = [(entry.stat(), entry.path) for entry in os.scandir(self._path)]
            for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
                # Another load's draft may be sparse.
                if (size := min(status.st_size, status.st_blocks * 512 or status.st_size)) > room:
                    os.unlink(path)
                else:
                    room -= size
