"""Long work on a served model that stays out of its queue: sessions and profiles.

Each has a thread of its own, so that it holds up neither requests nor the event loop's few shared threads, and each
stops at its next step when its caller is cancelled.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing
from typing import Any, NamedTuple, TypeVar

import numpy as np

from inferloom.backends.base import Cancellation, Timing
from inferloom.errors import FailedPreconditionError
from inferloom.runtime import Engine, profiling
from inferloom.runtime.session import LocalSession
from inferloom.serving.model import Model

_Result = TypeVar("_Result")


class Inspected(NamedTuple):
    """A model as it was at one moment. A reload may give the model itself another engine whenever the caller waits."""

    name: str
    version: int
    engine: Engine


class Worker:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="inferloom-inspect")

    def run(self, work: Callable[..., _Result], *arguments: Any) -> asyncio.Future[_Result]:
        """After all that was given before it."""
        return asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)

    def close(self) -> None:
        """The thread ends once it has done what it was given."""
        self._thread.shutdown(wait=False)


@asynccontextmanager
async def open_session(model: Inspected) -> AsyncIterator[tuple[LocalSession, Worker]]:
    """Call the session only through the worker. It keeps the model's engine, whatever becomes of the model."""
    with closing(Worker()) as worker:
        session = await worker.run(LocalSession, model.engine)
        try:
            yield session, worker
        finally:
            session.cancel()
            worker.run(session.close)


async def profile(model: Inspected, feeds: Mapping[str, np.ndarray], runs: int) -> list[Timing]:
    cancellation = Cancellation()
    with closing(Worker()) as worker:
        try:
            return await worker.run(profiling.profile, model.engine, feeds, runs, cancellation)
        finally:
            cancellation.cancel()


async def inspect(model: Model, digest: str) -> Inspected:
    """Checks `digest`, since a client names slots by positions that would mean something else in another graph."""
    engine = model.engine
    if digest and digest != await asyncio.to_thread(lambda: engine.view.digest):
        raise FailedPreconditionError(
            f"{model.name}: version {model.version} has been replaced by another graph; ask for its network again"
        )
    return Inspected(model.name, model.version, engine)
