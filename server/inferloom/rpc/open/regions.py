"""The shared memory that clients have registered by name. Like our own, only system calls touch it."""

import os
import weakref
from typing import NamedTuple

from inferloom.errors import InvalidArgumentError, NotFoundError, ResourceExhaustedError
from inferloom_client import shared_memory
from inferloom_client.codec import Payload

# Each holds a file descriptor, of which a process often has 1024.
_MOST_REGIONS = 512


class Range(NamedTuple):
    """The place of a tensor, as a request names it."""

    region: str
    offset: int
    size: int


class Region:
    """Its file stays open for as long as a request holds it, even after it is unregistered."""

    def __init__(self, name: str, key: str, offset: int, size: int) -> None:
        self.name, self.key, self.offset, self.size = name, key, offset, size
        file = key.lstrip("/")
        if "/" in file or "\0" in file or file in ("", ".", ".."):
            raise InvalidArgumentError(f"region {name!r}: {key!r} is not the name of a shared memory object")
        try:
            self._descriptor = shared_memory.open_region(shared_memory.FOLDER / file)
        except OSError as error:
            raise InvalidArgumentError(f"region {name!r}: cannot open {key!r}: {error.strerror}") from None
        weakref.finalize(self, os.close, self._descriptor)
        if offset + size > (actual := os.fstat(self._descriptor).st_size):
            raise InvalidArgumentError(f"region {name!r} would end at byte {offset + size}, but {key!r} has {actual}")

    def read(self, place: Range) -> Payload:
        try:
            return shared_memory.read_range(self._descriptor, self.offset + place.offset, place.size)
        except OSError as error:
            raise InvalidArgumentError(f"cannot read region {self.name!r}: {error.strerror}") from None

    def write(self, place: Range, data: Payload) -> None:
        try:
            shared_memory.write_range(self._descriptor, self.offset + place.offset, data)
        except OSError as error:
            raise InvalidArgumentError(f"cannot write region {self.name!r}: {error.strerror}") from None


class Regions:
    """An empty name means all of them."""

    def __init__(self) -> None:
        self._regions: dict[str, Region] = {}

    def register(self, name: str, key: str, offset: int, size: int) -> None:
        if not name or name in self._regions:
            raise InvalidArgumentError(f"region {name!r} is already registered" if name else "a region needs a name")
        if len(self._regions) >= _MOST_REGIONS:
            raise ResourceExhaustedError(f"{_MOST_REGIONS} regions are registered; unregister one first")
        self._regions[name] = Region(name, key, offset, size)

    def unregister(self, name: str) -> None:
        for each in [name] if name else list(self._regions):
            self._regions.pop(each, None)

    def named(self, name: str) -> list[Region]:
        if name and name not in self._regions:
            raise NotFoundError(f"no region is named {name!r}")
        return [self._regions[name]] if name else list(self._regions.values())

    def holding(self, place: Range) -> Region:
        if (region := self._regions.get(place.region)) is None:
            raise InvalidArgumentError(f"no region is named {place.region!r}; register it first")
        if (end := place.offset + place.size) > region.size:
            raise InvalidArgumentError(
                f"a tensor ends at byte {end} of region {region.name!r}, which has {region.size}"
            )
        return region
