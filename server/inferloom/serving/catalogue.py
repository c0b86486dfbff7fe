"""The operator's sources: served at the start, and followed afterwards if they are watched.

Watching polls, which also works on network and container volumes, where no change is announced. Files are acted on
once two looks in a row find them the same, so a copy that is under way is left alone.
"""

import asyncio
import logging
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, cast

from inferloom.errors import Error, InvalidArgumentError, NotFoundError, UnavailableError
from inferloom.serving import downloads
from inferloom.serving.buckets import BucketPath
from inferloom.serving.changes import Change
from inferloom.serving.loading import Files, unreported
from inferloom.serving.repository import Repository, log_failure
from inferloom.serving.sources import HubFile, Location, Place, Progress, Source, find_versions, gather, home_of, number
from inferloom.serving.stamps import stamp
from inferloom.serving.triton_folder import parse_json

_log = logging.getLogger(__name__)

# A hub's model has no stamp, and is not watched.
_Look = dict[Source, Hashable | None]

_LOOKS_BEFORE_A_RETRY = 15


class Catalogue:
    def __init__(self, places: Sequence[Place], repository: Repository) -> None:
        self._places = places
        self._repository = repository
        self._handled: _Look = {}
        self._starting: dict[Source, Change] = {}
        # Files that were loaded since the last look. They are not new to it, even if they have been unloaded again.
        self._loaded: list[tuple[str, int, Location, Hashable]] = []
        # Downloads that broke off, each with the number of looks until it is tried again.
        self._retries: dict[Source, int] = {}

    async def accept(self) -> None:
        """Call it before the server listens, so that whatever a client changes during the start comes later."""
        self._handled = await asyncio.to_thread(self._look)
        self._starting = {source: self._repository.accept(source.name, [number(source)]) for source in self._handled}

    async def start(self, progress_of: Callable[[str], Progress], watching: bool) -> None:
        """One bad model in a folder must not keep the others down, so it is only logged.

        The start fails if a file named by itself is bad, or if nothing could be served and nothing is being watched.
        """
        if watching:
            self._repository.on_load = self._note
        named, failures = {location for _, location in self._places}, []
        for source in self._handled:
            try:
                with self._starting.pop(source) as change:
                    await self._repository.offer(change, source, progress_of(source.name))
            except Exception as error:
                if source.location in named:
                    raise
                self._note_failure(source, error)
                failures.append(error)
        if failures and len(failures) == len(self._handled) and not watching:
            raise failures[0]
        self._repository.mark_started()

    async def watch(self, interval: float) -> None:
        """Runs until cancelled. While the sources cannot be listed, nothing changes."""
        previous, complaint = dict(self._handled), ""
        async with asyncio.TaskGroup() as loads:
            while True:
                await asyncio.sleep(interval)
                noted = len(self._loaded)
                try:
                    current = await asyncio.to_thread(self._look)
                except Error as error:
                    if str(error) != complaint:
                        _log.warning("Cannot look for changed models: %s", complaint := str(error))
                    continue
                self._count_down_retries()
                for changes in self._accept_changed(previous, current):
                    loads.create_task(self._load(changes))
                del self._loaded[:noted]
                # An old version stays while another of its name is not yet whole.
                awaited = {source.name for source in current if not self._is_served(source)}
                for source in self._handled.keys() - current.keys() - previous.keys():
                    if source.name not in awaited and not self._repository.is_changing(source.name):
                        self._unload(source)
                previous, complaint = current, ""

    async def sources(self) -> list[Source]:
        """What the operator's places hold now, served or not."""
        return await asyncio.to_thread(gather, self._places)

    async def reload(self, name: str, config: str | None) -> None:
        """Serve the versions of `name` that those places hold now, and no others. `config` replaces config.pbtxt."""
        with self._repository.accept(name) as change:
            found = [replace(each, version=number(each), config=config) for each in await self._find(name, config)]
            await self._repository.load_versions(change, found, unreported, unload_others=True)

    async def _find(self, name: str, config: str | None) -> list[Source]:
        found = [source for source in await self.sources() if source.name == name]
        if found and config is not None and found[0].version is not None:
            try:
                versions = find_versions(home_of(cast(Any, found[0].location)), parse_json(config)[0])
            except InvalidArgumentError as error:
                raise InvalidArgumentError(f"{name}: the config parameter: {error}") from None
            found = [replace(source, name=name) for source in versions]
        if not found:
            raise NotFoundError(f"the folders being served hold no model named {name!r}, or no version to serve")
        return found

    def _look(self) -> _Look:
        """Higher versions first, so that no request is answered by a lower one while the rest load."""
        sources = sorted(gather(self._places), key=lambda source: (source.name, -number(source)))
        return {source: _stamp(source.location) for source in sources}

    def _note(self, name: str, version: int, files: Files) -> None:
        self._loaded.append((name, version, files.origin, (files.download or files).stamp))

    def _note_failure(self, source: Source, error: Exception) -> None:
        log_failure(source.name, number(source), error)
        if isinstance(source.location, BucketPath) and isinstance(error, UnavailableError):
            self._retries[source] = _LOOKS_BEFORE_A_RETRY

    def _count_down_retries(self) -> None:
        for source, looks in self._retries.items():
            if looks == 1 and source in self._handled:
                self._handled[source] = None
        self._retries = {source: looks - 1 for source, looks in self._retries.items() if looks > 1}

    def _is_served(self, source: Source) -> bool:
        entry = self._repository.entry(source.name, number(source))
        return entry is not None and entry.files.origin == source.location

    def _accept_changed(self, previous: _Look, current: _Look) -> list[dict[Source, Change]]:
        """The files that have changed and settled, grouped by name."""
        changed: dict[str, dict[Source, Change]] = {}
        for source, state in current.items():
            if state is None or state == self._handled.get(source):
                continue
            if (source.name, number(source), source.location, state) in self._loaded:
                self._handled[source] = state
            elif state == previous.get(source):
                self._handled[source] = state
                self._retries.pop(source, None)
                changed.setdefault(source.name, {})[source] = self._repository.accept(source.name, [number(source)])
        return list(changed.values())

    async def _load(self, changes: dict[Source, Change]) -> None:
        """Even under a memory limit, since only loading shows that the files are whole."""
        for source, change in changes.items():
            try:
                with change:
                    await self._repository.load(change, replace(source, version=number(source)), unreported)
            except Exception as error:
                self._note_failure(source, error)

    def _unload(self, source: Source) -> None:
        del self._handled[source]
        if self._is_served(source):
            self._repository.unload(source.name, number(source))


def _stamp(location: Location) -> Hashable | None:
    if isinstance(location, HubFile):
        return None
    return downloads.stamp(location) if isinstance(location, BucketPath) else stamp(location)
