"""The models being served, by name and version.

Everything here happens on the event loop, except fetching and compiling, which have threads of their own. A model is
built completely before it takes another's place, so a load that fails or is cancelled changes nothing.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

from inferloom.errors import CancelledError, NotFoundError
from inferloom.runtime import Engine, Options
from inferloom.serving import memory
from inferloom.serving.metrics import Metrics, ModelMetrics
from inferloom.serving.model import Model
from inferloom.serving.sources import HubFile, Progress, Source

_log = logging.getLogger(__name__)

_CONCURRENT_LOADS = 4
_NAMES_IN_AN_ERROR = 20


class Repository:
    """Until `start` has finished, a model that is missing may still be coming, so those who ask for it wait."""

    def __init__(self, options: Options, max_batch: int, metrics: Metrics) -> None:
        self._options = options
        self._max_batch = max_batch
        self._metrics = metrics
        self._models: dict[str, dict[int, Model]] = {}
        self._started = asyncio.Event()
        self._loaders = ThreadPoolExecutor(_CONCURRENT_LOADS, thread_name_prefix="inferloom-load")
        metrics.models.set_function(lambda: sum(map(len, list(self._models.values()))))

    async def start(self, sources: Iterable[Source], progress_of: Callable[[str], Progress]) -> None:
        """Load the operator's sources, reporting to `progress_of(name)`. A model's versions appear together."""
        by_name: dict[str, list[Source]] = {}
        for source in sources:
            by_name.setdefault(source.name, []).append(source)
        for name, versions in by_name.items():
            await self.load(versions, progress_of(name))
        self._started.set()

    async def find(self, name: str, version: int | None) -> Model:
        """That version, or by default the highest."""
        if name not in self._models:
            await self._started.wait()
        return self._get(name, version)

    async def list_models(self) -> list[Model]:
        await self._started.wait()
        return [model for _, versions in sorted(self._models.items()) for _, model in sorted(versions.items())]

    async def load(self, sources: Sequence[Source], progress: Progress) -> Model:
        """Serve all of `sources` or none, and return the highest version. `progress` is called on the event loop."""
        with self._metrics.count_load():
            built = [await self._build(source, progress) for source in sources]
            replaced: list[Model] = []
            models = [self._install(source, *result, replaced) for source, result in zip(sources, built, strict=True)]
        await self._retire(replaced)
        return max(models, key=lambda model: model.version)

    async def unload(self, name: str, version: int | None) -> None:
        """Stop serving that version, or by default all. Returns when the requests they had accepted have finished."""
        await self.find(name, version)
        versions = self._models[name]
        removed = [versions.pop(number) for number in (list(versions) if version is None else [version])]
        if not versions:
            del self._models[name]
        self._forget(removed)
        await self._retire(removed)

    async def close(self) -> None:
        """Finish accepted requests, and wait for abandoned loads to notice."""
        await asyncio.gather(*(model.close() for versions in self._models.values() for model in versions.values()))
        await asyncio.to_thread(self._loaders.shutdown, cancel_futures=True)

    def _get(self, name: str, version: int | None) -> Model:
        if (versions := self._models.get(name)) is None:
            names = sorted(self._models)
            shown = ", ".join(names[:_NAMES_IN_AN_ERROR]) + (", ..." if len(names) > _NAMES_IN_AN_ERROR else "")
            raise NotFoundError(
                f"no model is named {name!r}; " + (f"the server has {shown}" if names else "none is loaded")
            )
        if version is None:
            return versions[max(versions)]
        if version not in versions:
            raise NotFoundError(
                f"{name}: there is no version {version}; it has {', '.join(map(str, sorted(versions)))}"
            )
        return versions[version]

    async def _build(self, source: Source, progress: Progress) -> tuple[Engine, float]:
        loop, abandoned = asyncio.get_running_loop(), threading.Event()

        def report(stage: str, done: int, total: int) -> None:
            if abandoned.is_set():
                raise CancelledError(f"{source.name}: the load was cancelled")
            loop.call_soon_threadsafe(progress, stage, done, total)

        def build() -> tuple[Engine, float]:
            start, file = time.perf_counter(), source.location
            if isinstance(file, HubFile):
                from inferloom.serving import hub  # slow to import, and most servers never need it

                file = hub.fetch(source.name, file, report)
            return Engine(file, self._options, source.name, report), time.perf_counter() - start

        try:
            return await loop.run_in_executor(self._loaders, build)
        finally:
            abandoned.set()

    def _install(self, source: Source, engine: Engine, seconds: float, replaced: list[Model]) -> Model:
        versions = self._models.get(source.name, {})
        version = max(versions, default=1) if source.version is None else source.version
        metrics = ModelMetrics(self._metrics, source.name, version, seconds)
        model = Model(source.name, version, engine, self._max_batch, metrics)
        if version in versions:
            replaced.append(versions[version])
        self._models[source.name] = versions | {version: model}
        steps = ", ".join(f"{count} on {backend}" for backend, count in model.steps_by_backend.items())
        _log.info("Loaded %s version %d in %.1f s; steps: %s", source.name, version, seconds, steps or "none")
        return model

    def _forget(self, models: list[Model]) -> None:
        for model in models:
            model.metrics.remove()
            _log.info("Unloaded %s version %d", model.name, model.version)

    async def _retire(self, models: list[Model]) -> None:
        """Empties `models`, so that the caller's list does not keep them in memory."""
        # Shielded: a queue's thread must end even if the client that asked has gone.
        await asyncio.shield(asyncio.gather(*(model.close() for model in models)))
        models.clear()
        await asyncio.to_thread(memory.give_back)
