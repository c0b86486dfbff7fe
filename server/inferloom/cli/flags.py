"""Flags that several commands share, and the rule that every flag is also an INFERLOOM_* variable."""

import functools
import inspect
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from inferloom.errors import InvalidArgumentError
from inferloom_client import TLS, AsyncClient, Client

TOKEN_VARIABLE = "INFERLOOM_TOKEN"
ADMIN_TOKEN_VARIABLE = "INFERLOOM_ADMIN_TOKEN"

_SIZE = re.compile(r"([0-9]{1,19}(?:\.[0-9]+)?) *(?:([kmgt])(i?))?b?")

_Client = TypeVar("_Client", Client, AsyncClient)


def flag(name: str, help: str, **settings: Any) -> Any:
    variable = "INFERLOOM_" + name.removeprefix("--").replace("-", "_").upper()
    return typer.Option(name, help=help, envvar=variable, **settings)


ModelName = Annotated[str, typer.Argument(metavar="MODEL", help="The name that the model is served under.")]
InputFiles = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[INPUT]...",
        help="A .json or .npz file of inputs by name, NAME=FILE for one input, a .npy file if the model has only one, "
        "or - for JSON on standard input.",
    ),
]
Timeout = Annotated[float, flag("--timeout", "Seconds to wait for an answer.", min=0, max=1e9)]
Plugins = Annotated[
    list[str] | None,
    flag("--plugin", "A plugin to load besides those installed: a module's name or a .py file. Repeatable."),
]
AsJson = Annotated[bool, flag("--json", "Print JSON.")]
Backends = Annotated[str, flag("--backends", "Back ends in order of preference, such as cuda,cpu,reference.")]
Precision = Annotated[str, flag("--precision", "What products multiply in: fp32, tf32, fp16 or bf16.")]
CacheDir = Annotated[Path | None, flag("--cache-dir", "Where compiled code is kept.")]
Formats = Annotated[
    list[str] | None, flag("--format", "A tensor's layout, such as x=HWC8. Repeatable.", metavar="NAME=FORMAT")
]
Shapes = Annotated[
    list[str] | None, flag("--shape", "An input's shape, such as x=1,3,224,224. Repeatable.", metavar="NAME=SIZES")
]
ShapeProfile = Annotated[
    str | None, flag("--profile", "Take input shapes from this shape profile of the model.", metavar="NAME")
]


def version_flag(help: str) -> Any:
    return flag("--model-version", help, min=0, max=2**63 - 1, metavar="N")


def size_flag(name: str, help: str) -> Any:
    return flag(name, help, parser=parse_size, metavar="SIZE")


@dataclass(frozen=True)
class Remote:
    """How to reach a server."""

    server: Annotated[str, flag("--server", "The server: HOST:PORT or unix:PATH.", metavar="ADDRESS")] = (
        "localhost:8001"
    )
    token_file: Annotated[
        Path | None,
        flag("--token-file", f"A file holding the token to send. Or set {TOKEN_VARIABLE} or {ADMIN_TOKEN_VARIABLE}."),
    ] = None
    tls: Annotated[bool, flag("--tls", "Use TLS. The next three flags imply it.")] = False
    server_ca: Annotated[Path | None, flag("--server-ca", "The certificate that vouches for the server.")] = None
    client_cert: Annotated[Path | None, flag("--client-cert", "The certificate to present, for mutual TLS.")] = None
    client_key: Annotated[Path | None, flag("--client-key", "That certificate's key.")] = None

    def connect(self, kind: type[_Client]) -> _Client:
        token = read_token(self.token_file, ADMIN_TOKEN_VARIABLE) or read_token(None, TOKEN_VARIABLE)
        files = (self.server_ca, self.client_cert, self.client_key)
        return kind(self.server, token, tls=TLS(*files) if self.tls or any(files) else None)


def with_groups(command: Any) -> Callable[..., None]:
    """`command`, with each parameter whose type is a dataclass of flags spelled out as those flags."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {name: each.annotation for name, each in own.items() if is_dataclass(each.annotation)}
    members = {name: inspect.signature(group).parameters for name, group in groups.items()}
    parameters = [
        parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for name in own
        for parameter in (members[name].values() if name in groups else [own[name]])
    ]

    @functools.wraps(command)
    def run(**values: Any) -> None:
        gathered = {name: group(*map(values.pop, members[name])) for name, group in groups.items()}
        command(**values, **gathered)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def parse_size(text: str | int) -> int:
    """Bytes. kB, MB and GB are powers of 1000, and KiB, MiB and GiB of 1024."""
    if found := _SIZE.fullmatch(str(text).strip().lower()):
        number, prefix, binary = found.groups()
        size = int(float(number) * (1024 if binary else 1000) ** (" kmgt".index(prefix or " ")))
        if 0 < size < 2**63:
            return size
    raise typer.BadParameter(f"{text!r} is not a size; give bytes above 0, or a number with a unit such as 512MiB")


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


def parse_backends(text: str) -> tuple[str, ...] | None:
    return None if text == "auto" else tuple(text.replace(",", " ").split())


def parse_devices(text: str) -> tuple[int, ...]:
    words = text.replace(",", " ").split()
    if not words or not all(word.isdecimal() and len(word) < 9 for word in words):
        raise InvalidArgumentError(f"--devices {text}: give the numbers of GPUs, such as 0,1")
    return tuple(map(int, words))


def parse_formats(texts: Iterable[str] | None) -> dict[str, str]:
    return {name: format.upper() for name, format in assignments("--format", texts, "x=HWC8").items()}


def parse_shapes(texts: Iterable[str] | None) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    for name, text in assignments("--shape", texts, "x=1,3,224,224").items():
        sizes = [size.strip() for size in text.strip("[]() ").replace("x", ",").split(",")]
        if sizes == [""]:
            shapes[name] = ()
        elif all(size.isdecimal() and len(size) < 19 for size in sizes):
            shapes[name] = tuple(map(int, sizes))
        else:
            raise InvalidArgumentError(f"--shape {name}={text}: give whole sizes, such as {name}=1,3,224,224")
    return shapes


def assignments(flag_name: str, texts: Iterable[str] | None, example: str) -> dict[str, str]:
    values = {}
    for text in texts or ():
        name, _, value = text.rpartition("=")
        if not name:
            raise InvalidArgumentError(f"{flag_name} {text}: give the name too, as in {flag_name} {example}")
        values[name] = value
    return values
