"""One version of a model being served: its engine, behind its queue."""

import asyncio
import copy
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from inferloom.errors import InvalidArgumentError
from inferloom.generation import is_decoder
from inferloom.runtime import Engine, Request, State
from inferloom.serving.batching import BatchQueue, queue_is_full
from inferloom.serving.interface import Interface
from inferloom.serving.loading import Built
from inferloom.serving.metrics import ModelMetrics
from inferloom.serving.replays import ReplayKey, Replays, Write
from inferloom.serving.sequences import Sequences
from inferloom.serving.settings import ModelSettings
from inferloom.serving.text.generation import Generation, GenerationRun
from inferloom.serving.text.generation_task import GenerationTask
from inferloom.serving.text.task import Task, TextRun
from inferloom.serving.timeline import note_brief_run
from inferloom_client.codec import Payload, check_shape
from inferloom_client.descriptors import Description

_NOT_A_DECODER = (
    "it does not take input_ids with past keys and values, and give logits; "
    "optimum exports a decoder so with --task text-generation-with-past"
)


class Model:
    """Lives on the event loop. A request that has begun keeps its model alive, and finishes even if it is replaced."""

    def __init__(self, name: str, version: int, built: Built, settings: ModelSettings, metrics: ModelMetrics) -> None:
        engine, self.task = built
        self.name = name
        self.version = version
        self.metrics = metrics
        # Bytes of reply for each byte of request, of late. None until it has answered.
        self.expansion: float | None = None
        self.description = engine.describe()
        self.outputs = {descriptor.tensor_name: descriptor for descriptor in self.description.outputs}
        self.engine, self.interface, self._settings = engine, Interface(engine, settings), settings
        self.sequences = Sequences(name, self.interface.new_state, settings.sequences)
        self._replays = Replays(engine, metrics)
        self._queue = BatchQueue(name, engine.run, settings.batching, metrics, engine.concurrency)
        # Other plans, such as those for inner tensors, are built here so that the queue never waits for a compiler.
        self._builder = ThreadPoolExecutor(1, thread_name_prefix="inferloom-build")
        self._max_unprepared = settings.batching.max_queue
        # What has been accepted and may yet come to the queue: plans being built, text requests and generations.
        self._unprepared: set[asyncio.Future[None]] = set()
        if isinstance(self.task, GenerationTask):
            metrics.generation.add(self.task.generator)

    @property
    def steps_by_backend(self) -> Counter[str]:
        return steps_by_backend(self.engine)

    def adopt(self, built: Built, settings: ModelSettings) -> bool:
        """Goes on with that engine in place of its own, if no request can tell them apart but by its answer.

        The waiting requests then get the new one. So under overload a reload neither doubles the queue nor keeps the
        old weights until it has drained.
        """
        engine, task = built
        interface = Interface(engine, settings)
        if (
            task != self.task
            or self.interface.is_stateful
            or interface.is_stateful
            or replace(settings, options=self._settings.options) != self._settings
            or not engine.is_like(self.engine)
            or engine.concurrency != self.engine.concurrency
        ):
            return False
        self.engine, self.interface, self._settings, self._queue.run_batch = engine, interface, settings, engine.run
        self.sequences = Sequences(self.name, interface.new_state, settings.sequences)
        self._replays = Replays(engine, self.metrics)
        return True

    async def describe(
        self, shapes: Mapping[str, tuple[int, ...]], formats: Mapping[str, str], profile: str | None = None
    ) -> Description:
        if not shapes and not formats and profile is None:
            return self.description
        for name, shape in shapes.items():
            try:
                check_shape(shape)
            except ValueError as error:
                raise InvalidArgumentError(f"{self.name}: input {name!r}: {error}") from None
        return await asyncio.to_thread(self.engine.describe, shapes, formats, profile)

    def replay(self, key: ReplayKey, payloads: Sequence[Payload]) -> bytes | None:
        """The body of the reply, if the model is idle and has recorded a replay for this key."""
        return self._replays.run(key, payloads) if self._queue.is_idle else None

    def wants_replay(self, key: ReplayKey) -> bool:
        return self._queue.is_idle and self._replays.wants(key)

    def record_replay(
        self, key: ReplayKey, feeds: Mapping[str, np.ndarray], outputs: Sequence[str], write: Write
    ) -> None:
        # An inner tensor needs the manage scope, and may be of an engine that has just been replaced.
        if all(name in self.outputs for name in outputs):
            self._replays.record(key, feeds, outputs, write)

    def observe_reply(self, request_bytes: int, reply_bytes: int) -> None:
        """`expansion` rises at once and falls by halves, so that it errs towards large replies."""
        self.expansion = max(reply_bytes / max(request_bytes, 1), (self.expansion or 0) / 2)

    async def run(
        self,
        feeds: Mapping[str, Any],
        outputs: Sequence[str],
        priority: int,
        deadline: float,
        queue_timeout: float | None = None,
        state: State | None = None,
    ) -> dict[str, np.ndarray]:
        """`queue_timeout` is the most seconds that it may spend in the queue. A run that succeeds advances `state`."""
        carried = state.pairs.values() if state else ()
        # A brief request takes less time than handing it to a thread and back.
        is_first = self._queue.is_idle and (start := time.monotonic()) < deadline and (not state or state.is_plain)
        if is_first and (results := self.engine.shortcuts.run(feeds, [*outputs, *carried])):
            self.metrics.record_brief_run((end := time.monotonic()) - start)
            note_brief_run(start, end)
            if state:
                state.advance(results)
            return results
        await self._enqueue(request := self.engine.request(feeds, outputs, carried), priority, deadline, queue_timeout)
        if state:
            state.advance(request.state)
        return request.results

    async def run_text(self, run: TextRun, deadline: float) -> dict[str, np.ndarray]:
        """However many texts it has, it is one request to --max-queue, and holds at most a batch of places."""
        if not isinstance(task := self.task, Task):
            raise self._cannot(run.task)

        async def run_one(feeds: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
            await self._enqueue(request := task.engine.request(feeds), 0, deadline, None, is_admitted=True)
            return request.results

        leave = self._enter()
        try:
            return await task.run(run, run_one, self._settings.batching.max_batch)
        finally:
            leave()

    async def generate(self, run: GenerationRun, arrival: float, deadline: float) -> Generation:
        """It has started, and must be cancelled unless it is read to its end. --max-queue bounds those that wait."""
        if not isinstance(task := self.task, GenerationTask):
            raise self._cannot(GenerationTask.name, None if is_decoder(self.engine) else _NOT_A_DECODER)
        leave = self._enter(task.generator.running)
        try:
            generation = Generation(await task.prepare(run), self.metrics.generation, arrival, leave)
            generation.start(task.generator, deadline)
        except BaseException:
            leave()
            raise
        return generation

    async def close(self) -> None:
        """Returns when the accepted requests have finished."""
        while self._unprepared:
            await asyncio.wait(self._unprepared)
        self._builder.shutdown(wait=False)
        await self._queue.close()
        self.sequences.close()
        if isinstance(self.task, GenerationTask):
            self.task.close()
            self.metrics.generation.remove(self.task.generator)

    async def _enqueue(
        self, request: Request, priority: int, deadline: float, queue_timeout: float | None, is_admitted: bool = False
    ) -> None:
        if request.engine and request.plan is None:
            await self._prepare(request)
        elements = sum(array.size for array in request.feeds.values())
        await self._queue.run(request, elements, priority, deadline, queue_timeout, is_admitted)
        if request.error:
            # Raising the request's own error would tie its tensors into a cycle with this frame.
            raise copy.copy(request.error)

    def _cannot(self, task: str, reason: str | None = None) -> InvalidArgumentError:
        reason = reason or self.task.reason or f"its task is to {self.task.name}"
        return InvalidArgumentError(f"{self.name}: it cannot {task}, since {reason}")

    def _enter(self, running: int = 0) -> Callable[[], None]:
        """Takes a place among the accepted requests, of which `running` are not waiting. Gives the way to leave it."""
        self._require_room(running)
        self._unprepared.add(ended := asyncio.get_running_loop().create_future())
        return partial(self._leave, ended)

    def _leave(self, ended: asyncio.Future[None]) -> None:
        self._unprepared.remove(ended)
        ended.set_result(None)

    def _require_room(self, running: int = 0) -> None:
        if len(self._unprepared) - running >= self._max_unprepared:
            raise queue_is_full(self.name, self._max_unprepared)

    async def _prepare(self, request: Request) -> None:
        self._require_room()
        building = asyncio.get_running_loop().run_in_executor(self._builder, request.engine.prepare, request)
        self._unprepared.add(building)
        try:
            await building
        finally:
            self._unprepared.discard(building)
            # Its error's traceback holds this frame, which would tie the request's tensors into a cycle.
            del building


def steps_by_backend(engine: Engine) -> Counter[str]:
    return Counter(step.backend for step in engine.steps)
