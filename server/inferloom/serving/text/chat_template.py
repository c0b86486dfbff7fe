"""A model's chat template, rendered by a process of its own that has limits on time and memory."""

import json
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from inferloom.errors import InvalidArgumentError, UnavailableError

_SECONDS, _MOST_BYTES = 2, 512 << 20
_PROGRAM = Path(__file__).with_name("template_process.py")


class ChatTemplate:
    """Thread-safe. The process starts again if a rendering has ended it, and lasts no longer than this object."""

    def __init__(self, source: str, special_tokens: Mapping[str, str], most_characters: int) -> None:
        self._source, self._special_tokens, self._most_characters = source, special_tokens, most_characters
        self._lock = threading.Lock()
        self._start()

    def render(self, messages: Sequence[Mapping[str, str]]) -> str:
        """Blocks. The text ends where the assistant is to go on."""
        variables = {"messages": messages, "add_generation_prompt": True, "tools": None, "documents": None}
        with self._lock:
            if self._process.poll() is not None:
                self.close()
                self._start()
            if not (answer := self._exchange({**self._special_tokens, **variables})).endswith(b"\n"):
                self.close()
                if self._process.returncode == -signal.SIGPROF:
                    raise InvalidArgumentError(f"its chat template fails: it takes more than {_SECONDS} s")
                raise UnavailableError(f"its chat template's process ended with status {self._process.returncode}")
        text, failure = json.loads(answer)
        if failure:
            raise InvalidArgumentError(f"its chat template fails: {failure}")
        return text

    def _start(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", _PROGRAM, *map(str, (_SECONDS, _MOST_BYTES, self._most_characters))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            # Ctrl-C is for the server, which drains first.
            start_new_session=True,
        )
        self.close = weakref.finalize(self, _end, self._process)
        self._unsent = [self._source]

    def _exchange(self, variables: object) -> bytes:
        process, lines, self._unsent = self._process, [*self._unsent, variables], []
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):
            process.stdin.write("".join(f"{json.dumps(line)}\n" for line in lines).encode())
            process.stdin.flush()
        return process.stdout.readline()


def _end(process: subprocess.Popen[bytes]) -> None:
    with suppress(BrokenPipeError), process:
        process.kill()
