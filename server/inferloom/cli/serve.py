"""`inferloom serve`: its flags, checked before anything slow begins."""

from pathlib import Path
from typing import Annotated

import typer

from inferloom.cli.flags import ADMIN_TOKEN_VARIABLE, TOKEN_VARIABLE, flag, read_token
from inferloom.errors import NotFoundError
from inferloom.serving import memory, sources


def serve(
    source: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[SOURCE]...",
            envvar="INFERLOOM_SOURCES",
            help="An ONNX file, a folder of models, hf://org/repo[@revision][/file.onnx], or NAME=SOURCE.",
        ),
    ] = None,
    host: Annotated[str, flag("--host", "The address to listen on, for gRPC and for metrics.")] = "127.0.0.1",
    port: Annotated[int, flag("--port", "The gRPC port; 0 picks a free one.", min=0, max=65535)] = 8001,
    metrics_port: Annotated[
        int, flag("--metrics-port", "The Prometheus port; 0 picks a free one.", min=0, max=65535)
    ] = 8002,
    backends: Annotated[str, flag("--backends", "Back ends in order of preference, such as cpu,reference.")] = "auto",
    precision: Annotated[str, flag("--precision", "The precision to compute in.")] = "fp32",
    threads: Annotated[
        int | None, flag("--threads", "Compute threads; by default one for each available core.", min=1)
    ] = None,
    max_batch: Annotated[int, flag("--max-batch", "The most requests that run together.", min=1)] = 32,
    cache_dir: Annotated[Path | None, flag("--cache-dir", "Where compiled code is kept.")] = None,
    admin_token_file: Annotated[
        Path | None,
        flag("--admin-token-file", f"A file holding the token for managing models. Or set {ADMIN_TOKEN_VARIABLE}."),
    ] = None,
    token_file: Annotated[
        Path | None, flag("--token-file", f"A file holding the token for using models. Or set {TOKEN_VARIABLE}.")
    ] = None,
    allow_folder: Annotated[
        list[Path] | None,
        flag("--allow-folder", "A folder whose files clients may load, besides those served. Repeatable."),
    ] = None,
    allow_hub: Annotated[bool, flag("--allow-hub", "Let clients load hf:// sources.")] = False,
) -> None:
    """Serve models until stopped."""
    memory.keep_freed_blocks()
    models = sources.expand(source or ())
    for folder in allow_folder or ():
        if not folder.is_dir():
            raise NotFoundError(f"--allow-folder {folder}: there is no such folder")
    locations = (sources.locate(sources.split_name(text)[1]) for text in source or ())
    served_folders = [place for place in locations if isinstance(place, Path) and place.is_dir()]
    token, admin_token = read_token(token_file, TOKEN_VARIABLE), read_token(admin_token_file, ADMIN_TOKEN_VARIABLE)

    from inferloom.cli import lifetime
    from inferloom.rpc.access import Access
    from inferloom.rpc.server import resolve_host
    from inferloom.runtime import Options

    address = resolve_host(host)
    preference = None if backends == "auto" else tuple(backends.replace(",", " ").split())
    settings = lifetime.Settings(
        host=address,
        port=port,
        metrics_port=metrics_port,
        max_batch=max_batch,
        options=Options(backends=preference, precision=precision, threads=threads, cache_dir=cache_dir),
        access=Access(address.is_loopback, token, admin_token, (*served_folders, *(allow_folder or ())), allow_hub),
    )
    lifetime.run(settings, models)
