"""Finds, loads and unloads the models being served. Lives on the event loop.

A model is built and warmed up before it takes another's place, so a load that fails or is cancelled changes nothing.
The changes to one name take effect as `policy` orders them. Under a memory limit, a model that is not in memory is
loaded when it is asked for. That changes nothing that is served, so it has no place in the order.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from inferloom.errors import DeviceError, Error, NotFoundError, ResourceExhaustedError, UnavailableError, is_caused_by
from inferloom.serving.batching import queue_is_full
from inferloom.serving.changes import Change, ChangeLog
from inferloom.serving.entries import Entries, Entry, Failure
from inferloom.serving.eviction import Evictor
from inferloom.serving.loading import Files, Loader, unreported
from inferloom.serving.metrics import Metrics
from inferloom.serving.model import Model, steps_by_backend
from inferloom.serving.policy import Load, Unload
from inferloom.serving.sources import Progress, Source, number
from inferloom.serving.stamps import Stamp
from inferloom.serving.text.task import AnyTask
from inferloom_client.descriptors import Description

_log = logging.getLogger(__name__)

_NAMES_IN_AN_ERROR = 20


class Loaded(NamedTuple):
    """What a load built. A later change may have replaced it already."""

    name: str
    version: int
    steps_by_backend: Counter[str]
    description: Description
    task: AnyTask


class Repository:
    """Until `mark_started`, a model that is missing may still be coming, so those who ask for it wait."""

    def __init__(self, loader: Loader, memory_limit: int | None, metrics: Metrics) -> None:
        self.device_failed = asyncio.Event()
        # Told the name, version and files of every load that succeeds.
        self.on_load: Callable[[str, int, Files], None] = lambda name, version, files: None
        # Told the name, version and error, if any, of every load but those on first use.
        self.on_outcome: Callable[[str, int, Exception | None], None] = lambda name, version, error: None
        self._loader = loader
        self._metrics = metrics
        self._entries = Entries(metrics)
        self._evictor = Evictor(memory_limit, self._entries)
        self._changes = ChangeLog()
        self._has_started = self._is_leaving = False

    def mark_started(self) -> None:
        self._has_started = True
        self._entries.added.notify_all()

    def mark_leaving(self) -> None:
        """It still serves, but asks for no more traffic."""
        self._is_leaving = True

    @property
    def is_ready(self) -> bool:
        return self._has_started and not (self._is_leaving or self.device_failed.is_set())

    def versions(self, name: str) -> list[int]:
        return sorted(self._entries.by_name.get(name, ()))

    def entry(self, name: str, version: int) -> Entry | None:
        return self._entries.get(name, version)

    async def list_entries(self) -> list[Entry]:
        await self._entries.added.wait_for(lambda: self._has_started)
        return sorted(self._entries.all(), key=lambda entry: (entry.name, entry.version))

    async def find(self, name: str, version: int | None) -> Model:
        """That version, or by default the highest. It takes requests until the caller next waits."""
        while (model := self.find_loaded(name, version)) is None:
            if (entry := await self.lookup(name, version)).model is None:
                await self._wait_for_load(entry, may_fall_back=version is None)
        return model

    def find_loaded(self, name: str, version: int | None) -> Model | None:
        """What `find` gives, if that takes no waiting."""
        entry = self._entries.get(name, version)
        if entry is None or entry.model is None:
            return None
        entry.last_used = time.monotonic()
        return entry.model

    async def lookup(self, name: str, version: int | None) -> Entry:
        await self._entries.added.wait_for(lambda: self._has_started or self._entries.get(name, version) is not None)
        if (entry := self._entries.get(name, version)) is None:
            raise self._not_found(name, version)
        return entry

    def accept(self, name: str, versions: Sequence[int | None] | None = None) -> Change:
        """Gives a call its place in the order, so call it before any wait. `versions` are those that it will load."""
        change = self._changes.append(name, self.versions(name))
        if versions is not None:
            change.plan(map(Load, versions))
        return change

    def is_changing(self, name: str) -> bool:
        return name in self._changes

    async def offer(self, change: Change, source: Source, progress: Progress) -> None:
        """Serve one of the operator's sources. Under a memory limit it is not loaded yet, unless it is pinned."""
        name, version = source.name, number(source)
        if self._evictor.limit is not None:
            with self._telling_failure(source):
                files = await self._loader.fetch(source, progress)
            if not files.settings.pinned:
                if not change.is_superseded(version):
                    self._entries.put(name, version, files)
                    _log.info("%s version %d will be loaded when it is first used", name, version)
                change.record(Load(version))
                return
        await self.load(change, Source(name, version, source.location), progress)

    async def load(
        self, change: Change, source: Source, progress: Progress, store: Callable[[int], Path] | None = None
    ) -> Loaded:
        """The next load that `change` planned. `store` moves its files at the last moment, and gives the new path."""
        name = source.name
        with self._telling_failure(source), self._loading():
            start, files = time.perf_counter(), await self._loader.fetch(source, progress)
            version = await change.default_version() if source.version is None else source.version
            self._entries.note_load(files)
            build = partial(self._loader.build, name, files, progress)
            async with self._evictor.building(name, version, files.stamp.size, False, build) as built:
                engine = built.engine
                victims = await self._evictor.victims(name, version, engine.memory_bytes)
                # Nothing waits from here on, so the files, the evictions and the new model are one event.
                if store and not change.is_superseded(version, in_store=True):
                    files = files._replace(path=store(version))
                if change.is_superseded(version):
                    _log.info("Dropped a load of %s version %d, since a later change has taken effect", name, version)
                else:
                    self._entries.replace(name, version, files, built, victims, start)
                change.record(Load(version, is_stored=store is not None))
                self.on_load(name, version, files)
                self.on_outcome(name, version, None)
                return Loaded(name, version, steps_by_backend(engine), engine.describe(), built.task)

    async def load_versions(
        self, change: Change, sources: Sequence[Source], progress: Progress, unload_others: bool = False
    ) -> Loaded:
        """The highest goes first, so that no request is answered by a lower one meanwhile, and is the one described."""
        highest, *lower = ordered = sorted(sources, key=number, reverse=True)
        others = Unload(None, spared=frozenset(map(number, sources)))
        change.plan([*(Load(source.version) for source in ordered), *([others] if unload_others else [])])
        loaded = await self.load(change, highest, progress)
        for source in lower:
            await self.load(change, source, progress)
        if unload_others:
            await self._unload(change, others)
        return loaded

    def unload(
        self, name: str, version: int | None, delete: Callable[[int], None] | None = None
    ) -> asyncio.Future[object]:
        """Stops serving that version at once, or by default all. The future ends when their accepted requests have.

        `delete` is given each version, to take its files away.
        """
        with self.accept(name) as change:
            operation, outlook = Unload(version, is_stored=delete is not None), change.outlook()
            if not outlook.may_serve(version):
                raise self._not_found(name, version)
            drained = self._unload(change, operation)
            if delete:
                for each in filter(operation.covers, outlook.possible):
                    delete(each)
            return drained

    def notice(self, error: BaseException) -> None:
        if isinstance(error, DeviceError) and not self.device_failed.is_set():
            _log.error("The device has failed, and the server needs restarting: %s", error)
            self.device_failed.set()

    async def close(self) -> None:
        """Abandon loads, and finish accepted requests."""
        await self._entries.close()
        await self._loader.close()

    def _not_found(self, name: str, version: int | None) -> NotFoundError:
        if versions := self.versions(name):
            return NotFoundError(f"{name}: there is no version {version}; it has {', '.join(map(str, versions))}")
        names = sorted(self._entries.by_name)
        shown = ", ".join(names[:_NAMES_IN_AN_ERROR]) + (", ..." if len(names) > _NAMES_IN_AN_ERROR else "")
        return NotFoundError(
            f"no model is named {name!r}; " + (f"the server has {shown}" if names else "none is loaded")
        )

    def _unload(self, change: Change, operation: Unload) -> asyncio.Future[object]:
        retiring = [
            self._entries.remove(entry)
            for version, entry in list(self._entries.by_name.get(change.name, {}).items())
            if operation.covers(version) and not change.is_superseded(version)
        ]
        change.record(operation)
        return asyncio.shield(asyncio.gather(*retiring))

    async def _wait_for_load(self, entry: Entry, may_fall_back: bool) -> None:
        """All who ask share one load, which goes on even if they leave. It ends early if the entry is replaced."""
        if entry.waiters >= (limit := entry.files.settings.batching.max_queue):
            raise queue_is_full(entry.name, limit)
        if entry.loading is None or entry.loading.done():
            entry.loading = asyncio.create_task(self._load_on_use(entry))
            self._entries.track(entry.loading)
        entry.waiters += 1
        try:
            await asyncio.wait([entry.loading])
        finally:
            entry.waiters -= 1
        if (failure := entry.failure) is None or self.entry(entry.name, entry.version) is not entry:
            return
        if issubclass(failure.kind, ResourceExhaustedError | DeviceError):
            raise failure.kind(failure.message)
        if may_fall_back and not entry.last_used and len(self.versions(entry.name)) > 1:
            # It has never loaded, so it may be half copied. The version below it serves.
            self._entries.remove(entry)
            return
        raise UnavailableError(f"{failure.message} (while loading it for this request)")

    async def _load_on_use(self, entry: Entry) -> None:
        name, version, known = entry.name, entry.version, entry.files
        start, stamp = time.perf_counter(), await self._loader.stamp(known.path)
        if entry.failure and entry.failure.stamp == stamp:
            return
        try:
            with self._loading():
                source = Source(name, version, known.path, settings=known.given, config=known.config)
                files = await self._loader.fetch(source, unreported)
                measured = entry.memory_bytes if files.stamp == known.stamp else None
                size = files.stamp.size if measured is None else measured
                self._entries.note_load(files)
                build = partial(self._loader.build, name, files, unreported)
                async with self._evictor.building(name, version, size, measured is not None, build) as built:
                    entry.files, entry.memory_bytes = files, built.engine.memory_bytes
                    victims = await self._evictor.victims(name, version, built.engine.memory_bytes)
                    self._entries.admit(entry, built, victims, start)
            entry.failure = None
            self.on_load(name, version, files)
        except Exception as error:
            log_failure(name, version, error)
            entry.failure = _failure(name, error, stamp)

    @contextmanager
    def _telling_failure(self, source: Source) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.on_outcome(source.name, number(source), error)
            raise

    @contextmanager
    def _loading(self) -> Iterator[None]:
        try:
            with self._metrics.count_load():
                yield
        except Exception as error:
            self.notice(error)
            raise
        finally:
            self._entries.tidy()


def _failure(name: str, error: Exception, stamp: Stamp) -> Failure:
    """A lack of memory, disk or permission is no fault of the files."""
    is_passing = is_caused_by(error, OSError, MemoryError, ResourceExhaustedError, UnavailableError, DeviceError)
    if not isinstance(error, Error):
        error = Error(f"{name}: {type(error).__name__}")
    return Failure(type(error), str(error), None if is_passing else stamp)


def log_failure(name: str, version: int, error: Exception) -> None:
    """For a load that no client is waiting to hear of."""
    unexpected = None if isinstance(error, Error) else error
    _log.error("Cannot load %s version %d: %s", name, version, error, exc_info=unexpected)
