"""The operator's sources: served at the start, and followed afterwards if they are watched.

Watching polls, which also works on network and container volumes, where no change is announced. Files are acted on
once two looks in a row find them the same, so a copy that is under way is left alone.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from inferloom.errors import Error, InvalidArgumentError, NotFoundError
from inferloom.serving.loading import unreported
from inferloom.serving.repository import Repository, log_failure
from inferloom.serving.sources import Place, Progress, Source, find_versions, gather, home_of, number
from inferloom.serving.stamps import Stamp, stamp
from inferloom.serving.triton_folder import parse_json

_log = logging.getLogger(__name__)

# A hub's model has no stamp, and is not watched.
_Look = dict[Source, Stamp | None]


class Catalogue:
    def __init__(self, places: Sequence[Place], repository: Repository) -> None:
        self._places = places
        self._repository = repository
        self._handled: _Look = {}

    async def start(self, progress_of: Callable[[str], Progress], watching: bool) -> None:
        """One bad model in a folder must not keep the others down, so it is only logged.

        The start fails if a file named by itself is bad, or if nothing could be served and nothing is being watched.
        """
        self._handled = await asyncio.to_thread(self._look)
        named, failures = {location for _, location in self._places}, []
        for source in self._handled:
            try:
                await self._repository.offer(source, progress_of(source.name))
            except Exception as error:
                if source.location in named:
                    raise
                log_failure(source.name, number(source), error)
                failures.append(error)
        if failures and len(failures) == len(self._handled) and not watching:
            raise failures[0]
        self._repository.mark_started()

    async def watch(self, interval: float) -> None:
        """Runs until cancelled. While the sources cannot be listed, nothing changes."""
        previous, complaint = dict(self._handled), ""
        while True:
            await asyncio.sleep(interval)
            try:
                current = await asyncio.to_thread(self._look)
            except Error as error:
                if str(error) != complaint:
                    _log.warning("Cannot look for changed models: %s", complaint := str(error))
                continue
            for source, state in current.items():
                if state and state == previous.get(source) and state != self._handled.get(source):
                    await self._load(source, state)
            # An old version stays while another of its name is not yet whole.
            awaited = {source.name for source in current if not self._is_served(source)}
            for source in self._handled.keys() - current.keys() - previous.keys():
                if source.name not in awaited:
                    await self._unload(source)
            previous, complaint = current, ""

    async def sources(self) -> list[Source]:
        """What the operator's places hold now, served or not."""
        return await asyncio.to_thread(gather, self._places)

    async def reload(self, name: str, config: str | None) -> None:
        """Serve the versions of `name` that those places hold now, and no others. `config` replaces config.pbtxt."""
        found = [source for source in await self.sources() if source.name == name]
        if found and config is not None and found[0].version is not None and isinstance(found[0].location, Path):
            try:
                versions = find_versions(home_of(found[0].location), parse_json(config)[0])
            except InvalidArgumentError as error:
                raise InvalidArgumentError(f"{name}: the config parameter: {error}") from None
            found = [replace(source, name=name) for source in versions]
        if not found:
            raise NotFoundError(f"the folders being served hold no model named {name!r}, or no version to serve")
        for source in sorted(found, key=number, reverse=True):
            await self._repository.load(replace(source, version=number(source), config=config), unreported)
        for version in set(self._repository.versions(name)) - set(map(number, found)):
            with contextlib.suppress(NotFoundError):
                await self._repository.unload(name, version)

    def _look(self) -> _Look:
        """Higher versions first, so that no request is answered by a lower one while the rest load."""
        sources = sorted(gather(self._places), key=lambda source: (source.name, -number(source)))
        return {source: stamp(source.location) if isinstance(source.location, Path) else None for source in sources}

    def _is_served(self, source: Source, state: Stamp | None = None) -> bool:
        entry = self._repository.entry(source.name, number(source))
        return entry is not None and entry.files.path == source.location and state in (None, entry.files.stamp)

    async def _load(self, source: Source, state: Stamp) -> None:
        """Even under a memory limit, since only loading shows that the files are whole."""
        self._handled[source] = state
        if self._is_served(source, state):
            return
        try:
            await self._repository.load(replace(source, version=number(source)), unreported)
        except Exception as error:
            log_failure(source.name, number(source), error)

    async def _unload(self, source: Source) -> None:
        del self._handled[source]
        if self._is_served(source):
            with contextlib.suppress(NotFoundError):
                await self._repository.unload(source.name, number(source))
