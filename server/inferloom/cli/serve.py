"""`inferloom serve`: its flags, checked before anything slow begins."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

import typer

from inferloom.cli import flags, logs
from inferloom.cli.flags import ADMIN_TOKEN_VARIABLE, TOKEN_VARIABLE, flag, read_token, size_flag
from inferloom.errors import InvalidArgumentError, NotFoundError
from inferloom.serving import memory, sources
from inferloom.serving.buckets import BucketPath
from inferloom.serving.text.settings import TextSettings
from inferloom_client.codec import MAX_MESSAGE_BYTES

_HTTP_PORT = 8000


@dataclass(frozen=True)
class Listening:
    host: Annotated[str, flag("--host", "The address to listen on, for gRPC, HTTP and metrics.")] = "127.0.0.1"
    port: Annotated[int, flag("--port", "The gRPC port; 0 picks a free one.", min=0, max=65535)] = 8001
    http_port: Annotated[
        int | None,
        flag(
            "--http-port",
            f"The HTTP port; 0 picks a free one. By default {_HTTP_PORT}, if it is free and there is no --unix-socket.",
            min=0,
            max=65535,
        ),
    ] = None
    no_http: Annotated[bool, flag("--no-http", "Serve no HTTP.")] = False
    metrics_port: Annotated[
        int, flag("--metrics-port", "The Prometheus port; 0 picks a free one.", min=0, max=65535)
    ] = 8002
    unix_socket: Annotated[Path | None, flag("--unix-socket", "Serve gRPC here, in place of the port.")] = None
    tls_cert: Annotated[Path | None, flag("--tls-cert", "The server's PEM certificate chain.")] = None
    tls_key: Annotated[Path | None, flag("--tls-key", "That certificate's key.")] = None
    client_ca: Annotated[
        Path | None, flag("--client-ca", "Accept only clients whose certificate this one vouches for.")
    ] = None


@dataclass(frozen=True)
class Connections:
    min_ping_interval: Annotated[
        float,
        flag("--min-ping-interval", "A gRPC client that keeps pinging sooner, in seconds, is cut off.", min=0, max=1e6),
    ] = 5
    max_connection_age: Annotated[
        float | None,
        flag("--max-connection-age", "Seconds after which a gRPC client is asked to reconnect.", min=0.1, max=1e6),
    ] = None


@dataclass(frozen=True)
class Computing:
    backends: flags.Backends = "auto"
    precision: flags.Precision = "fp32"
    devices: Annotated[
        str | None, flag("--devices", "The GPUs that each hold every model, such as 0,1. By default 0.")
    ] = None
    threads: Annotated[
        int | None, flag("--threads", "Compute threads; by default one for each available core.", min=1)
    ] = None
    cache_dir: flags.CacheDir = None
    plugin: flags.Plugins = None


@dataclass(frozen=True)
class Batching:
    max_batch: Annotated[int, flag("--max-batch", "The most requests that run together.", min=1)] = 32
    max_batch_ms: Annotated[
        float, flag("--max-batch-ms", "A batch takes no more requests once it should last this long.", min=0)
    ] = 100
    max_queue: Annotated[int, flag("--max-queue", "The most requests that wait for one model.", min=1)] = 256


@dataclass(frozen=True)
class Sequencing:
    max_sequences: Annotated[int, flag("--max-sequences", "The most sequences open on one model.", min=1)] = 1024
    sequence_timeout: Annotated[
        float, flag("--sequence-timeout", "Seconds after which an idle sequence is closed.", min=0, max=1e9)
    ] = 60


@dataclass(frozen=True)
class LifeCycle:
    watch: Annotated[bool, flag("--watch", "Follow changes to the served files and folders.")] = False
    watch_interval: Annotated[float, flag("--watch-interval", "Seconds between looks at them.", min=0.01)] = 2
    memory_limit: Annotated[
        int | None, size_flag("--memory-limit", "Load models on first use, and hold no more weights than this.")
    ] = None
    keep_uploads: Annotated[
        Path | None, flag("--keep-uploads", "Serve this folder too, and keep uploads in it.", metavar="FOLDER")
    ] = None
    strict_readiness: Annotated[
        bool, flag("--strict-readiness", "Fail health while a model in the sources has failed to load.")
    ] = False
    drain_delay: Annotated[
        float,
        flag("--drain-delay", "Seconds to go on serving after SIGTERM, while a balancer learns of it.", min=0, max=1e6),
    ] = 0
    drain_timeout: Annotated[
        float, flag("--drain-timeout", "Seconds that accepted calls get to finish after SIGTERM.", min=0, max=1e6)
    ] = 25


@dataclass(frozen=True)
class Permissions:
    admin_token_file: Annotated[
        Path | None,
        flag("--admin-token-file", f"A file holding the token for managing models. Or set {ADMIN_TOKEN_VARIABLE}."),
    ] = None
    token_file: Annotated[
        Path | None, flag("--token-file", f"A file holding the token for using models. Or set {TOKEN_VARIABLE}.")
    ] = None
    allow_folder: Annotated[
        list[Path] | None,
        flag("--allow-folder", "A folder whose files clients may load, besides those served. Repeatable."),
    ] = None
    allow_hub: Annotated[bool, flag("--allow-hub", "Let clients load hf:// sources.")] = False
    allow_bucket: Annotated[
        list[str] | None,
        flag("--allow-bucket", "A bucket or prefix from which clients may load, such as s3://bucket/team. Repeatable."),
    ] = None
    allow_shared_memory: Annotated[
        bool, flag("--allow-shared-memory", "Let clients on this host pass tensors through /dev/shm.")
    ] = False
    allow_origin: Annotated[
        list[str] | None,
        flag("--allow-origin", "A site whose pages may call over HTTP, such as https://example.com. Repeatable."),
    ] = None
    allow_host: Annotated[
        list[str] | None,
        flag("--allow-host", "A name besides localhost by which HTTP on loopback may be called. Repeatable."),
    ] = None


@dataclass(frozen=True)
class WireLimits:
    max_message_bytes: Annotated[int, size_flag("--max-message-bytes", "The largest request.")] = 256 << 20
    max_queued_bytes: Annotated[
        int, size_flag("--max-queued-bytes", "The total size of the requests that are waiting or running.")
    ] = 1 << 30
    memory_budget: Annotated[
        int | None,
        size_flag(
            "--memory-budget",
            "The total for requests, replies, kept arenas, state and KV caches. By default half of the memory allowed.",
        ),
    ] = None
    max_upload_bytes: Annotated[int, size_flag("--max-upload-bytes", "The largest upload.")] = 16 << 30
    max_streams: Annotated[int, flag("--max-streams", "The most open streams, sessions and workspaces.", min=0)] = 256
    max_workspace_handles: Annotated[
        int, flag("--max-workspace-handles", "The most symbols and graphs that one workspace holds.", min=1)
    ] = 100_000
    max_workspace_nodes: Annotated[
        int, flag("--max-workspace-nodes", "The most nodes that one workspace holds.", min=1)
    ] = 1_000_000


@dataclass(frozen=True)
class WebLimits:
    max_json_bytes: Annotated[int, size_flag("--max-json-bytes", "The most JSON in a tensor request.")] = 64 << 20
    max_text_json_bytes: Annotated[int, size_flag("--max-text-json-bytes", "The most JSON in a text request.")] = (
        16 << 20
    )
    max_http_connections: Annotated[int, flag("--max-http-connections", "The most HTTP connections.", min=1)] = 4096
    http_body_timeout: Annotated[
        float, flag("--http-body-timeout", "Seconds for which a request's body may stall.", min=0.01, max=1e6)
    ] = 10
    http_idle_timeout: Annotated[
        float, flag("--http-idle-timeout", "Seconds after which an idle HTTP connection is closed.", min=0.01, max=1e6)
    ] = 120


@dataclass(frozen=True)
class TextLimits:
    max_texts: Annotated[int, flag("--max-texts", "The most texts in one request.", min=1)] = TextSettings.max_texts
    max_text_bytes: Annotated[int, size_flag("--max-text-bytes", "The longest text, before it is truncated.")] = (
        TextSettings.max_text_bytes
    )
    max_generations: Annotated[
        int | None, flag("--max-generations", "The most texts that one model generates at once. Others wait.", min=1)
    ] = None
    token_budget: Annotated[
        int | None,
        flag("--token-budget", "The tokens in a step of generation, while a stream waits for its next.", min=1),
    ] = None
    max_cache_tokens: Annotated[
        int | None,
        flag("--max-cache-tokens", "The size of one model's KV cache. 0 leaves it to the memory budget.", min=0),
    ] = None


@dataclass(frozen=True)
class RuntimeLimits:
    """Fields of the runtime's options, whose defaults hold for those left unset."""

    max_layers: Annotated[int | None, flag("--max-layers", "The most layers in a model.", min=1)] = None
    max_nesting: Annotated[
        int | None, flag("--max-nesting", "How deep subgraphs and functions may lie inside each other.", min=1)
    ] = None
    max_request_bytes: Annotated[
        int | None, size_flag("--max-request-bytes", "The memory that one request, or folding one constant, may take.")
    ] = None
    max_loop_iterations: Annotated[
        int | None, flag("--max-loop-iterations", "The most times that a Loop goes round.", min=1)
    ] = None


