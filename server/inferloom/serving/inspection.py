"""Long work on a served model that stays out of its queue: sessions and profiles.

Each has a thread of its own, so that it holds up neither requests nor the event loop's few shared threads, and each
stops at its next step when its caller is cancelled.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing
from typing import Any, TypeVar

import numpy as np

from inferloom.backends.base import Cancellation, Timing
from inferloom.errors import FailedPreconditionError
from inferloom.runtime.session import LocalSession
from inferloom.serving.model import Model

_Result = TypeVar("_Result")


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
async def open_session(model: Model) -> AsyncIterator[tuple[LocalSession, Worker]]:
    """Call the session only through the worker. It keeps the model's engine, whatever becomes of the model."""
    with closing(Worker()) as worker:
        session = await worker.run(LocalSession, model.engine)
        try:
            yield session, worker
        finally:
            session.cancel()
            worker.run(session.close)


async def profile(model: Model, feeds: Mapping[str, np.ndarray], runs: int) -> list[Timing]:
    cancellation = Cancellation()
    with closing(Worker()) as worker:
        try:
            return await worker.run(model.engine.profile, feeds, runs, cancellation)
        finally:
            cancellation.cancel()


async def check_digest(model: Model, digest: str) -> None:
    """A client names slots by their positions, which would mean something else in another graph."""
    if digest and digest != await asyncio.to_thread(lambda: model.engine.view.digest):
        raise FailedPreconditionError(
            f"{model.name}: version {model.version} has been replaced by another graph; ask for its network again"
        )
