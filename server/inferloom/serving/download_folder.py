"""Where objects from buckets are kept, so that only whole ones are ever found again.

    CACHE/buckets/objects/DIGEST                    an object, linked here once all of it is on the disk
    CACHE/buckets/inferloom-download-XXXX/KEY       one model's files, for as long as anything refers to them

The two are hard links to one file. So an object is stored once, and trimming `objects` takes nothing from a model.
"""

import hashlib
import os
import shutil
import tempfile
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from inferloom.serving.object_store import Bucket, Object
from inferloom_client import leftovers

# Of the objects that no model is using.
MOST_BYTES = 10 * 2**30

_PREFIX = "inferloom-download-"


class DownloadFolder:
    """Deleted with the last reference to it, or after a kill, when another is made. Blocks, and raises OSError."""

    def __init__(self, cache: Path) -> None:
        self._objects = cache / "buckets/objects"
        try:
            self._objects.parent.mkdir(0o700, parents=True, exist_ok=True)
            self._objects.mkdir(exist_ok=True)
            self.path, descriptor = _claim_folder(self._objects.parent)
        except OSError:
            self.path, descriptor = _claim_folder(Path(tempfile.gettempdir()))
        self.delete = weakref.finalize(self, _delete, self.path, descriptor)

    def link(self, bucket: Bucket, wanted: Object) -> bool:
        """Takes it from the cache, if it is there and has not been written to since."""
        kept, file = self._kept(bucket, wanted), self._place(wanted)
        with suppress(OSError):
            status = kept.stat()
            if (status.st_size, status.st_mtime) == (wanted.size, wanted.modified):
                os.utime(kept, (time.time(), wanted.modified))
                os.link(kept, file)
                return True
            kept.unlink()
        return False

    def download(self, bucket: Bucket, wanted: Object, advance: Callable[[int], None]) -> None:
        with (file := self._place(wanted)).open("xb") as output:
            for chunk in bucket.read(wanted):
                advance(output.write(chunk))
            output.flush()
            os.fsync(output.fileno())
        os.utime(file, (time.time(), wanted.modified))
        with suppress(OSError):
            os.link(file, self._kept(bucket, wanted))

    def trim(self) -> None:
        """Deletes the unused objects that were used longest ago, until the rest fit."""
        with suppress(OSError):
            total, entries = 0, [(entry.stat(), entry) for entry in self._objects.iterdir()]
            for status, entry in sorted(entries, key=lambda each: -each[0].st_atime):
                if status.st_nlink == 1 and (total := total + status.st_size) > MOST_BYTES:
                    entry.unlink(missing_ok=True)

    def _place(self, wanted: Object) -> Path:
        (file := self.path / wanted.key).parent.mkdir(parents=True, exist_ok=True)
        return file

    def _kept(self, bucket: Bucket, wanted: Object) -> Path:
        return self._objects / hashlib.sha256(repr((*bucket, *wanted)).encode()).hexdigest()


def _claim_folder(parent: Path) -> tuple[Path, int]:
    """It gets the name by which others would sweep it only once it has been claimed."""
    for left in leftovers.abandoned(parent, f"{_PREFIX}*"):
        shutil.rmtree(left, ignore_errors=True)
    new = Path(tempfile.mkdtemp(prefix=f".{_PREFIX}", dir=parent))
    descriptor = os.open(new, os.O_RDONLY)
    try:
        leftovers.claim(descriptor)
        return new.rename(parent / new.name[1:]), descriptor
    except OSError:
        _delete(new, descriptor)
        raise


def _delete(folder: Path, descriptor: int) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    os.close(descriptor)
