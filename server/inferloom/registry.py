"""Operators, passes, fusing rules, lowerings and back ends, each found by its name.

The layer that defines a kind of thing owns the table of them. A table is filled at import and only read afterwards.
"""

from collections.abc import Iterator, Mapping
from typing import TypeVar

from inferloom.errors import InvalidArgumentError

Entry = TypeVar("Entry")


class Table(Mapping[str, Entry]):
    """The entries of one kind, in the order in which they were added."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self._entries: dict[str, Entry] = {}

    def add(self, name: str, entry: Entry) -> Entry:
        if name in self._entries:
            raise InvalidArgumentError(f"there is already a {self.kind} named {name!r}")
        self._entries[name] = entry
        return entry

    def __getitem__(self, name: str) -> Entry:
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)