def serve(
    source: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[SOURCE]...",
            envvar="INFERLOOM_SOURCES",
            help="An ONNX file or a folder of models, here or at s3://, gs:// or az://; "
            "hf://org/repo[@revision][/file.onnx]; or NAME=SOURCE.",
        ),
    ] = None,
    *,
    listening: Listening,
    connections: Connections,
    computing: Computing,
    batching: Batching,
    sequencing: Sequencing,
    life: LifeCycle,
    allowed: Permissions,
    wire: WireLimits,
    web: WebLimits,
    text: TextLimits,
    runtime: RuntimeLimits,
    log_format: Annotated[
        logs.Format, flag("--log-format", "auto is text on a terminal and JSON elsewhere.", case_sensitive=False)
    ] = logs.Format.AUTO,
    log_requests: Annotated[bool, flag("--log-requests", "Log every request, and not only failures.")] = False,
) -> None:
    """Serve models until stopped."""
    memory.keep_freed_blocks()
    places = sources.parse(source or ())
    kept = sources.absolute(life.keep_uploads) if life.keep_uploads else None
    if kept:
        _make_folder(kept)
        places.append((None, kept))
    sources.gather(places)
    folders = [place for _, place in places if isinstance(place, Path) and place.is_dir()]
    for folder in map(sources.absolute, allowed.allow_folder or ()):
        if not folder.is_dir():
            raise NotFoundError(f"--allow-folder {folder}: there is no such folder")
        folders.append(folder)
    buckets = tuple(map(BucketPath.parse, allowed.allow_bucket or ()))
    token = read_token(allowed.token_file, TOKEN_VARIABLE)
    admin_token = read_token(allowed.admin_token_file, ADMIN_TOKEN_VARIABLE)

    from inferloom.cli import lifetime
    from inferloom.plugins import registry
    from inferloom.rpc.server import ConnectionLimits, Listener, read_credentials, resolve_host
    from inferloom.runtime import Options
    from inferloom.serving.access import Access
    from inferloom.serving.admission import RequestLimits
    from inferloom.serving.batching import BatchLimits
    from inferloom.serving.sequences import SequenceLimits
    from inferloom.serving.settings import ModelSettings
    from inferloom.symbol.handles import HandleLimits

    listener = Listener(
        resolve_host(listening.host),
        listening.port,
        sources.absolute(listening.unix_socket) if listening.unix_socket else None,
        read_credentials(listening.tls_cert, listening.tls_key, listening.client_ca),
    )
    is_asked_for, http = listening.http_port is not None, None
    if not listening.no_http and (is_asked_for or not listener.unix_socket):
        from inferloom.http.browsers import Browsers
        from inferloom.http.exchange import HttpLimits
        from inferloom.http.server import HttpListener, read_tls

        http = HttpListener(
            listener.host,
            _HTTP_PORT if listening.http_port is None else listening.http_port,
            is_asked_for,
            read_tls(listening.tls_cert, listening.tls_key, listening.client_ca),
            Browsers(
                listener.host.is_loopback, allowed.allow_origin or (), [listening.host, *(allowed.allow_host or ())]
            ),
            HttpLimits(**asdict(web)),
        )
    is_local = listener.is_local and (http is None or http.host.is_loopback)
    registry.import_plugins(*computing.plugin or ())
    options = Options(
        backends=flags.parse_backends(computing.backends),
        devices=None if computing.devices is None else flags.parse_devices(computing.devices),
        precision=computing.precision,
        threads=computing.threads,
        cache_dir=sources.absolute(computing.cache_dir) if computing.cache_dir else None,
        **{name: limit for name, limit in asdict(runtime).items() if limit is not None},
    )
    settings = lifetime.Settings(
        places=places,
        listener=listener,
        connections=ConnectionLimits(**asdict(connections)),
        http=http,
        metrics_port=listening.metrics_port,
        access=Access(
            is_local, token, admin_token, tuple(folders), allowed.allow_hub, allowed.allow_shared_memory, buckets
        ),
        models=ModelSettings(
            options, BatchLimits(**asdict(batching)), SequenceLimits(**asdict(sequencing)), TextSettings(**asdict(text))
        ),
        requests=RequestLimits(min(wire.max_message_bytes, MAX_MESSAGE_BYTES), wire.max_queued_bytes, wire.max_streams),
        max_upload_bytes=wire.max_upload_bytes,
        workspaces=HandleLimits(wire.max_workspace_handles, wire.max_workspace_nodes),
        memory_limit=life.memory_limit,
        memory_budget=wire.memory_budget,
        keep_uploads=kept,
        watch_interval=life.watch_interval if life.watch else None,
        strict_readiness=life.strict_readiness,
        drain_delay=life.drain_delay,
        drain_timeout=life.drain_timeout,
        log_format=log_format,
        log_requests=log_requests,
    )
    lifetime.run(settings)


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InvalidArgumentError(f"--keep-uploads {folder}: cannot make the folder: {error.strerror}") from None
