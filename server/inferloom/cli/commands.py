"""The table of commands.

The runtime takes a while to import, so only the commands that compile import it, and only when they run.
"""

import sys
from importlib import metadata
from typing import Annotated

import typer

from inferloom.cli import bench, build, chat, doctor, flags, infer, models, profile, serve, terminal, text
from inferloom.errors import Error
from inferloom_client import InferloomError

app = typer.Typer(
    help="Serve ONNX networks over gRPC and HTTP, compiled for the machine they run on.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for name, command in {
    "serve": serve.serve,
    "load": models.load,
    "unload": models.unload,
    "list": models.list_models,
    "describe": models.describe,
    "infer": infer.infer,
    "embed": text.embed,
    "rerank": text.rerank,
    "chat": chat.chat,
    "profile": profile.profile,
    "bench": bench.bench,
    "build": build.build,
    "doctor": doctor.doctor,
}.items():
    app.command(name)(flags.with_groups(command))


def _print_version(is_asked_for: bool) -> None:
    if is_asked_for:
        print(f"inferloom {metadata.version('inferloom')}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    # Alone among the flags it is no variable, since INFERLOOM_VERSION is a likely name for an image's tag.
    version: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    pass


def run() -> None:
    try:
        app(prog_name="inferloom")
    except (Error, InferloomError) as error:
        sys.exit("\n".join(map(terminal.printable, f"error: {error}".split("\n"))))
