"""The table of model versions, and the moves of one into and out of memory. Lives on the event loop.

Every move takes effect at once. A model that leaves finishes its accepted requests in the background.
"""

import asyncio
import logging
import time
import weakref
from dataclasses import dataclass
from typing import NamedTuple

from inferloom.errors import Error
from inferloom.serving import memory
from inferloom.serving.changes import Condition
from inferloom.serving.loading import Built, Files
from inferloom.serving.metrics import Metrics, ModelMetrics
from inferloom.serving.model import Model, steps_by_backend
from inferloom.serving.policy import Resident
from inferloom.serving.stamps import Stamp

_log = logging.getLogger(__name__)

_TIDIED_BYTES, _LEAST_LOAD_BYTES = 8 * 2**20, 2**17


class Failure(NamedTuple):
    """Why a model did not load when it was asked for. An exception would hold the frames of the load."""

    kind: type[Error]
    message: str
    # The files that are to blame. None if the same ones may load another time.
    stamp: Stamp | None


@dataclass(eq=False)
class Entry:
    """One version of one model. `model` is None while it is not in memory."""

    name: str
    version: int
    files: Files
    metrics: ModelMetrics
    model: Model | None = None
    # None until an engine has been built from `files`.
    memory_bytes: int | None = None
    # 0 until it has been loaded.
    last_used: float = 0
    loading: asyncio.Task[None] | None = None
    failure: Failure | None = None
    waiters: int = 0


class Entries:
    def __init__(self, metrics: Metrics) -> None:
        self.by_name: dict[str, dict[int, Entry]] = {}
        self.added = Condition()
        self._metrics = metrics
        self._untidied = 0
        self._tasks: set[asyncio.Task[None]] = set()

    def get(self, name: str, version: int | None) -> Entry | None:
        """By default the highest."""
        versions = self.by_name.get(name)
        return versions.get(max(versions) if version is None else version) if versions else None

    def all(self) -> list[Entry]:
        return [entry for versions in self.by_name.values() for entry in versions.values()]

    async def close(self) -> None:
        """Abandon loads, and finish accepted requests."""
        for entry in self.all():
            if entry.loading:
                entry.loading.cancel()
        closing = (entry.model.close() for entry in self.all() if entry.model)
        await asyncio.gather(*closing, *self._tasks, return_exceptions=True)

    def residents(self) -> list[Resident]:
        return [
            Resident(
                each.name,
                each.version,
                each.memory_bytes or 0,
                each.last_used,
                each.files.settings.pinned,
                is_awaited=each.waiters > 0,
            )
            for each in self.all()
            if each.model
        ]

    def evict(self, victim: Resident, newcomer: str) -> asyncio.Task[None]:
        _log.info("Evicted %s version %d to make room for %s", victim.name, victim.version, newcomer)
        entry = self.by_name[victim.name][victim.version]
        entry.metrics.evictions.inc()
        return self.retire(entry)

    def replace(
        self, name: str, version: int, files: Files, built: Built, victims: list[Resident], start: float
    ) -> None:
        entry = self.get(name, version)
        if not (entry and entry.model and self._hand_over(entry.model, built, files)):
            entry = self.put(name, version, files)
        entry.files = files
        self.admit(entry, built, victims, start)

    def put(self, name: str, version: int, files: Files) -> Entry:
        if old := self.get(name, version):
            self.retire(old)
        entry = Entry(name, version, files, self._metrics.of_model(name, version))
        self.by_name.setdefault(name, {})[version] = entry
        self.added.notify_all()
        return entry

    def admit(self, entry: Entry, built: Built, victims: list[Resident], start: float) -> None:
        engine = built.engine
        for victim in victims:
            self.evict(victim, entry.name)
        if entry.model is None:
            entry.model = Model(entry.name, entry.version, built, entry.files.settings, entry.metrics)
            self._metrics.models.inc()
        entry.memory_bytes, entry.last_used = engine.memory_bytes, time.monotonic()
        entry.metrics.memory.set(engine.memory_bytes)
        entry.metrics.load_duration.set(seconds := time.perf_counter() - start)
        steps = ", ".join(f"{count} on {backend}" for backend, count in steps_by_backend(engine).items())
        _log.info("Loaded %s version %d in %.1f s; steps: %s", entry.name, entry.version, seconds, steps or "none")
        for backend, reason in dict.fromkeys((step.backend, step.reason) for step in engine.steps if step.reason):
            _log.info("%s runs some layers on %s, since %s", entry.name, backend, reason)

    def remove(self, entry: Entry) -> asyncio.Task[None]:
        del self.by_name[entry.name][entry.version]
        if not self.by_name[entry.name]:
            del self.by_name[entry.name]
        self._metrics.remove(entry.name, entry.version)
        _log.info("Unloaded %s version %d", entry.name, entry.version)
        return self.retire(entry)

    def retire(self, entry: Entry | None) -> asyncio.Task[None]:
        """Takes an entry's model out of service at once. The task lets its requests finish, then frees memory."""
        models = []
        if entry and entry.loading:
            entry.loading.cancel()
        if entry and entry.model:
            models.append(entry.model)
            entry.model = None
            entry.metrics.memory.set(0)
            self._metrics.models.dec()

        async def retire() -> None:
            if models:
                await models.pop().close()
            await asyncio.to_thread(memory.give_back)

        self.track(task := asyncio.create_task(retire()))
        return task

    def note_load(self, files: Files) -> None:
        self._untidied += max(files.stamp.size, _LEAST_LOAD_BYTES)

    def tidy(self) -> None:
        """Frees what loads have left. That takes longer with every model that is held, so small ones share it."""
        if self._untidied >= _TIDIED_BYTES:
            self._untidied = 0
            self.retire(None)

    def track(self, task: asyncio.Task[None]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _hand_over(self, model: Model, built: Built, files: Files) -> bool:
        """Whether `model` has adopted the new engine. The old one's memory is freed when its last batch has ended."""
        old, loop = model.engine, asyncio.get_running_loop()
        if not model.adopt(built, files.settings):
            return False

        def free() -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(self.retire, None)

        weakref.finalize(old, free)
        return True
