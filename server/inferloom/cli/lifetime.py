"""A server process from start to stop: listen, load the operator's sources, serve until a signal, drain."""

from __future__ import annotations

import asyncio
import gc
import logging
import os
import resource
import signal
import sys
from contextlib import AsyncExitStack, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import uvloop

from inferloom.budget import LEDGER
from inferloom.cli import logs, terminal
from inferloom.cli.signals import end_on
from inferloom.errors import DeviceError, UnavailableError
from inferloom.rpc.handlers import InferenceHandlers
from inferloom.rpc.inference import InferenceService
from inferloom.rpc.network import NetworkService
from inferloom.rpc.open.service import OpenService
from inferloom.rpc.registry import RegistryService
from inferloom.rpc.server import ConnectionLimits, Listener, Server, Service, join_address, listen
from inferloom.rpc.text import TextService
from inferloom.rpc.workspace import GraphService
from inferloom.serving.access import Access
from inferloom.serving.admission import Admission, RequestLimits
from inferloom.serving.catalogue import Catalogue
from inferloom.serving.inference import Inference
from inferloom.serving.loading import Loader
from inferloom.serving.metrics import Metrics
from inferloom.serving.readiness import Readiness
from inferloom.serving.records import Recorder
from inferloom.serving.repository import Repository
from inferloom.serving.settings import ModelSettings
from inferloom.serving.sources import Place
from inferloom.serving.upload_store import UploadStore
from inferloom.serving.uploads import Uploads
from inferloom.symbol.handles import HandleLimits

if TYPE_CHECKING:
    from inferloom.http.server import HttpListener, HttpServer

_log = logging.getLogger(__name__)
# After a device fails, long enough for probes to see it. Then the process ends, since Compose restarts only on that.
_SECONDS_UNHEALTHY = 5
_SECONDS_BETWEEN_READINESS_LOOKS = 1


@dataclass(frozen=True)
class Settings:
    places: list[Place]
    listener: Listener
    connections: ConnectionLimits
    http: HttpListener | None
    metrics_port: int
    access: Access
    models: ModelSettings
    requests: RequestLimits
    max_upload_bytes: int
    workspaces: HandleLimits
    memory_limit: int | None
    memory_budget: int | None
    keep_uploads: Path | None
    watch_interval: float | None
    strict_readiness: bool
    drain_delay: float
    drain_timeout: float
    log_format: logs.Format
    log_requests: bool


def run(settings: Settings) -> None:
    # A load runs Python on another thread, and by default each step of each request would wait 5 ms behind it.
    sys.setswitchinterval(0.0001)
    # What has been imported lasts for ever, so collections need not pause requests to look at it.
    gc.freeze()
    # Python 3.13's own. Below it, the calls in flight set off collections that find nothing.
    gc.set_threshold(2000)
    LEDGER.budget = settings.memory_budget or LEDGER.budget
    # The usual soft limit on open files is below --max-http-connections.
    with suppress(ValueError, OSError):
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with suppress(asyncio.CancelledError):
        uvloop.run(_serve(settings))


