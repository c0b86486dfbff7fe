"""`inferloom chat`."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated

import typer

from inferloom.cli import flags
from inferloom.errors import InvalidArgumentError
from inferloom_client import Client


def chat(
    model: flags.ModelName,
    message: Annotated[
        str | None, typer.Argument(metavar="[MESSAGE]", help="The only message. By default each line of input is one.")
    ] = None,
    system: Annotated[str | None, flags.flag("--system", "Instructions that go before the chat.")] = None,
    max_tokens: Annotated[int, flags.flag("--max-tokens", "The most tokens in an answer.", min=1)] = 1024,
    temperature: Annotated[float, flags.flag("--temperature", "0 takes the likeliest token each time.", min=0)] = 0,
    seed: Annotated[int | None, flags.flag("--seed", "Makes sampling repeatable.")] = None,
    timeout: flags.Timeout = 3600,
    version: Annotated[int | None, flags.version_flag("The version to run; by default the highest.")] = None,
    *,
    remote: flags.Remote,
) -> None:
    """Talk with a model that generates text. Ctrl-D ends the chat."""
    messages = [{"role": "system", "content": system}] if system else []
    with remote.connect(Client) as client:
        for text in _lines() if message is None else [message]:
            messages.append({"role": "user", "content": text})
            answer = ""
            for piece in client.generate(
                model, None, messages, max_tokens, temperature, seed=seed, version=version, timeout=timeout
            ):
                print(piece.text, end="\n" if piece.finish_reason else "", flush=True)
                answer += piece.text
                if piece.finish_reason == "length":
                    print("(cut off by --max-tokens or the model's context)", file=sys.stderr)
            messages.append({"role": "assistant", "content": answer})


def _lines() -> Iterator[str]:
    if sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  # it gives `input` editing and a history
        with suppress(EOFError):
            while True:
                if line := input("> ").strip():
                    yield line
        print()
        return
    for raw in sys.stdin.buffer:
        try:
            if line := raw.decode("utf-8-sig").strip():
                yield line
        except UnicodeDecodeError:
            raise InvalidArgumentError("standard input is not UTF-8 text; save it as UTF-8") from None
