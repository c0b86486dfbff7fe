"""The models being served, by name and version, and which of them are in memory. Lives on the event loop.

A model is built and warmed up before it takes another's place, so a load that fails or is cancelled changes nothing.
Under a memory limit, a model that is not in memory is loaded when it is asked for, in place of the least recently used.
"""

import asyncio
import logging
import time
import weakref
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from inferloom.errors import DeviceError, Error, NotFoundError, ResourceExhaustedError, UnavailableError
from inferloom.runtime import Engine
from inferloom.serving import memory
from inferloom.serving.batching import queue_is_full
from inferloom.serving.loading import Files, Loader, unreported
from inferloom.serving.metrics import Metrics, ModelMetrics
from inferloom.serving.model import Model
from inferloom.serving.sources import Progress, Source, number

_log = logging.getLogger(__name__)

_NAMES_IN_AN_ERROR = 20


@dataclass(eq=False)
class Entry:
    """One version of one model. `model` is None while it is not in memory."""

    name: str
    version: int
    files: Files
    metrics: ModelMetrics
    model: Model | None = None
    memory_bytes: int = 0
    # 0 until it has been loaded.
    last_used: float = 0
    loading: asyncio.Task[Exception | None] | None = None
    waiters: int = 0


class Repository:
    """Until `mark_started`, a model that is missing may still be coming, so those who ask for it wait."""

    def __init__(self, loader: Loader, memory_limit: int | None, metrics: Metrics) -> None:
        self.device_failed = asyncio.Event()
        self._loader = loader
        self._memory_limit = memory_limit
        self._metrics = metrics
        self._entries: dict[str, dict[int, Entry]] = {}
        self._started = asyncio.Event()
        self._is_leaving = False
        self._reserving = asyncio.Lock()
        self._tasks: set[asyncio.Task[object]] = set()

    def mark_started(self) -> None:
        self._started.set()

    def mark_leaving(self) -> None:
        """It still serves, but asks for no more traffic."""
        self._is_leaving = True

    @property
    def is_ready(self) -> bool:
        return self._started.is_set() and not (self._is_leaving or self.device_failed.is_set())

    def versions(self, name: str) -> list[int]:
        return sorted(self._entries.get(name, ()))

    def entry(self, name: str, version: int) -> Entry | None:
        return self._entries.get(name, {}).get(version)

    async def list_entries(self) -> list[Entry]:
        await self._started.wait()
        return sorted(self._all(), key=lambda entry: (entry.name, entry.version))

    async def find(self, name: str, version: int | None) -> Model:
        """That version, or by default the highest. It takes requests until the caller next waits."""
        while (model := self.at_hand(name, version)) is None:
            if (entry := await self.lookup(name, version)).model is None:
                await self._wait_for_load(entry, may_fall_back=version is None)
        return model

    def at_hand(self, name: str, version: int | None) -> Model | None:
        """What `find` gives, if that takes no waiting."""
        versions = self._entries.get(name)
        entry = versions and versions.get(max(versions) if version is None else version)
        if not entry or entry.model is None:
            return None
        entry.last_used = time.monotonic()
        return entry.model

    async def offer(self, source: Source, progress: Progress) -> None:
        """Serve one of the operator's sources. Under a memory limit it is not loaded yet, unless it is pinned."""
        source = Source(source.name, number(source), source.location)
        if self._memory_limit is not None:
            files = await self._loader.fetch(source, progress)
            if not files.settings.pinned:
                self._put(source.name, number(source), files)
                _log.info("%s version %d will be loaded when it is first used", source.name, source.version)
                return
        await self.load(source, progress)

    async def load(self, source: Source, progress: Progress, settle: Callable[[int], Path] | None = None) -> Model:
        """Serve `source` now. `settle` is given its version at the last moment, and says where its file then is."""
        name, start = source.name, time.perf_counter()

        def resolve() -> int:
            return max(self._entries.get(name, {}), default=1) if source.version is None else source.version

        async with self._loading():
            files = await self._loader.fetch(source, progress)
            async with self._building(name, files, progress, self.entry(name, resolve())) as engine:
                version = resolve()
                if settle:
                    files = files._replace(path=settle(version))
                entry = self.entry(name, version)
                if entry and entry.model and self._hand_over(entry.model, engine, files):
                    entry.files = files
                    return self._announce(entry, entry.model, start)
                return self._admit(self._put(name, version, files), engine, start)

    async def unload(self, name: str, version: int | None) -> list[int]:
        """Stop serving that version, or by default all. Gives their numbers once their accepted requests are done."""
        await self.lookup(name, version)
        numbers = list(self._entries[name]) if version is None else [version]
        await asyncio.shield(asyncio.gather(*(self._remove(self._entries[name][each]) for each in numbers)))
        return numbers

    def notice(self, error: BaseException) -> None:
        if isinstance(error, DeviceError) and not self.device_failed.is_set():
            _log.error("The device has failed, and the server needs restarting: %s", error)
            self.device_failed.set()

    async def close(self) -> None:
        """Abandon loads, and finish accepted requests."""
        for entry in self._all():
            if entry.loading:
                entry.loading.cancel()
        closing = (entry.model.close() for entry in self._all() if entry.model)
        await asyncio.gather(*closing, *self._tasks, return_exceptions=True)
        await self._loader.close()

    def _all(self) -> list[Entry]:
        return [entry for versions in self._entries.values() for entry in versions.values()]

    async def lookup(self, name: str, version: int | None) -> Entry:
        if name not in self._entries or (version is not None and version not in self._entries[name]):
            await self._started.wait()
        if (versions := self._entries.get(name)) is None:
            names = sorted(self._entries)
            shown = ", ".join(names[:_NAMES_IN_AN_ERROR]) + (", ..." if len(names) > _NAMES_IN_AN_ERROR else "")
            raise NotFoundError(
                f"no model is named {name!r}; " + (f"the server has {shown}" if names else "none is loaded")
            )
        if version is not None and version not in versions:
            raise NotFoundError(
                f"{name}: there is no version {version}; it has {', '.join(map(str, sorted(versions)))}"
            )
        return versions[max(versions) if version is None else version]

    async def _wait_for_load(self, entry: Entry, may_fall_back: bool) -> None:
        """All who ask share one load, which goes on even if they leave."""
        if entry.waiters >= (limit := entry.files.settings.batching.max_queue):
            raise queue_is_full(entry.name, limit)
        if entry.loading is None:
            entry.loading = asyncio.create_task(self._load_on_use(entry))
            self._track(entry.loading)
        entry.waiters += 1
        try:
            failure = await asyncio.shield(entry.loading)
        finally:
            entry.waiters -= 1
        if failure is None or not self._is_current(entry):
            return
        if isinstance(failure, ResourceExhaustedError | DeviceError):
            raise type(failure)(str(failure))
        if may_fall_back and not entry.last_used and len(self._entries[entry.name]) > 1:
            # It has never loaded, so it may be half copied. The version below it serves.
            self._remove(entry)
            return
        reason = failure if isinstance(failure, Error) else f"{entry.name}: {type(failure).__name__}"
        raise UnavailableError(f"{reason} (while loading it for this request)")

    async def _load_on_use(self, entry: Entry) -> Exception | None:
        start = time.perf_counter()
        try:
            async with self._loading():
                source = Source(
                    entry.name, entry.version, entry.files.path, settings=entry.files.given, config=entry.files.config
                )
                files = await self._loader.fetch(source, unreported)
                async with self._building(entry.name, files, unreported, None) as engine:
                    if self._is_current(entry):
                        entry.files = files
                        self._admit(entry, engine, start)
        except Exception as error:
            log_failure(entry.name, entry.version, error)
            return error
        finally:
            entry.loading = None
        return None

    @asynccontextmanager
    async def _loading(self) -> AsyncIterator[None]:
        try:
            with self._metrics.count_load():
                yield
        except Exception as error:
            self.notice(error)
            raise
        finally:
            self._retire(None)

    @asynccontextmanager
    async def _building(
        self, name: str, files: Files, progress: Progress, replaced: Entry | None
    ) -> AsyncIterator[Engine]:
        """An engine, with room made for it. Under a limit, one is built at a time so that the sums hold."""
        if self._memory_limit is None:
            yield await self._loader.build(name, files, progress)
            return
        async with self._reserving:
            await self._make_room(name, files.stamp.size, self._memory_limit, replaced)
            engine = await self._loader.build(name, files, progress)
            await self._make_room(name, engine.memory_bytes, self._memory_limit, replaced)
            yield engine

    async def _make_room(self, name: str, needed: int, limit: int, replaced: Entry | None) -> None:
        while True:
            loaded = [entry for entry in self._all() if entry.model and entry is not replaced]
            if needed + sum(entry.memory_bytes for entry in loaded) <= limit:
                return
            pinned = sum(entry.memory_bytes for entry in loaded if entry.files.settings.pinned)
            if needed + pinned > limit:
                taken = f", of which pinned models hold {pinned}" if pinned else ""
                raise ResourceExhaustedError(f"{name}: it needs {needed} bytes, and --memory-limit is {limit}{taken}")
            victim = min((each for each in loaded if not each.files.settings.pinned), key=lambda each: each.last_used)
            if victim.waiters:
                # They are about to join its queue. Evicting it first could starve them for ever.
                await asyncio.sleep(0)
                continue
            _log.info("Evicted %s version %d to make room for %s", victim.name, victim.version, name)
            victim.metrics.evictions.inc()
            await asyncio.shield(self._retire(victim))

    def _is_current(self, entry: Entry) -> bool:
        return self.entry(entry.name, entry.version) is entry

    def _put(self, name: str, version: int, files: Files) -> Entry:
        if old := self.entry(name, version):
            self._retire(old)
        entry = Entry(name, version, files, self._metrics.of_model(name, version))
        self._entries.setdefault(name, {})[version] = entry
        return entry

    def _admit(self, entry: Entry, engine: Engine, start: float) -> Model:
        entry.model = Model(entry.name, entry.version, engine, entry.files.settings, entry.metrics)
        self._metrics.models.inc()
        return self._announce(entry, entry.model, start)

    def _hand_over(self, model: Model, engine: Engine, files: Files) -> bool:
        """Whether `model` has adopted `engine`. The old one's memory is freed when its last batch has ended."""
        old, loop = model.engine, asyncio.get_running_loop()
        if not model.adopt(engine, files.settings):
            return False

        def free() -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(self._retire, None)

        weakref.finalize(old, free)
        return True

    def _announce(self, entry: Entry, model: Model, start: float) -> Model:
        engine, seconds = model.engine, time.perf_counter() - start
        entry.memory_bytes, entry.last_used = engine.memory_bytes, time.monotonic()
        entry.metrics.memory.set(entry.memory_bytes)
        entry.metrics.load_duration.set(seconds)
        steps = ", ".join(f"{count} on {backend}" for backend, count in model.steps_by_backend.items())
        _log.info("Loaded %s version %d in %.1f s; steps: %s", entry.name, entry.version, seconds, steps or "none")
        for backend, reason in dict.fromkeys((step.backend, step.reason) for step in engine.steps if step.reason):
            _log.info("%s runs some layers on %s, since %s", entry.name, backend, reason)
        return model

    def _remove(self, entry: Entry) -> asyncio.Task[None]:
        del self._entries[entry.name][entry.version]
        if not self._entries[entry.name]:
            del self._entries[entry.name]
        self._metrics.remove(entry.name, entry.version)
        _log.info("Unloaded %s version %d", entry.name, entry.version)
        return self._retire(entry)

    def _retire(self, entry: Entry | None) -> asyncio.Task[None]:
        """Takes an entry's model out of service at once. The task lets its requests finish, then frees memory."""
        models = []
        if entry and entry.model:
            models.append(entry.model)
            entry.model = None
            entry.metrics.memory.set(0)
            self._metrics.models.dec()

        async def retire() -> None:
            if models:
                await models.pop().close()
            await asyncio.to_thread(memory.give_back)

        self._track(task := asyncio.create_task(retire()))
        return task

    def _track(self, task: asyncio.Task[object]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


def log_failure(name: str, version: int, error: Exception) -> None:
    """For a load that no client is waiting to hear of."""
    unexpected = None if isinstance(error, Error) else error
    _log.error("Cannot load %s version %d: %s", name, version, error, exc_info=unexpected)
