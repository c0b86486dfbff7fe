"""From a source to a warm engine, on threads of its own. Cancelling the caller abandons the work."""

import asyncio
import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from inferloom.errors import CancelledError, DeviceError, Error, UnavailableError
from inferloom.runtime import Engine
from inferloom.serving.buckets import BucketPath
from inferloom.serving.downloads import Download
from inferloom.serving.interface import Interface
from inferloom.serving.samples import make_inputs
from inferloom.serving.settings import ModelSettings, read_settings
from inferloom.serving.sources import HubFile, Progress, Source
from inferloom.serving.stamps import Stamp, stamp
from inferloom.serving.text.task import AnyTask, NoTask, find_task

_log = logging.getLogger(__name__)

# Threads start only as they are needed. There are enough that slow loads and downloads hold up no others.
_CONCURRENT_LOADS = 64

_Result = TypeVar("_Result")


class Files(NamedTuple):
    """A model on this machine's disk, as it was at one moment."""

    path: Path
    stamp: Stamp
    settings: ModelSettings
    # What a client added to its settings, which holds for every later load too.
    given: Mapping[str, Any]
    config: str | None
    # Keeps the files on the disk, if they came from a bucket.
    download: Download | None = None

    @property
    def origin(self) -> Path | BucketPath:
        return self.download.origin if self.download else self.path


class Built(NamedTuple):
    engine: Engine
    task: AnyTask


class Loader:
    """`progress` is called on the event loop."""

    def __init__(self, defaults: ModelSettings) -> None:
        self.defaults = defaults
        self._threads = ThreadPoolExecutor(_CONCURRENT_LOADS, thread_name_prefix="inferloom-load")
        self._downloads: WeakValueDictionary[Path, Download] = WeakValueDictionary()

    async def stamp(self, path: Path) -> Stamp:
        return await asyncio.to_thread(stamp, path)

    async def fetch(self, source: Source, progress: Progress) -> Files:
        def fetch(report: Progress) -> Files:
            # An evicted model comes back by its path. If the cache has been deleted meanwhile, it is downloaded again.
            earlier = self._downloads.get(source.location) if isinstance(source.location, Path) else None
            wanted = replace(source, location=earlier.origin) if earlier and not earlier.path.exists() else source
            files = fetch_files(wanted, self.defaults, report)
            if files.download:
                self._downloads[files.path] = files.download
            return files._replace(download=files.download or earlier)

        return await self._run(fetch, progress)

    async def build(self, name: str, files: Files, progress: Progress) -> Built:
        def build(report: Progress) -> Built:
            engine = Engine(files.path, files.settings.options, name, report)
            task = find_task(engine, files.path, files.settings.text, report)
            if stamp(files.path) != files.stamp:
                raise UnavailableError(f"{name}: its files changed while they were being read; load it again")
            # Made here too so that settings that do not fit fail the load, while the old model still serves.
            Interface(engine, files.settings)
            return Built(engine, task)

        engine, task = await self._run(build, progress)
        if not isinstance(task, NoTask):
            _log.info("%s: its task is to %s: %s", name, task.name, task.summary)
        elif task.is_notable:
            _log.warning("%s takes no text, since %s", name, task.reason)
        if task.slow_reason:
            _log.warning("%s generates slowly, since %s", name, task.slow_reason)
        if files.settings.triton and (ignored := files.settings.triton.ignored):
            _log.info("%s: ignoring these parts of its Triton configuration: %s", name, ", ".join(ignored))
        if files.settings.warm_up:
            progress("warming up", 0, 0)
            optimal = [engine.signature.profile_shapes(each) for each in engine.signature.profiles]
            if files.settings.warm_up_shapes or not optimal:
                await self._warm_up(name, engine, files.settings.warm_up_shapes)
            for shapes in optimal:
                await self._warm_up(name, engine, shapes)
        return Built(engine, task)

    async def close(self) -> None:
        """Wait for abandoned loads to notice."""
        await asyncio.to_thread(self._threads.shutdown, cancel_futures=True)

    async def _warm_up(self, name: str, engine: Engine, shapes: Mapping[str, Sequence[int]]) -> None:
        """A model may rightly refuse inputs that were guessed, but not shapes that the operator chose."""

        def make(_: Progress) -> dict[str, np.ndarray]:
            with engine.naming_errors():
                return make_inputs(engine.describe().inputs, shapes, {}, np.random.default_rng(0))

        try:
            request = engine.request(await self._run(make, unreported))
            try:
                await self._run(lambda _: engine.run([request]), unreported)
            finally:
                request.cancel()
            if request.error:
                raise request.error
        except Error as error:
            if shapes or isinstance(error, DeviceError):
                raise type(error)(f"{error} (while warming up)") from None
            _log.info("%s is not warmed up, since it refused made-up inputs; set warm_up_shapes. %s", name, error)

    async def _run(self, work: Callable[[Progress], _Result], progress: Progress) -> _Result:
        loop, abandoned = asyncio.get_running_loop(), threading.Event()

        def report(stage: str, done: int, total: int) -> None:
            if abandoned.is_set():
                raise CancelledError("the load was cancelled")
            loop.call_soon_threadsafe(progress, stage, done, total)

        try:
            return await loop.run_in_executor(self._threads, work, report)
        finally:
            abandoned.set()


def fetch_files(source: Source, defaults: ModelSettings, progress: Progress) -> Files:
    """Blocks."""
    path, download = source.location, None
    if isinstance(path, HubFile):
        from inferloom.serving import hub  # slow to import, and most servers never need it

        path = hub.fetch(source.name, path, progress)
    elif isinstance(path, BucketPath):
        download = Download(source.name, path, defaults.options.cache_folder, progress, source.config is not None)
        path = download.path
    stamped, settings = stamp(path), read_settings(source.name, path, defaults, source.settings, source.config)
    return Files(path, stamped, settings, source.settings, source.config, download)


def unreported(stage: str, done: int, total: int) -> None:
    """Progress that nobody is watching."""
