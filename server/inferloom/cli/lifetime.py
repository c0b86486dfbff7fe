"""A server process from start to stop: listen, load the operator's sources, serve until a signal, drain."""

import asyncio
import gc
import logging
import signal
import sys
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass

import uvloop
from rich.console import Console
from rich.logging import RichHandler

from inferloom.cli import terminal
from inferloom.errors import UnavailableError
from inferloom.rpc.access import Access
from inferloom.rpc.inference import InferenceService
from inferloom.rpc.server import Host, Server, join_address
from inferloom.runtime import Options
from inferloom.serving.metrics import Metrics
from inferloom.serving.repository import Repository
from inferloom.serving.sources import Source

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Settings:
    host: Host
    port: int
    metrics_port: int
    max_batch: int
    options: Options
    access: Access


def run(settings: Settings, sources: list[Source]) -> None:
    screen = terminal.console(stderr=True)
    _start_logging(screen)
    # A load runs Python on another thread, and by default each step of each request would wait 5 ms behind it.
    sys.setswitchinterval(0.0005)
    # What has been imported lasts for ever, so collections need not pause requests to look at it.
    gc.freeze()
    with suppress(asyncio.CancelledError):
        uvloop.run(_serve(settings, sources, screen))


async def _serve(settings: Settings, sources: list[Source], screen: Console) -> None:
    """Ends by being cancelled, which a first signal does. A second one ends the process at once."""
    _cancel_on_signal()
    metrics = Metrics()
    repository = Repository(settings.options, settings.max_batch, metrics)
    # A stream may have one batch running and the next one waiting.
    server = Server(InferenceService(repository, settings.access, metrics, stream_window=2 * settings.max_batch))

    async with AsyncExitStack() as stack:
        stack.push_async_callback(repository.close)
        port = await server.start(settings.host, settings.port)
        stack.push_async_callback(server.stop)
        try:
            metrics_port = stack.enter_context(metrics.expose(str(settings.host), settings.metrics_port))
        except OSError as error:
            address = join_address(settings.host, settings.metrics_port)
            raise UnavailableError(
                f"cannot serve metrics on {address}: {error.strerror}; choose another --metrics-port"
            ) from None

        with terminal.show_progress(screen) as progress_of:
            await repository.start(sources, progress_of)
        await server.mark_ready()
        if not settings.access.manage_is_open and settings.access.admin_token is None:
            _log.info("Clients cannot load or unload models, since no admin token is set")
        _log.info(
            "Serving on %s, with metrics at http://%s/metrics",
            join_address(settings.host, port),
            join_address(settings.host, metrics_port),
        )
        try:
            await asyncio.Future()
        finally:
            _log.info("Stopping")
            await server.drain()


def _cancel_on_signal() -> None:
    loop, task, signals = asyncio.get_running_loop(), asyncio.current_task(), (signal.SIGINT, signal.SIGTERM)
    assert task

    def stop() -> None:
        for number in signals:
            loop.remove_signal_handler(number)
            signal.signal(number, signal.SIG_DFL)
        task.cancel()

    for number in signals:
        loop.add_signal_handler(number, stop)


def _start_logging(screen: Console) -> None:
    if screen.is_terminal:
        logging.basicConfig(format="%(message)s", datefmt="%X", handlers=[RichHandler(console=screen, show_path=False)])
    else:
        logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("inferloom").setLevel(logging.INFO)
