"""Flags that several commands share, and the rule that every flag is also an INFERLOOM_* variable."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from inferloom.errors import InvalidArgumentError
from inferloom_client import Client

TOKEN_VARIABLE = "INFERLOOM_TOKEN"
ADMIN_TOKEN_VARIABLE = "INFERLOOM_ADMIN_TOKEN"


def flag(name: str, help: str, **settings: Any) -> Any:
    variable = "INFERLOOM_" + name.removeprefix("--").replace("-", "_").upper()
    return typer.Option(name, help=help, envvar=variable, **settings)


ModelName = Annotated[str, typer.Argument(metavar="MODEL", help="The name that the model is served under.")]
ServerAddress = Annotated[str, flag("--server", "The server to call.", metavar="HOST:PORT")]
ClientTokenFile = Annotated[
    Path | None,
    flag("--token-file", f"A file holding the token to send. Or set {TOKEN_VARIABLE} or {ADMIN_TOKEN_VARIABLE}."),
]
AsJson = Annotated[bool, flag("--json", "Print JSON.")]
Formats = Annotated[
    list[str] | None, flag("--format", "A tensor's layout, such as x=HWC8. Repeatable.", metavar="NAME=FORMAT")
]
Shapes = Annotated[
    list[str] | None, flag("--shape", "An input's shape, such as x=1,3,224,224. Repeatable.", metavar="NAME=SIZES")
]
DEFAULT_SERVER = "localhost:8001"


def version_flag(help: str) -> Any:
    return flag("--model-version", help, min=0, max=2**63 - 1, metavar="N")


def connect(server: str, token_file: Path | None) -> Client:
    return Client(server, read_token(token_file, ADMIN_TOKEN_VARIABLE) or read_token(None, TOKEN_VARIABLE))


def read_token(file: Path | None, variable: str) -> str | None:
    """The token in `file`, or else in `variable`. A token is never a flag itself, which `ps` would show."""
    if file is None:
        token = os.environ.get(variable, "").strip()
        if not token:
            return None
    else:
        try:
            token = file.read_text("utf-8-sig", errors="replace").strip()
        except OSError as error:
            raise InvalidArgumentError(f"cannot read the token file {file}: {error.strerror}") from None
        if not token:
            raise InvalidArgumentError(f"the token file {file} is empty")
    if not (token.isascii() and token.isprintable()):
        raise InvalidArgumentError(f"the token in {file or variable} is not one line of printable ASCII")
    return token


def parse_formats(texts: Iterable[str] | None) -> dict[str, str]:
    return {name: format.upper() for name, format in _assignments("--format", texts, "x=HWC8").items()}


def parse_shapes(texts: Iterable[str] | None) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    for name, text in _assignments("--shape", texts, "x=1,3,224,224").items():
        sizes = [size.strip() for size in text.strip("[]() ").replace("x", ",").split(",")]
        if sizes == [""]:
            shapes[name] = ()
        elif all(size.isdecimal() and len(size) < 19 for size in sizes):
            shapes[name] = tuple(map(int, sizes))
        else:
            raise InvalidArgumentError(f"--shape {name}={text}: give whole sizes, such as {name}=1,3,224,224")
    return shapes


def _assignments(flag_name: str, texts: Iterable[str] | None, example: str) -> dict[str, str]:
    values = {}
    for text in texts or ():
        name, _, value = text.rpartition("=")
        if not name:
            raise InvalidArgumentError(f"{flag_name} {text}: name the tensor too, as in {flag_name} {example}")
        values[name] = value
    return values
