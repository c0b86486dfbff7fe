"""Seeded interleavings of loads, unloads, reloads, evictions and requests, against a model that runs them one by one.

The repository is the real one. Its engines are numbers, and the seed decides when each build ends and whether it fails.
"""

import asyncio
import random
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import pytest

from inferloom.errors import InvalidModelError, NotFoundError
from inferloom.runtime import Options
from inferloom.serving import entries, memory
from inferloom.serving.batching import BatchLimits
from inferloom.serving.loading import Built, Files, unreported
from inferloom.serving.metrics import Metrics
from inferloom.serving.repository import Repository
from inferloom.serving.settings import ModelSettings
from inferloom.serving.sources import Source

NAMES, VERSIONS, EVENTS = "abc", (1, 2, 3), 80
SETTINGS = ModelSettings(Options(), BatchLimits(32, 100, 256))


@dataclass
class Engine:
    file: int
    steps: tuple = ()

    @property
    def memory_bytes(self):
        return 1 + self.file % 3

    def describe(self):
        return self.file


class Model:
    def __init__(self, name, version, built, settings, metrics):
        self.engine = built.engine

    def adopt(self, built, settings):
        if is_alike := built.engine.file % 2 == 0:
            self.engine = built.engine
        return is_alike

    async def close(self):
        pass


class Loader:
    """File n is at the path "n", and every fifth is damaged."""

    def __init__(self):
        self.waiting, self.building_bytes = [], 0

    async def pause(self):
        self.waiting.append(turn := asyncio.get_running_loop().create_future())
        await turn

    async def stamp(self, path):
        return SimpleNamespace(size=Engine(int(path.name)).memory_bytes)

    async def fetch(self, source, progress):
        return Files(source.location, await self.stamp(source.location), SETTINGS, {}, None)

    async def build(self, name, files, progress):
        self.building_bytes += files.stamp.size
        try:
            await self.pause()
        finally:
            self.building_bytes -= files.stamp.size
        if (file := int(files.path.name)) % 5 == 0:
            raise InvalidModelError("damaged")
        return Built(Engine(file), None)


class Inline(ThreadPoolExecutor):
    """With no other thread, a seed always gives the same run."""

    def submit(self, function, *arguments):
        (future := Future()).set_result(function(*arguments))
        return future


@dataclass
class Call:
    """What one call has got done so far: (version, file) for each load, and then the versions that it unloads."""

    name: str
    loaded: list = field(default_factory=list)
    unloaded: set = field(default_factory=set)


def one_by_one(calls):
    """The file of each (name, version)."""
    served = {}
    for call in calls:
        for version, file in call.loaded:
            highest = max((number for name, number in served if name == call.name), default=1)
            served[call.name, highest if version is None else version] = file
        for version in call.unloaded:
            served.pop((call.name, version), None)
    return served


class Run:
    def __init__(self, seed, limit):
        self.random, self.limit, self.loader = random.Random(seed), limit, Loader()
        self.repository = Repository(self.loader, limit, Metrics())
        self.repository.mark_started()
        self.repository.on_load = self.note
        self.calls, self.unfinished, self.files = [], {}, 0
        self.loads, self.requests, self.states, self.seen = [], [], [{}], Counter()

    def note(self, name, version, files):
        if started := self.unfinished.pop(file := int(files.path.name), None):
            call, asked, then_unloads = started
            call.loaded.append((asked, file))
            call.unloaded = then_unloads
            self.seen["superseded"] += file not in one_by_one(self.calls).values()
            self.states.append(one_by_one(self.calls))

    def load(self):
        name, versions = self.random.choice(NAMES), self.random.choice([[None], [None], [1], [2], [3], [1, 2], [3, 1]])
        unload_others = None not in versions and self.random.random() < 0.3
        self.calls.append(call := Call(name))
        sources, change = [], self.repository.accept(name)
        for version in versions:
            self.files += 1
            is_last = unload_others and version == min(versions)
            self.unfinished[self.files] = call, version, set(VERSIONS) - set(versions) if is_last else set()
            sources.append(Source(name, version, Path(str(self.files))))

        async def load(is_slow_to_list):
            if is_slow_to_list:
                await self.loader.pause()
            with suppress(InvalidModelError):
                await self.repository.load_versions(change, sources, unreported, unload_others)

        self.loads.append(task := asyncio.create_task(load(self.random.random() < 0.2)))
        task.add_done_callback(lambda _: change.close())

    def unload(self):
        name, version = self.random.choice(NAMES), self.random.choice([None, *VERSIONS])
        try:
            self.repository.unload(name, version)
        except NotFoundError:
            assert not any(each == name and version in (None, number) for each, number in one_by_one(self.calls))
            self.seen["not found"] += 1
        self.calls.append(Call(name, unloaded=set(VERSIONS if version is None else [version])))

    def request(self):
        """Its answer is the model's at some moment between its start and its end."""
        name, version, first = self.random.choice(NAMES), self.random.choice([None, *VERSIONS]), len(self.states) - 1

        def answer(served):
            return served.get((name, version or max((number for each, number in served if each == name), default=1)))

        async def request():
            try:
                file = (await self.repository.find(name, version)).engine.file
            except NotFoundError:
                file = None
            assert file in map(answer, [*self.states[first:], one_by_one(self.calls)])
            self.seen["answered"] += file is not None

        self.requests.append(asyncio.create_task(request()))

    def abandon(self):
        if running := [task for task in self.loads if not task.done()]:
            self.random.choice(running).cancel()

    def advance(self):
        self.loader.waiting = [turn for turn in self.loader.waiting if not turn.done()]
        if self.loader.waiting:
            self.random.choice(self.loader.waiting).set_result(None)

    async def settle_and_compare(self):
        for _ in range(40):
            await asyncio.sleep(0)
        self.states.append(expected := one_by_one(self.calls))
        listed = await self.repository.list_entries()
        assert {(each.name, each.version): int(each.files.path.name) for each in listed} == expected
        engines = {(each.name, each.version): each.model.engine for each in listed if each.model}
        assert {key: engine.file for key, engine in engines.items()}.items() <= expected.items()
        if self.limit:
            assert sum(engine.memory_bytes for engine in engines.values()) <= self.limit
            assert self.loader.building_bytes <= self.limit
        self.seen["evicted"] += len(engines) < len(listed)

    async def play(self):
        asyncio.get_running_loop().set_default_executor(Inline())
        events = {self.load: 5, self.unload: 1, self.request: 4, self.abandon: 1, self.advance: 8}
        for event in self.random.choices(list(events), list(events.values()), k=EVENTS):
            event()
            await self.settle_and_compare()
        while not all(task.done() for task in self.loads + self.requests):
            assert not all(turn.done() for turn in self.loader.waiting), "calls are waiting for each other"
            self.advance()
            await self.settle_and_compare()
        await asyncio.gather(*self.requests, *(task for task in self.loads if not task.cancelled()))
        assert not any(map(self.repository.is_changing, NAMES))
        return self.seen


@pytest.mark.parametrize("limit", [None, 4, 9])
def test_interleavings_agree_with_one_call_at_a_time(monkeypatch, limit):
    monkeypatch.setattr(entries, "Model", Model)
    monkeypatch.setattr(memory, "give_back", lambda: None)
    seen = Counter()
    for seed in range(40):
        try:
            seen += asyncio.run(Run(seed, limit).play())
        except Exception as error:
            error.add_note(f"with seed {seed}")
            raise
    assert set(seen) == {"superseded", "not found", "answered"} | ({"evicted"} if limit else set())
