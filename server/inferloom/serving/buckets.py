"""A bucket seen as folders and files, so that models are found there by the rules that find them on a disk.

Keys are users' text. A file is only ever seen through a listing, which leaves out any key that is not a plain path.
"""

import errno
import functools
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from inferloom.errors import InvalidArgumentError
from inferloom.serving.object_store import Bucket, Object

BUCKET_PREFIXES = ("s3://", "gs://", "az://")

_ADDRESS = re.compile(r"(s3|gs|az)://([a-z0-9][a-z0-9._-]{1,221})(?:/(.*))?")
_TOP = PurePosixPath()
_LARGEST_TEXT_BYTES = 1 << 20


class Listing:
    """One look at a bucket. Each folder is listed when it is first asked about, and never again."""

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        # None stands for a folder, which hides an object of its name.
        self._folders: dict[PurePosixPath, dict[str, Object | None]] = defaultdict(dict)
        self._whole: PurePosixPath | None = None

    def list_all(self, top: PurePosixPath) -> None:
        """Takes one request for a thousand objects, in place of one for each folder."""
        self._whole = top
        for each in self._bucket.list_all(_key(top)):
            if _is_plain(each.key) and top in (path := PurePosixPath(each.key)).parents:
                self._folders[path.parent].setdefault(path.name, each)
                while (path := path.parent) != top:
                    self._folders[path.parent][path.name] = None

    def entries(self, folder: PurePosixPath) -> dict[str, Object | None]:
        if folder not in self._folders and not (self._whole and folder.is_relative_to(self._whole)):
            objects, folders = self._bucket.list_level(_key(folder))
            found = {each.key: each for each in objects} | dict.fromkeys(folders)
            self._folders[folder] = {
                path.name: each
                for key, each in found.items()
                if _is_plain(key) and (path := _TOP / key).parent == folder
            }
        return self._folders[folder]


@dataclass(frozen=True, order=True)
class BucketPath:
    """Has those of Path's methods that finding models takes. They block, and see only what `listing` does."""

    bucket: Bucket
    key: PurePosixPath
    listing: Listing | None = field(default=None, compare=False, repr=False)
    # Its address ended in a slash, so it is a folder even while it is empty.
    is_folder: bool = field(default=False, compare=False)

    @classmethod
    def parse(cls, text: str) -> "BucketPath":
        address = _ADDRESS.fullmatch(text)
        key = (address and address[3]) or ""
        if not address or (key and not _is_plain(key.removesuffix("/"))):
            raise InvalidArgumentError(
                f"{text!r} is not of the form s3://bucket/path, or the same with gs or az; the bucket is in lower "
                "case, and no part of the path is empty, '.' or '..'"
            )
        return cls(Bucket(address[1], address[2]), _TOP / key, is_folder=not key or key.endswith("/"))

    def __str__(self) -> str:
        return self.bucket.address(_key(self.key))

    def __truediv__(self, name: str | PurePosixPath) -> "BucketPath":
        return self.at(self.key / name)

    def at(self, key: PurePosixPath) -> "BucketPath":
        return BucketPath(self.bucket, key, self.listing)

    def seen_anew(self, with_all_below: bool = False) -> "BucketPath":
        listing = Listing(self.bucket)
        if with_all_below:
            listing.list_all(self.key)
        return BucketPath(self.bucket, self.key, listing, self.is_folder)

    @property
    def name(self) -> str:
        return self.key.name or self.bucket.name

    @property
    def stem(self) -> str:
        return self.key.stem or self.bucket.name

    @property
    def suffix(self) -> str:
        return self.key.suffix

    @property
    def parent(self) -> "BucketPath":
        return self.at(self.key.parent)

    def with_suffix(self, suffix: str) -> "BucketPath":
        return self.at(self.key.with_suffix(suffix))

    def is_relative_to(self, other: "BucketPath") -> bool:
        return self.bucket == other.bucket and self.key.is_relative_to(other.key)

    @property
    def object(self) -> Object | None:
        return self.parent._entries().get(self.key.name)

    def is_file(self) -> bool:
        return self.object is not None

    def is_dir(self) -> bool:
        return self.is_folder or bool(self._entries())

    def exists(self) -> bool:
        return self.key.name in self.parent._entries()

    def iterdir(self) -> Iterator["BucketPath"]:
        return (self / name for name in self._entries())

    def read_bytes(self) -> bytes:
        """For a small file, such as a configuration."""
        if (found := self.object) is None or found.size > _LARGEST_TEXT_BYTES:
            number = errno.EFBIG if found else errno.ENOENT
            raise OSError(number, os.strerror(number), str(self))
        return _read(self.bucket, found)

    def _entries(self) -> dict[str, Object | None]:
        return self.listing.entries(self.key) if self.listing else {}


@functools.lru_cache(maxsize=1024)
def _read(bucket: Bucket, wanted: Object) -> bytes:
    """Remembered, since every look for changes reads each config.pbtxt."""
    return b"".join(bucket.read(wanted))


def _key(path: PurePosixPath) -> str:
    return "/".join(path.parts)


def _is_plain(key: str) -> bool:
    return key.isprintable() and not {"", ".", ".."} & set(key.split("/"))
