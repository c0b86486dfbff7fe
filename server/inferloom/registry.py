"""Operators, passes, fusing rules, lowerings and back ends, each found by its name.

The layer that defines a kind of thing owns the table of them. Built-ins are added at import, and a plugin's entries
when its whole set has been read. Nothing is ever taken out.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from inferloom.errors import InvalidArgumentError

Entry = TypeVar("Entry")
_Function = TypeVar("_Function", bound=Callable[..., Any])

_forgetters: list[Callable[[], None]] = []
# Plugins build on every layer, so the package itself says how they are imported.
INSTALLERS: list[Callable[[], None]] = []


class Table(Mapping[str, Entry]):
    """The entries of one kind, in the order in which they were added. It may be read while another thread adds."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self._entries: dict[str, Entry] = {}

    def add(self, name: str, entry: Entry) -> Entry:
        if name in self._entries:
            raise self.duplicate(name)
        self._entries = self._entries | {name: entry}
        for forget in _forgetters:
            forget()
        return entry

    def duplicate(self, name: str) -> InvalidArgumentError:
        return InvalidArgumentError(f"the {self.kind} {name!r} is already registered")

    def __getitem__(self, name: str) -> Entry:
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


def remembered(function: _Function) -> _Function:
    """Keeps the results of a function that looks things up by name, until something more is registered."""
    cached: Any = functools.lru_cache(maxsize=4096)(function)
    _forgetters.append(cached.cache_clear)
    return cached


def import_installed_plugins() -> None:
    """Call this before looking up a name that a user gave. It works once, or raises each time."""
    for install in INSTALLERS:
        install()