async def _serve(settings: Settings) -> None:
    """Ends by being cancelled, which a first signal does. A second one ends the process at once."""
    _cancel_on_signal()
    screen = logs.start(settings.log_format)
    metrics, store = Metrics(), UploadStore(settings.keep_uploads)
    repository = Repository(Loader(settings.models), settings.memory_limit, metrics)
    catalogue = Catalogue(settings.places, repository)
    readiness = Readiness(repository, catalogue, settings.strict_readiness)
    server, http = _assemble(settings, repository, catalogue, readiness, store, metrics)
    metrics_address = partial(join_address, settings.listener.host)

    async with AsyncExitStack() as stack:
        stack.callback(store.close)
        stack.push_async_callback(repository.close)
        store.recover()
        await catalogue.accept()
        address = await server.start(settings.listener)
        stack.push_async_callback(server.stop)
        try:
            metrics_port = stack.enter_context(metrics.expose(listen(settings.listener.host, settings.metrics_port)))
        except OSError as error:
            raise UnavailableError(
                f"cannot serve metrics on {metrics_address(settings.metrics_port)}: {os.strerror(error.errno or 0)}; "
                "choose another --metrics-port"
            ) from None
        url = None
        # Last, since a port that the operator gave to gRPC or to metrics may be HTTP's default.
        if http:
            url = await _start_http(http)
            stack.push_async_callback(http.stop)

        with terminal.show_progress(screen) if screen else nullcontext(logs.progress_of) as progress_of:
            await catalogue.start(progress_of, watching=settings.watch_interval is not None)
        await server.set_ready(await readiness.look())
        if not settings.access.manage_is_open and settings.access.admin_token is None:
            _log.info("Clients cannot load or unload models, since no admin token is set")
        if url:
            _log.info("Serving HTTP at %s", url)
        _log.info("Serving on %s, with metrics at http://%s/metrics", address, metrics_address(metrics_port))
        try:
            async with asyncio.TaskGroup() as tasks:
                interval = settings.watch_interval
                watching = None if interval is None else tasks.create_task(catalogue.watch(interval))
                judging = tasks.create_task(
                    readiness.follow(interval or _SECONDS_BETWEEN_READINESS_LOOKS, server.set_ready)
                )
                await repository.device_failed.wait()
                judging.cancel()
                await server.fail_health()
                await asyncio.sleep(_SECONDS_UNHEALTHY)
                if watching:
                    watching.cancel()
            raise DeviceError("the device has failed, and only a new process can use it again")
        finally:
            _log.info("Stopping")
            repository.mark_leaving()
            if http:
                http.mark_leaving()
            await server.fail_health()
            await asyncio.sleep(settings.drain_delay)
            await asyncio.gather(*(each.drain(settings.drain_timeout) for each in (server, http) if each))


async def _start_http(http: HttpServer) -> str | None:
    try:
        return await http.start()
    except OSError as error:
        address = join_address(http.listener.host, http.listener.port)
        problem = f"cannot serve HTTP on {address}: {os.strerror(error.errno or 0)}; choose another --http-port"
        if http.listener.is_required:
            raise UnavailableError(problem) from None
        _log.warning("Going on without HTTP, since it %s", problem)
        return None


def _assemble(
    settings: Settings,
    repository: Repository,
    catalogue: Catalogue,
    readiness: Readiness,
    store: UploadStore,
    metrics: Metrics,
) -> tuple[Server, HttpServer | None]:
    stopping, batching = asyncio.Event(), settings.models.batching
    admission = Admission(settings.requests, metrics)
    uploads = Uploads(store, repository, settings.max_upload_bytes, evicted=settings.memory_limit is not None)
    inference = Inference(repository, settings.access, admission, Recorder(metrics, settings.log_requests))
    # A stream may have one batch running and the next one waiting, but cannot fill a queue by itself.
    window = min(2 * batching.max_batch, batching.max_queue)
    handlers = InferenceHandlers(inference, settings.access, admission, window, stopping)
    open_service = OpenService(repository, catalogue, readiness, uploads, settings.access, handlers)
    services: list[Service] = [
        InferenceService(repository, uploads, settings.access, handlers),
        NetworkService(repository, settings.access, admission, stopping),
        open_service,
        TextService(handlers),
        GraphService(
            repository, uploads, settings.access, admission, settings.models.options, settings.workspaces, stopping
        ),
        RegistryService(repository, settings.access),
    ]
    http = None
    if settings.http:
        # aiohttp is slow to import.
        from inferloom.http.paths import all_routes
        from inferloom.http.server import HttpServer

        http = HttpServer(settings.http, all_routes(inference, repository, settings.access, open_service), admission)
    return Server(services, settings.requests.max_message_bytes, settings.connections, stopping), http


def _cancel_on_signal() -> None:
    loop, task, signals = asyncio.get_running_loop(), asyncio.current_task(), (signal.SIGINT, signal.SIGTERM)
    assert task

    def stop() -> None:
        for number in signals:
            loop.remove_signal_handler(number)
            end_on(number)
        task.cancel()

    for number in signals:
        loop.add_signal_handler(number, stop)
